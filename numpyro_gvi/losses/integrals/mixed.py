"""Mixtures and copulas. The power of a mixture is not a mixture of powers, so it takes a quadrature."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from jax.lax import stop_gradient

from numpyro_gvi.losses.integrals.dispatch import general_route, route_of
from numpyro_gvi.losses.integrals.route import QUADRATURE, NoRouteError, Route, rule
from numpyro_gvi.losses.integrals.special import LOG_2PI, leading
from numpyro_gvi.tracing.wrappers import innermost

# In a Normal component's sds. On such a grid the trapezoid rule is good to a part in a million.
_STEP = 0.375
_GRID = _STEP * (np.arange(32) - 15.5)
# Floors that keep logs and slopes finite: of a share's log, and of a density against the highest.
_NO_SHARE, _FAINT = 80.0, 1e-18


@rule(dist.MixtureSameFamily, dist.MixtureGeneral)
def _mixture(d: Any) -> Route:
    is_stacked = isinstance(d, dist.MixtureSameFamily)
    components = [d.component_distribution] if is_stacked else d.component_distributions
    if len({component.support.is_discrete for component in components}) > 1:
        raise NoRouteError(
            "It adds probabilities to densities. For a point mass, use a Hurdle distribution or Censored."
        )
    if not d.event_shape and all(type(innermost(component)) is dist.Normal for component in components):
        return Route(QUADRATURE, lambda power, _: _of_normals(power, *_stacked(d, components, is_stacked)))
    parts, whole = [route_of(component) for component in components], general_route(d)
    if components[0].support.is_discrete or any(part.is_sampled for part in parts):
        return whole

    def log_integral(power: Any, rng_key: Array) -> Array:
        # Nodes and draws can miss a component's singularity, but its own integral does not.
        diverges = [jnp.isposinf(stop_gradient(part.log_integral(power, rng_key))) for part in parts]
        columns = diverges[0] if is_stacked else jnp.stack(jnp.broadcast_arrays(*diverges), -1)
        spoilt = jnp.any(columns & (d.mixing_distribution.probs > 0), -1)
        return jnp.where(spoilt, jnp.inf, whole.log_integral(power, rng_key))

    return whole._replace(log_integral=log_integral)


def _stacked(d: Any, components: list[Any], is_stacked: bool) -> list[Array]:
    """The log-shares, means and sds of a mixture of Normals, with its components along the first axis."""
    columns = [[getattr(innermost(own), name) for own in components] for name in ("loc", "scale")]
    loc, scale = (own[0] if is_stacked else jnp.stack(jnp.broadcast_arrays(*own), -1) for own in columns)
    parts = jnp.broadcast_arrays(jax.nn.log_softmax(d.mixing_distribution.logits), loc, scale)
    return [jnp.moveaxis(jnp.asarray(part, float), -1, 0) for part in parts]


@jax.jit
def _of_normals(power: Array, log_shares: Array, loc: Array, scale: Array) -> Array:
    """The sum of what each component adds to the wider ones. That is smooth on its own scale, and near it."""
    count, log_heights = len(loc), jnp.maximum(log_shares, -_NO_SHARE) - jnp.log(scale)
    top, steps = stop_gradient(log_heights.max(0)), leading(_GRID, loc.ndim - 1)[:, None]
    heights, places = log_heights - top, leading(np.arange(count), loc.ndim - 1)

    def add(wider: Array, other: tuple[Array, ...]) -> tuple[Array, None]:
        height, centre, width, place = other
        z = jnp.clip((loc - centre + scale * steps) / width, -_NO_SHARE, _NO_SHARE)
        is_wider = (width > scale) | ((width == scale) & (place < places))
        return wider + jnp.where(is_wider, jnp.exp(height - z**2 / 2), 0.0), None

    own = jnp.exp(heights - steps**2 / 2)
    wider = jax.lax.scan(add, jnp.full_like(own, _FAINT), (heights, loc, scale, places), unroll=4)[0]
    gains = jnp.exp((1 + power) * jnp.log(wider + own)) - jnp.exp((1 + power) * jnp.log(wider))
    return jnp.log(_STEP * jnp.sum(scale * gains, (0, 1))) + (1 + power) * (top - LOG_2PI / 2)


@rule(dist.GaussianCopula)
def _copula(d: Any) -> Route:
    if d.marginal_dist.support is not dist.constraints.real:
        raise NoRouteError(
            "With marginals that end at a finite point, strong correlation makes the integral infinite, "
            "and sampling cannot tell when. Model the data on the real line, as their logs or logits."
        )
    return general_route(d)
