"""The search for a wrong prior, in the adversary's report and in a fit's note."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import integrate, stats
from tqdm import tqdm

from numpyro_gvi import GVI, BetaLoss, Renyi
from numpyro_gvi.adversary.inquiry import Inquiry
from numpyro_gvi.findings import PriorConflict
from numpyro_gvi.reporting import of_priors
from tests.models import KEY, fit, normal_mean, quiet_fit
from tests.priors.hierarchies import floats, one_way, quantiles, weights

slow = pytest.mark.slow
QUIET = "No prior conflicts with the data."
X = np.random.default_rng(0).normal(size=(40, 5))


def estimates(text, label):
    """Without the prior, and with it."""
    return [
        float(own)
        for own in re.search(rf"{re.escape(label)} is (\S+), not (\S+?)[;.](?:\s|$)", text).groups()
    ]


def codes(posterior):
    return [note.code for note in posterior.notes]


@pytest.mark.parametrize("centred", [True, pytest.param(False, marks=slow)])
def test_an_intercept_that_a_scale_excuses_is_named_with_both_estimates(centred):
    y, tau = weights(), stats.halfnorm(0, 200).logpdf
    with pytest.warns(PriorConflict, match="contradict the prior of mu,"):
        posterior = fit(one_way, y, *floats(10, 200), centred)
    report = posterior.adversary(KEY)
    held, freed = quantiles(y, stats.norm(0, 10).logpdf, tau), quantiles(y, np.zeros_like, tau)
    assert report.sentences[0].startswith("mu lies") and report.sentences[0].endswith("Check that prior.")
    for text in (report.sentences[1], posterior.notes[0]):
        for name in ("mu", "tau"):
            for found, (low, median, high) in zip(
                estimates(text, name), (freed[name], held[name]), strict=True
            ):
                assert found == pytest.approx(median, abs=0.25 * (high - low) / 3.29)
    sd = (freed["mu"][2] - freed["mu"][0]) / 3.29
    assert report.drag["mu"] == pytest.approx((freed["mu"][1] - held["mu"][1]) / sd, rel=0.15)
    assert (
        report.prior_z["mu"] == pytest.approx(freed["mu"][1] / 10, abs=0.1) and abs(report.prior_z["tau"]) < 1
    )


def test_sound_priors_are_left_alone():
    for seed in range(3):
        posterior = fit(one_way, weights(seed), *floats(200, 20), True, key=jax.random.key(seed))
        assert posterior.notes == [] and posterior.adversary(KEY).sentences[0] == QUIET


@pytest.mark.parametrize(
    ("mu_sd", "tau_scale", "guilty"), [(200, 0.1, {"tau"}), (200, 1, {"tau"}), (10, 0.5, {"mu", "tau"})]
)
def test_a_scale_that_is_too_tight_alone_or_beside_a_wrong_intercept(mu_sd, tau_scale, guilty):
    posterior = quiet_fit(one_way, weights(), *floats(mu_sd, tau_scale), True)
    said = posterior.adversary(KEY).sentences
    assert {own.split()[0] for own in said if "Check that prior" in own} == guilty
    low, _, high = quantiles(weights(), np.zeros_like, np.zeros_like)["tau"]
    assert low < estimates(" ".join(said), "tau")[0] < high and "PriorConflict" in codes(posterior)


def coefficients(x, y):
    b = numpyro.sample("b", dist.Normal(0, 1).expand([5]).to_event(1))
    numpyro.sample("y", dist.Normal(x @ b, numpyro.sample("sigma", dist.HalfCauchy(2))), obs=y)


def responses(seed, *b):
    return np.random.default_rng(seed).normal(X @ np.array(b), 1)


@pytest.mark.parametrize("loss", [None, pytest.param(BetaLoss(0.3), marks=slow)], ids=str)
def test_one_wrong_element_of_a_vector(loss):
    y = responses(1, 0.5, -1, 60, 0, 1)
    wanted = np.linalg.lstsq(X[3:], y[3:])[0][2] if loss else np.linalg.lstsq(X, y)[0][2]
    y[:3] += 900 * (loss is not None)
    posterior = quiet_fit(coefficients, X, y, loss=loss)
    said = posterior.adversary(KEY).sentences
    assert [own.split()[0] for own in said if "prior sd" in own] == ["b[2]"]
    assert estimates(said[1], "b[2]")[0] == pytest.approx(wanted, abs=0.1) and "PriorConflict" in codes(
        posterior
    )


@slow
def test_a_prior_that_makes_a_robust_loss_drop_a_cell_of_rows():
    x = np.column_stack([X[:, :4], np.arange(40) < 12])
    y = np.random.default_rng(0).normal(x @ np.array([1, -1, 0, 0.5, 30]), 1)
    posterior = quiet_fit(coefficients, x, y, loss=BetaLoss(0.5, weight=1.0))
    assert posterior.summary().loc["b[4]", "mean"] < 5
    said = posterior.adversary(KEY).sentences
    assert said[0].startswith("b[4] lies") and estimates(said[1], "b[4]")[0] == pytest.approx(30, abs=1.5)


@pytest.mark.parametrize("mean", [1.0, 3.0, 5.0, 12.0])
def test_the_bayes_factor_and_the_drag_are_those_of_quadrature(mean):
    posterior = quiet_fit(normal_mean, mean + np.array([-1.0, 0, 0, 1]))
    inquiry = Inquiry(posterior._live.result)
    freed = inquiry._account(np.array([True]), inquiry.fit)
    wide = integrate.quad(
        lambda mu: stats.norm.pdf(mean, mu, 0.5) * stats.cauchy.pdf(mu, 0, 30), mean - 5, mean + 5
    )[0]
    wanted = np.log(wide) - stats.norm.logpdf(mean, 0, np.sqrt(1.25))
    assert inquiry._gain(freed, inquiry.first, 0) == pytest.approx(wanted, abs=0.01)
    # That takes the law without the prior for Normal, which is true only so far into its tail.
    if mean <= 5:
        evidence = inquiry.beliefs.evidence("mu", freed.basin.mean, freed.basin.sd)
        assert evidence[0] == pytest.approx(wanted, abs=0.1)
    report = posterior.adversary(KEY)
    assert report.drag["mu"] == pytest.approx(mean / 5 / 0.5, abs=0.02)
    assert (report.sentences[0] == QUIET) == (wanted < np.log(10))
    assert codes(posterior) == ["PriorConflict"] * (mean > 5)


def test_a_fit_that_follows_its_data_has_no_note():
    posterior = fit(normal_mean, np.linspace(7, 9, 400))
    assert "mostly follows the data" in posterior.adversary(KEY).sentences[0] and posterior.notes == []


def test_flat_priors_and_those_that_the_data_cannot_inform_are_never_blamed():
    def model(y):
        mu = numpyro.sample("mu", dist.ImproperUniform(dist.constraints.real, (), ()))
        numpyro.sample("idle", dist.Normal(50, 0.01).expand([2]))
        numpyro.sample("idle_scale", dist.LogNormal(-9, 0.05))
        numpyro.sample("idle_shares", dist.Dirichlet(jnp.array([90.0, 10, 30])))
        numpyro.sample("y", dist.Normal(mu, 1), obs=y)

    posterior = fit(model, np.linspace(999, 1001, 10))
    report = posterior.adversary(KEY)
    assert posterior.notes == [] and report.sentences[0] == QUIET
    assert all(np.abs(own).max() < 0.1 for own in report.drag.values())


def test_two_priors_that_could_each_be_the_wrong_one_are_both_named():
    def model(y):
        a, b = (numpyro.sample(name, dist.Normal(0, 1)) for name in "ab")
        numpyro.sample("y", dist.Normal(a + b, 1), obs=y)

    said = quiet_fit(model, np.linspace(39, 41, 4)).adversary(KEY).sentences
    assert (
        f"A wrong prior on {'b' if said[0][0] == 'a' else 'a'} would explain the data about as well." in said
    )


@slow
def test_a_prior_with_no_twin_is_not_cleared():
    def model(y):
        precision = numpyro.sample("precision", dist.Wishart(4.0, jnp.eye(2)))
        numpyro.sample("y", dist.MultivariateNormal(precision_matrix=precision), obs=y)

    said = quiet_fit(model, X[:, :2]).adversary(KEY).sentences[0]
    assert "without the prior of precision" in said and "No prior conflicts" not in said


@slow
def test_under_renyi_the_drag_is_from_that_fits_own_mean():
    posterior = fit(normal_mean, np.linspace(9, 11, 10), divergence=Renyi(0.5))
    wanted = (10 - posterior.summary().loc["mu", "mean"]) * np.sqrt(10)
    assert posterior.adversary(KEY).drag["mu"] == pytest.approx(wanted, abs=0.05)


@slow
def test_thousands_of_latents():
    random, group = np.random.default_rng(0), np.repeat(np.arange(3000), 3)

    def model(y):
        mu, tau = numpyro.sample("mu", dist.Normal(0, 1)), numpyro.sample("tau", dist.HalfCauchy(20))
        effects = numpyro.sample("effects", dist.Normal(mu, tau).expand([3000]))
        numpyro.sample("y", dist.Normal(effects[group], numpyro.sample("sigma", dist.HalfNormal(20))), obs=y)

    y = random.normal(random.normal(240, 14, 3000)[group], 6)
    said = quiet_fit(model, y).adversary(KEY).sentences
    assert said[0].startswith("mu lies") and estimates(" ".join(said), "mu")[0] == pytest.approx(
        y.mean(), abs=0.1
    )


@pytest.mark.slow
def test_the_screen_follows_a_curved_valley_to_its_end():
    """A memory of nearly 1 excuses the level's prior. With that let go, the first refit is wide, and near."""

    def series(y, centre):
        a, memory = numpyro.sample("a", dist.Normal(centre, 10)), numpyro.sample("memory", dist.Beta(2, 3))
        sd = numpyro.sample("sigma", dist.LogNormal(0, 1)) * jnp.sqrt(1 - memory**2 * (np.arange(len(y)) > 0))
        numpyro.sample("y", dist.Normal(a + memory * jnp.append(0, y[:-1] - a), sd), obs=y)

    y = np.random.default_rng(0).normal(-25, 0.3, 60)
    for centre in np.linspace(100, 400, 7):
        with pytest.warns(PriorConflict, match=r"prior of a, .* a is -2[45]"):
            fit(series, y, np.array(centre))


def test_the_search_has_a_progress_bar_if_the_fit_had(monkeypatch, capsys):
    monkeypatch.setattr(of_priors, "tqdm", lambda **options: tqdm(**options | {"delay": 0}))
    for is_shown in (True, False):
        GVI(normal_mean).fit(KEY, np.linspace(0, 1, 10), progress_bar=is_shown).adversary(KEY)
        assert ("Letting priors go" in capsys.readouterr().err) is is_shown
