"""Rényi at top-level sites leaves the groups their nested guide. A guide that is too narrow has a note."""

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.infer import Predictive
from scipy import optimize, special

from numpyro_gvi import GVI, KL, PerSite, Posterior, Renyi, TolerantKL
from numpyro_gvi.findings import GuideMisfit
from tests.models import KEY, fit

pytestmark = pytest.mark.slow

ALPHA = 0.5
AT_MU = PerSite({"mu": Renyi(ALPHA)})
TAU = np.linspace(1e-3, 15, 6000)


def model(y, mu_sd=10.0, centred=True):
    tau, mu = numpyro.sample("tau", dist.HalfNormal(5)), numpyro.sample("mu", dist.Normal(0, mu_sd))
    if centred:
        effects = numpyro.sample("effects", dist.Normal(mu, tau).expand([len(y)]))
    else:
        effects = mu + tau * numpyro.sample("z", dist.Normal(0, 1).expand([len(y)]))
    numpyro.sample("y", dist.Normal(effects, 1), obs=y)


def readings(spread, mean=0.0, groups=50):
    return np.random.default_rng(0).normal(mean, np.hypot(1, spread), groups)


def best_moments(y, mu_sd=10.0):
    """Of mu and tau, for the best Normal law of mu with all else exact given it."""
    nodes, weights = np.polynomial.hermite_e.hermegauss(41)
    weights, variance = weights / weights.sum(), 1 + TAU**2

    def log_masses(mean, sd):
        squares = y.var() + (mean + sd * nodes[:, None] - y.mean()) ** 2
        return -len(y) * (np.log(variance) + squares / variance) / 2 - TAU**2 / 50

    def objective(point):
        mean, sd = point[0], np.exp(point[1])
        blend = ALPHA * mu_sd**2 + (1 - ALPHA) * sd**2
        renyi = ALPHA * mean**2 / blend / 2 + np.log(blend) / (1 - ALPHA) / 2 - np.log(sd)
        return renyi - weights @ special.logsumexp(log_masses(mean, sd), 1)

    mean, log_sd = optimize.minimize(objective, [y.mean(), -1], method="Nelder-Mead").x
    masses = weights @ special.softmax(log_masses(mean, np.exp(log_sd)), 1)
    return np.array([mean, masses @ TAU]), np.array([np.exp(log_sd), np.sqrt(np.cov(TAU, aweights=masses))])


def assert_near(posterior, means, sds):
    """By the limits of a guide's check."""
    table = posterior.summary(["mu", "tau"])
    assert np.all(np.abs(table["mean"] - means) < 0.2 * sds)
    assert np.all(np.abs(np.log(table["sd"] / sds)) < np.log(1.2))


@pytest.mark.parametrize("centred", [True, False])
@pytest.mark.parametrize(
    ("y", "mu_sd"), [(readings(0.5), 10.0), (readings(0.5, 3.0), 0.5), (readings(0.2, 3.0, 1000), 0.3)]
)
def test_a_funnel_is_followed_at_any_size(y, mu_sd, centred):
    gvi, wanted = GVI(model, divergence=AT_MU, centred=centred), best_moments(y, mu_sd)
    for key in jax.random.split(KEY, 3):
        posterior = gvi.fit(key, y, np.array(mu_sd), progress_bar=False)
        assert posterior.notes == [] and "is nested" in posterior.provenance["draws"]
        assert_near(posterior, *wanted)


def test_such_a_guide_serves_as_any_other(tmp_path):
    y = readings(0.5)
    posterior = fit(model, y, divergence=PerSite({"tau": KL(), "effects": KL()}, default=Renyi(ALPHA)))
    assert posterior.estimators["mu"] == "Renyi: closed form"
    posterior.save(tmp_path / "fit.gvi")
    assert_near(Posterior.load(tmp_path / "fit.gvi", model), *best_moments(y))
    table = posterior.summary(["mu", "tau"])
    draws = Predictive(posterior.guide, params=posterior.params, num_samples=4000)(KEY, y)
    upper = posterior.guide.quantiles(posterior.params, 0.95)
    for name in table.index:
        assert np.std(draws[name]) == pytest.approx(table.loc[name, "sd"], rel=0.1)
        assert upper[name] == pytest.approx(table.loc[name, "95%"], rel=0.1)
    assert posterior.adversary(KEY).sentences[0] == "No prior conflicts with the data."


def test_a_scale_may_be_in_the_head_too():
    """With vague priors and groups that their own rows determine, any order gives nearly KL's answer."""
    y = readings(6.0)
    posterior = fit(model, y, divergence=PerSite({"mu": Renyi(ALPHA), "tau": Renyi(0.9)}))
    assert posterior.notes == []
    assert_near(posterior, *best_moments(y))


def test_a_joint_renyi_tells_of_a_funnel_and_the_remedy_has_the_right_width():
    y = readings(0.5)
    with pytest.warns(GuideMisfit, match="cannot follow this hierarchy.*interval of .* as wide.*TolerantKL"):
        fit(model, y, divergence=Renyi(ALPHA))
    exact = best_moments(y)[1][1]
    assert fit(model, y, divergence=TolerantKL()).summary().loc["tau", "sd"] == pytest.approx(exact, rel=0.15)
