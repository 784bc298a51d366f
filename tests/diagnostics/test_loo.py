"""Leave-one-out against exact refits, on either generation of ArviZ."""

import pickle
import re

import arviz as az
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpyro.infer.autoguide import AutoNormal
from scipy import stats
from scipy.special import logsumexp, softmax

from numpyro_gvi import (
    KL,
    BetaLoss,
    CRPSLoss,
    GVIError,
    GVIWarning,
    HyvarinenLoss,
    KSDLoss,
    LogLoss,
    Renyi,
)
from tests.diagnostics.cases import CLEAN, DIRTY, PRIOR_SD, ROWS, conjugate, estimate, location
from tests.models import KEY, design, fit, regression

GRID = np.linspace(-3, 3, 3001)[:, None]


def by_row(result):
    return result.loo_i if hasattr(result, "loo_i") else result.elpd_i


def first_cause(fn, *args, **kwargs):
    with pytest.raises((ValueError, TypeError, KeyError, AttributeError)) as refusal:
        fn(*args, **kwargs)
    error = refusal.value
    while error.__cause__:
        error = error.__cause__
    return error


def normal_scores(y, moments):
    """Each row's log predictive density, given the mean and sd of the posterior without it."""
    mean, sd = np.transpose([moments(np.delete(y, row)) for row in range(len(y))])
    return stats.norm.logpdf(y, mean, np.hypot(1, sd))


@pytest.fixture(scope="module")
def bayes():
    return fit(location, pd.Series(DIRTY, 100 + np.arange(ROWS)))


@pytest.fixture(scope="module")
def robust():
    return fit(location, DIRTY, loss=BetaLoss(0.5))


@pytest.fixture(scope="module")
def left_out(robust):
    """The robust Gibbs posterior on a grid, without each row in turn."""
    losses = -2 * robust.loss_weights["y"] * stats.norm.pdf(DIRTY, GRID) ** 0.5
    return softmax(stats.norm.logpdf(GRID, 0, PRIOR_SD) - losses.sum(1, keepdims=True) + losses, 0)


def test_bayes_gets_the_conjugate_answer_and_arvizs_own(bayes):
    found = bayes.loo(KEY)
    np.testing.assert_allclose(by_row(found), normal_scores(DIRTY, conjugate), rtol=0.005)
    assert list(by_row(found)["row"][:2]) == [100, 101] and not found.refitted.any()
    plain = az.loo(bayes.to_inference_data(KEY, 4000), pointwise=True)
    np.testing.assert_allclose(by_row(found), by_row(plain), rtol=0.005)
    # Each error against its own rows' scatter, which takes out the draws' noise and leaves ArviZ's ddof.
    assert found.se / float(by_row(found).std()) == pytest.approx(
        plain.se / float(by_row(plain).std()), rel=1e-4
    )


def test_a_robust_fit_agrees_with_exact_refits(robust, left_out):
    wanted = logsumexp(stats.norm.logpdf(DIRTY, GRID), 0, left_out)
    np.testing.assert_allclose(by_row(robust.loo(KEY)), wanted, rtol=0.005)


def test_arvizs_own_criteria_fail_on_a_robust_fit_after_netcdf_too(robust, tmp_path):
    data = robust.to_inference_data(KEY, 100)
    data.to_netcdf(tmp_path / "fit.nc", engine="h5netcdf")
    for each in (data, pickle.loads(pickle.dumps(data)), az.from_netcdf(tmp_path / "fit.nc")):
        wanted = stats.norm.logpdf(DIRTY, each["posterior"]["mu"].values[..., None])
        np.testing.assert_allclose(each["log_likelihood"]["y"], wanted, rtol=1e-5)
        assert len(az.summary(each, kind="stats")) == 1
        for criterion in (az.loo, getattr(az, "waic", az.loo), lambda d, **k: az.compare({1: d, 2: d}, **k)):
            assert "Use posterior.loo" in str(first_cause(criterion, each))
            assert "'chain'" in str(first_cause(criterion, each, var_name="y"))


def test_the_robust_score_is_a_beta_loss_in_the_datas_unit(robust, left_out):
    density = np.median(abs(DIRTY - np.median(DIRTY))) * stats.norm.pdf(DIRTY, GRID)
    integral = (density**1.5)[:, ROWS // 2].sum() * 0.002 / np.median(abs(DIRTY - np.median(DIRTY)))
    scores = by_row(robust.loo(KEY, score="robust")).values
    wanted = np.sum(left_out * 2 * density**0.5, 0) - integral / 1.5
    # The loss is defined up to a constant.
    np.testing.assert_allclose(scores - scores.mean(), wanted - wanted.mean(), atol=0.003)


def test_outliers_decide_the_log_score_but_not_the_robust_one(bayes, robust):
    for score, best in (("log", "bayes"), ("robust", "robust")):
        results = {"bayes": bayes.loo(KEY, score=score), "robust": robust.loo(KEY, score=score)}
        assert az.compare(results).index[0] == best
        assert "elpd_loo" in str(results["robust"]) and f"Score: {score}." in repr(results["robust"])


def test_results_under_different_scores_are_not_ranked_together(bayes, robust):
    scored, data = robust.loo(KEY, score="robust"), bayes.to_inference_data(KEY, 4000)
    others = bayes.loo(KEY), bayes.loo(KEY, score=BetaLoss(0.3)), az.loo(data, pointwise=True), data
    for own in (scored, pickle.loads(pickle.dumps(scored))):
        for other in others:
            for results in ({"other": other, "own": own}, {"own": own, "other": other}):
                assert re.search(
                    "(cannot be ranked|incompatible).*robust", str(first_cause(az.compare, results))
                )
    assert len(az.compare({"ours": bayes.loo(KEY), "theirs": az.loo(data, pointwise=True)})) == 2


def test_a_row_with_a_heavy_tail_is_refitted():
    y = np.append(CLEAN[1:], 60.0)
    with pytest.warns(GVIWarning, match="in row last rests on fewer than 10 of the draws"):
        found = fit(location, pd.Series(y, [*map(str, range(ROWS - 1)), "last"])).loo(KEY)
    assert np.flatnonzero(found.refitted).tolist() == [ROWS - 1] and "Pareto k" in found.method
    assert found.warning


@pytest.mark.slow
def test_a_few_rows_among_many_share_a_refit_unless_they_inform_each_other():
    def grouped(group, y):
        means = numpyro.sample("means", dist.Normal(0, 30).expand([3]))
        numpyro.sample("y", dist.Normal(means[group], 1), obs=y)

    group = np.r_[1, 1, 2, 2, np.zeros(5000, int)]
    y = np.r_[0, 3, 10, 7, np.random.default_rng(0).normal(size=5000)]
    found = fit(grouped, group, y).loo(KEY)
    assert found.refitted[:4].all() and "in 2 folds" in found.method
    wanted = stats.norm.logpdf(y[:4], y[[1, 0, 3, 2]] * 900 / 901, np.sqrt(1 + 900 / 901))
    np.testing.assert_allclose(by_row(found)[:4], wanted, atol=0.1)


def test_bad_requests_are_refused(bayes):
    for options, cause in [
        ({"score": "brier"}, 'must be "log", "robust" or a loss'),
        ({"score": KSDLoss()}, "joins rows"),
        ({"folds": 0}, "folds must be a positive integer"),
        ({"var_name": "z"}, r"Pass one of \['y'\]"),
    ]:
        with pytest.raises(GVIError, match=cause):
            bayes.loo(KEY, **options)


@pytest.mark.slow
def test_a_weighted_kl_divides_the_ratios():
    found = fit(location, DIRTY, divergence=3.0 * KL()).loo(KEY)
    np.testing.assert_allclose(by_row(found), normal_scores(DIRTY, lambda y: conjugate(y, 1 / 3)), rtol=0.01)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "why"), [({"divergence": Renyi(0.5)}, "is not KL"), ({"loss": KSDLoss()}, "in pairs")]
)
def test_other_objectives_are_refitted(options, why):
    y = CLEAN[::6]
    found = fit(location, y, **options).loo(KEY)
    wanted = normal_scores(y, lambda rest: estimate(fit(location, rest, **options)))
    np.testing.assert_allclose(by_row(found), wanted, rtol=0.01)
    assert found.refitted.all() and why in found.method


@pytest.mark.slow
@pytest.mark.parametrize("guide", [None, AutoNormal(regression)], ids=["reweighted", "refitted"])
def test_a_robust_regression_agrees_with_refits(guide):
    rng = np.random.default_rng(0)
    x = design(rng.normal(size=50))
    y = x @ [1.0, 2.0] + rng.normal(size=50) + 4 * (np.arange(50) < 3)

    def refitted(row):
        loss = BetaLoss(0.3, 1.5 * (np.arange(50) != row))
        return fit(regression, x, y, guide=guide, loss=loss)

    wanted = []
    for row in range(50):
        draws = refitted(row).sample(KEY, 20_000)
        wanted.append(np.log(stats.norm.pdf(y[row], draws["b"] @ x[row], draws["sigma"]).mean()))
    np.testing.assert_allclose(by_row(refitted(None).loo(KEY, folds=50)), wanted, rtol=0.03)


@pytest.mark.slow
def test_masked_rows_are_left_out_and_sites_are_told_apart():
    def model(y, z):
        mu = numpyro.sample("mu", dist.Normal(0, PRIOR_SD))
        numpyro.sample("y", dist.Normal(mu).mask(y < 5), obs=y)
        numpyro.sample("z", dist.Normal(mu, 1e3), obs=z)

    posterior = fit(model, DIRTY, CLEAN, loss=LogLoss())
    with pytest.raises(GVIError, match=r"Pass one of \['y', 'z'\]"):
        posterior.loo(KEY)
    found = by_row(posterior.loo(KEY, var_name="y"))
    np.testing.assert_allclose(found, normal_scores(DIRTY[:-6], conjugate), rtol=0.005)


@pytest.mark.slow
def test_a_loss_serves_as_a_score(bayes):
    mean, sd = np.transpose([conjugate(np.delete(DIRTY, row)) for row in range(ROWS)])
    gap, spread = DIRTY - mean, np.hypot(1, sd)
    distance = stats.foldnorm.mean(abs(gap) / spread, scale=spread)
    np.testing.assert_allclose(by_row(bayes.loo(KEY, score=CRPSLoss())), np.pi**-0.5 - distance, rtol=0.02)
    scores = by_row(bayes.loo(KEY, score=HyvarinenLoss()))
    assert np.corrcoef(scores, -(gap**2))[0, 1] > 0.9999


@pytest.mark.parametrize("score", ["log", "robust"])
def test_draws_in_blocks_give_the_scores_of_all_at_once(monkeypatch, score):
    posterior = fit(location, CLEAN)
    whole = float(by_row(posterior.loo(KEY, score=score)).sum())
    monkeypatch.setattr("numpyro_gvi.reporting.loo._IN_A_BLOCK", 500 * ROWS)
    assert float(by_row(posterior.loo(KEY, score=score)).sum()) == pytest.approx(whole, rel=2e-3)
