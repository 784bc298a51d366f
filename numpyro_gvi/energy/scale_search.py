"""The search for a hierarchy's scales, with the rest summed out under a `Surrogate`."""

from typing import Any, NamedTuple

import numpy as np

from numpyro_gvi.energy.energy import Energy, total
from numpyro_gvi.energy.surrogate import Surrogate

_STEPS, _RECENTRINGS = 20, 2
# In unconstrained space: the longest step of a scale, its widest sd, and the widest difference taken in it.
_LONGEST, _WIDEST, _WIDEST_DIFFERENCE = 3.0, 1.5, 0.3
# A difference over more sds than this is taken again, unless it would be under this share of the energy.
_COARSE, _RESOLVED = 4.0, 1e-5
# The share by which a recentring may miss the gain that it promised.
_BORNE_OUT = 0.1
# The least share of its own curvature that a scale keeps when the others follow it.
_LEAST_SHARE = 0.1
#: In sds and in nats: a gradient that is off by less is exact, and a step that gains less is the last.
EXACT = 0.1
#: If the energy rises this many times as fast as the Gaussian says, or as slowly, the curvature has misled.
MISLED = 2.0
# A scale that the data leave vague is probed so far above, until that costs more than the rows can gain.
_LIFTS = 1.5 * np.arange(1, 17)
#: In nats: what a better minimum may gain on each row.
MOST_FOR_A_ROW = 10


class Marginal(NamedTuple):
    """Minus the log density of a surrogate's scales, and the gradient at each draw of the rest."""

    surrogate: Surrogate
    value: float
    gradients: np.ndarray

    @property
    def if_recentred(self) -> float:
        """The value without the error of the surrogate's mean, which a curved ridge makes large."""
        return self.value - self.surrogate.gain(self.gradients.mean(0)) if self.value < np.inf else np.inf


class BestScales(NamedTuple):
    at: Marginal
    #: A root of the scales' covariance.
    root: np.ndarray
    history: list[float]
    #: Whether the surrogate still leads the rest rightly about those scales.
    holds: bool


class ScaleSearch:
    """All its averages over the rest are taken at the same ``noise``."""

    def __init__(self, energy: Energy, noise: np.ndarray) -> None:
        self._energy, self._noise = energy, noise

    def marginal(self, surrogate: Surrogate) -> Marginal:
        energy, noise = self._energy, self._noise
        if not all(np.isfinite(term.hessian.data).all() for term in surrogate.terms):
            return Marginal(surrogate, np.inf, np.full((len(noise), energy.layout.size), np.nan))
        mean, factor = surrogate.given
        parts, gradients = energy.at(mean + surrogate.offsets(noise), lambda own: (own.parts, own.gradient))
        entropy = np.sum(np.log(surrogate.unit) - factor.log_pivots + np.log(2 * np.pi * np.e) / 2)
        value = float(np.nan_to_num(total(parts).mean() - entropy, nan=np.inf, posinf=np.inf))
        return Marginal(surrogate, value, gradients.astype(float))

    def misfit(self, found: Marginal) -> tuple[float, float]:
        """The gradients' error in sds, and their steepness over that of the surrogate's Gaussian."""
        gradients = found.surrogate.whitened(found.gradients)
        return np.sqrt(np.mean((gradients - self._noise) ** 2)), np.mean(gradients * self._noise)

    def _recentred(self, found: Marginal) -> Marginal:
        return self.marginal(found.surrogate.recentred(found.gradients.mean(0)))

    def _levels(self, spots: list[Marginal]) -> tuple[np.ndarray, bool]:
        """The values as if recentred, if a trial bears that out; and whether they were nearly so already."""
        values, hoped = np.array([(own.value, own.if_recentred) for own in spots]).T
        most, place = np.max(values - hoped), np.argmax(values - hoped)
        is_borne_out = EXACT < most < np.inf and (
            abs(self._recentred(spots[place]).value - hoped[place]) < _BORNE_OUT * most
        )
        return hoped if is_borne_out else values, bool(most < 1)

    def _along(self, here: Marginal, step: np.ndarray, may_grow: bool) -> Marginal:
        """The step is lengthened while that pays, or else shortened until it does."""

        def tried(size: float, best: Marginal) -> Marginal:
            found = self.marginal(here.surrogate.moved(size * step))
            for _ in range(_RECENTRINGS):
                found = self._recentred(found) if found.value >= best.value > found.if_recentred else found
            return found if found.value < best.value else best

        if (best := tried(1, here)) is here:
            return next((own for size in (1 / 3, 1 / 10) if (own := tried(size, here)) is not here), here)
        for size in (2, 4) if may_grow else ():
            if size * np.abs(step).max() > _LONGEST or (longer := tried(size, best)) is best:
                break
            best = longer
        return best

    def best(self, surrogate: Surrogate, root: np.ndarray) -> BestScales:
        """By Newton's method. ``root`` is a guess at the one that it gives."""
        here, history, holds = self.marginal(surrogate), [], True
        for _ in range(_STEPS if len(root) else 0):
            reach = np.sqrt(max(1, _RESOLVED * abs(np.nan_to_num(here.value, posinf=0.0))))
            widths = np.minimum(reach / np.linalg.norm(np.linalg.inv(root), axis=0), _WIDEST_DIFFERENCE)
            ahead, behind = (
                [self.marginal(here.surrogate.moved(way)) for way in np.diag(side * widths)]
                for side in (1, -1)
            )
            levels, holds = self._levels([here, *ahead, *behind])
            slope, sds, hessian = _derivatives(levels, ahead, behind, widths)
            if not np.isfinite(slope).all() or not np.isfinite(hessian).all():
                root = root / 4
                continue
            shares, axes = np.linalg.eigh(hessian)
            root = sds[:, None] * axes / np.sqrt(np.maximum(shares, _LEAST_SHARE))
            step, is_final = -root @ (root.T @ slope), np.all(widths < _COARSE * reach * sds)
            if -slope @ step < EXACT and is_final:
                break
            step /= max(1, np.abs(step).max() / _LONGEST)
            before, here = here.value, self._along(here, step, -slope @ step > 4)
            history.append(here.value)
            if before - here.value < EXACT and is_final:
                break
        return BestScales(here, np.linalg.cholesky(root @ root.T), [*history, here.value], holds)

    def lifts(self, surrogate: Surrogate, root: np.ndarray) -> np.ndarray:
        """How far above each scale lies a place where the data may hold it; 0 if there is none to seek.

        Effects that are far smaller than the noise change no row. So the marginal there is the prior's, and
        has its mode, however large the true effects are.
        """
        is_vague = np.linalg.norm(root, axis=1) > _WIDEST_DIFFERENCE
        if not is_vague.any():
            return np.zeros(len(root))
        here = self.marginal(surrogate)
        return np.array([self._lift(here, way) if way.any() else 0.0 for way in np.diag(1.0 * is_vague)])

    def _lift(self, here: Marginal, way: np.ndarray) -> float:
        surrogate, last = here[:2]
        hopeless = last + MOST_FOR_A_ROW * self._energy.layout.rows
        for lift in _LIFTS:
            found = self.marginal(surrogate.moved(lift * way))
            if found.value < last - 1:
                return lift
            # Where the rows begin to feel the effects, a surrogate that was measured far below fails.
            if not self.misfit(found)[1] < MISLED:
                return lift * (lift > _LONGEST)
            if (last := found.value) > hopeless:
                break
        return 0.0


def _derivatives(levels: np.ndarray, ahead: list[Marginal], behind: list[Marginal], widths: Any) -> Any:
    """The slope, each scale's sd given the others, and the Hessian in those sds."""
    # The values give the slope and each scale's own curvature. The draws' gradients are noisier.
    up, down = np.split(levels[1:] - levels[0], 2)
    sds = np.maximum(np.abs(up + down) / widths**2, _WIDEST**-2) ** -0.5
    # Along the moves of the whole mean, an error in the rest's place has no effect of first order.
    changes, moves = (
        np.array([read(forth) - read(back) for forth, back in zip(ahead, behind, strict=True)])
        * (sds / (2 * widths))[:, None]
        for read in (lambda own: own.gradients.mean(0), lambda own: own.surrogate.given.mean)
    )
    links = np.clip((changes @ moves.T + moves @ changes.T) / 2, -1, 1)
    return (up - down) / (2 * widths), sds, np.where(np.eye(len(sds)), 1, links)
