"""The quick ways to a count's power integral, against plain sums of SciPy's probabilities."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import special, stats

from numpyro_gvi import BetaLoss, Observation
from numpyro_gvi.losses.integrals import log_power_integral

KEY, STEP = jax.random.key(0), 1e-3
slow = pytest.mark.slow


def log_sum(law, power, most):
    return special.logsumexp((1 + power) * law.logpmf(np.arange(most + 1)[:, None]), 0)


def slope(fn):
    return (fn(STEP) - fn(-STEP)) / (2 * STEP)


def negative_binomial(log_mean, log_size, power, most=20_000):
    return log_sum(stats.nbinom(np.exp(log_size), special.expit(log_size - log_mean)), power, most)


def tabulated(log_mean, log_size, power):
    return log_power_integral(dist.NegativeBinomial2(jnp.exp(log_mean), jnp.exp(log_size)), power, KEY)


@slow
def test_rows_that_share_a_size_match_their_own_sums(precision):
    log_means = np.linspace(-9, 5, 41)

    @jax.jit
    def found(log_size, power):
        values, pull_back = jax.vjp(tabulated, log_means, log_size, power)
        return values, pull_back(jnp.ones_like(values))

    for log_size, power in ((-1.0, 0.3), (1.5, 1.0), (8.0, 0.05), (4.0, 6.0)):
        values, (by_mean, by_size, by_power) = found(log_size, power)
        assert values.dtype == precision

        def exact(mean=0.0, size=0.0, more=0.0, log_size=log_size, power=power):
            return negative_binomial(log_means + mean, log_size + size, power + more, 8000)

        np.testing.assert_allclose(values, exact(), atol=1e-4)
        np.testing.assert_allclose(by_mean, slope(exact), atol=1e-3, rtol=1e-3)
        assert by_size == pytest.approx(slope(lambda step: exact(size=step)).sum(), rel=1e-3, abs=1e-3)
        assert by_power == pytest.approx(slope(lambda step: exact(more=step)).sum(), rel=1e-3)


def test_a_wild_row_spoils_no_other():
    log_means = np.r_[np.linspace(-2, 4, 40), np.nan, -np.inf, 80.0]
    values = jax.jit(tabulated)(log_means, 1.0, 0.5)
    np.testing.assert_allclose(values[:40], negative_binomial(log_means[:40], 1.0, 0.5), atol=1e-4)
    assert np.isnan(values[40])
    assert values[41] == pytest.approx(0.0, abs=1e-5)


@slow
@pytest.mark.parametrize("outer", [jax.jacfwd, jax.jacrev])
def test_the_table_has_second_derivatives(outer):
    log_means = np.linspace(-3, 5, 40)

    def exact(moves):
        return negative_binomial(log_means + moves[0], 1 + moves[1], 0.5).sum()

    found = jax.jit(outer(jax.grad(lambda x: tabulated(log_means + x[0], 1 + x[1], 0.5).sum())))(jnp.zeros(2))
    ways = np.eye(2)
    expected = [[slope(lambda s: slope(lambda t: exact(s * a + t * b))) for a in ways] for b in ways]  # noqa: B023
    np.testing.assert_allclose(found, expected, rtol=2e-3, atol=2e-3)


@slow
def test_rows_that_share_a_rate_and_have_a_hurdle():
    sizes = np.geomspace(1e-3, 300, 50)
    law = dist.HurdleProbs(dist.GammaPoisson(sizes, 0.5), 0.3)
    pmf = stats.nbinom(sizes, 1 / 3).pmf(np.arange(1, 3000)[:, None])
    expected = np.log(0.3**1.5 + np.sum((0.7 * pmf / pmf.sum(0)) ** 1.5, 0))
    np.testing.assert_allclose(jax.jit(log_power_integral)(law, 0.5, KEY), expected, atol=1e-4)


def test_the_binomial_holds_on_both_sides_of_its_switch(precision):
    grid = np.meshgrid([0, 1, 7, 39, 40, 41, 45, 60, 200, 3000], np.linspace(-7, 7, 57))
    totals, logits = (part.ravel() for part in grid)

    @jax.jit
    def found(totals, power):
        values, pull_back = jax.vjp(
            lambda z: log_power_integral(dist.Binomial(totals, logits=z), power, KEY), logits
        )
        return values, pull_back(jnp.ones_like(values))[0]

    for power in (0.0, 0.3, 1.0, 8.0):

        def exact(step=0.0, power=power):
            return log_sum(stats.binom(totals, special.expit(logits + step)), power, 3000)

        values, slopes = found(totals, power)
        np.testing.assert_allclose(
            values, exact(), atol=1e-4 if precision == "float32" or power > 1 else 1e-5
        )
        np.testing.assert_allclose(slopes, slope(exact), atol=1e-3, rtol=1e-3)


@slow
def test_a_binomial_with_a_hurdle():
    totals, logits = (part.ravel() for part in np.meshgrid([1, 5, 50, 2000], [-20, -5.2, -1, 0, 0.3, 6]))
    law = dist.HurdleProbs(dist.Binomial(totals, logits=logits), 0.3)
    pmf = stats.binom(totals, special.expit(logits)).pmf(np.arange(1, 2001)[:, None])
    expected = np.log(0.3**1.5 + np.sum((0.7 * pmf / pmf.sum(0)) ** 1.5, 0))
    np.testing.assert_allclose(jax.jit(log_power_integral)(law, 0.5, KEY), expected, atol=1e-4)


def test_a_beta_binomial_whose_trials_are_data_has_a_gradient_over_particles():
    totals, log_ones = np.array([3, 40, 700]), np.array([-1.0, 2.0])

    def found(log_ones, totals):
        laws = jax.vmap(
            lambda own: log_power_integral(dist.BetaBinomial(jnp.exp(own), 2.0, totals), 0.5, KEY)
        )
        return laws(log_ones).sum()

    def exact(step):
        return [log_sum(stats.betabinom(totals, np.exp(own + step), 2), 0.5, 700).sum() for own in log_ones]

    wanted = slope(lambda step: np.array(exact(step)))
    np.testing.assert_allclose(jax.jit(jax.grad(found))(log_ones, totals), wanted, atol=1e-3, rtol=1e-3)


@slow
@pytest.mark.parametrize("most", [500, 3000])
def test_the_beta_binomial_by_its_terms_and_by_its_integral(most, precision):
    grid = np.meshgrid([0, 1, 30, most], [-3.0, 0.0, 2.0, 9.0], [-2.0, 1.0, 8.0])
    totals, *logs = (part.ravel() for part in grid)

    def found(totals, log_ones, log_zeros):
        law = dist.BetaBinomial(jnp.exp(log_ones), jnp.exp(log_zeros), totals)
        values = log_power_integral(law, 0.5, KEY)
        return values.sum(), values

    def exact(ones=0.0, zeros=0.0):
        return log_sum(stats.betabinom(totals, np.exp(logs[0] + ones), np.exp(logs[1] + zeros)), 0.5, most)

    slopes, values = jax.jit(jax.grad(found, (1, 2), has_aux=True))(totals, *logs)
    np.testing.assert_allclose(values, exact(), atol=1e-4)
    np.testing.assert_allclose(
        slopes, [slope(exact), slope(lambda step: exact(0, step))], atol=1e-3, rtol=1e-3
    )


@pytest.mark.parametrize("concentration", [1e8, 1e20, 1e31])
def test_a_vast_concentration_in_a_regression_has_the_poissons_loss(concentration):
    means = np.geomspace(0.3, 100, 200)
    found, wanted = (
        BetaLoss(0.5, 1.0).pointwise(Observation.of("y", law, means.astype(int)), jax.random.key(0))
        for law in (dist.NegativeBinomial2(means, concentration), dist.Poisson(means))
    )
    np.testing.assert_allclose(found, wanted, atol=2e-4)
