"""Power integrals that are infinite, or whose parameters strain float32. The oracles are SciPy's."""

# One line for each case keeps the tables readable.
# ruff: noqa: E501

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro.distributions import transforms
from scipy import special, stats

from numpyro_gvi.losses.integrals import log_power_integral

KEY = jax.random.key(0)
slow = pytest.mark.slow


class OwnGamma(dist.Gamma):
    def log_prob(self, value):
        return super().log_prob(value)


def halves():
    return dist.Categorical(jnp.array([0.5, 0.5]))


def beside(a, other):
    return jnp.stack([a, jnp.full_like(a, other)], -1)


@pytest.mark.parametrize(
    "build",
    [
        pytest.param(dist.Gamma, id="Gamma"),
        pytest.param(lambda a: dist.Chi2(2 * a), id="Chi2", marks=slow),
        pytest.param(lambda a: dist.Beta(a, a), id="Beta"),
        pytest.param(lambda a: dist.Weibull(2.0, a), id="Weibull"),
        pytest.param(lambda a: dist.Dirichlet(beside(a, 3)), id="Dirichlet", marks=slow),
        pytest.param(lambda a: dist.Kumaraswamy(a, 2.0), id="Kumaraswamy-left", marks=slow),
        pytest.param(lambda a: dist.Kumaraswamy(2.0, a), id="Kumaraswamy-right", marks=slow),
        pytest.param(lambda a: dist.Dagum(a / 2, 2.0, 1.0), id="Dagum", marks=slow),
        pytest.param(lambda a: dist.LKJ(2, a), id="LKJ", marks=slow),
        pytest.param(lambda a: dist.Wishart(2 * a, scale_tril=jnp.eye(1)), id="Wishart", marks=slow),
        pytest.param(lambda a: dist.HurdleGamma(0.3, a), id="hurdle", marks=slow),
        pytest.param(lambda a: dist.RightTruncatedGamma(dist.Gamma(a), 2.0), id="truncated", marks=slow),
        pytest.param(lambda a: dist.RelaxedBernoulliLogits(a, 0.5), id="relaxed", marks=slow),
        pytest.param(
            lambda a: dist.MixtureSameFamily(halves(), dist.Gamma(beside(a, 3))), id="mix", marks=slow
        ),
        pytest.param(OwnGamma, id="subclass", marks=slow),
    ],
)
def test_a_shape_at_or_below_the_threshold_gives_infinity(build):
    shapes = jnp.array([0.05, 0.3, 1 / 3, 0.36, 2.0])
    compiled = jax.jit(jax.vmap(jax.value_and_grad(lambda a: log_power_integral(build(a), 0.5, KEY))))
    values, slopes = compiled(shapes)
    assert np.isposinf(values[:3]).all()
    assert np.isfinite(values[3:]).all()
    assert np.isfinite(slopes).all()


@slow
def test_the_log_student_diverges_for_any_degrees_of_freedom():
    def log_integral(df):
        law = dist.TransformedDistribution(dist.StudentT(df), transforms.ExpTransform())
        return log_power_integral(law, 0.1, KEY)

    assert np.isposinf(jax.jit(log_integral)(jnp.array([1.0, 4.0, 30.0]))).all()


def gamma_oracle(a, b):
    tilted = (a - 1) * (1 + b) + 1
    return special.gammaln(tilted) - (1 + b) * special.gammaln(a) - tilted * np.log1p(b)


def beta_oracle(a, b):
    return special.betaln((a - 1) * (1 + b) + 1, (2 * a - 1) * (1 + b) + 1) - (1 + b) * special.betaln(
        a, 2 * a
    )


def student_oracle(v, b):
    peak = stats.t.logpdf(0, v)
    return (1 + b) * peak + np.log(v) / 2 + special.betaln(0.5, (v + 1) * (1 + b) / 2 - 0.5)


def summed(law_of):
    @np.vectorize
    def oracle(x, b):
        law = law_of(x)
        counts = np.arange(max(law.ppf(1e-13), 0), law.isf(1e-13) + 2)
        return np.log(np.sum(law.pmf(counts) ** (1 + b)))

    return oracle


def negative_binomial(mean, size):
    return stats.nbinom(size, size / (size + mean))


def beta_binomial_oracle(total):
    counts = np.arange(total + 1)
    return np.vectorize(lambda a, b: np.log(np.sum(stats.betabinom.pmf(counts, total, a, 3 * a) ** (1 + b))))


def grid(first, last, count=9):
    return np.geomspace(first, last, count)


# fmt: off
WIDE_RANGES = [
    pytest.param(dist.Gamma, gamma_oracle, grid(0.6, 1e6), id="Gamma"),
    pytest.param(dist.Poisson, summed(stats.poisson), grid(1e-6, 1e6, 37), id="Poisson"),
    pytest.param(lambda a: dist.Beta(a, 2 * a), beta_oracle, grid(0.6, 1e6), id="Beta", marks=slow),
    pytest.param(dist.StudentT, student_oracle, grid(0.1, 1e6), id="StudentT", marks=slow),
    pytest.param(OwnGamma, gamma_oracle, grid(0.6, 100), id="subclass", marks=slow),
    pytest.param(lambda m: dist.NegativeBinomial2(m, 50.0), summed(lambda m: negative_binomial(m, 50)), grid(0.01, 1e6), id="negative-binomial-mean", marks=slow),
    pytest.param(lambda r: dist.NegativeBinomial2(30.0, r), summed(lambda r: negative_binomial(30, r)), grid(0.05, 1e6), id="negative-binomial-size", marks=slow),
    pytest.param(lambda r: dist.NegativeBinomial2(900.0, r), summed(lambda r: negative_binomial(900, r)), grid(0.05, 1e6), id="negative-binomial-large", marks=slow),
    pytest.param(lambda odds: dist.BinomialLogits(jnp.log(odds), 1_000_000), summed(lambda o: stats.binom(1_000_000, o / (1 + o))), grid(1e-8, 1e8), id="Binomial", marks=slow),
    pytest.param(lambda a: dist.BetaBinomial(a, 3 * a, 5000), beta_binomial_oracle(5000), grid(0.05, 1e5), id="beta-binomial", marks=slow),
]
# fmt: on


@pytest.mark.parametrize(("build", "oracle", "values"), WIDE_RANGES)
def test_float32_holds_over_many_orders_of_magnitude(build, oracle, values):
    compiled = jax.jit(
        jax.vmap(jax.value_and_grad(lambda x, b: log_power_integral(build(x), b, KEY)), (0, None))
    )
    for power in (0.01, 0.5, 1.0):
        found, slopes = compiled(values, power)
        np.testing.assert_allclose(found, oracle(values, power), atol=1e-4)
        expected = (oracle(values * np.exp(1e-3), power) - oracle(values * np.exp(-1e-3), power)) / 2e-3
        np.testing.assert_allclose(slopes * values, expected, atol=1e-3, rtol=1e-3)


def test_the_poisson_sum_holds_up_to_a_power_of_nineteen():
    rates = np.array([0.0, 0.5, 7.0, 9.9, 10.1, 200.0])
    found = jax.jit(log_power_integral)(dist.Poisson(rates), 19.0, KEY)
    expected = np.log(np.sum(stats.poisson.pmf(np.arange(400)[:, None], rates) ** 20, 0))
    np.testing.assert_allclose(found, expected, atol=1e-4)


@pytest.mark.parametrize("share", [0.02, 0.5])
def test_a_traced_total_count_may_differ_by_row(share):
    totals = np.array([0, 1, 33, 34, 35, 67, 68, 69, 200, 3000])
    found = jax.jit(log_power_integral)(dist.Binomial(totals, share), 0.5, KEY)
    expected = np.log(np.sum(stats.binom.pmf(np.arange(3001)[:, None], totals, share) ** 1.5, 0))
    np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.parametrize(
    "build",
    [
        dist.BernoulliProbs,
        lambda p: dist.Categorical(jnp.stack([p, 1 - p], -1)),
        lambda p: dist.Categorical(logits=jnp.stack([p, jnp.full_like(p, -jnp.inf)], -1)),
        lambda p: dist.Binomial(5, p),
    ],
)
def test_a_certain_outcome_has_integral_one_and_a_finite_gradient(build):
    compiled = jax.jit(jax.vmap(jax.value_and_grad(lambda p: log_power_integral(build(p), 0.5, KEY))))
    values, slopes = compiled(jnp.array([0.0, 1.0]))
    np.testing.assert_allclose(values, 0.0, atol=1e-6)
    assert np.isfinite(slopes).all()


@slow
def test_the_negative_binomial_gradient_is_finite_at_wild_parameters():
    def total(log_mean, log_size):
        return log_power_integral(
            dist.NegativeBinomial2(jnp.exp(log_mean), jnp.exp(log_size)), 0.5, KEY
        ).sum()

    logs = np.arange(-20.0, 21.0, 4.0)
    assert np.isfinite(jax.jit(jax.grad(total, (0, 1)))(*np.meshgrid(logs, logs))).all()
