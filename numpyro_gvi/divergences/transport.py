"""The optimal map from the guide to the prior, where it is known."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.special import ndtri

from numpyro_gvi.divergences.metric import Metric
from numpyro_gvi.divergences.pair.coordinates import factorised
from numpyro_gvi.divergences.pair.grids import prior_grid
from numpyro_gvi.divergences.pair.view import Pair
from numpyro_gvi.errors import Unavailable
from numpyro_gvi.foundation.gaussians import DENSE_LIMIT, Diagonal, Gaussian, whiten


class Transport(NamedTuple):
    #: From a draw of the guide to its partner under the prior.
    to_prior: Callable[[Array], Array]
    #: Kantorovich's potential for the cost ``|θ - θ'|^order``.
    potential: Callable[[Array], Array]


def optimal_map(divergence: Metric, order: int, pair: Pair) -> Transport:
    gaussians, q = divergence.gaussians(pair), pair.q_gaussian()
    if gaussians and order == 2 and (pair.size <= DENSE_LIMIT or isinstance(q, Diagonal)):
        q, prior = gaussians

        def to_prior(point: Array) -> Array:
            noise = whiten(q, point - q.loc)
            if isinstance(q, Diagonal) and isinstance(prior, Diagonal):
                return prior.push(noise)
            return prior.loc + matching_root(q, prior) @ noise

        return Transport(
            to_prior, lambda point: (point - q.loc) @ (point - to_prior(point) + q.loc - prior.loc)
        )
    if isinstance(q, Diagonal) and (order == 2 or pair.size == 1) and factorised(pair):
        return _by_quantiles(divergence, order, pair, q)
    raise Unavailable(
        "the optimal transport is known only between Gaussians or coordinate by coordinate; IPM() learns "
        "its potential"
    )


def _by_quantiles(divergence: Metric, order: int, pair: Pair, q: Diagonal) -> Transport:
    targets, mass, scores = normal_scores(pair)
    # Points of no mass were moved into the bulk, so they take the nearest end's place again.
    ends = jnp.where(mass > 0, targets, jnp.inf).min(0), jnp.where(mass > 0, targets, -jnp.inf).max(0)
    targets = jnp.where(mass > 0, targets, jnp.where(scores < 0, *ends))
    sources = q.loc + q.scale * scores
    starts = divergence.in_space(pair, sources)
    moves = starts - divergence.in_space(pair, targets)
    slopes = 2 * moves if order == 2 else jnp.sign(moves)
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


def normal_scores(pair: Pair) -> tuple[Array, Array, Array]:
    """A grid over each coordinate of a factorised prior: points, masses, and Normal scores of their ranks."""
    points, mass = prior_grid(pair)
    mass = mass / mass.sum(0)
    # Each tail is summed from its own end, as 1 - cdf has no digits left there.
    below, above = jnp.cumsum(mass, 0) - mass / 2, jnp.cumsum(mass[::-1], 0)[::-1] - mass / 2
    tail = ndtri(jnp.clip(jnp.minimum(below, above), 1e-25, 0.5))
    return points, mass, jnp.where(below < above, tail, -tail)


def matching_root(q: Gaussian, prior: Gaussian) -> Array:
    """The root of the prior's covariance that, driven by the guide's noise, gives the optimal coupling."""
    # The best rotation of one root onto the other is a stationary point, so it needs no gradient.
    left, _, right = jnp.linalg.svd(jax.lax.stop_gradient(prior.tril.T @ q.tril))
    return prior.tril @ left @ right
