"""The standard Normal's tails, with the square kept apart, so that ratios of them hold at any depth."""

import math
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.polynomial import chebyshev
from scipy.special import erfcx


@cache
def _coefficients(degree: int) -> np.ndarray:
    """Of the polynomial in ``2t - 1`` that is ``Φ(-x) exp(x² / 2) / t``, where ``t = 3 / (3 + x)``."""

    def smooth(u: Any) -> Any:
        t = (u + 1) / 2
        return erfcx((3 / t - 3) / math.sqrt(2)) / (2 * t)

    return chebyshev.cheb2poly(chebyshev.chebinterpolate(smooth, degree))


def scaled_tail(distance: Array) -> Array:
    """``Φ(-distance) exp(distance² / 2)``, for a distance of 0 or more."""
    t, scaled = 3 / (3 + distance), jnp.zeros_like(distance)
    for coefficient in _coefficients(8 if distance.dtype == np.float32 else 24)[::-1]:
        scaled = scaled * (2 * t - 1) + float(coefficient)
    return t * scaled


@jax.jit
def log_scaled_cdf(z: Array) -> Array:
    """``log Φ(z)``, plus ``z² / 2`` below 0. The slope of JAX's ``log_ndtr`` cancels far out."""
    below = z < 0
    tail = scaled_tail(jnp.where(below, -z, z))
    return jnp.where(below, jnp.log(tail), jnp.log1p(-tail * jnp.exp(-(z**2) / 2)))
