"""The chance of a censored site's rows, against sound rows that are censored as they were.

A row's *depth* is the chance of its nearer tail, which for a censored row holds all that its bound allows.
A limit hides the depths beyond it, so fewer sound rows reach a given depth than twice that depth.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array

from numpyro_gvi.errors import GVIError
from numpyro_gvi.losses.integrals import Censored
from numpyro_gvi.losses.sites import find_part, unexpanded
from numpyro_gvi.tracing.limits import flags_of, imputed_limits
from numpyro_gvi.tracing.observations import Observation
from numpyro_gvi.tracing.precise import precise
from numpyro_gvi.tracing.tail_masses import log_tails
from numpyro_gvi.tracing.wrappers import CENSORINGS, interval_of


def is_censored(site: Observation) -> bool:
    law = site.distribution
    return isinstance(unexpanded(law), Censored) or find_part(law, CENSORINGS) is not None


def censored_chances(site_at: Callable[[Array], Observation], keys: Array) -> Array:
    site = site_at(keys[0])
    law, value = unexpanded(site.distribution), site.value.astype(float)
    # A count's upper tail includes the count itself.
    step = 1.0 if law.support.is_discrete else 0.0

    def mean_tails(points: Callable[[Any], tuple[Any, ...]]) -> Array:
        """The predictive chances up to each point, and above it."""

        def add(sums: Array, key: Array) -> tuple[Array, None]:
            here = unexpanded(site_at(key).distribution)
            at = jnp.stack([jnp.broadcast_to(point, site.shape) for point in points(here)])
            tails = log_tails(precise(here.base_dist if isinstance(here, Censored) else here), at)
            return sums + jnp.exp(jnp.stack(tails)), None

        return jax.lax.scan(add, jnp.zeros((2, len(points(law)), *site.shape)), keys)[0] / len(keys)

    if isinstance(law, Censored):
        below, above = mean_tails(lambda d: (jnp.clip(value, d.low, d.high), d.low, d.high))
        at_low, at_high = value <= law.low, value >= law.high
        depth = jnp.where(at_low, below[1], jnp.where(at_high, above[2], jnp.minimum(below[0], above[0])))
        on_the_left = (below[1] <= depth) * jnp.minimum(depth, 1 - above[2])
        return on_the_left + (above[2] <= depth) * jnp.minimum(depth, 1 - below[1])
    if isinstance(law, dist.IntervalCensoredDistribution):
        # The intervals of other values are unknown, so this takes a row at its least surprising.
        low, high = interval_of(law, value)
        below, above = mean_tails(lambda _: (low - step * (low == high), high))
        is_outside = law.left_censored & law.right_censored
        return 2 * jnp.where(is_outside, below[0] + above[1], jnp.minimum(above[0], below[1]))
    if (found := flags_of(law)) is None or law.event_shape:
        raise GVIError(
            f"tail_probabilities cannot see how each row of {site.name!r} was censored. Make the censored "
            "distribution the site's own likelihood, in a plate and not in to_event."
        )
    (side, censored), (low, high, _) = found, imputed_limits(site)
    below, above = mean_tails(lambda _: (value, value - step, high if side > 0 else low))
    hidden = above[2] if side > 0 else below[2]
    depth = jnp.where(censored, hidden, jnp.minimum(below[0], above[1]))
    return _over_all_limits(depth, hidden, jnp.broadcast_to(site.mask, site.shape))


def _over_all_limits(depth: Array, hidden: Array, counts: Array) -> Array:
    """The share of sound rows that are as deep, where each limit hides this much of one tail.

    It is a mean over the rows, as an event's own limit is only a guess.
    """
    hidden, total = jnp.sort(jnp.where(counts, hidden, jnp.inf), None), counts.sum()
    # The first limits leave that depth in sight in both tails, and the next in one. The rest show less.
    both, one = jnp.searchsorted(hidden, jnp.stack([depth, jnp.maximum(depth, 1 - depth)]), side="right")
    rest = jnp.cumsum(jnp.append(jnp.maximum(1 - hidden, 0.0), 0.0)[::-1])[::-1]
    return (both * jnp.minimum(2 * depth, 1.0) + (one - both) * depth + rest[one]) / total
