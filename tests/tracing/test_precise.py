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


TRIALS = 8_000_000
# A law of one real parameter; the data; and SciPy's log-density. Each has a spread of about 1e-3 in it.
LARGE = {
    "Poisson": (
        lambda u: dist.Poisson(2e6 * (1 + u)),
        2e6,
        lambda y, u: stats.poisson.logpmf(y, 2e6 * (1 + u)),
    ),
    "binomial": (
        lambda u: dist.Binomial(TRIALS, 0.25 + u / 4),
        2e6,
        lambda y, u: stats.binom.logpmf(y, TRIALS, 0.25 + u / 4),
    ),
    "binomial by logits": (
        lambda u: dist.Binomial(TRIALS, logits=u),
        4e6,
        lambda y, u: stats.binom.logpmf(y, TRIALS, special.expit(u)),
    ),
    "negative binomial": (
        lambda u: dist.NegativeBinomial2(2e6 * (1 + u), 1e6),
        2e6,
        lambda y, u: stats.nbinom.logpmf(y, 1e6, 1 / (3 + 2 * u)),
    ),
    "beta-binomial": (
        lambda u: dist.BetaBinomial(1e6 * (1 + u), 3e6, TRIALS),
        2e6,
        lambda y, u: stats.betabinom.logpmf(y, TRIALS, 1e6 * (1 + u), 3e6),
    ),
    "Beta": (
        lambda u: dist.Beta(1e6 * (1 + u), 3e6),
        0.25,
        lambda y, u: stats.beta.logpdf(y, 1e6 * (1 + u), 3e6),
    ),
    "von Mises": (
        lambda u: dist.VonMises(1 + u, 1e6),
        1.0,
        lambda y, u: stats.vonmises.logpdf(y, 1e6, 1 + u),
    ),
}


def _with_slope(law, values, at):
    return jax.jit(lambda u, y: jax.jvp(lambda u: Observation.of("y", law(u), y).log_prob(), [u], [1e-3]))(
        at, values
    )


@pytest.mark.parametrize("name", LARGE)
def test_counts_and_concentrations_of_millions(name, precision):
    law, centre, exact = LARGE[name]
    values, at = centre * (1 + np.arange(-3, 4) / 1000), 2.0**-10
    values = (values.round() if centre > 1 else values).astype(np.float32).astype(float)
    value, slope = _with_slope(law, values, at)
    tolerance = 3e-3 if precision == "float32" else 1e-5
    np.testing.assert_allclose(value, exact(values, at), atol=tolerance)
    np.testing.assert_allclose(
        slope, (exact(values, at + 1e-5) - exact(values, at - 1e-5)) * 50, atol=tolerance
    )


@pytest.mark.parametrize("by_logits", [False, True])
def test_a_multinomial_of_millions(by_logits, precision):
    counts = np.array([[2_000_000 + step, 2_000_000, 4_000_000 - step] for step in (-3000, 0, 1000)])

    def law(u):
        sizes = jnp.array([1 + u, 1, 2])
        shares = {"logits": jnp.log(sizes)} if by_logits else {"probs": sizes / sizes.sum()}
        return dist.Multinomial(TRIALS, **shares)

    value, slope = _with_slope(law, counts, 0.0)
    np.testing.assert_allclose(value, stats.multinomial.logpmf(counts, TRIALS, [0.25, 0.25, 0.5]), atol=3e-3)
    np.testing.assert_allclose(slope, (counts[:, 0] - TRIALS / 4) / 1000, atol=3e-3)


@pytest.mark.parametrize("logit", [-500.0, -39.0, 0.0, 3.0, 39.0, 500.0])
def test_counts_keep_their_slope_at_any_logit(logit, precision):
    hits, rate = np.arange(6), special.expit(logit)
    ways, pairs = np.log(special.comb(5, hits)), np.stack([hits, 5 - hits], 1)
    exact = ways + hits * special.log_expit(logit) + (5 - hits) * special.log_expit(-logit)
    for law, values in (
        (lambda u: dist.Binomial(5, logits=u), hits),
        (lambda u: dist.Multinomial(5, logits=jnp.array([u, 0.0])), pairs),
    ):
        value, slope = _with_slope(law, values, logit)
        np.testing.assert_allclose(value, exact, rtol=1e-5, atol=1e-5)
        np.testing.assert_allclose(1000 * slope, hits - 5 * rate, atol=1e-4)


@pytest.mark.slow
def test_click_rates_of_millions_of_views_are_pooled_in_float32():
    random = np.random.default_rng(0)
    views = random.integers(10**6, 10**7, 300)
    clicks = random.binomial(views, random.beta(6e3, 14e3, 300))

    def model(views, clicks):
        mean, size = numpyro.sample("mean", dist.Uniform()), numpyro.sample("size", dist.LogNormal(8, 4))
        rate = numpyro.sample("rate", dist.Beta(mean * size, (1 - mean) * size).expand([len(views)]))
        numpyro.sample("clicks", dist.Binomial(views, rate), obs=clicks)

    means, logs = (own.ravel() for own in np.meshgrid(np.linspace(0.298, 0.302, 81), np.linspace(9, 11, 81)))
    shapes = (np.exp(logs) * own for own in (means, 1 - means))
    mass = stats.betabinom.logpmf(clicks[:, None], views[:, None], *shapes).sum(0) - (logs - 8) ** 2 / 32
    posterior = GVI(model).fit(KEY, views, clicks)
    assert not posterior.notes
    for name, grid in (("mean", means), ("size", np.exp(logs))):
        found, weights = posterior.summary([name]).loc[name], special.softmax(mass)
        sd = np.sqrt(np.cov(grid, aweights=weights, ddof=0))
        assert found["mean"] == pytest.approx(grid @ weights, abs=0.15 * sd)
        assert found["sd"] == pytest.approx(sd, rel=0.1)
