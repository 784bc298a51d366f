"""The rewritten densities, against SciPy and against their limits."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import optimize, special, stats

from numpyro_gvi import GVI
from numpyro_gvi.losses.integrals import log_power_integral
from numpyro_gvi.tracing.observations import Observation
from tests.models import KEY

COUNTS, REALS = np.arange(11), np.linspace(-4, 4, 9)
SHARES, TRIL = np.array([0.2, 0.3, 0.5]), np.array([[1.0, 0.0], [0.5, 2.0]])
PAIRS, SPLITS = np.stack([REALS, REALS**2 / 4], 1), np.array([[0, 0, 6], [1, 2, 3], [4, 2, 0]])

# A likelihood and SciPy's log-density, both of a concentration; the data; and the limit's log-density.
CASES = {
    "negative binomial": (
        lambda c: dist.NegativeBinomial2(3.0, c),
        lambda c: stats.nbinom.logpmf(COUNTS, c, c / (c + 3)),
        COUNTS,
        stats.poisson.logpmf(COUNTS, 3),
    ),
    "by logits": (
        lambda c: dist.NegativeBinomialLogits(c, jnp.log(3 / c)),
        lambda c: stats.nbinom.logpmf(COUNTS, c, c / (c + 3)),
        COUNTS,
        stats.poisson.logpmf(COUNTS, 3),
    ),
    "zero-inflated": (
        lambda c: dist.ZeroInflatedNegativeBinomial2(3.0, c, gate=0.2).expand([11]),
        lambda c: np.log(0.8 * stats.nbinom.pmf(COUNTS, c, c / (c + 3)) + 0.2 * (COUNTS == 0)),
        COUNTS,
        np.log(0.8 * stats.poisson.pmf(COUNTS, 3) + 0.2 * (COUNTS == 0)),
    ),
    "beta-binomial": (
        lambda c: dist.BetaBinomial(0.3 * c, 0.7 * c, 10),
        lambda c: stats.betabinom.logpmf(COUNTS, 10, 0.3 * c, 0.7 * c),
        COUNTS,
        stats.binom.logpmf(COUNTS, 10, 0.3),
    ),
    "Dirichlet-multinomial": (
        lambda c: dist.DirichletMultinomial(c * SHARES, 6),
        lambda c: stats.dirichlet_multinomial.logpmf(SPLITS, c * SHARES, 6),
        SPLITS,
        stats.multinomial.logpmf(SPLITS, 6, SHARES),
    ),
    "Student": (
        lambda c: dist.StudentT(c, 1.0, 2.0),
        lambda c: stats.t.logpdf(REALS, c, 1, 2),
        REALS,
        stats.norm.logpdf(REALS, 1, 2),
    ),
    "multivariate Student": (
        lambda c: dist.MultivariateStudentT(c, jnp.ones(2), jnp.asarray(TRIL)),
        lambda c: stats.multivariate_t.logpdf(PAIRS, np.ones(2), TRIL @ TRIL.T, c),
        PAIRS,
        stats.multivariate_normal.logpdf(PAIRS, np.ones(2), TRIL @ TRIL.T),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_values_and_slopes_from_a_small_concentration_to_the_limit(name, precision):
    likelihood, exact, values, limit = CASES[name]

    @jax.jit
    def with_slope(log_c):
        return jax.jvp(
            lambda u: Observation.of("y", likelihood(jnp.exp(u)), values).log_prob(), [log_c], [1.0]
        )

    tolerance = 5e-5 if precision == "float32" else 1e-7
    for c in (1e-7, 0.01, 1.0, 4.0, 300.0):
        value, slope = with_slope(np.log(c).item())
        np.testing.assert_allclose(value, exact(c), atol=tolerance)
        np.testing.assert_allclose(
            slope, (exact(c * np.exp(1e-4)) - exact(c / np.exp(1e-4))) / 2e-4, atol=tolerance
        )
    for log_c in (17.0, 30.0):
        value, slope = with_slope(log_c)
        np.testing.assert_allclose(value, limit, atol=1e-4)
        np.testing.assert_allclose(slope, 0, atol=1e-4)


def test_a_gamma_from_a_small_shape_to_a_vast_one(precision):
    @jax.jit
    def found(shape, values):
        return jax.jvp(
            lambda k: Observation.of("y", dist.Gamma(k, k / 3), values).log_prob(), [shape], [shape]
        )

    for shape in (0.05, 1.0, 30.0, 2.0**24):
        values = np.float32(stats.gamma.ppf([0.02, 0.5, 0.99], shape, scale=3 / shape)).astype(float)
        value, slope = found(shape, values)
        np.testing.assert_allclose(value, stats.gamma.logpdf(values, shape, scale=3 / shape), atol=2e-3)
        wanted = np.log(shape * values / 3) + 1 - values / 3 - special.digamma(shape)
        np.testing.assert_allclose(slope, shape * wanted, atol=5e-3)


def test_weibull(precision):
    values = np.geomspace(1e-3, 9, 9)
    found = jax.jit(
        jax.value_and_grad(lambda v: Observation.of("y", dist.Weibull(*v), values).log_prob().sum())
    )
    value, slopes = found(np.array([2.0, 1.5]))

    def exact(v):
        return stats.weibull_min.logpdf(values, v[1], scale=v[0]).sum()

    assert value == pytest.approx(exact([2, 1.5]), rel=1e-5)
    np.testing.assert_allclose(slopes, optimize.approx_fprime([2, 1.5], exact), rtol=1e-4)


def test_the_power_integral_keeps_the_mean_at_the_limit():
    found = jax.jit(lambda c: log_power_integral(dist.NegativeBinomial2(0.1, c), 0.5, KEY))(1e15)
    assert found == pytest.approx(np.log(np.sum(stats.poisson.pmf(COUNTS, 0.1) ** 1.5)), abs=1e-4)


@pytest.mark.slow
def test_the_start_does_not_run_off_to_the_limit():
    def model(y):
        numpyro.sample("y", dist.StudentT(numpyro.sample("df", dist.LogNormal(0, 5))), obs=y)

    y, grid, gvi = np.random.default_rng(0).normal(size=1000), np.linspace(0, 15, 301), GVI(model)
    mode = grid[np.argmax(stats.t.logpdf(y, np.exp(grid)[:, None]).sum(1) - grid**2 / 50)]
    assert gvi.get_params(gvi.init(KEY, y))["auto_loc"][0] == pytest.approx(mode, abs=0.2)


@pytest.mark.parametrize(
    ("family", "parameters", "values"),
    [
        (dist.DirichletMultinomial, (np.array([0.5, 2, 3]), 1), [[3, 0, 1], [10, 20, 5], [0, 0, 0]]),
        (dist.GammaPoisson, (2.0, 0.5), [0, 0.5, 2.5]),
        (dist.NegativeBinomialLogits, (2.5, 0.3), [0, 0.5, 2.5]),
        (dist.BetaBinomial, (2.0, 3.0, 5), [0, 0.5, 5]),
    ],
)
def test_values_at_or_off_the_edge_of_the_support_get_numpyros_density(family, parameters, values):
    def both(values):
        law = family(*parameters, validate_args=False)
        return Observation.of("y", law, values).log_prob(), law.log_prob(values)

    np.testing.assert_allclose(*jax.jit(both)(np.array(values)), atol=1e-4)
