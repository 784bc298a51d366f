import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import stats

from numpyro_gvi import RBF, GVIError, MMDLoss, Simulator
from numpyro_gvi.tracing.observations import Observation

KEY = jax.random.key(0)
WIDTH = 1.3


def gaussian_score(loc, variance, y):
    """The RBF kernel score of a Normal, by Gaussian convolution."""
    to_data = WIDTH / jnp.sqrt(WIDTH**2 + variance) * jnp.exp(-((y - loc) ** 2) / (2 * (WIDTH**2 + variance)))
    return WIDTH / jnp.sqrt(WIDTH**2 + 2 * variance) - 2 * to_data + 1


def poisson_score(rate, y):
    grid = jnp.arange(40.0)
    mass = jnp.exp(jax.scipy.stats.poisson.logpmf(grid, rate))
    pairs = jnp.exp(-((grid[:, None] - grid) ** 2) / (2 * WIDTH**2))
    return mass @ pairs @ mass - 2 * mass @ pairs[y] + 1


def two_derivatives(fn):
    return lambda *args: jnp.stack([fn(*args), jax.grad(fn)(*args), jax.hessian(fn)(*args)])


def shifted(key, loc):
    return loc + jax.random.normal(key)


def shifted_in_numpy(key, loc):
    # The callback's thread does not see the float width that the test has set.
    loc, noise = loc.astype("float32"), jax.random.normal(key, dtype="float32")
    return jax.pure_callback(np.add, noise, loc, noise, vmap_method="broadcast_all")


@pytest.mark.parametrize(
    ("family", "exact"),
    [
        (lambda t: Simulator(shifted, t), lambda t: gaussian_score(t, 1.0, 3)),
        (lambda t: Simulator(shifted_in_numpy, t, jitter=0.5), lambda t: gaussian_score(t, 1.25, 3)),
        pytest.param(
            lambda t: dist.Normal(0, t), lambda t: gaussian_score(0, t**2, 3), marks=pytest.mark.slow
        ),
        pytest.param(dist.Poisson, lambda t: poisson_score(t, 3), marks=pytest.mark.slow),
    ],
    ids=["pathwise", "jitter", "scale", "score"],
)
def test_value_and_two_derivatives_are_unbiased(family, exact, precision):
    def loss(theta, key):
        return MMDLoss(RBF(WIDTH), num_simulations=4).pointwise(Observation.of("y", family(theta), 3), key)

    found = jax.jit(jax.vmap(two_derivatives(loss), (None, 0)))(1.5, jax.random.split(KEY, 20_000))
    expected = jax.jit(two_derivatives(exact))(1.5)
    np.testing.assert_array_less(abs(found.mean(0) - expected), 4 * stats.sem(found))


def test_a_far_row_is_reported_as_ignored():
    y = np.append(stats.norm.ppf((np.arange(200) + 0.5) / 200), 30.0)
    site = Observation.of("y", dist.Normal(), y)
    weights = np.exp(jax.jit(lambda: MMDLoss(RBF(WIDTH)).evaluate(site, KEY).log_relative_weights)())
    assert weights[-1] < 1e-6
    assert abs(weights[:-1].mean() - 1) < 4 * stats.sem(weights[:-1])


def test_a_kernel_class_is_refused():
    with pytest.raises(GVIError, match="instance"):
        MMDLoss(RBF)
