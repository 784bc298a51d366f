"""The power integral ``I = ∫ p^(1+b)`` of a likelihood."""

from typing import Any

import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array

from numpyro_gvi.errors import GVIError
from numpyro_gvi.tracing.wrappers import innermost


def power_integral_route(distribution: dist.Distribution, site: str) -> str:
    """Name how the integral is computed, or refuse the site."""
    if type(innermost(distribution)) is not dist.Normal or distribution.event_dim:
        raise GVIError(f"Site {site!r}: {type(innermost(distribution)).__name__} has no power integral.")
    return "closed form"


def log_power_integral(distribution: dist.Distribution, power: Any, rng_key: Array) -> Array:
    """``log I``, broadcastable to the batch shape."""
    return -power * jnp.log((2 * jnp.pi) ** 0.5 * innermost(distribution).scale) - jnp.log1p(power) / 2
