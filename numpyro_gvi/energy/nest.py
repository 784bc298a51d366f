"""A hierarchy by its curvature: Newton's method on the rest, and on the scales with that summed out."""

from typing import Any, NamedTuple

import numpy as np

from numpyro_gvi.energy.energy import Energy, total
from numpyro_gvi.energy.partition import hidden_scales, known_scales, own_sds, partition
from numpyro_gvi.energy.surrogate import Surrogate, measure

_ROUNDS, _STEPS_OF_SCALES, _RECENTRINGS = 16, 20, 2
_DRAWS = 32
_SIZES = np.array([0, 1 / 64, 1 / 16, 1 / 4, 1 / 2, 1, 2, 4])
# In unconstrained space: the longest step of a scale, its widest sd, and the widest difference taken in it.
_LONGEST, _WIDEST, _WIDEST_DIFFERENCE = 3.0, 1.5, 0.3
# The share by which a recentring may miss the gain that it promised.
_BORNE_OUT = 0.1
# In sds: a wider difference is taken again.
_COARSE = 4.0
# The least share of its own curvature that a scale keeps when the others follow it.
_LEAST_SHARE = 0.1
# In sds and in nats: a gradient that is off by less is exact, and a step that gains less is the last.
_EXACT = 0.1
# If the energy rises this many times as fast as the Gaussian says, or as slowly, the curvature has misled.
_MISLED = 2.0


class Nest(NamedTuple):
    """The rest given the scales at their mode, and a root of the scales' covariance."""

    energy: Energy
    surrogate: Surrogate
    root: np.ndarray
    #: The objective after each step, with the scales at a point.
    history: list[float]

    def along_scales(self) -> list[tuple[Surrogate, Surrogate]]:
        """An sd ahead and behind, along each column of the `root`."""
        return [(self.surrogate.moved(column), self.surrogate.moved(-column)) for column in self.root.T]

    @np.errstate(all="ignore")
    def rises(self, distance: float) -> np.ndarray:
        """How far the scales' log density falls at so many sds: behind, and ahead, along each column."""
        noise = _noise(self.energy, len(self.surrogate.unit))
        ways = np.vstack([np.zeros(len(self.root)), -distance * self.root.T, distance * self.root.T])
        here, *ends = (_marginal(self.energy, self.surrogate.moved(way), noise).value for way in ways)
        return np.reshape(ends, (2, -1)) - here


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


class _Marginal(NamedTuple):
    """Minus the log density of a surrogate's scales, and the gradient at each draw of the rest."""

    surrogate: Surrogate
    value: float
    gradients: np.ndarray
    #: The value without the error of the surrogate's mean, which a curved ridge makes large.
    if_recentred: float


def _marginal(energy: Energy, surrogate: Surrogate, noise: np.ndarray) -> _Marginal:
    if not all(np.isfinite(term.hessian.data).all() for term in surrogate.terms):
        return _Marginal(surrogate, np.inf, np.full((len(noise), energy.layout.size), np.nan), np.inf)
    mean, factor = surrogate.given
    parts, gradients = energy.at(mean + surrogate.offsets(noise), lambda found: (found.parts, found.gradient))
    entropy = (
        np.sum(np.log(surrogate.unit) - factor.log_pivots)
        + len(surrogate.unit) * np.log(2 * np.pi * np.e) / 2
    )
    value = np.nan_to_num(total(parts).mean() - entropy, nan=np.inf, posinf=np.inf)
    gradients = gradients.astype(float)
    return _Marginal(surrogate, float(value), gradients, value - surrogate.gain(gradients.mean(0)))


def _recentred(energy: Energy, found: _Marginal, noise: np.ndarray) -> _Marginal:
    return _marginal(energy, found.surrogate.recentred(found.gradients.mean(0)), noise)


def _levels(energy: Energy, spots: list[_Marginal], noise: np.ndarray) -> tuple[np.ndarray, bool]:
    """The values as if recentred, if a trial bears that out; and whether they were nearly so already."""
    values, hoped = np.array([(own.value, own.if_recentred) for own in spots]).T
    most, place = np.max(values - hoped), np.argmax(values - hoped)
    is_borne_out = _EXACT < most < np.inf and (
        abs(_recentred(energy, spots[place], noise).value - hoped[place]) < _BORNE_OUT * most
    )
    return hoped if is_borne_out else values, bool(most < 1)


def _along(energy: Energy, here: _Marginal, step: np.ndarray, may_grow: bool, noise: np.ndarray) -> _Marginal:
    """The scales' step is lengthened while that pays, or else shortened until it does."""

    def tried(size: float, best: _Marginal) -> _Marginal:
        found = _marginal(energy, here.surrogate.moved(size * step), noise)
        for _ in range(_RECENTRINGS):
            if found.if_recentred < best.value <= found.value:
                found = _recentred(energy, found, noise)
        return found if found.value < best.value else best

    if (best := tried(1, here)) is here:
        return next((own for size in (1 / 3, 1 / 10) if (own := tried(size, here)) is not here), here)
    for size in (2, 4) if may_grow else ():
        if size * np.abs(step).max() > _LONGEST or (longer := tried(size, best)) is best:
            break
        best = longer
    return best


def _derivatives(levels: np.ndarray, ahead: list[_Marginal], behind: list[_Marginal], widths: Any) -> Any:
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


def _with_best_scales(nest: Nest, noise: np.ndarray) -> tuple[Nest, bool]:
    """And whether the surrogate still leads the rest rightly about those scales."""
    (energy, surrogate, root, history), holds = nest, True
    here = _marginal(energy, surrogate, noise)
    for _ in range(_STEPS_OF_SCALES if len(root) else 0):
        widths = np.minimum(1 / np.linalg.norm(np.linalg.inv(root), axis=0), _WIDEST_DIFFERENCE)
        ahead, behind = (
            [_marginal(energy, here.surrogate.moved(way), noise) for way in np.diag(side * widths)]
            for side in (1, -1)
        )
        levels, holds = _levels(energy, [here, *ahead, *behind], noise)
        slope, sds, hessian = _derivatives(levels, ahead, behind, widths)
        if not np.isfinite(slope).all() or not np.isfinite(hessian).all():
            root = root / 4
            continue
        shares, axes = np.linalg.eigh(hessian)
        root = sds[:, None] * axes / np.sqrt(np.maximum(shares, _LEAST_SHARE))
        step = -root @ (root.T @ slope)
        # A difference over many sds gives no slope to stop by.
        is_final = np.all(widths < _COARSE * sds)
        if -slope @ step < _EXACT and is_final:
            break
        step /= max(1, np.abs(step).max() / _LONGEST)
        before, here = here.value, _along(energy, here, step, -slope @ step > 4, noise)
        history = [*history, here.value]
        if before - here.value < _EXACT and is_final:
            break
    return Nest(energy, here.surrogate, np.linalg.cholesky(root @ root.T), [*history, here.value]), holds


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
        nest, holds = _with_best_scales(Nest(energy, surrogate, scale_root, history), noise)
        later, scale_root, history = nest.surrogate, nest.root, nest.history
        gradients = later.whitened(_marginal(energy, later, noise).gradients)
        loc, offsets = later.given.mean, later.offsets(noise)
        unit = unit.copy()
        unit[pattern.rest] = later.unit / np.sqrt(np.abs(later.precision.diagonal()))
        unit[pattern.scales] = np.minimum(np.linalg.norm(scale_root, axis=1), 0.2)
        if kept is None or history[-1] < best + slack or drift >= _EXACT / 2:
            kept, steepness = nest, np.mean(gradients * noise)
        if follows_units:
            energy, drift = energy.following(loc, loc + offsets)
        # Rounds may swing to and fro, so they end on the way down once they bring no new best.
        is_exact = holds and np.sqrt(np.mean((gradients - noise) ** 2)) < _EXACT
        has_ended = best - slack < history[-1] < last + slack or is_exact
        # Values in other units are not comparable.
        last, best = history[-1], min(history[-1], best if drift < _EXACT / 2 else np.inf)
        if has_ended and drift < _EXACT / 2:
            break
    return kept._replace(energy=energy) if kept and abs(np.log(steepness)) < np.log(_MISLED) else None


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
