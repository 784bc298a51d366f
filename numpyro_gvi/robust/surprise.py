"""Two numbers for each row under a fit: how surprising it is, and how far it decides its own prediction."""

import math
from functools import cached_property
from typing import Any

import numpy as np
import scipy.special

from numpyro_gvi.checking.framing import Frame, GaussianFrame, LocalFrame
from numpyro_gvi.energy.energy import Energy
from numpyro_gvi.energy.nest import even_noise
from numpyro_gvi.fitting.gaussian_fit import Settled

#: By site, an array with an entry for each row.
Rows = dict[str, np.ndarray]

# At a power this small, a row's log-weight over the power is its log-density less the typical one.
_SMALL_POWER = 0.1
# That of Student's t with a quarter of a degree of freedom. More is rounding.
_HEAVIEST_TAIL = 3.0
# Draws are so many, unless they would cost more than this in rows and coordinates.
_MOST_DRAWS, _BUDGET = 256, 4e6
# No draw's log-weight is further above the median one.
_HEAVIEST = 3.0
# A row's density is searched for a peak at draws that are so many times as wide.
_REACH = 4.0
# A peak that is further than so many sds explains no row.
_FURTHEST = 6.0
# The draw nearest to a peak is so many times less surprising than a typical one. Under heavy tails it is not,
# but then its surprise is within the second multiple of an outlier's.
_NEARER, _LOW = 30, 6
#: A row with more leverage than this decides its own prediction.
ALONE = 0.5
# A row is an outlier if fewer rows than this would be as surprising by chance.
_FALSE_DISCOVERIES = 0.1
# Each worse row after the first adds this, as a pair is often chance. With less, outliers that stay in widen
# the noise and let the others in, round after round.
_FOR_EACH_OTHER = 0.3
# A row with such a chance is never one.
_COMMON = 0.1
# Where the outliers end, at most this share of the rows are sound.
_SOUND_AT_THE_CUT = 0.5
#: An outlier is mild within so many times the surprise that makes one, and gross beyond.
MILD = 3.0


def _shortfalls(energy: Energy, sites: list[str], points: np.ndarray, power: float = _SMALL_POWER) -> Rows:
    found = energy.with_power(sites, power).at(
        points, lambda all_: {name: (all_.rows[name].log_weights, all_.rows[name].counts) for name in sites}
    )
    return {
        name: np.where(
            counts > 0,
            width_of(energy, name) / 2 - np.nan_to_num(own, nan=-1e30).clip(-1e30, 1e30) / power,
            np.nan,
        )
        for name, (own, counts) in found.items()
    }


def _heaviness(energy: Energy, point: np.ndarray, shortfalls: Rows) -> dict[str, float]:
    """How much more a site's log-density varies by chance than `chances` assumes: 1.6 times for a Cauchy.

    The typical log-density rises with the power, at half of that variance.
    """
    found = {}
    for name, own in _shortfalls(energy, list(shortfalls), point[None], 2 * _SMALL_POWER).items():
        rise = np.ma.filled(np.ma.median(np.ma.masked_invalid(own[0] - shortfalls[name][0])), 0)
        powers = _SMALL_POWER * np.array([1, 2])
        assumed = (width_of(energy, name) + 1) / 2 * np.subtract(*np.log1p(powers) / powers)
        found[name] = math.sqrt(np.clip(rise / assumed, 1, _HEAVIEST_TAIL**2))
    return found


def surprises_at(
    energy: Energy, sites: list[str], points: np.ndarray, heaviness: dict[str, float] | None = None
) -> Rows:
    """How far each row's log-density is below a typical one: z²/2 for a Normal. NaN where it is masked.

    A heavy tail's count for less, by a ``heaviness`` that is the first point's unless it is given.
    """
    found = _shortfalls(energy, sites, points)
    heaviness = heaviness or _heaviness(energy, points[0], found)
    return {name: own / heaviness[name] for name, own in found.items()}


def width_of(energy: Energy, name: str) -> int:
    return math.prod(energy.layout.observed[name].event_shape)


def chances(energy: Energy, name: str, surprises: np.ndarray) -> np.ndarray:
    """About the chance of so much surprise: exact for an exponential tail, and too large for a Normal one."""
    return scipy.special.gammaincc((width_of(energy, name) + 1) / 2, np.maximum(surprises, 0))


def too_rare(chances: np.ndarray) -> np.ndarray:
    """Outliers by a step-up test (Benjamini and Hochberg, 1995), and under half of all. NaN is no row.

    Gross errors say nothing of how common mild ones are, so the test ignores rows with over `MILD` times a
    row's surprise. And a scale shrinks if its tail is cut, so the outliers end where rows stop being denser
    than chance explains (Soloff, Xiang and Fithian, 2024).
    """
    ranked = np.sort(chances[~np.isnan(chances)])
    worse, gross = np.arange(len(ranked)), np.searchsorted(ranked, ranked**MILD)
    by_chance = (len(ranked) - gross) * ranked
    passes = by_chance < _FALSE_DISCOVERIES + _FOR_EACH_OTHER * np.maximum(worse - gross - 1, 0)
    if not (passes := passes & (ranked < _COMMON)).any():
        return np.zeros(chances.shape, bool)
    last = np.argmax(np.where(passes, _SOUND_AT_THE_CUT * worse - by_chance, -np.inf))
    return (chances <= ranked[last]) & (chances < ranked[(len(ranked) - 1) // 2])


def most_by_chance(energy: Energy, name: str) -> float:
    """The surprise at which a lone row is `too_rare`."""
    rows = math.prod(energy.layout.observed[name].shape)
    return scipy.special.gammainccinv((width_of(energy, name) + 1) / 2, _FALSE_DISCOVERIES / rows)


def _at_the_peak(far: np.ndarray, places: np.ndarray, centre: np.ndarray, limit: float) -> np.ndarray:
    """The surprise of going to where a row's density is highest. See `Surprises._along_lines`."""
    order = places.argsort(0)
    ranked, columns = np.take_along_axis(far, order, 0), np.arange(len(centre))
    best, at = ranked.min(0), ranked.argmin(0)
    # Where the latents also move the noise, one draw may be low by luck. About a peak its neighbours are too.
    beside = np.maximum(*(ranked[np.clip(at + side, 0, len(far) - 1), columns] for side in (-1, 1)))
    sds = np.where(
        (best < ranked[0] - 1) & (beside <= ranked[0]), places[order[at, columns], columns], np.inf
    )
    # A peak that most lines pass is near, and may be nearer than the step that measured the places.
    sds[np.median(far.reshape(-1, 2, len(centre)).min(1), 0) > centre + 1] = 1
    is_low = best < np.maximum(np.median(far, 0) / _NEARER, _LOW * limit)
    return np.where(is_low, sds**2 / 2, np.inf)


class Surprises:
    """The rows of these robust ``sites`` of the ``energy``, under a ``fit`` of any loss."""

    def __init__(self, energy: Energy, sites: list[str], fit: Settled) -> None:
        self.energy, self.sites, self.fit = energy, sites, fit
        self.frame: Frame = LocalFrame(fit.nest) if fit.nest else GaussianFrame(fit.loc, fit.root)
        pairs = max(1, int(min(_MOST_DRAWS, _BUDGET / energy.effort)) // (2 * energy.lanes)) * energy.lanes
        self.noise = even_noise(pairs, len(fit.loc), signs=False)

    @cached_property
    def _centre(self) -> tuple[Rows, dict[str, float]]:
        points = self.frame(0 * self.noise[:1]).points
        found = _shortfalls(self.energy, self.sites, points)
        return found, _heaviness(self.energy, points[0], found)

    def at(self, noise: np.ndarray) -> Rows:
        """At these places in the fit's frame."""
        return surprises_at(self.energy, self.sites, self.frame(noise).points, self._centre[1])

    @property
    def with_scales_held(self) -> np.ndarray:
        return self.noise * (
            np.arange(len(self.fit.loc)) >= (len(self.fit.nest.root) if self.fit.nest else 0)
        )

    @cached_property
    def at_centre(self) -> Rows:
        found, heaviness = self._centre
        return {name: own[0] / heaviness[name] for name, own in found.items()}

    @cached_property
    def mean(self) -> Rows:
        return {name: own.mean(0, float) for name, own in self.at(self.with_scales_held).items()}

    @cached_property
    @np.errstate(all="ignore")
    def predictive(self) -> Rows:
        """With the fit's own uncertainty allowed for."""
        found = {}
        for name, drawn in self.at(self._widening * self.noise).items():
            drawn = (drawn.T + self._doubts).T
            # One draw may hit a narrow likelihood by luck, so the best is left out.
            drawn, limit = np.partition(drawn, 1, 0)[1:], most_by_chance(self.energy, name)
            by_draws = drawn[0] - np.log(np.exp(drawn[0] - drawn).mean(0))
            found[name] = own = np.minimum(self.at_centre[name], by_draws)
            # No draw may hit a narrow likelihood, though they pass it on both sides.
            may_peak = (self.leverages[name] > ALONE) | (drawn[0] < _LOW * limit)
            if (is_narrow := (own > limit / 2) & may_peak).any():
                far, places = (part[name][:, is_narrow] for part in self._along_lines)
                least = _at_the_peak(far, places, self.at_centre[name][is_narrow], limit)
                # It may pay to stop short. Without a nest the draws also vary the noise, which flatters that.
                least = np.fmin(least, np.min(far + places**2 / 2, 0)) if self.fit.nest else least
                least[self._out_of_reach(name, is_narrow, least < limit)] = np.inf
                own[is_narrow] = np.fmin(own[is_narrow], least)
        return found

    def _out_of_reach(self, name: str, rows: np.ndarray, seem_near: np.ndarray) -> np.ndarray:
        """Of the ``rows`` whose peaks ``seem_near``, those that their own steepest line does not lead to one.

        Where latents multiply, a wide draw can predict anything, at a cost that its place does not show.
        """
        centres, limit = self.at_centre[name][rows], most_by_chance(self.energy, name)
        tried = np.argsort(-centres * seem_near)[: min(seem_near.sum(), len(self.noise))]
        if not len(tried):
            return tried
        places = self._along_lines[1][name][:, rows][:, tried]
        ways = -places.T @ self.with_scales_held / (_REACH * len(places))
        ends = self.at(np.vstack([0.9 * _FURTHEST * ways, _FURTHEST * ways]))[name][:, rows]
        before, last = ends[np.arange(len(ends)), np.tile(tried, 2)].reshape(2, -1)
        return tried[(centres[tried] > before) & (before > last) & (last > limit)]

    @property
    def _widening(self) -> float:
        """A small sample's predictions have heavy tails, which only wide draws reach. Half of them count.

        Under a robust loss they would also reach its other minima.
        """
        is_robust = self.fit.energy.objective.redescends(self.energy.layout)
        return 1.0 if self.fit.nest or is_robust else 1 + 4 / (len(self.fit.loc) + 2)

    @cached_property
    def _doubts(self) -> np.ndarray:
        """Minus the log of each draw's weight. Unwidened ones only lose, where other rows rule them out."""
        points, log_volumes, _ = self.frame(self._widening * self.noise)
        excess = self.fit.energy.values(points) - log_volumes - np.sum(self.noise**2, 1) / 2
        least = 0 if self._widening == 1 else -_HEAVIEST
        doubts = np.nan_to_num(excess - np.nanmedian(excess), nan=1e30).clip(least, 1e30)
        return (doubts + np.log(np.exp(-doubts).mean())).astype(self.energy.dtype)

    @cached_property
    def _along_lines(self) -> tuple[Rows, Rows]:
        """The surprises at wide draws, and how many sds each draw moves a row's prediction away from it."""
        far, near = (self.at(reach * self.with_scales_held) for reach in (_REACH, 1 / _REACH**2))
        slopes = {name: own - own[np.arange(len(own)) ^ 1] for name, own in near.items()}
        return far, {name: _REACH * own / own.std(0) for name, own in slopes.items()}

    @cached_property
    @np.errstate(all="ignore")
    def leverages(self) -> Rows:
        """The variance of each row's prediction over that of its noise: 1 / n for one of n equal rows.

        That of a row of several values is their mean.
        """
        found: dict[str, Any] = {}
        for name, mean in self.mean.items():
            rise = 2 * (mean - self.at_centre[name])
            # Without a nest the noise's own scale varies too. That part grows with the surprise.
            rise /= 1 if self.fit.nest else np.maximum(self.at_centre[name], 1)
            found[name] = np.nan_to_num(rise / width_of(self.energy, name)).clip(0, 1)
        return found
