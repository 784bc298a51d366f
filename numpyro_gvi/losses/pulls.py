"""Row weights from a loss's own slopes, for a loss that does not state them.

A row is moved from its prediction out to its value. Least squares would pull in proportion to the distance,
and the weight is the share of that pull which the loss keeps: ``ψ(r) / (r ψ′(0))`` for an M-estimator.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from numpyro.distributions import constraints

from numpyro_gvi.errors import attempt
from numpyro_gvi.losses.loss import Loss
from numpyro_gvi.losses.sites import all_values, as_float, support_of
from numpyro_gvi.tracing.observations import Observation
from numpyro_gvi.tracing.private import without_validation
from numpyro_gvi.tracing.wrappers import LABELS, innermost, over_event, typical_value

# Shares of the way. The nearest is still inside the loss's width for a row that is 10^13 widths out.
_SHARES = np.append(0.0, 8.0 ** np.arange(-15, 1))
# Up to this share of its greatest slope a loss is nearly a parabola: Welsch's to 1%, and Huber's exactly.
_STILL_QUADRATIC = 0.25

_ByRow = Callable[[Observation], Array]


def derived_weights(loss: Loss, site: Observation, rng_keys: Array) -> Array:
    """Each row's weight, from 0 to 1, or NaN where it has no meaning. Simulations average over the keys."""

    def of_rows(site: Observation) -> Array:
        return jax.vmap(lambda key: loss.pointwise(site, key))(rng_keys).mean(0)

    site = replace(site, distribution=without_validation(site.distribution), value=all_values(site))
    bare = innermost(site.distribution)
    has_labels = bare.support is constraints.boolean or isinstance(bare, LABELS)
    if not loss.couples_rows:
        # A user's loss may have no derivative in the data, and fail in any way of its own.
        found = attempt(
            lambda: _of_labels(of_rows, site, rng_keys[0]) if has_labels else _of_values(of_rows, site)
        )
        if not isinstance(found, Exception):
            return found
    return jnp.full(site.shape, jnp.nan)


def _minus_log_prob(site: Observation) -> Array:
    return -jnp.broadcast_to(site.distribution.log_prob(site.value), site.shape)


def _of_values(of_rows: _ByRow, site: Observation) -> Array:
    law, value = site.distribution, as_float(site.value)
    centre = jnp.broadcast_to(as_float(typical_value(law)), value.shape)
    if support_of(law).is_discrete:
        centre = jnp.broadcast_to(jnp.where(jnp.isfinite(law.mean), law.mean, centre), value.shape)
    way = value - centre
    length = over_event(jnp.max(jnp.abs(way), tuple(range(-law.event_dim, 0))), law.event_dim)
    unit, shares = way / jnp.where(length > 0, length, 1.0), jnp.asarray(_SHARES, value.dtype)

    def along(fn: _ByRow) -> tuple[Array, Array]:
        def at(share: Array) -> tuple[Array, Array]:
            return jax.jvp(lambda y: fn(replace(site, value=y)), (centre + share * way,), (unit,))

        return jax.lax.map(at, shares)

    values, slopes = along(of_rows)
    # Measured from the prediction's own slope, a parabola has the weight 1 wherever its vertex is.
    rises = jnp.nan_to_num(slopes - slopes[0])
    near = jnp.maximum(jnp.argmax(rises > _STILL_QUADRATIC * rises.max(0), 0) - 1, 0)[None]

    def when_near(rises: Array) -> Array:
        return jnp.take_along_axis(rises, near, 0)[0]

    weights = rises[-1] / when_near(rises) * shares[near[0]]
    # A loss that pulls as the log-loss does discounts nothing, however skewed the likelihood is.
    if not isinstance(plain := attempt(lambda: along(_minus_log_prob)[1]), Exception):
        weights = jnp.fmax(weights, slopes[-1] / plain[-1] * when_near(plain - plain[0]) / when_near(rises))
    is_smooth = when_near(rises) > 0
    weights = jnp.where(is_smooth, jnp.clip(weights, 0.0, 1.0), jnp.nan)
    has_risen, is_flat = values[-1] > values[0], (slopes[-1] == 0) & ~is_smooth
    return jnp.where(is_flat, jnp.where(has_risen, 0.0, 1.0), weights)


def _of_labels(of_rows: _ByRow, site: Observation, rng_key: Array) -> Array:
    """No value lies between two labels, so the law moves instead: against the likeliest label's weight."""
    labels = site.distribution.expand(site.shape).enumerate_support()
    likeliest = jnp.argmax(site.distribution.log_prob(labels), 0).astype(site.value.dtype)
    leaves, structure = jax.tree.flatten(site.distribution)
    leaves = [as_float(leaf) for leaf in leaves]
    # In proportion to each parameter, and centred, so that probabilities still sum to 1.
    ways = [jax.random.normal(rng_key, leaf.shape) for leaf in leaves]
    if isinstance(innermost(site.distribution), dist.CategoricalProbs):
        ways = [p * (way - jnp.sum(p * way, -1, keepdims=True)) for p, way in zip(leaves, ways, strict=True)]

    def against_the_log_loss(value: Array) -> Array:
        def both(leaves: list[Any]) -> tuple[Array, Array]:
            moved = replace(site, distribution=jax.tree.unflatten(structure, leaves), value=value)
            return of_rows(moved), _minus_log_prob(moved)

        own, plain = jax.jvp(both, (leaves,), (ways,))[1]
        return jnp.abs(own / plain)

    weights = against_the_log_loss(site.value) / against_the_log_loss(likeliest)
    return jnp.where(site.value == likeliest, 1.0, jnp.minimum(weights, 1.0))
