"""Wasserstein distances."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jax import Array

from numpyro_gvi.divergences.divergence import Estimate
from numpyro_gvi.divergences.metric import Metric
from numpyro_gvi.divergences.pair.coordinates import factorised, prior_is_elementwise
from numpyro_gvi.divergences.pair.grids import mean_unless_heavy, unless_divergent
from numpyro_gvi.divergences.pair.requirements import additive_scale, require_unscaled
from numpyro_gvi.divergences.pair.view import Pair
from numpyro_gvi.divergences.transport import Transport, matching_root, normal_scores, optimal_map
from numpyro_gvi.errors import GVIError
from numpyro_gvi.foundation.gaussians import DENSE_LIMIT, Diagonal, Gaussian, whiten
from numpyro_gvi.foundation.keys import stream
from numpyro_gvi.foundation.numerics import safe_sqrt

_DRAWS = 32


class Wasserstein(Metric):
    """The least ``(E |θ - θ'|^order)^(1 / order)`` over couplings of the guide and the prior.

    Its posterior is too narrow, often a point, and depends on units.

    Parameters
    ----------
    order
        1 or 2. The distance between points is Euclidean.
    squared
        Whether to use the square of the distance of order 2, which adds over independent latents.
    space
        ``"unconstrained"`` or ``"constrained"``: where distances are measured.

    Examples
    --------
    >>> Wasserstein(2, squared=True)
    Wasserstein(order=2, squared=True, space='unconstrained')
    """

    def __init__(self, order: int = 2, *, squared: bool = False, space: str = "unconstrained") -> None:
        if order not in (1, 2) or (squared and order == 1):
            raise GVIError(f"The order must be 1 or 2, and 2 if squared, but it is {order!r}.")
        self.order, self.squared = int(order), bool(squared)
        super().__init__(space)

    @property
    def handles_scales(self) -> bool:
        return self.squared

    @property
    def convex(self) -> bool:
        return self.squared or self.order == 1

    def transport(self, pair: Pair) -> Transport:
        return optimal_map(self, self.order, pair)

    def best_response(self, pair: Pair) -> tuple[Array, Any]:
        potential = self.transport(pair).potential
        factor = 1.0 if self.convex else 1 / (2 * self.estimate(pair).value)
        return self.priced(pair, lambda draw: factor * potential(draw.point))

    def moving_costs(self, locations: Callable[[], np.ndarray]) -> np.ndarray:
        return scipy.spatial.distance.cdist(locations(), locations()) ** self.order

    def between(self, pair: Pair) -> Estimate:
        if self.order == 1:
            return self._cost(pair)
        cost = Estimate.total(self._cost(part).times(additive_scale(part)) for part in pair.components())
        return cost if self.squared else cost.mapped(pair, safe_sqrt)

    def _cost(self, pair: Pair) -> Estimate:
        """The distance to the power of its order."""
        gaussians = self.gaussians(pair)
        if gaussians and self.order == 2 and (pair.size <= DENSE_LIMIT or isinstance(gaussians[0], Diagonal)):
            return Estimate.of(pair, _gaussian_cost(*gaussians), self.route("closed form"))
        q = pair.q_gaussian()
        if isinstance(q, Diagonal) and (self.order == 2 or pair.size == 1) and factorised(pair):
            return Estimate.of(pair, self._by_quantiles(pair, q), self.route("quantiles"))
        require_unscaled(pair)
        how = f"an upper bound, by optimal assignment between {_DRAWS} coupled draws"
        return Estimate.of(pair, self._by_assignment(pair), self.route(how))

    def _by_quantiles(self, pair: Pair, q: Diagonal) -> Array:
        points, mass, scores = normal_scores(pair)
        moved = self.in_space(pair, q.loc + q.scale * scores) - self.in_space(pair, points)
        return unless_divergent(mass * jnp.abs(moved) ** self.order).sum()

    def _by_assignment(self, pair: Pair) -> Array:
        from optax.assignment import hungarian_algorithm

        def cost(x: Array, y: Array) -> Array:
            square = jnp.sum((x - y) ** 2, -1)
            return square if self.order == 2 else safe_sqrt(square)

        def matched_costs(draws: tuple[Array, Array]) -> Array:
            x, y = draws
            costs = jax.lax.stop_gradient(cost(x[:, None], y))
            # The assignment's loop need not end on costs that are not finite.
            rows, columns = hungarian_algorithm(jnp.where(jnp.isfinite(costs), costs, 0.0))
            return cost(x[rows], y[columns])

        draws = [self.in_space(pair, points) for points in coupled_draws(pair, pair.draws(_DRAWS, 2048))]
        size = min(_DRAWS, len(draws[0]))
        batches = len(draws[0]) // size
        x, y = (points[: batches * size].reshape(batches, size, -1) for points in draws)
        return mean_unless_heavy(jax.lax.map(matched_costs, (x, y)).ravel())


def _gaussian_cost(q: Gaussian, prior: Gaussian) -> Array:
    shift = jnp.sum((q.loc - prior.loc) ** 2)
    if isinstance(q, Diagonal) and isinstance(prior, Diagonal):
        return shift + jnp.sum((q.scale - prior.scale) ** 2)
    return shift + jnp.sum((q.tril - matching_root(q, prior)) ** 2)


def coupled_draws(pair: Pair, count: int) -> tuple[Array, Array]:
    """Draws from the guide and the prior that share their noise as far as is valid.

    Between independent draws, an assignment overstates the distance by far in more than a few dimensions.
    """
    from_prior, q = pair.sample_prior(count), pair.q_gaussian()
    if q is None or q.noise_size != q.size:
        return pair.sample_q(count), from_prior
    fresh = jax.random.normal(stream(pair.key, 5), from_prior.shape)
    ranks = jnp.argsort(jnp.argsort(from_prior, 0), 0)
    by_rank = jnp.take_along_axis(jnp.sort(fresh, 0), ranks, 0)

    def noise(point: Array, fresh: Array, by_rank: Array) -> Array:
        at_point, parts = pair.at(point), []
        for name in pair.names:
            own, prior = pair.layout.indices([name], pair.names), at_point.only([name]).prior_gaussian()
            if prior is not None:
                parts.append(whiten(prior, point[own] - prior.loc))
            else:
                parts.append((by_rank if prior_is_elementwise(pair, name) else fresh)[own])
        return jax.lax.stop_gradient(jnp.concatenate(parts))

    return jax.vmap(q.push)(jax.vmap(noise)(from_prior, fresh, by_rank)), from_prior
