"""The optimal map from the guide to the prior, where it is known."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from numpyro_gvi.divergences.wasserstein import Wasserstein, matching_root, normal_scores
from numpyro_gvi.duality.unavailable import Unavailable
from numpyro_gvi.gaussians import DENSE_LIMIT, Diagonal, whiten
from numpyro_gvi.tracing.pair import Pair


class Transport(NamedTuple):
    #: From a draw of the guide to its partner under the prior.
    to_prior: Callable[[Array], Array]
    #: Kantorovich's potential for the cost ``|θ - θ'|^order``.
    potential: Callable[[Array], Array]


def transport(divergence: Wasserstein, pair: Pair) -> Transport:
    gaussians, q = divergence.gaussians(pair), pair.q_gaussian()
    if gaussians and divergence.order == 2 and (pair.size <= DENSE_LIMIT or isinstance(q, Diagonal)):
        q, prior = gaussians

        def to_prior(point: Array) -> Array:
            noise = whiten(q, point - q.loc)
            if isinstance(q, Diagonal) and isinstance(prior, Diagonal):
                return prior.push(noise)
            return prior.loc + matching_root(q, prior) @ noise

        return Transport(
            to_prior, lambda point: (point - q.loc) @ (point - to_prior(point) + q.loc - prior.loc)
        )
    if isinstance(q, Diagonal) and (divergence.order == 2 or pair.size == 1) and pair.factorised:
        return _by_quantiles(divergence, pair, q)
    raise Unavailable(
        "the optimal transport is known only between Gaussians or coordinate by coordinate; IPM() learns "
        "its potential"
    )


def _by_quantiles(divergence: Wasserstein, pair: Pair, q: Diagonal) -> Transport:
    targets, mass, scores = normal_scores(pair)
    # Points of no mass were moved into the bulk, so they take the nearest end's place again.
    ends = jnp.where(mass > 0, targets, jnp.inf).min(0), jnp.where(mass > 0, targets, -jnp.inf).max(0)
    targets = jnp.where(mass > 0, targets, jnp.where(scores < 0, *ends))
    sources = q.loc + q.scale * scores
    starts = divergence.in_space(pair, sources)
    moves = starts - divergence.in_space(pair, targets)
    slopes = 2 * moves if divergence.order == 2 else jnp.sign(moves)
    rises = jnp.diff(starts, axis=0) * (slopes[1:] + slopes[:-1]) / 2
    heights = jnp.concatenate([jnp.zeros((1, pair.size)), jnp.cumsum(rises, 0)])
    interpolate = jax.vmap(jnp.interp, (0, 1, 1))

    def potential(point: Array) -> Array:
        point = divergence.in_space(pair, point[None])[0]
        beyond = slopes[0] * jnp.minimum(point - starts[0], 0) + slopes[-1] * jnp.maximum(
            point - starts[-1], 0
        )
        return jnp.sum(interpolate(point, starts, heights) + beyond)

    return Transport(lambda point: interpolate(point, sources, targets), potential)
