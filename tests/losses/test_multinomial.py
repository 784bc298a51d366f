"""The Multinomial's sum, against SciPy's probabilities."""

import itertools

import jax
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import signal, special, stats

from numpyro_gvi.losses.integrals import log_power_integral

KEY = jax.random.key(0)
FORMS = {
    "logits": lambda trials, logits: dist.Multinomial(trials, logits=logits),
    "probs": lambda trials, logits: dist.Multinomial(trials, probs=jax.nn.softmax(logits)),
}


def plain_sum(trials, logits, power):
    heads = np.array(list(itertools.product(range(trials + 1), repeat=len(logits) - 1)))
    splits = np.column_stack([heads, trials - heads.sum(1)])[heads.sum(1) <= trials]
    return np.log(np.sum(stats.multinomial.pmf(splits, trials, special.softmax(logits)) ** (1 + power)))


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("trials", "logits"), [(8, [1, -1, 0.5]), (1000, [0.3, 0]), (4, [0, -np.inf, 2, 9]), (0, [0, 1])]
)
def test_value_and_gradient_match_scipy(form, trials, logits, precision):
    logits = np.array(logits, float)
    both = jax.jit(jax.value_and_grad(lambda z: log_power_integral(FORMS[form](trials, z), 0.5, KEY)))
    value, gradient = both(logits)
    slopes = [
        (plain_sum(trials, logits + step, 0.5) - plain_sum(trials, logits - step, 0.5)) / 2e-4
        for step in 1e-4 * np.eye(len(logits))
    ]
    assert value.dtype == precision
    assert value == pytest.approx(
        plain_sum(trials, logits, 0.5), abs=1e-4 if precision == "float32" else 1e-6
    )
    np.testing.assert_allclose(gradient, slopes, atol=1e-3)


def by_convolution(trials, logits, power):
    """Exact for any total: the coefficients of a product of one polynomial for each category."""
    counts, product, log_size = np.arange(trials + 1), np.ones(1), 0.0
    rates = max(trials, 1) * special.softmax(logits)
    for rate in rates:
        product = signal.convolve(product, stats.poisson.pmf(counts, rate) ** (1 + power), method="direct")
        product, log_size = product[: trials + 1] / product.max(), log_size + np.log(product.max())
    return log_size + np.log(product[trials]) - (1 + power) * stats.poisson.logpmf(trials, rates.sum())


@pytest.mark.parametrize("size", [4, pytest.param(300, marks=pytest.mark.slow)])
def test_totals_that_are_large_and_differ_by_row(size, precision):
    totals = np.array([0, 1, 2, 5, 9, 10, 14, 25, 41, 150, 700] + [8000] * (size < 10)).repeat(3)
    random = np.random.default_rng(0)
    logits = random.normal(size=(len(totals), size)) * np.resize([0.1, 1, 5], len(totals))[:, None]
    way = random.normal(size=logits.shape)

    @jax.jit
    def found(totals, power):
        def values(step):
            law = dist.Multinomial(totals, logits=logits + step * way, total_count_max=8000)
            return log_power_integral(law, power, KEY)

        return jax.jvp(lambda step: jax.jvp(values, (step,), (1.0,)), (0.0,), (1.0,))

    for power in (0.0, 0.3, 1.0, 3.0):
        (value, slope), (_, curvature) = found(totals, power)
        below, exact, above = (
            np.array([by_convolution(*row, power) for row in zip(totals, logits + step * way, strict=True)])
            for step in (-1e-3, 0, 1e-3)
        )
        np.testing.assert_allclose(value, exact, atol=1e-4, rtol=1e-5)
        np.testing.assert_allclose(slope, (above - below) / 2e-3, atol=1e-3, rtol=1e-3)
        np.testing.assert_allclose(curvature, (above - 2 * exact + below) / 1e-6, atol=0.01, rtol=0.01)
