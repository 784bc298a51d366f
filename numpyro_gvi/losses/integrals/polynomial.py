"""A polynomial whose derivative is another polynomial, so that none of Horner's steps is stored."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.custom_derivatives import SymbolicZero

from numpyro_gvi.losses.integrals.special import leading


@jax.custom_jvp
def polynomial(coefficients: Array, x: Array) -> Array:
    """``Σ coefficients[k] x^k``, where each coefficient broadcasts with ``x``."""
    return _horner(coefficients, x)


@jax.jit
def _horner(coefficients: Array, x: Array) -> Array:
    """Two interleaved chains, as the time goes in waiting for the previous step."""
    chains, square = [jnp.zeros_like(x)] * 2, x * x
    for k, coefficient in reversed(list(enumerate(jnp.unstack(coefficients)))):
        chains[k % 2] = chains[k % 2] * square + coefficient
    return chains[0] + x * chains[1]


def _slopes(primals: tuple[Array, Array], tangents: tuple[Any, Any]) -> tuple[Array, Array]:
    (coefficients, x), (d_coefficients, d_x) = primals, tangents
    value = polynomial(coefficients, x)
    tangent = jnp.zeros_like(value)
    if len(coefficients) > 1 and not isinstance(d_x, SymbolicZero):
        degrees = leading(np.arange(1, len(coefficients)), coefficients.ndim - 1)
        tangent += d_x * polynomial(coefficients[1:] * degrees, x)
    if not isinstance(d_coefficients, SymbolicZero):
        tangent += _horner(d_coefficients, x)
    return value, tangent


polynomial.defjvp(_slopes, symbolic_zeros=True)
