"""Each loss that needs no normalised density, from a model to a posterior."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import stats

from numpyro_gvi import (
    GVI,
    ABCLoss,
    CRPSLoss,
    GibbsLoss,
    HyvarinenLoss,
    KSDLoss,
    MMDLoss,
    Simulator,
    Taper,
    Unnormalized,
)
from numpyro_gvi.contrib import ksd_bayes

KEY = jax.random.key(0)
slow = pytest.mark.slow


def fit(model, loss, *args):
    posterior = GVI(model, loss=loss).fit(KEY, *args, progress_bar=False)
    assert posterior.status == "converged"
    return posterior, {name: np.asarray(x) for name, x in posterior.sample(KEY, 4000).items()}


def assert_matches_grid(draws, log_density):
    """Compare a posterior on a plane with quadrature. A Gaussian guide is allowed a quarter of an sd."""
    axes = [np.linspace(x.mean() - 8 * x.std(), x.mean() + 8 * x.std(), 81) for x in draws.T]
    grid = np.stack(np.meshgrid(*axes), -1).reshape(-1, 2)
    logs = np.array([log_density(point) for point in grid])
    mass = np.exp(logs - logs.max())
    mean, sd = np.average(grid, 0, mass), np.sqrt(np.diag(np.cov(grid.T, aweights=mass, ddof=0)))
    np.testing.assert_array_less(abs(draws.mean(0) - mean), sd / 4)
    np.testing.assert_array_less(abs(draws.std(0) - sd), sd / 4)


@slow
def test_quantile_regression_matches_its_gibbs_posterior():
    rng = np.random.default_rng(0)
    design = np.column_stack([np.ones(500), rng.uniform(0, 2, 500)])
    y = design[:, 1] + design.sum(1) * rng.normal(size=500)

    def model(design, y):
        line = numpyro.sample("line", dist.Normal(0, 10).expand([2]).to_event(1))
        numpyro.sample("y", dist.Normal(design @ line), obs=y)

    def pinball(error):
        return (abs(error) + 0.8 * error) / 2

    draws = fit(model, GibbsLoss(lambda d, y: pinball(y - d.loc)), design, y)[1]["line"]
    assert_matches_grid(draws, lambda line: -pinball(y - design @ line).sum() - line @ line / 200)
    assert np.mean(y < design @ draws.mean(0)) == pytest.approx(0.9, abs=np.sqrt(0.09 / 500))


@slow
def test_a_hinge_classifier_matches_its_gibbs_posterior():
    rng = np.random.default_rng(0)
    features = rng.normal(size=(300, 2))
    label = (features @ [2.0, -1.0] + rng.normal(size=300) > 0).astype(int)

    def model(features, label):
        normal = numpyro.sample("normal", dist.Normal(0, 3).expand([2]).to_event(1))
        numpyro.sample("label", dist.Bernoulli(logits=features @ normal), obs=label)

    hinge = GibbsLoss(lambda d, label: jax.nn.relu(1 - (2 * label - 1) * d.logits))
    draws = fit(model, hinge, features, label)[1]["normal"]
    signed = features * (2 * label - 1)[:, None]
    assert_matches_grid(
        draws, lambda normal: -np.maximum(1 - signed @ normal, 0).sum() - normal @ normal / 18
    )


def simulator(loc, scale):
    return Simulator(lambda key, loc, scale: loc + scale * jax.random.normal(key), loc, scale)


def unnormalized(loc, scale):
    return Unnormalized(lambda x: -(((x - loc) / scale) ** 2) / 2)


def location_and_scale(family):
    def model(y):
        loc = numpyro.sample("loc", dist.Normal(0, 10))
        log_scale = numpyro.sample("log_scale", dist.Normal(0, 1))
        with numpyro.plate("rows", len(y)):
            numpyro.sample("y", family(loc, jnp.exp(log_scale)), obs=y)

    return model


def normal_quantiles(count, loc=0.0, scale=1.0):
    """A sample with no sampling error, so that a consistent loss has its minimum at the truth."""
    return stats.norm.ppf((np.arange(count) + 0.5) / count, loc, scale)


@pytest.mark.parametrize(
    ("loss", "family", "error_variance", "route"),
    [
        (HyvarinenLoss(), unnormalized, 0, "exact score"),
        pytest.param(KSDLoss(taper=Taper(3.0, 2.0)), unnormalized, 0, "all pairs", marks=slow),
        pytest.param(CRPSLoss(), dist.Normal, 0, "closed form", marks=slow),
        pytest.param(CRPSLoss(), simulator, 0, "reparameterised", marks=slow),
        pytest.param(MMDLoss(), simulator, 0, "reparameterised", marks=slow),
        pytest.param(ABCLoss(0.5), simulator, 0.25, "upper bound", marks=slow),
        pytest.param(ABCLoss(0.5, "indicator"), simulator, 0.092, "softened edge", marks=slow),
    ],
    ids=["hyvarinen", "ksd", "crps", "crps-simulated", "mmd", "abc", "abc-indicator"],
)
def test_a_fit_recovers_location_and_scale(loss, family, error_variance, route):
    y = normal_quantiles(300, 3.0, np.sqrt(0.64 + error_variance))
    posterior, draws = fit(location_and_scale(family), loss, y)
    assert route in posterior.estimators["y"]
    for name, truth in [("loc", 3.0), ("log_scale", np.log(0.8))]:
        assert abs(draws[name].mean() - truth) < draws[name].std() < 0.3


@slow
def test_mmd_ignores_outliers_and_says_so():
    y = np.append(normal_quantiles(180, 3.0), np.full(20, 100.0))
    posterior, draws = fit(location_and_scale(simulator), MMDLoss(), y)
    assert abs(draws["loc"].mean() - 3) < draws["loc"].std() < 0.3
    weights = np.asarray(posterior.observation_weights()["y"])
    assert weights[180:].max() < 0.05 and np.median(weights[:180]) > 0.5


def whole_days(key, log_wait):
    return jnp.floor(jax.random.exponential(key) * jnp.exp(log_wait))


@slow
@pytest.mark.parametrize(
    ("family", "source", "route"),
    [
        (lambda x: dist.Poisson(jnp.exp(x)), stats.poisson(4), "density"),
        (lambda x: Simulator(whole_days, x, jitter=0.1), stats.expon(scale=4), "jitter"),
    ],
    ids=["density", "jitter"],
)
def test_a_simulator_with_no_gradient_is_fitted(family, source, route):
    def model(y):
        numpyro.sample("y", family(numpyro.sample("log_mean", dist.Normal(0, 2))), obs=y)

    posterior, draws = fit(model, CRPSLoss(), source.ppf((np.arange(200) + 0.5) / 200).astype(int))
    assert f"score function of the {route}" in posterior.estimators["y"]
    assert abs(draws["log_mean"].mean() - np.log(4)) < draws["log_mean"].std() < 0.1


@slow
@pytest.mark.parametrize("batch_size", [None, 20])
def test_a_ksd_fit_equals_the_closed_form(batch_size):
    y = np.append(normal_quantiles(90, 1.0), normal_quantiles(10, 10.0))
    exact = ksd_bayes(y, lambda x: x, dist.Normal(), log_base=lambda x: -(x**2) / 2, taper=Taper())

    def model(y):
        theta = numpyro.sample("theta", dist.Normal())
        with numpyro.plate("rows", len(y), subsample_size=batch_size):
            numpyro.sample("y", unnormalized(theta, 1.0), obs=numpyro.subsample(y, 0))

    draws, sd = fit(model, exact.loss, y)[1]["theta"], np.sqrt(exact.covariance.item())
    assert draws.mean() == pytest.approx(exact.mean.item(), abs=sd / 4)
    assert draws.std() == pytest.approx(sd, rel=0.1)
