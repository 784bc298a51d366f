"""The limit at which each row would have been censored, where the data hold only a time and a flag.

A censored row shows its own. Any other gets one beyond its time, from the Kaplan-Meier estimate of their law.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array

from numpyro_gvi.tracing.observations import Observation
from numpyro_gvi.tracing.wrappers import element_mask, innermost, over_event

SIDES = {dist.RightCensoredDistribution: 1, dist.LeftCensoredDistribution: -1}
# Its multiples spread more evenly over the unit interval than random numbers do.
_GOLDEN = (math.sqrt(5) - 1) / 2


class Limits(NamedTuple):
    """One of the two is infinite. ``spread`` is the distance between the quartiles of the events' times."""

    low: Any
    high: Any
    spread: Array


def flags_of(distribution: dist.Distribution) -> tuple[int, Array] | None:
    """The side, 1 for the right, and the flags of a likelihood that has them, as its components may."""
    bare = innermost(distribution)
    if isinstance(bare, dist.MixtureGeneral):
        return next(filter(None, map(flags_of, bare.component_distributions)), None)
    if isinstance(bare, dist.MixtureSameFamily):
        found = flags_of(bare.component_distribution)
        return found and (found[0], jnp.atleast_1d(found[1])[..., 0])
    return next(((side, bare.censored) for kind, side in SIDES.items() if isinstance(bare, kind)), None)


def imputed_limits(site: Observation, rng_key: Array | None = None) -> Limits:
    """For a site with flags. They are drawn if there is a key, and else spread evenly over their law."""
    law, found = site.distribution, flags_of(site.distribution)
    assert found is not None
    (side, censored), shape, is_count = found, site.shape + law.event_shape, law.support.is_discrete
    # A censored count is above its limit on the right, and at most its limit on the left.
    times = site.value.astype(float) + 0.5 * censored * is_count
    counts = over_event(jnp.where(site.mask, site.scale, 0.0), law.event_dim) * element_mask(law)
    parts = [jnp.broadcast_to(part, shape).ravel() for part in (side * times, censored, counts)]
    times, censored, counts = jax.lax.stop_gradient(parts)
    limits, spread = _on_the_right(times, censored, counts, rng_key)
    limits = side * limits.reshape(shape)
    limits = jnp.floor(limits) if is_count else limits
    return Limits(-np.inf, limits, spread) if side > 0 else Limits(limits, np.inf, spread)


def _on_the_right(times: Array, censored: Array, counts: Array, rng_key: Array | None) -> tuple[Array, Array]:
    places = jnp.arange(times.size)
    # An event comes before a censoring at the same time.
    times, censored, counts, order = jax.lax.sort((times, censored, counts, places), num_keys=2)
    at_risk = jnp.cumsum(counts[::-1])[::-1]
    hazards = jnp.where(censored & (counts > 0), counts / jnp.where(at_risk > 0, at_risk, 1.0), 0.0)
    cumulative = -jnp.cumsum(jnp.log1p(-jnp.minimum(hazards, 1 - 1e-6)))
    if rng_key is None:
        shares = (jnp.cumsum(~censored & (counts > 0)) * _GOLDEN) % 1
    else:
        shares = jax.random.uniform(rng_key, times.shape)
    later = jnp.searchsorted(cumulative, cumulative - jnp.log(jnp.maximum(shares, 1e-4)) + 1e-6)
    beyond = jnp.where(later < times.size, times[jnp.minimum(later, times.size - 1)], jnp.inf)
    limits = jnp.where(censored, times, jnp.maximum(beyond, jnp.nextafter(times, jnp.inf)))
    # Most rows may be censored at one time, so only the events show a spread.
    events = jnp.cumsum(jnp.where(censored, 0.0, counts))
    quartiles = times[jnp.searchsorted(events, events[-1] * jnp.array([0.25, 0.75]))]
    spread = quartiles[1] - quartiles[0]
    return jnp.zeros_like(limits).at[order].set(limits), jnp.where(spread > 0, spread, 1.0)
