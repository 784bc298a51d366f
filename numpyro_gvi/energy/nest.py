"""A hierarchy by its curvature: Newton's method on the rest, and on the scales with that summed out."""

from typing import NamedTuple

import numpy as np

from numpyro_gvi.energy.energy import Energy
from numpyro_gvi.energy.partition import hidden_scales, known_scales, own_sds, partition
from numpyro_gvi.energy.scale_search import EXACT, MISLED, ScaleSearch
from numpyro_gvi.energy.surrogate import Surrogate, measure

_ROUNDS, _DRAWS = 16, 32
_SIZES = np.array([0, 4.0**-5, 4.0**-4, 1 / 64, 1 / 16, 1 / 4, 1 / 2, 1, 2, 4])


class Nest(NamedTuple):
    """The rest given the scales at their mode, and a root of the scales' covariance."""

    energy: Energy
    surrogate: Surrogate
    root: np.ndarray
    #: The objective after each step, with the scales at a point.
    history: list[float]

    @property
    def free_energy(self) -> float:
        """Minus the log of its mass."""
        return self.history[-1] - np.log(np.sqrt(2 * np.pi) * self.root.diagonal()).sum()

    def along_scales(self) -> list[tuple[Surrogate, Surrogate]]:
        """An sd ahead and behind, along each column of the `root`."""
        return [(self.surrogate.moved(column), self.surrogate.moved(-column)) for column in self.root.T]

    @np.errstate(all="ignore")
    def rises(self, distance: float) -> np.ndarray:
        """How far the scales' log density falls at so many sds: behind, and ahead, along each column."""
        search = _search_in(self)
        ways = np.vstack([np.zeros(len(self.root)), -distance * self.root.T, distance * self.root.T])
        here, *ends = (search.marginal(self.surrogate.moved(way)).value for way in ways)
        return np.reshape(ends, (2, -1)) - here

    @np.errstate(all="ignore")
    def lifts(self) -> np.ndarray:
        """For each coordinate, its `ScaleSearch.lifts`, or 0 if it is no scale."""
        found = np.zeros(self.energy.layout.size)
        found[self.surrogate.pattern.scales] = _search_in(self).lifts(self.surrogate, self.root)
        return found


def even_noise(pairs: int, size: int, signs: bool = True) -> np.ndarray:
    """Draws that are the same for every key, each followed by its mirror image.

    Where there are enough, each covariance is exact. Else ``signs`` have each variance exact.
    """
    random = np.random.default_rng(0)
    if size <= pairs:
        half = np.linalg.qr(random.standard_normal((pairs, size)))[0] * np.sqrt(pairs)
    else:
        half = random.choice([-1.0, 1.0], (pairs, size)) if signs else random.standard_normal((pairs, size))
    return np.stack([half, -half], 1).reshape(-1, size)


def _noise(energy: Energy, size: int) -> np.ndarray:
    return even_noise((_DRAWS if energy.cost < 50_000 else energy.lanes) // 2, size)


def _search_in(nest: Nest) -> ScaleSearch:
    return ScaleSearch(nest.energy, _noise(nest.energy, len(nest.surrogate.unit)))


def _settled(
    energy: Energy, scales: np.ndarray, loc: np.ndarray, unit: np.ndarray, follows_units: bool
) -> Nest | None:
    if (pattern := partition(energy, loc, scales, unit)) is None or not len(pattern.rest):
        return None
    noise = _noise(energy, len(pattern.rest))
    offsets = np.zeros((len(noise), len(loc)))
    offsets[:, pattern.rest] = noise * np.minimum(unit, 1)[pattern.rest] / 2
    kept, scale_root, history = None, 0.2 * np.eye(len(pattern.scales)), list[float]()
    last, best, slack, drift = np.inf, np.inf, 1 + len(loc) / 1000, 0.0
    for _ in range(_ROUNDS):
        if (surrogate := measure(energy, pattern, loc + offsets, unit)) is None:
            break
        step = surrogate.given.mean - loc
        along = energy.values(loc + _SIZES[:, None] * step)
        # The mean is off the mode by less than a typical draw is. A step that is worse than that is no guide.
        if not along[_SIZES == 1][0] < along.min() + len(loc) / 2 + 1:
            if not along.argmin():
                offsets /= 4
            loc = loc + _SIZES[along.argmin()] * step
            continue
        search = ScaleSearch(energy, noise)
        found, scale_root, steps, holds = search.best(surrogate, scale_root)
        later, history, (error, steep) = found.surrogate, history + steps, search.misfit(found)
        loc, offsets = later.given.mean, later.offsets(noise)
        unit = unit.copy()
        unit[pattern.rest] = later.unit / np.sqrt(np.abs(later.precision.diagonal()))
        unit[pattern.scales] = np.minimum(np.linalg.norm(scale_root, axis=1), 0.2)
        if kept is None or history[-1] < best + slack or drift >= EXACT / 2:
            kept, steepness = Nest(energy, later, scale_root, history), steep
        if follows_units:
            energy, drift = energy.following(loc, loc + offsets)
        # Rounds may swing to and fro, so they end on the way down once they bring no new best.
        has_ended = best - slack < history[-1] < last + slack or (holds and error < EXACT)
        # Values in other units are not comparable.
        last, best = history[-1], min(history[-1], best if drift < EXACT / 2 else np.inf)
        if has_ended and drift < EXACT / 2:
            break
    return kept._replace(energy=energy) if kept and abs(np.log(steepness)) < np.log(MISLED) else None


@np.errstate(all="ignore")  # Trials may lie where the energy is not finite.
def nest_about(energy: Energy, loc: np.ndarray, root: np.ndarray, follows_units: bool = False) -> Nest | None:
    """From a Gaussian that is near. None if the model has no such law, or too many dense links.

    If it ``follows_units``, the nest's energy has the losses' units at its own centre.
    """
    energy.prepare()
    loc, root = np.asarray(loc, float), np.asarray(root, float)
    unit = own_sds(energy, loc, root if root.ndim == 1 else 1 / np.linalg.norm(np.linalg.inv(root), axis=0))
    if not np.isfinite(unit).all():
        return None
    known = known_scales(energy.layout)
    if (nest := _settled(energy, known, loc, unit, follows_units)) is None:
        others = unit * ~np.isin(np.arange(len(loc)), known)
        hidden = hidden_scales(energy, loc, lambda noise: noise * others, lambda slopes: slopes * others)
    else:
        first = nest.surrogate
        hidden = hidden_scales(nest.energy, first.given.mean, first.offsets, first.whitened)
    later = _settled(energy, np.union1d(known, hidden), loc, unit, follows_units) if len(hidden) else None
    return later or nest
