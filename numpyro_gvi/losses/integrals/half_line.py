"""The power integral of a Normal that is cut off on one side."""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from numpyro_gvi.foundation.normal_tails import scaled_tail
from numpyro_gvi.foundation.numerics import stored
from numpyro_gvi.losses.integrals.special import along


def _mass_and_height(x: Array) -> tuple[Array, Array]:
    """``Φ(x)`` and ``φ(x)``; below 0, both over ``exp(-x² / 2)``."""
    below = x < 0
    tail = scaled_tail(jnp.where(below, -x, x))
    height = jnp.exp(jnp.where(below, 0.0, -(x**2) / 2))
    return stored(jnp.where(below, tail, 1 - tail * height)), height / math.sqrt(2 * math.pi)


@jax.custom_jvp
def log_half_line_factor(z: Array, c: Array) -> Array:
    """``log(Φ(√c z) / Φ(z)^c)``. The squares in the two tails cancel, so it holds at any depth."""
    return jnp.log(_mass_and_height(jnp.sqrt(c) * z)[0]) - c * jnp.log(_mass_and_height(z)[0])


@partial(log_half_line_factor.defjvp, symbolic_zeros=True)
def _slopes(primals: tuple[Array, Array], tangents: tuple[Any, Any]) -> tuple[Array, Array]:
    (z, c), root = primals, jnp.sqrt(primals[1])
    (raised, raised_height), (mass, height) = _mass_and_height(root * z), _mass_and_height(z)
    value = jnp.log(raised) - c * jnp.log(mass)
    slopes = (
        (root * raised_height * mass - c * height * raised) / (raised * mass),
        z * raised_height / (2 * root * raised) - jnp.log(mass) + jnp.where(z < 0, z**2 / 2, 0.0),
    )
    return value, along(slopes, tangents, value)
