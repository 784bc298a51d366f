"""The Gaussian about a minimum of an energy, by Newton's method: the best one, or that of a nest."""

from typing import Any, NamedTuple, Self

import numpy as np

from numpyro_gvi.energy.energy import Energy, total
from numpyro_gvi.energy.nest import Nest, even_noise, nest_about
from numpyro_gvi.fitting.newton import Surface, at_rest, minimise, trusted_basis
from numpyro_gvi.foundation.gaussians import cholesky_of_root
from numpyro_gvi.guides.default import FULL_RANK_LIMIT, outgrows_the_gaussian

# The draws over which the objective is averaged: so many for each coordinate, and more if they are cheap.
_FOR_EACH, _MOST_DRAWS, _MOST_IF_ROUGH, _CHEAP = 6, 2048, 128, 1e6
_MOST_STEPS = 60
# In sds and in logs: a step below this ends the fit, and none is longer than the second.
_STILL, _LONGEST = 0.003, 3.0
# Rounding may stop the steps short of that, and a root may turn among few draws for long. It is no matter
# below this, once so many steps have been taken.
_ROUNDED, _PATIENCE = 0.05, 20
# The Gaussian of a hierarchy stays out of its funnel: no scale's sd is above this.
_WIDEST_SCALE = 0.3


class Settled(NamedTuple):
    """A Gaussian near the optimum, and the nest that it stands for, if any."""

    energy: Energy
    loc: np.ndarray
    root: np.ndarray
    #: The objective after each step.
    history: list[float]
    nest: Nest | None = None

    @classmethod
    def of(cls, nest: Nest) -> Self:
        return cls(nest.energy, *as_gaussian(nest), nest.history, nest)

    @property
    def sd(self) -> np.ndarray:
        """That of a nest's scales is their own, which the Gaussian narrows."""
        sd = self.root.copy() if self.root.ndim == 1 else np.linalg.norm(self.root, axis=1)
        if self.nest:
            sd[self.nest.surrogate.pattern.scales] = np.linalg.norm(self.nest.root, axis=1)
        return sd

    @property
    def free_energy(self) -> float:
        """Minus the log of its mass."""
        return self.nest.free_energy if self.nest else self.history[-1] / self.energy.inputs.strength

    @property
    def log_volume(self) -> float:
        """The entropy, up to a constant."""
        if self.nest is None:
            return _log_volume(self.root)
        surrogate = self.nest.surrogate
        rest = np.log(surrogate.unit) - surrogate.given.factor.log_pivots
        return rest.sum() + np.log(self.nest.root.diagonal()).sum()


@np.errstate(divide="ignore")  # Along an improper ridge, rounding can leave the root singular.
def _log_volume(root: np.ndarray) -> float:
    return np.log(root if root.ndim == 1 else root.diagonal()).sum()


def _noise(energy: Energy, most: int) -> np.ndarray:
    size = energy.layout.size
    count = max(_FOR_EACH * size, min(_CHEAP / energy.effort, most), 2 * energy.lanes)
    return even_noise(-int(-count // (2 * energy.lanes)) * energy.lanes, size)


@np.errstate(all="ignore")  # A trial may lie where the energy is not finite.
def best_gaussian(
    energy: Energy, loc: np.ndarray, root: np.ndarray, follows_units: bool = False, roughly: bool = False
) -> Settled | None:
    """The Gaussian of least objective; None if it is not found.

    Each step is Newton's, with the mean gradient and the mean Hessian under the guide. Stein's identity gives
    that Hessian from gradients alone, so a loss may have kinks. ``roughly`` ends with the objective's fall.
    """
    noise, history, pace, size = _noise(energy, _MOST_IF_ROUGH if roughly else _MOST_DRAWS), [], 1.0, np.inf
    root = np.diag(root) if root.ndim == 1 else root

    def at(loc: np.ndarray, root: np.ndarray) -> tuple[float, np.ndarray]:
        parts, gradients = energy.at(loc + noise @ root.T, lambda found: (found.parts, found.gradient))
        entropy = np.linalg.slogdet(root)[1] + len(loc) * np.log(2 * np.pi * np.e) / 2
        return total(parts).mean() - entropy if np.isfinite(gradients).all() else np.inf, gradients @ root

    value, gradients = at(loc, root)
    for _ in range(_MOST_STEPS if np.isfinite(value) else 0):
        hessian = gradients.T @ noise / len(noise)
        curvatures, axes = np.linalg.eigh((hessian + hessian.T) / 2)
        logs = np.log(np.maximum(curvatures, np.exp(-_LONGEST / 2)))
        step = -axes @ (gradients.mean(0) @ axes / np.exp(logs))
        before, size = size, max(np.abs(step).max(), np.abs(logs).max() / 2)
        history.append(value * energy.inputs.strength)
        if roughly and len(history) > 4 and history[-5] - history[-1] < energy.inputs.strength:
            return Settled(energy, loc, cholesky_of_root(root, np), history)
        if size < _STILL or (size < _ROUNDED and (pace < 0.1 or len(history) > _PATIENCE)):
            energy, drift = energy.following(loc, loc + noise @ root.T) if follows_units else (energy, 0.0)
            if drift < 3 * _STILL:
                return Settled(energy, loc, cholesky_of_root(root, np), history)
            (value, gradients), pace, size = at(loc, root), 1.0, np.inf
            continue
        # Where the steps do not shrink they are swinging to and fro.
        pace = pace * 0.6 if _ROUNDED < before < size or before < size < _ROUNDED else min(1.0, 1.3 * pace)
        for _ in range(8):
            trial = loc + pace * root @ step, root @ (axes * np.exp(-pace * logs / 2)) @ axes.T
            found = at(*trial)
            if found[0] < value + 0.1 + 1e-6 * abs(value):
                (loc, root), (value, gradients) = trial, found
                break
            pace /= 3
        else:
            break
    return None


def as_it_is(energy: Energy, loc: np.ndarray, root: np.ndarray) -> Settled:
    """A Gaussian that was found in another way, with its objective by Laplace's method."""
    log_volume = _log_volume(root) + len(loc) * np.log(2 * np.pi) / 2
    return Settled(energy, loc, root, [(energy.values(loc[None])[0] - log_volume) * energy.inputs.strength])


def as_gaussian(nest: Nest) -> tuple[np.ndarray, np.ndarray]:
    surrogate, pattern = nest.surrogate, nest.surrogate.pattern
    loc, narrowing = surrogate.given.mean, np.minimum(1, _WIDEST_SCALE / np.linalg.norm(nest.root, axis=1))
    if len(loc) > FULL_RANK_LIMIT:
        sd = np.empty(len(loc))
        sd[pattern.rest] = surrogate.unit / np.sqrt(np.abs(surrogate.precision.diagonal()))
        sd[pattern.scales] = narrowing * np.linalg.norm(nest.root, axis=1)
        return loc, sd
    moves = [surrogate.moved(way).given.mean - loc for way in (narrowing[:, None] * nest.root).T]
    return loc, cholesky_of_root(np.vstack([*moves, surrogate.offsets(np.eye(len(pattern.rest)))]).T, np)


def settled(
    energy: Energy, loc: np.ndarray, root: np.ndarray, follows_units: bool = False, nests: bool | None = None
) -> Settled | None:
    """From a Gaussian that is near. ``nests`` asks for a nest; None is for a pilot, which may be rough."""
    roughly, loc, root = nests is not False, np.asarray(loc, float), np.asarray(root, float)
    nests = outgrows_the_gaussian(energy.layout) if nests is None else nests
    nest, found = nest_about(energy, loc, root, follows_units) if nests else None, None
    if nest is None and len(loc) <= FULL_RANK_LIMIT:
        found = best_gaussian(energy, loc, root, follows_units, roughly)
        nest = nest_about(*found[:3], follows_units) if found and nests else None
    return found if nest is None else Settled.of(nest)


def from_its_mode(
    energy: Energy, loc: np.ndarray, root: np.ndarray, nests: bool | None = None, worst: float = np.inf
) -> Settled | None:
    """A Gaussian that begins far from some rows widens the noise for good, so the mode is found first.

    A mode is given up if its energy, less its log-volume, is above the ``worst``.
    """
    if energy.layout.is_hierarchical or root.ndim == 1:
        return settled(energy, loc, root, nests=nests)
    patience = energy.patience_at(loc)
    surface = Surface(
        lambda point, basis, _, caution: energy.newtons(point, basis.T, caution),
        lambda points, _: energy.scouted(points, patience),
        energy.steering,
        energy.block,
    )
    start: Any = loc.astype(energy.dtype), {}, root.astype(energy.dtype)
    mode = minimise(surface, at_rest(*start))
    if mode.energy - mode.log_volume > worst:
        return None
    found = settled(energy, np.asarray(mode.point), np.asarray(trusted_basis(surface, mode)), nests=nests)
    return found or settled(energy, loc, root, nests=nests)
