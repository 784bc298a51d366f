"""Truncated distributions: the base's integral over a window."""

from typing import Any

import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array
from jax.scipy.special import log_ndtr

from numpyro_gvi.losses.integrals.axis import is_absent
from numpyro_gvi.losses.integrals.general import integrand_of
from numpyro_gvi.losses.integrals.half_line import log_half_line_factor
from numpyro_gvi.losses.integrals.knots import TRUNCATIONS
from numpyro_gvi.losses.integrals.quadrature import log_integral_and_mass
from numpyro_gvi.losses.integrals.route import CLOSED_FORM, QUADRATURE, Route, rule
from numpyro_gvi.losses.integrals.scalar_forms import normal
from numpyro_gvi.tracing.wrappers import innermost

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

    def log_share(narrowing: Any) -> Array:
        start, end = (narrowing * _standardised(bare, jnp.asarray(x, float)) for x in (low, high))
        if is_absent(high):
            return log_ndtr(-start)
        return log_ndtr(end) if is_absent(low) else _log_normal_mass(start, end)

    return normal(bare, power) + log_share(jnp.sqrt(1 + power)), log_share(1.0)


def _standardised(base: Any, end: Array) -> Array:
    is_open = jnp.isinf(end)
    return jnp.where(is_open, jnp.sign(end) * _FAR, (jnp.where(is_open, 0.0, end) - base.loc) / base.scale)


def _log_normal_mass(low: Array, high: Array) -> Array:
    # Reflect a window in the right tail, where the distribution function rounds to 1.
    reflect = low + high > 0
    lower, upper = log_ndtr(jnp.stack([jnp.where(reflect, -high, low), jnp.where(reflect, -low, high)]))
    return upper + jnp.log(-jnp.expm1(lower - upper))


@rule(*TRUNCATIONS)
def _truncated(d: Any) -> Route:
    def log_integral(power: Any, _: Array) -> Array:
        window = getattr(d, "low", -jnp.inf), getattr(d, "high", jnp.inf)
        if window_route_name(d.base_dist) == CLOSED_FORM and any(map(is_absent, window)):
            side, end = (-1, window[0]) if is_absent(window[1]) else (1, window[1])
            # With a scale for each row, its two gradients are summed over the rows together.
            base = dist.Normal(d.base_dist.loc, jnp.broadcast_to(d.base_dist.scale, d.batch_shape))
            z = side * _standardised(base, jnp.asarray(end, float))
            return normal(base, power) + log_half_line_factor(z, 1 + power)
        log_raised, log_mass = log_window_integral_and_mass(d.base_dist, *window, d.batch_shape, power)
        return log_raised - (1 + power) * log_mass

    return Route(window_route_name(d.base_dist), log_integral)
