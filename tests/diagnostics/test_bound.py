"""The PAC-Bayes bound: its arithmetic, and that it holds on new data."""

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import stats
from scipy.special import expit

from numpyro_gvi import BetaLoss, GibbsLoss, GVIError, McAllester
from numpyro_gvi.reporting.bound import upper_risk
from tests.diagnostics.cases import CLEAN, PRIOR_SD, ROWS, conjugate, location
from tests.models import KEY, design, eight_schools, fit


def misses(distribution, y):
    return abs(y - distribution.loc) > 1.5


@pytest.fixture(scope="module")
def bayes():
    return fit(location, CLEAN)


@pytest.mark.parametrize(("risk", "budget"), [(0.1, 0.05), (0.5, 0.01), (0.9, 0.3)])
def test_the_binary_kl_is_inverted(risk, budget):
    upper = upper_risk(risk, budget)
    assert upper > risk and stats.entropy([risk, 1 - risk], [upper, 1 - upper]) == pytest.approx(budget)
    assert upper_risk(0.0, budget) == pytest.approx(1 - np.exp(-budget))


def test_the_parts_are_the_closed_forms_and_the_true_risk_is_below(bayes):
    bound, (mean, sd) = bayes.bound(KEY, misses), conjugate(CLEAN)
    kl = np.log(PRIOR_SD / sd) + (sd**2 + mean**2) / 2 / PRIOR_SD**2 - 0.5
    risk = np.mean(stats.norm.sf(CLEAN + 1.5, mean, sd) + stats.norm.cdf(CLEAN - 1.5, mean, sd))
    budget = (kl + np.log(2 * ROWS**0.5 / 0.05)) / ROWS
    assert (bound.kl, bound.empirical_risk) == pytest.approx((kl, risk), rel=0.01)
    assert bound.mcallester == pytest.approx(risk + (budget / 2) ** 0.5, rel=0.01)
    assert upper_risk(risk, budget) < float(bound) < upper_risk(risk, budget) + 0.01
    assert 2 * stats.norm.sf(1.5, scale=np.hypot(1, sd)) < bound.value < bound.mcallester
    quoted = float(str(bound).split("at most ")[1].split(". ")[0])
    assert bound.value <= quoted < bound.value + 1e-3
    assert bayes.bound(KEY, misses, delta=1e-3).value > bound.value


def test_limits_scale_the_bound(bayes):
    scaled = bayes.bound(KEY, lambda d, y: 10.0 * misses(d, y) - 3, limits=(-3, 7))
    assert scaled.value == pytest.approx(10 * bayes.bound(KEY, misses).value - 3, abs=1e-4)


def test_an_unbounded_loss_is_refused(bayes):
    with pytest.raises(GVIError, match="the log-loss at 'y' is unbounded"):
        bayes.bound(KEY)
    with pytest.raises(GVIError, match="BetaLoss at 'y' is unbounded as far as can be seen"):
        bayes.bound(KEY, BetaLoss(0.5))
    # These limits hold for every row under the posterior, but not under the prior.
    with pytest.raises(GVIError, match="must lie between 0 and 5 for all latents"):
        bayes.bound(KEY, lambda d, y: abs(y - d.loc), limits=(0, 5))


def test_bad_numbers_are_refused(bayes):
    with pytest.raises(GVIError, match="must be below 1"):
        bayes.bound(KEY, misses, delta=5)
    with pytest.raises(GVIError, match="upper limit must be above 1"):
        bayes.bound(KEY, misses, limits=(1, 0))


def classifier(x, y):
    b = numpyro.sample("b", dist.Normal(0, 3).expand([3]).to_event(1))
    numpyro.sample("y", dist.Bernoulli(logits=x @ b), obs=y)


def labelled(rng, rows):
    x = design(*rng.normal(size=(2, rows)))
    return x, (rng.random(rows) < expit(x @ [0.3, 3.0, -2.0])).astype(int)


@pytest.mark.slow
def test_the_bound_holds_on_held_out_rows():
    def wrong(distribution, y):
        return (distribution.mean > 0.5) != y

    rng = np.random.default_rng(0)
    x, y = labelled(rng, 20_000)
    found = []
    for key in jax.random.split(KEY, 20):
        posterior = fit(classifier, *labelled(rng, 500), loss=BetaLoss(0.5))
        p = expit(np.asarray(posterior.sample(key, 100)["b"]) @ x.T)
        beta_loss = 2 * (1 - np.where(y, p, 1 - p) ** 0.5) + (p**1.5 + (1 - p) ** 1.5 - 1) / 1.5
        bounds = posterior.bound(key, wrong).value, posterior.bound(key).value
        found.append([bounds, (np.mean((p > 0.5) != y), beta_loss.mean())])
    bounds, risks = np.swapaxes(found, 0, 1)
    print("mean bounds", bounds.mean(0), "mean risks", risks.mean(0))
    assert (risks < bounds).all() and (bounds < 2.5 * risks).all()


@pytest.mark.slow
def test_mcallesters_divergence_minimises_his_bound():
    def error(distribution, y):
        return abs(y - distribution.mean)

    data = labelled(np.random.default_rng(0), 500)
    direct = fit(classifier, *data, loss=GibbsLoss(error), divergence=McAllester(500, 0.05))
    bounds = [each.bound(KEY, error, limits=(0, 1)).mcallester for each in (direct, fit(classifier, *data))]
    assert bounds[0] < bounds[1]


@pytest.mark.slow
def test_a_nested_guide_has_the_kl_of_quadrature():
    def model(y):
        tau = numpyro.sample("tau", dist.HalfNormal())
        effects = numpyro.sample("effects", dist.Normal(0, tau).expand([6]).to_event(1))
        numpyro.sample("y", dist.Bernoulli(logits=effects[np.arange(60) % 6]), obs=y)

    ones = np.array([4, 7, 5, 5, 2, 5])
    posterior = fit(model, (np.arange(10)[:, None] < ones).ravel().astype(int))
    assert "auto_stage" in posterior.params
    # Given tau the groups are independent. The KL is the mean log-likelihood less the log-evidence.
    levels = (np.arange(500) + 0.5) / 500
    effects = np.outer(stats.halfnorm.ppf(levels), stats.norm.ppf(levels))[..., None]
    logs = ones * effects - 10 * np.logaddexp(0, effects)
    of_groups = np.exp(logs).mean(1)
    given_tau = ((np.exp(logs) * logs).mean(1) / of_groups).sum(1)
    kl = np.average(given_tau, weights=of_groups.prod(1)) - np.log(of_groups.prod(1).mean())
    bound = posterior.bound(KEY, lambda law, y: abs(y - law.mean), limits=(0, 1))
    assert bound.kl == pytest.approx(kl, rel=0.1)


@pytest.mark.slow
def test_a_latent_for_each_row_is_refused():
    with pytest.raises(GVIError, match="'theta' shares the plate 'schools'"):
        fit(eight_schools, False).bound(KEY, misses)


@pytest.mark.slow
def test_a_parameter_with_no_prior_is_refused():
    def model(y):
        mu = numpyro.sample("mu", dist.Normal())
        numpyro.sample("y", dist.Normal(mu + numpyro.param("shift", 0.0)), obs=y)

    with pytest.raises(GVIError, match=r"also fits \['shift'\]"):
        fit(model, CLEAN).bound(KEY, misses)


def test_a_prior_that_is_computed_from_the_data_is_refused():
    def model(y):
        numpyro.sample("y", dist.Normal(numpyro.sample("mu", dist.Normal(y.mean(), 0.1))), obs=y)

    with pytest.raises(GVIError, match=r"that of \['mu'\] is computed from the values of 'y'"):
        fit(model, CLEAN).bound(KEY, misses)
