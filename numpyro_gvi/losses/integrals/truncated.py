"""Truncated distributions: the base's integral over a window."""

from typing import Any

import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array

from numpyro_gvi.losses.integrals.general import integrand_of
from numpyro_gvi.losses.integrals.half_line import log_half_line_factor
from numpyro_gvi.losses.integrals.quadrature import log_integral_and_mass
from numpyro_gvi.losses.integrals.route import CLOSED_FORM, QUADRATURE, Route, rule
from numpyro_gvi.losses.integrals.scalar_forms import normal
from numpyro_gvi.tracing.tail_masses import log_mass, scaled_normal_mass
from numpyro_gvi.tracing.wrappers import TRUNCATIONS, innermost, is_absent, window_of

# No Normal mass that a float can hold lies this many standard deviations out.
_FAR = 1e4


def window_route_name(base: dist.Distribution) -> str:
    """How `log_window_integral_and_mass` works for this base."""
    return CLOSED_FORM if type(innermost(base)) is dist.Normal else QUADRATURE


def log_window_integral_and_mass(
    base: dist.Distribution, low: Any, high: Any, batch: tuple[int, ...], power: Any
) -> tuple[Array, Array]:
    """``log ∫ p^(1+power)`` and ``log ∫ p`` from ``low`` to ``high``, either of which may be infinite."""
    if window_route_name(base) == QUADRATURE:
        window = jnp.asarray(low, float), jnp.asarray(high, float)
        return log_integral_and_mass(integrand_of(base, batch)._replace(window=window), power)
    bare = innermost(base)
    narrowed = log_mass(_narrowed(bare, power), low, high)
    return normal(bare, power) + narrowed, log_mass(bare, low, high)


def _narrowed(base: Any, power: Any) -> dist.Normal:
    """The Normal whose density is in proportion to ``p^(1+power)``."""
    return dist.Normal(base.loc, base.scale / jnp.sqrt(1 + power), validate_args=False)


def _standardised(base: Any, end: Array) -> Array:
    is_open = jnp.isinf(end)
    return jnp.where(is_open, jnp.sign(end) * _FAR, (jnp.where(is_open, 0.0, end) - base.loc) / base.scale)


@rule(*TRUNCATIONS)
def _truncated(d: Any) -> Route:
    def log_integral(power: Any, _: Array) -> Array:
        window = window_of(d)
        if window_route_name(d.base_dist) == CLOSED_FORM and any(map(is_absent, window)):
            side, end = (-1, window[0]) if is_absent(window[1]) else (1, window[1])
            # With a scale for each row, its two gradients are summed over the rows together.
            base = dist.Normal(d.base_dist.loc, jnp.broadcast_to(d.base_dist.scale, d.batch_shape))
            z = side * _standardised(base, jnp.asarray(end, float))
            return normal(base, power) + log_half_line_factor(z, 1 + power)
        if window_route_name(d.base_dist) == CLOSED_FORM:
            raised, mass = (scaled_normal_mass(_narrowed(d.base_dist, own), *window)[0] for own in (power, 0))
            return normal(d.base_dist, power) + raised - (1 + power) * mass
        raised, mass = log_window_integral_and_mass(d.base_dist, *window, d.batch_shape, power)
        return raised - (1 + power) * mass

    return Route(window_route_name(d.base_dist), log_integral)
