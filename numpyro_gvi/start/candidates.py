"""The points from which a robust loss is minimised: log-loss fits that weigh the rows in several ways."""

from enum import IntEnum
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_gvi.foundation.keys import streams
from numpyro_gvi.start.landscape import Landscape
from numpyro_gvi.start.newton import Minimum, Surface, at_rest, minimise

MOST_FOR_MANY_STARTS = 30
REWEIGHTINGS = 3
_SUBSETS = 32
# The log-loss is minimised from the typical point and from the best scattered ones, so many in all.
_PLAIN_STARTS = 6


class Weighting(IntEnum):
    """All but the last start from the best plain fit. Only that gives unusual covariates their weight."""

    PLAIN = 0
    ORDINARY = 1
    #: Surprising rows count for less. None is dropped, so a small group keeps its place.
    SOFT = 2
    #: The less likely half of the rows is dropped.
    TRIMMED = 3
    #: As `TRIMMED`, from a fit to a few rows at random.
    SUBSET = 4


class Candidates(NamedTuple):
    points: Array
    #: For the fits to half of the rows, that half's log-loss; infinite for the others.
    trimmed: Any = None


def soft_weights(surprise: Array) -> Array:
    """Those of a Student's t with two degrees of freedom."""
    return 1 / (1 + surprise)


def _origins(landscape: Landscape) -> Array:
    typical = landscape.typical[landscape.free]
    if landscape.layout.size > MOST_FOR_MANY_STARTS:
        return typical[None]
    points = typical + landscape.scatter()[:, landscape.free]
    # Softened as well, or the outliers would choose.
    energies = jax.vmap(lambda point: jnp.arcsinh(landscape.log_loss(point, {})[0] / 10).sum())(points)
    return points[jnp.argsort(jnp.nan_to_num(energies, nan=jnp.inf).at[0].set(-jnp.inf))[:_PLAIN_STARTS]]


def _weighted_fits(landscape: Landscape) -> Candidates:
    origins, with_subsets = _origins(landscape), landscape.layout.size <= MOST_FOR_MANY_STARTS
    kinds = np.array([0] * len(origins) + [1, 2, 3] + [Weighting.SUBSET] * _SUBSETS * with_subsets)
    generator, shapes = np.random.default_rng(0), jax.tree.map(jnp.shape, landscape.ordinary)
    chances = {name: generator.random((len(kinds), *shapes[name]), np.float32) for name in landscape.robust}

    surface = Surface.of(landscape.log_loss)

    def fit(best: tuple[Array, Array], inputs: Any) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
        kind, origin, chance = inputs

        def weights(surprise: Array, ordinary: Array, first: Array) -> Array:
            trims = (kind == Weighting.SUBSET) | ((kind == Weighting.TRIMMED) & ~first)
            softens, guards = (kind == Weighting.SOFT) & ~first, (kind != Weighting.PLAIN) & ~trims
            by_response = jnp.where(trims, surprise == 0, jnp.where(softens, soft_weights(surprise), 1.0))
            return by_response * jnp.where(guards, ordinary, 1.0)

        def stage(index: Array, found: Minimum) -> Minimum:
            by_chance = (index == 0) & (kind == Weighting.SUBSET)
            surprises = landscape.surprises(found.point, chance if with_subsets else None, by_chance)
            own = {k: weights(surprises[k], landscape.ordinary[k], index == 0) for k in surprises}
            return minimise(surface, found._replace(context=own))._replace(context=None)

        is_fresh = (kind == Weighting.PLAIN) | (kind == Weighting.SUBSET)
        stages = jnp.where(kind <= Weighting.ORDINARY, 2, REWEIGHTINGS + 1)
        found = jax.lax.fori_loop(0, stages, stage, at_rest(jnp.where(is_fresh, origin, best[0])))
        energy = jnp.nan_to_num(found.energy, nan=jnp.inf, posinf=jnp.inf)
        is_best = (kind == Weighting.PLAIN) & (energy < best[1])
        best = jnp.where(is_best, found.point, best[0]), jnp.where(is_best, energy, best[1])
        return best, (found.point, jnp.where(kind >= Weighting.TRIMMED, energy, jnp.inf))

    # One after another, each stops when it is done, and the program stays small.
    inputs = kinds, origins[np.arange(len(kinds)) * (kinds == Weighting.PLAIN)], chances
    (plain, _), (points, trimmed) = jax.lax.scan(fit, (origins[0], jnp.full((), jnp.inf)), inputs)
    last = len(origins) - 1
    return Candidates(points[last:].at[0].set(plain), trimmed[last:])


def candidates(landscape: Landscape) -> Candidates:
    """The points worth ranking. Under a robust loss, a `Weighting` is the index of its first fit."""
    layout, typical = landscape.layout, landscape.typical[landscape.free][None]
    if landscape.robust:
        return _weighted_fits(landscape)
    if landscape.objective.redescends(layout) and all(latent.proper for latent in layout.latents.values()):

        def from_prior(key: Array) -> Array:
            run = landscape.model.run(landscape.data, landscape.params, key, rows=landscape.rows, others=None)
            return landscape.flat(run)[landscape.free]

        drawn = jax.vmap(from_prior)(streams(landscape.key, _SUBSETS))
        return Candidates(jnp.concatenate([typical, drawn]))
    if layout.size <= MOST_FOR_MANY_STARTS:
        return Candidates(typical + landscape.scatter()[:, landscape.free])
    return Candidates(typical)
