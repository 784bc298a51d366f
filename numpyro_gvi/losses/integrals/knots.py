"""Where a scalar density has its mass: the first cuts of its quadrature."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from jax.lax import stop_gradient

from numpyro_gvi.losses.integrals.axis import Axis
from numpyro_gvi.losses.integrals.special import leading
from numpyro_gvi.tracing.wrappers import TRUNCATIONS, bounds_of, innermost

_LIGHT_TAILED = np.array([-7.0, -3.0, 0.0, 3.0, 7.0])
_HEAVY_TAILED = np.array([-40.0, -10.0, -2.5, 0.0, 2.5, 10.0, 40.0])
_LOCATION_SCALE = {
    dist.Normal: _LIGHT_TAILED,
    **dict.fromkeys(
        [dist.AsymmetricLaplace, dist.Cauchy, dist.Gumbel, dist.Laplace, dist.Logistic, dist.SoftLaplace],
        _HEAVY_TAILED,
    ),
    dist.StudentT: _HEAVY_TAILED,
}
_ZOOM = np.r_[0, np.arange(1, 9), -np.arange(1, 9)] / 8
_ZOOM_ROUNDS = 12
_LADDER = 3.0 ** np.arange(-25, 26)
_SPREAD = np.array([1.0, 3.0, 9.0, 40.0])
_DRAWS, _KEPT_DRAWS = 64, np.array([0, 2, 6, 14, 25, 38, 49, 57, 61, 63])


def knots_of(distribution: dist.Distribution, batch: tuple[int, ...]) -> Array:
    """Knots of shape ``(count, *batch)``, from the parameters if the family is known, else by search."""
    d = innermost(distribution)
    family, steps = type(d), lambda values: leading(values, len(batch))
    if family in _LOCATION_SCALE:
        parts = [d.loc + d.scale * steps(_LOCATION_SCALE[family])]
    elif family in (dist.Gamma, dist.Chi2):
        parts = [stop_gradient(d.mean * jnp.exp(steps(_LIGHT_TAILED) / jnp.sqrt(d.concentration + 1)))]
    elif family is dist.LogNormal:
        parts = [jnp.exp(knots_of(d.base_dist, batch))]
    elif family is dist.Uniform:
        parts = [d.low + (d.high - d.low) * steps([0.0, 0.5, 1.0])]
    elif family is dist.FoldedDistribution:
        parts = [jnp.abs(knots_of(d.base_dist, batch))]
    elif family in TRUNCATIONS:
        parts = [knots_of(d.base_dist, batch)]
    elif family is dist.MixtureSameFamily:
        parts = list(
            jnp.moveaxis(_component_knots(d.component_distribution, (*batch, d.mixture_size)), -1, 0)
        )
    elif family is dist.MixtureGeneral:
        parts = [_component_knots(component, batch) for component in d.component_distributions]
    else:
        parts = _found_knots(d, batch)
    return jnp.concatenate([jnp.broadcast_to(part, (len(part), *batch)) for part in parts])


def splits_for(distribution: dist.Distribution) -> int:
    """More bisections for a user's class, whose kinks and modes are unknown."""
    return 10 if _is_numpyro_class(innermost(distribution)) else 40


def has_sampler(distribution: dist.Distribution) -> bool:
    """Whether the class defines ``sample``."""
    return type(innermost(distribution)).sample is not dist.Distribution.sample


def _is_numpyro_class(d: dist.Distribution) -> bool:
    return type(d).__module__.startswith("numpyro.")


def _component_knots(component: dist.Distribution, batch: tuple[int, ...]) -> Array:
    """A mixture's density jumps where a component's support ends."""
    ends = [end for end in bounds_of(component.support) or () if end is not None]
    rows = [jnp.broadcast_to(jnp.asarray(end, float), (1, *batch)) for end in ends]
    knots = jnp.concatenate([knots_of(component, batch), *rows])
    return jnp.where(jnp.isfinite(knots), knots, knots[:1])


def _found_knots(d: Any, batch: tuple[int, ...]) -> list[Array]:
    low, high = bounds_of(d.support) or (None, None)
    if d.support.is_discrete:
        low, high = (None if low is None else low - 0.5), (None if high is None else high + 0.5)
    parts = [_around_the_mode(d.log_prob, Axis.between(low, high), batch)]
    if has_sampler(d) and not _is_numpyro_class(d):
        # Draws reveal further modes. They only place knots, so a fixed key is right.
        draws = stop_gradient(d.sample(jax.random.key(0), (_DRAWS,))).astype(float)
        kept = jnp.sort(draws, 0)[_KEPT_DRAWS]
        parts.append(kept.reshape(-1, *(1,) * (len(batch) + 1 - kept.ndim), *kept.shape[1:]))
    return parts


def _around_the_mode(log_density: Callable[[Array], Array], axis: Axis, batch: tuple[int, ...]) -> Array:
    """Zoom in on the highest point, then measure how fast the density falls on each side."""
    first, last = (jnp.broadcast_to(limit, batch) for limit in axis.limits())

    def point(u: Array) -> Array:
        return axis.point(jnp.clip(u, first, last))[0]

    def height(x: Array) -> Array:
        # With the step included, a density that is infinite at an end still has a peak inside.
        log_step = 0.0 if axis.is_real_line else axis.point(axis.coordinate(x))[1]
        value = stop_gradient(log_density(x) + log_step)
        return jnp.where(jnp.isnan(value), -jnp.inf, value)

    def zoom(centre: Array, reach: Array) -> tuple[Array, Array]:
        u = jnp.clip(centre + reach * leading(_ZOOM, len(batch)), first, last)
        heights = height(point(u))
        return jnp.take_along_axis(u, jnp.argmax(heights, 0)[None], 0)[0], heights.max(0)

    reaches = (last - first) / 2 * leading(8.0 ** -np.arange(_ZOOM_ROUNDS), len(batch))
    mode, peaks = jax.lax.scan(zoom, ((first + last) / 2).astype(float), reaches)

    def offset(by: Array) -> Array:
        return point(mode) + by if axis.is_real_line else point(mode + by)

    ladder = leading(_LADDER, len(batch))
    fallen = (height(offset(jnp.concatenate([-ladder, ladder]))) < peaks[-1] - 1).reshape(2, -1, *batch)
    left, right = jnp.min(jnp.where(fallen, ladder, ladder[-1]), 1) / 2
    if not axis.is_real_line:
        left, right = jnp.minimum(left, 1.0), jnp.minimum(right, 1.0)
    spread = leading(_SPREAD, len(batch))
    return stop_gradient(offset(jnp.concatenate([-left * spread, jnp.zeros((1, *batch)), right * spread])))
