import arviz as az
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpyro.diagnostics import effective_sample_size
from numpyro.infer import MCMC, NUTS
from scipy import stats

from numpyro_gvi import IMQ, GVIError, Taper, Unnormalized
from numpyro_gvi.contrib import ksd_bayes
from numpyro_gvi.tracing.observations import Observation

KEY = jax.random.key(0)


def fit_location(data, **options):
    return ksd_bayes(data, lambda x: x, dist.Normal(0.5, 2.0), log_base=lambda x: -(x**2) / 2, **options)


def location_by_hand(x):
    """Hessian, slope at 0 and calibration ratio for N(θ, 1), with the IMQ kernel and no taper."""
    kernel = (1 + (x[:, None] - x) ** 2) ** -0.5
    hessian, slope = 2 * kernel.sum() / len(x), -2 * np.sum(kernel * x) / len(x)
    gradients = np.mean(kernel * (-2 * slope / hessian - x[:, None] - x), 1)
    return hessian, slope, hessian / len(x) / np.mean(gradients**2)


@pytest.mark.parametrize(
    ("weight", "spread"),
    [("calibrated", 3.0), ("sandwich", 1.0), pytest.param("calibrated", 0.5, marks=pytest.mark.slow)],
)
def test_gaussian_location_matches_a_derivation_by_hand(weight, spread):
    x = np.random.default_rng(0).normal(1, spread, 60)
    hessian, slope, ratio = location_by_hand(x)
    assert (ratio < 1) == (spread > 1)
    expected = min(1, ratio) if weight == "calibrated" else ratio / 4
    posterior = fit_location(pd.Series(x), kernel=IMQ(), weight=weight)
    precision = 1 / 4 + expected * hessian
    assert posterior.weight == pytest.approx(expected, rel=1e-9)
    assert posterior.covariance.item() == pytest.approx(1 / precision, rel=1e-9)
    assert posterior.mean.item() == pytest.approx((0.5 / 4 - expected * slope) / precision, rel=1e-9)


def statistic(x):
    return jnp.array([x[0], x[1], -x[0] * x[1], -(x @ x) / 2])


@pytest.fixture(scope="module")
def correlated():
    data = np.random.default_rng(0).multivariate_normal([1, -1], [[1, 0.5], [0.5, 1]], 60)
    prior = dist.MultivariateNormal(np.array([0.5, 0, 0, 1.0]), np.eye(4) + 0.3)
    return data, prior, ksd_bayes(data, statistic, prior, taper=Taper([1, -1], 2.0))


def test_arviz_reads_the_draws(correlated):
    posterior = correlated[2]
    idata = posterior.to_inference_data(KEY, 4000, names="abcd")
    summary = az.summary(idata, kind="stats", round_to=6)
    assert list(summary.index) == [f"theta[{name}]" for name in "abcd"]
    sds = np.sqrt(np.diag(posterior.covariance))
    np.testing.assert_array_less(abs(summary["mean"].astype(float) - posterior.mean), 4 * sds / np.sqrt(4000))
    np.testing.assert_allclose(summary["sd"].astype(float), sds, rtol=4 / np.sqrt(8000))
    assert idata.posterior.attrs["loss_weight"] == posterior.weight


@pytest.mark.slow
def test_the_closed_form_equals_nuts_on_the_same_loss(correlated):
    data, prior, posterior = correlated

    def model():
        theta = numpyro.sample("theta", prior)
        site = Observation.of("x", Unnormalized(lambda x: theta @ statistic(x), event_shape=(2,)), data)
        numpyro.factor("loss", -posterior.loss.evaluate(site, KEY).values.sum())

    mcmc = MCMC(NUTS(model, dense_mass=True), num_warmup=500, num_samples=4000, progress_bar=False)
    mcmc.run(KEY)
    draws = np.asarray(mcmc.get_samples()["theta"])
    white = np.linalg.solve(np.linalg.cholesky(posterior.covariance), (draws - posterior.mean).T).T
    rows, columns = np.triu_indices(4)
    moments = np.hstack([white, white[:, rows] * white[:, columns] - (rows == columns)])
    errors = moments.std(0) / np.sqrt(effective_sample_size(moments[None]))
    np.testing.assert_array_less(abs(moments.mean(0)), 4 * errors)


@pytest.mark.slow
def test_the_taper_resists_outliers():
    rng = np.random.default_rng(0)
    x = np.append(rng.normal(1, 1, 80), rng.normal(10, 1, 20))
    robust, plain = (fit_location(x, taper=taper).mean.item() for taper in (Taper(), None))
    assert abs(robust - 1) < 4 / np.sqrt(80) < abs(plain - 1)


@pytest.mark.slow
def test_positive_data_gives_the_true_rate():
    x = np.random.default_rng(0).exponential(1 / 3, 2000)
    posterior = ksd_bayes(
        x, lambda x: -x, dist.Normal(0, 10), support=dist.constraints.positive, weight="sandwich"
    )
    assert abs(posterior.mean.item() - 3) < 4 * np.sqrt(posterior.covariance.item()) < 0.5


@pytest.mark.slow
def test_coverage_of_each_weight():
    # The derivation by hand stands in for the function, which the first test shows it to equal.
    covered = []
    for x in np.random.default_rng(0).normal(1, 1, (2000, 200)):
        hessian, slope, ratio = location_by_hand(x)
        sds = (np.array([min(1, ratio), ratio / 4]) * hessian) ** -0.5
        covered.append(abs(-slope / hessian - 1) < stats.norm.ppf(0.95) * sds)
    calibrated, sandwich = np.mean(covered, 0)
    print(f"90% intervals cover: calibrated {calibrated:.1%}, sandwich {sandwich:.1%}")
    margin = 4 * np.sqrt(0.09 / 2000)
    assert calibrated < 0.9 - margin < sandwich < 0.9 + margin


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"data": [1.0, np.nan, 2.0]}, "index 1"),
        ({"data": [1.0]}, "shape"),
        ({"data": ["a", "b"]}, "numbers"),
        ({"data": [2.0, 2.0]}, "to vary"),
        ({"support": dist.constraints.positive}, "outside the support"),
        ({"prior": dist.Laplace()}, "Normal or MultivariateNormal"),
        ({"prior": dist.Normal(np.zeros(3))}, "1 entries"),
        ({"weight": "auto"}, "calibrated"),
        ({"weight": -1}, "above 0"),
    ],
)
def test_bad_input_is_refused(changes, message):
    with pytest.raises(GVIError, match=message):
        ksd_bayes(**{"data": [-1.0, 0.5, 2.0], "statistic": lambda x: x, "prior": dist.Normal(), **changes})


def test_a_far_row_does_not_round_the_others_away():
    """Its slopes in the two parameters nearly agree, and are 1e10 times the others'."""
    data = np.append(np.random.default_rng(0).normal(size=30), 23.0)

    def fit(statistic, prior):
        return ksd_bayes(data, statistic, prior, log_base=lambda x: -(x**2) / 2, kernel=IMQ(1.0), weight=1.0)

    mixed = fit(lambda x: jnp.array([jnp.exp(x) + x, jnp.exp(x) - x]), dist.Normal(0, 1))
    apart = fit(lambda x: 2**0.5 * jnp.array([jnp.exp(x), x]), dist.Normal(0, 1))
    rotation = np.array([[1, 1], [1, -1]]) / 2**0.5
    np.testing.assert_allclose(mixed.mean, rotation @ apart.mean, rtol=1e-5)
    np.testing.assert_allclose(mixed.covariance, rotation @ apart.covariance @ rotation, rtol=1e-5)
    draws = mixed.sample(jax.random.key(0), 4000)["theta"]
    np.testing.assert_allclose(np.cov(draws.T), mixed.covariance, rtol=0.1)
