import jax
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import integrate, stats

from numpyro_gvi import CRPSLoss, GVIError
from numpyro_gvi.tracing.observations import Observation

KEY = jax.random.key(0)


def crps(frozen, y):
    """The definition: the integral of the squared gap between the CDF and a step at y."""
    if isinstance(frozen.dist, stats.rv_discrete):
        grid = np.arange(200)
        return np.sum((frozen.cdf(grid) - (grid >= y)) ** 2)
    below = integrate.quad(lambda t: frozen.cdf(t) ** 2, frozen.support()[0], y, epsabs=1e-11)[0]
    return below + integrate.quad(lambda t: frozen.sf(t) ** 2, y, np.inf, epsabs=1e-11)[0]


def with_gradient(fn, theta, step=1e-4):
    slopes = [(fn(theta + step * e) - fn(theta - step * e)) / (2 * step) for e in np.eye(len(theta))]
    return np.array([fn(theta), *slopes])


def estimates(family, theta, y, count):
    """Independent estimates of the loss and its gradient, one in each row."""

    def loss(theta, key):
        return CRPSLoss().pointwise(Observation.of("y", family(*theta), y), key)

    keys = jax.random.split(KEY, count)
    return np.column_stack(jax.jit(jax.vmap(jax.value_and_grad(loss), (None, 0)))(theta, keys))


@pytest.mark.parametrize(
    ("family", "frozen", "y"),
    [
        (dist.Normal, stats.norm, 1.7),
        (dist.Laplace, stats.laplace, -0.4),
        (dist.Logistic, stats.logistic, 1.7),
        (lambda a, b: dist.Bernoulli(a / b), lambda a, b: stats.bernoulli(a / b), 1),
    ],
)
def test_closed_forms_match_quadrature(family, frozen, y, precision):
    theta = np.array([0.3, 1.4])
    expected = with_gradient(lambda t: crps(frozen(*t), y), theta)
    np.testing.assert_allclose(estimates(family, theta, y, 1)[0], expected, atol=1e-5)


def test_a_gross_outlier_pulls_with_a_bounded_force():
    found = estimates(dist.Normal, np.array([0.0, 1.0]), 1e30, 1)[0]
    np.testing.assert_allclose(found, [1e30, -1, -(np.pi**-0.5)], rtol=1e-5)


@pytest.mark.parametrize(
    ("family", "frozen", "y", "route"),
    [
        (dist.LogNormal, lambda a, b: stats.lognorm(b, scale=np.exp(a)), 2.0, "reparameterised"),
        (lambda a, b: dist.Poisson(a * b), lambda a, b: stats.poisson(a * b), 4, "score function"),
        pytest.param(dist.Cauchy, stats.cauchy, 2.0, "reparameterised", marks=pytest.mark.slow),
        pytest.param(
            dist.Gamma,
            lambda a, b: stats.gamma(a, scale=1 / b),
            2.0,
            "reparameterised",
            marks=pytest.mark.slow,
        ),
    ],
)
@pytest.mark.slow
def test_simulation_is_unbiased_in_value_and_gradient(family, frozen, y, route, precision):
    theta = np.array([1.5, 1.2])
    found = estimates(family, theta, y, 4000)
    expected = with_gradient(lambda t: crps(frozen(*t), y), theta)
    np.testing.assert_array_less(abs(found.mean(0) - expected), 4 * stats.sem(found))
    names = []
    jax.eval_shape(lambda t: names.append(CRPSLoss().estimator(Observation.of("y", family(*t), y))), theta)
    assert route in names[0]


def test_energy_score_matches_the_rice_distribution():
    y, theta = np.array([1.0, -0.5]), np.array([0.2, 0.8])

    def exact(theta):
        loc, scale = theta
        to_data = stats.rice(np.linalg.norm(y - loc) / scale, scale=scale).mean()
        return to_data - stats.rayleigh(scale=np.sqrt(2) * scale).mean() / 2

    found = estimates(lambda loc, scale: dist.Normal(loc, scale).expand([2]).to_event(1), theta, y, 4000)
    np.testing.assert_array_less(abs(found.mean(0) - with_gradient(exact, theta)), 4 * stats.sem(found))


@pytest.mark.parametrize("count", [2, 5, 8.0, True, None])
def test_bad_counts_are_refused(count):
    with pytest.raises(GVIError, match="num_simulations"):
        CRPSLoss(num_simulations=count)
