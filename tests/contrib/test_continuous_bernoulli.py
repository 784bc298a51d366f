import jax
import numpy as np
from scipy import integrate, stats

from numpyro_gvi.contrib import ContinuousBernoulli

LOGITS = np.array([-200, -3, -0.26, -0.24, -1e-3, 0, 1e-6, 0.01, 0.24, 0.26, 5, 200])


def moment(power):
    return np.array(
        [
            integrate.quad(lambda x, a=a: x**power * np.exp(a * x - max(a, 0)), 0, 1, epsabs=0)[0]
            for a in LOGITS
        ]
    )


def test_density_mean_and_gradient_against_quadrature(precision):
    close = {"rtol": 2e-6, "atol": 2e-6} if precision == "float32" else {"rtol": 1e-9, "atol": 1e-9}

    @jax.jit
    def found(logits):
        slopes = jax.grad(lambda logits: ContinuousBernoulli(logits=logits).log_prob(0.3).sum())(logits)
        return (
            ContinuousBernoulli(logits=logits).log_prob(0.3),
            ContinuousBernoulli(logits=logits).mean,
            slopes,
        )

    mean = moment(1) / moment(0)
    log_density = 0.3 * LOGITS - np.maximum(LOGITS, 0) - np.log(moment(0))
    np.testing.assert_allclose(found(LOGITS), [log_density, mean, 0.3 - mean], **close)


def test_draws_and_their_gradient_follow_the_density(precision):
    def draw(logits):
        return ContinuousBernoulli(logits=logits).sample(jax.random.key(0), (20_000,))

    draws, slopes = map(np.asarray, jax.jit(lambda at: jax.jvp(draw, [at], [at * 0 + 1]))(LOGITS))
    for logit, own in zip(LOGITS, draws.T.astype(float), strict=True):
        levels = np.expm1(logit * own) / np.expm1(logit) if logit else own
        assert stats.kstest(levels, "uniform").pvalue > 1e-4
    variance = moment(2) / moment(0) - (moment(1) / moment(0)) ** 2
    np.testing.assert_array_less(abs(slopes.mean(0, dtype=float) - variance), 4 * stats.sem(slopes))
