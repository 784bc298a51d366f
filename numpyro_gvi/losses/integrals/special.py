"""Gamma-function expressions with their large terms cancelled by hand, so float32 is enough."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

LOG_2PI = math.log(2 * math.pi)


@jax.custom_jvp
@jax.jit
def stirling_remainder(x: Any) -> Array:
    """``log Γ(x) - (x - 1/2) log x + x - log(2π) / 2`` for ``x > 0``."""
    is_small = x < 6
    small = jnp.where(is_small, x, 1.0)
    inverse = 1 / jnp.where(is_small, small + 6, x)
    w = inverse * inverse
    series = inverse * (1 / 12 - w * (1 / 360 - w * (1 / 1260 - w * (1 / 1680 - w / 1188))))
    # Six steps of Γ(x + 1) = x Γ(x) lift a small argument to where the series holds.
    pair = small * (small + 6)
    steps = (pair + 5) * (pair + 8) * (small + 3) / (small + 6) ** 5
    lift = (small + 0.5) * jnp.log1p(6 / small) - 6 - jnp.log(steps)
    return series + jnp.where(is_small, lift, 0.0)


@jax.jit
def _stirling_slope(x: Array) -> Array:
    """The derivative by hand, which is a fraction of the size of the automatic one."""
    is_small = x < 6
    small = jnp.where(is_small, x, 1.0)
    w = 1 / jnp.where(is_small, small + 6, x) ** 2
    series = -w * (1 / 12 - w * (1 / 120 - w * (1 / 252 - w * (1 / 240 - w / 132))))
    pair = small * (small + 6)
    steps = (small + 3) * (2 / (pair + 5) + 2 / (pair + 8) + 1 / (pair + 9) + 1 / pair)
    return series + jnp.where(is_small, jnp.log1p(6 / small) - steps, 0.0)


stirling_remainder.defjvps(lambda tangent, _, x: tangent * _stirling_slope(x))


def log_gamma_tilt(shape: Any, shift: Any, power: Any) -> Array:
    """``log(Γ(A) / (Γ(shape)^c c^A))`` with ``c = 1 + power`` and ``A = c shape + shift``.

    It is ``inf`` for ``A <= 0``, where the integral behind ``Γ(A)`` diverges.
    """
    c = 1 + power
    converges = is_above(c * shape, -shift)
    shift = jnp.where(converges, shift, 0.0)
    tilted = c * shape + shift
    value = (
        (tilted - 0.5) * jnp.log1p(shift / (c * shape))
        + (shift + power / 2) * jnp.log(shape)
        - (shift + (jnp.log1p(power) + power * LOG_2PI) / 2)
        + (stirling_remainder(tilted) - c * stirling_remainder(shape))
    )
    return jnp.where(converges, value, jnp.inf)


def is_above(x: Any, bound: Any) -> Array:
    """``x > bound`` by more than rounding, so that a shape on a threshold counts as divergent.

    NaN passes, to come out as NaN and not as a divergence.
    """
    return ~jnp.less_equal(x, bound + 4 * jnp.finfo(jnp.result_type(float)).eps * jnp.abs(bound))


def deviance(count: Any, mean: Any, excess: Any) -> Array:
    """``count log(count / mean) - excess``, given ``excess = count - mean`` at full precision."""
    ratio = excess / (count + mean)
    w = ratio * ratio
    series = 1 / 3 + w * (1 / 5 + w * (1 / 7 + w * (1 / 9 + w * (1 / 11 + w / 13))))
    near = ratio * (excess + 2 * count * w * series)
    far = count * jnp.log(jnp.where(count > 0, count, mean) / mean) - excess
    return jnp.where(w < 0.02, near, far)


def log_binomial(successes: Any, failures: Any, p: Any, q: Any) -> Array:
    """The Binomial log-probability in saddle-point form (Loader, 2000), for real counts. ``q = 1 - p``."""
    total = successes + failures
    excess = successes * q - failures * p
    trials = jnp.where(total > 0, total, 1.0)
    return (
        _factorial_remainder(total)
        - _factorial_remainder(successes)
        - _factorial_remainder(failures)
        - deviance(successes, trials * p, excess)
        - deviance(failures, trials * q, -excess)
    )


def _factorial_remainder(x: Any) -> Array:
    """``log x! - x log x + x``."""
    safe = jnp.where(x > 0, x, 1.0)
    return jnp.where(x > 0, stirling_remainder(safe) + (LOG_2PI + jnp.log(safe)) / 2, 0.0)


def log_weighted_sum(log_terms: Array, weights: Any = 1.0) -> Array:
    """``log Σ weights exp(log_terms)`` over the first axis. Weights may be 0 or negative."""
    log_terms = jnp.where(weights == 0, -jnp.inf, log_terms)
    top = jax.lax.stop_gradient(jnp.max(log_terms, 0))
    top = jnp.where(jnp.isfinite(top), top, 0.0)
    return top + jnp.log(jnp.sum(weights * jnp.exp(log_terms - top), 0))


def leading(values: Any, batch_dim: int) -> Array:
    """A vector of floats along a new axis to the left of the batch."""
    return jnp.asarray(values, float).reshape((-1,) + (1,) * batch_dim)
