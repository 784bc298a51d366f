"""Small functions that keep their precision in float32."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

# Sums in another order agree to about this share in float32.
_ROUNDING = 1e-5
# Stirling's series holds from here on. The lifts below are written for six steps.
_STIRLING_FROM = 6


@jax.custom_jvp
def expm1(x: Array) -> Array:
    """``exp(x) - 1``. JAX's own derivative is ``result + 1``, which cancels for very negative x."""
    if jnp.result_type(x) != jnp.float32:
        return jnp.expm1(x)
    # This shares its one exp with the derivative.
    series = x + x * x * (1 / 2 + x * (1 / 6 + x * (1 / 24 + x * (1 / 120 + x * (1 / 720 + x * (1 / 5040))))))
    return jnp.where(jnp.abs(x) < 0.35, series, jnp.exp(x) - 1)


expm1.defjvps(lambda tangent, _, x: tangent * jnp.exp(x))


def stored(x: Array) -> Array:
    """``x``, computed once however many kernels use it.

    On a CPU, XLA copies a chain of cheap operations into each of its users. It never copies a division.
    """
    return _divided_by_one(x) if jnp.size(x) > 1 else x


@jax.custom_jvp
def _divided_by_one(x: Array) -> Array:
    return x / jnp.where(jnp.isnan(x), 2, 1).astype(x.dtype)


_divided_by_one.defjvps(lambda tangent, *_: tangent)


@jax.custom_jvp
def moving_like(value: Array, twin: Array) -> Array:
    """``value`` with the derivatives of ``twin``, whose own value then need not be computed."""
    return value


moving_like.defjvp(lambda primals, tangents: (moving_like(*primals), tangents[1]))


def safe_sqrt(square: Any) -> Array:
    """A square root that is 0, with a finite gradient, at 0 and below."""
    return jnp.where(square <= 0, 0.0, jnp.sqrt(jnp.where(square <= 0, 1.0, square)))


def box_cox(log_x: Array, power: Any) -> Array:
    """``(x^power - 1) / power``, which is ``log x`` at power 0."""
    zero = power == 0
    safe = jnp.where(zero, 1.0, power)
    return jnp.where(zero, log_x, expm1(jnp.where(zero, 0.0, safe * log_x)) / safe)


def log_mean_exp(x: Array, axis: int | None = None, where: Any = True) -> Array:
    """``log(mean(exp(x)))`` over the entries that ``where`` selects; 0 if there is none."""
    where = jnp.broadcast_to(where, x.shape)
    shares = where / jnp.maximum(jnp.sum(where, axis, keepdims=True), 1)
    return jnp.where(where.any(axis), jax.nn.logsumexp(x, axis, shares), 0.0)


@jax.custom_jvp
@jax.jit
def stirling_remainder(x: Any) -> Array:
    """``log Γ(x) - (x - 1/2) log x + x - log(2π) / 2`` for ``x > 0``."""
    is_small = x < _STIRLING_FROM
    small, inverse = jnp.where(is_small, x, 1.0), 1 / jnp.where(is_small, x + 6, x)
    w = inverse * inverse
    series = inverse * (1 / 12 - w * (1 / 360 - w * (1 / 1260 - w * (1 / 1680 - w / 1188))))
    # Six steps of Γ(x + 1) = x Γ(x) lift a small argument to where the series holds.
    pair = small * (small + 6)
    steps = (pair + 5) * (pair + 8) * (small + 3) * jnp.where(is_small, inverse, 1.0) ** 5
    lift = -(small + 0.5) * jnp.log(small * inverse) - 6 - jnp.log(steps)
    return series + jnp.where(is_small, lift, 0.0)


@jax.jit
def stirling_slope(x: Array) -> Array:
    is_small = x < _STIRLING_FROM
    small, inverse = jnp.where(is_small, x, 1.0), 1 / jnp.where(is_small, x + 6, x)
    w = inverse * inverse
    series = -w * (1 / 12 - w * (1 / 120 - w * (1 / 252 - w * (1 / 240 - w / 132))))
    pair = small * (small + 6)
    inner, outer = (pair + 5) * (pair + 8), pair * (pair + 9)
    steps = (small + 3) * ((4 * pair + 26) * outer + (2 * pair + 9) * inner) / (inner * outer)
    return series - jnp.where(is_small, jnp.log(small * inverse) + steps, 0.0)


stirling_remainder.defjvps(lambda tangent, _, x: tangent * stirling_slope(x))


def log_rising(x: Any, steps: Any) -> Array:
    """``log Γ(x + steps) - log Γ(x)``, with an error that does not grow with x."""
    x, steps = jnp.asarray(x, float), jnp.asarray(steps, float)
    large_terms = (x - 0.5) * jnp.log1p(steps / x) + steps * (jnp.log(x + steps) - 1)
    return large_terms + (stirling_remainder(x + steps) - stirling_remainder(x))


def differ(first: Any, second: Any) -> Any:
    """Whether two evaluations differ by more than float32's rounding, as those of a simulation do."""
    return abs(first - second) > _ROUNDING * (1 + abs(second))


def draws_within(affordable: float, fewest: int, most: int) -> int:
    """A power of two, which splits evenly into batches."""
    return int(np.clip(2 ** int(np.log2(1 + affordable)), fewest, most))
