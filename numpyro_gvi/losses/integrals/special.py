"""Special functions with their large terms cancelled by hand, so float32 is enough."""

import math
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero

from numpyro_gvi.foundation.numerics import stirling_remainder

LOG_2PI = math.log(2 * math.pi)
#: Odds are kept where their second derivatives fit float32. Beyond, all the mass is on one count.
EXTREME_ODDS = 1e12


def log_gamma_tilt(shape: Any, shift: Any, power: Any) -> Array:
    """``log(Γ(A) / (Γ(shape)^c c^A))`` with ``c = 1 + power`` and ``A = c shape + shift``.

    It is ``inf`` for ``A <= 0``, where the integral behind ``Γ(A)`` diverges.
    """
    shape, shift, power = (jnp.asarray(part, float) for part in (shape, shift, power))
    converges = is_above((1 + power) * shape, -shift)
    c, shift = 1 + power, jnp.where(converges, shift, 0.0)
    tilted = c * shape + shift
    value = (
        (tilted - 0.5) * jnp.log1p(shift / (c * shape))
        + (shift + power / 2) * jnp.log(shape)
        - (shift + (jnp.log1p(power) + power * LOG_2PI) / 2)
        + (stirling_remainder(tilted) - c * stirling_remainder(shape))
    )
    return jnp.where(converges, value, jnp.inf)


def along(slopes: tuple[Array, ...], tangents: tuple[Any, ...], like: Array) -> Array:
    """The change that these tangents make. The slopes of arguments that do not move are never computed."""
    pairs = zip(slopes, tangents, strict=True)
    changes = (slope * tangent for slope, tangent in pairs if not isinstance(tangent, SymbolicZero))
    return sum(changes, jnp.zeros_like(like))


def is_above(x: Any, bound: Any) -> Array:
    """``x > bound`` by more than rounding, so that a shape on a threshold counts as divergent.

    NaN passes, to come out as NaN and not as a divergence.
    """
    return ~jnp.less_equal(x, bound + 4 * jnp.finfo(jnp.result_type(float)).eps * jnp.abs(bound))


def leading(values: Any, batch_dim: int) -> Array:
    """A vector of floats along a new axis to the left of the batch."""
    return jnp.asarray(values, float).reshape((-1,) + (1,) * batch_dim)
