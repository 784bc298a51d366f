"""The points from which a robust loss is minimised: log-loss fits that weigh the rows in several ways."""

from enum import IntEnum
from typing import Any, NamedTuple

import jax
import numpy as np

from numpyro_gvi.energy.energy import total
from numpyro_gvi.start.landscape import RANDOM_STARTS, Landscape
from numpyro_gvi.start.newton import Minimum, at_rest, minimise

MOST_FOR_MANY_STARTS = 30
REWEIGHTINGS = 3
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
    points: Any
    #: For the fits to half of the rows, that half's log-loss; infinite for the others.
    trimmed: Any = None


def soft_weights(surprise: Any) -> Any:
    """Those of a Student's t with two degrees of freedom."""
    return 1 / (1 + surprise)


def _best_plain_fit(landscape: Landscape) -> Minimum:
    xp, origins = landscape.xp, landscape.look.typical[landscape.free][None]
    plain = landscape.log_loss({name: xp.ones_like(own) for name, own in landscape.counts.items()})
    if landscape.layout.size <= MOST_FOR_MANY_STARTS:
        points = landscape.scatter()
        found = landscape.at(plain, points)
        # Softened, or the outliers would choose.
        parts = [*(own.losses.reshape(len(points), -1) for own in found.rows.values()), found.parts[:, -2:]]
        energies = xp.where(np.arange(len(points)) > 0, total(xp.arcsinh(xp.hstack(parts) / 10)), -np.inf)
        origins = points[xp.argsort(energies)[:_PLAIN_STARTS]]
    surface = landscape.surface(plain)
    fits = landscape.steering.map(lambda origin: minimise(surface, at_rest(origin, {})), origins)
    best = xp.argmin(total(fits.energy[:, None]))
    return jax.tree.map(lambda leaf: leaf[best], fits)


def _weighted_fits(landscape: Landscape) -> Candidates:
    xp, steering, ordinary = landscape.xp, landscape.steering, landscape.ordinary

    def fit(start: Minimum, weights: dict[str, Any]) -> Minimum:
        return minimise(landscape.surface(landscape.log_loss(weights)), start)

    def reweighted(start: Minimum, weigh: Any) -> Minimum:
        def refit(carry: tuple[Minimum, Any]) -> tuple[Minimum, Any]:
            surprises = landscape.surprises(carry[0].point)
            return fit(carry[0], {name: weigh(name, own) for name, own in surprises.items()}), carry[1] + 1

        return steering.while_loop(lambda carry: carry[1] < REWEIGHTINGS, refit, (start, 0))[0]

    def trimmed(start: Minimum) -> Minimum:
        return reweighted(start, lambda _, surprise: 1.0 * (surprise == 0))

    def from_subset(chance: dict[str, Any]) -> tuple[Any, Any]:
        few = {name: 1.0 * (own == 0) for name, own in landscape.surprises(typical, chance).items()}
        found = trimmed(fit(at_rest(typical, {}), few))
        return found.point, found.energy

    plain, typical = _best_plain_fit(landscape), landscape.look.typical[landscape.free]
    guarded = fit(plain, ordinary)
    soft = reweighted(guarded, lambda name, surprise: soft_weights(surprise) * ordinary[name])
    halved = trimmed(plain)
    points, energies = (
        xp.stack([own.point for own in (plain, guarded, soft, halved)]),
        xp.append(np.full(3, np.inf), halved.energy),
    )
    if landscape.layout.size <= MOST_FOR_MANY_STARTS:
        random = np.random.default_rng(0)
        chances = {
            name: random.random((RANDOM_STARTS, *own.shape), np.float32) for name, own in ordinary.items()
        }
        more = steering.map(from_subset, chances)
        points, energies = xp.vstack([points, more[0]]), xp.append(energies, more[1])
    return Candidates(points, total(energies[:, None]))


def candidates(landscape: Landscape) -> Candidates:
    """The points worth ranking. Under a robust loss, a `Weighting` is the index of its first fit."""
    look = landscape.look
    if landscape.robust:
        return _weighted_fits(landscape)
    if look.drawn is not None:
        return Candidates(landscape.xp.vstack([look.typical, look.drawn])[:, landscape.free])
    if landscape.layout.size <= MOST_FOR_MANY_STARTS:
        return Candidates(landscape.scatter())
    return Candidates(look.typical[landscape.free][None])
