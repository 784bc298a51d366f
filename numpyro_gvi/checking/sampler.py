"""Hamiltonian chains on the optimum, side by side, in a `Frame` that makes it nearly standard Normal.

A step turns each chain along the path that is exact for a standard Normal, and kicks it by what the true
gradient adds (Shahbaba, Lan, Johnson and Neal, 2014, Split Hamiltonian Monte Carlo). Where the frame is good,
two steps give an independent draw in any number of coordinates. Only the energy is compiled, so BlackJAX's
kernels, which would compile it again, are not used.
"""

from typing import Any, NamedTuple

import numpy as np
import scipy.special

from numpyro_gvi.checking.framing import Frame
from numpyro_gvi.energy.energy import Energy, total
from numpyro_gvi.energy.programs import stretched

# A quarter of a period forgets where it began.
_QUARTER = np.pi / 2
_MOST_STEPS = 128
# Steps below this may be short only because the energy is rounded. It is then probed at this spacing.
_SHORT = 0.1
# Rounding excuses no lower rate of acceptance.
_LEAST_RATE = 0.25
# In size, of standard Normal numbers.
_MEDIAN_FOURTH_DIFFERENCE = 0.6745 * np.sqrt(70)
# A move diverges if its energy rises by more than this, as in Stan.
_DIVERGENT = 1000
# A short path ends before that. So steps are also too long if this share of moves rises by so much.
_TURNED_BACK, _STEEP = 0.01, 20
# A point that keeps less of the rows is outside the fit's basin: a robust loss is nearly flat there.
_BASIN = 1 / 3
# Its rim is sought so many times as far out as the chains are.
_REACHES = (3, 6)
# All correlations are learned from at least so many draws for each coordinate, up to so many coordinates.
_FOR_EACH, _MOST_DENSE = 4, 400


class Spot(NamedTuple):
    """Where each chain is."""

    noise: np.ndarray
    gradient: np.ndarray
    energy: np.ndarray
    point: np.ndarray
    #: Of the robust losses, as in `Evaluation`.
    robust: np.ndarray
    depth: np.ndarray
    kept: np.ndarray


class Move(NamedTuple):
    acceptance_rate: np.ndarray
    diverging: np.ndarray
    n_steps: np.ndarray
    step_size: np.ndarray

    def are_rough(self, diverging: float) -> bool:
        """Whether these moves may be kept out of some region, if such a share of them may diverge."""
        turned_back = np.mean(self.acceptance_rate < np.exp(-_STEEP))
        return self.diverging.mean() > diverging or turned_back > _TURNED_BACK


def _power(matrix: np.ndarray, exponent: float) -> np.ndarray:
    values, vectors = np.linalg.eigh(matrix)
    return vectors * np.maximum(values, 1e-12) ** exponent @ vectors.T


class Whitening(NamedTuple):
    """``centre + root y``. The root is diagonal, but for a symmetric block at the ``dense`` coordinates."""

    centre: np.ndarray
    sd: np.ndarray
    dense: np.ndarray
    block: np.ndarray

    @classmethod
    def of(cls, noise: np.ndarray, gradients: np.ndarray, top: np.ndarray) -> "Whitening":
        """The Gaussian whose gradients are nearest to these, which has no sampling error if they are its own.

        See Seyboldt, Carlson and Carpenter (2026), arXiv 2603.18845.
        """
        count, size = noise.shape
        sd = np.sqrt((noise.std(0) + 1e-6) / (gradients.std(0) + 1e-6))
        dense = np.arange(size) if size <= min(count / _FOR_EACH, _MOST_DENSE) else top[: count // _FOR_EACH]
        spread, steepness = (
            np.cov(own.T).reshape(len(dense), len(dense)) + np.eye(len(dense)) / count
            if len(dense)
            else np.eye(0)
            for own in (noise[:, dense] / sd[dense], gradients[:, dense] * sd[dense])
        )
        half, undo = _power(steepness, 0.5), _power(steepness, -0.5)
        found = cls(noise.mean(0), sd, dense, _power(undo @ _power(half @ spread @ half, 0.5) @ undo, 0.5))
        return found._replace(centre=found.centre - found.colour(found.whiten(gradients.mean(0)[None]))[0])

    def _mixed(self, rows: np.ndarray, block: np.ndarray) -> np.ndarray:
        if len(self.dense) == rows.shape[1]:
            return rows @ block
        rows = rows.copy()
        rows[:, self.dense] = rows[:, self.dense] @ block
        return rows

    def colour(self, standard: np.ndarray) -> np.ndarray:
        return self._mixed(standard, self.block) * self.sd

    def whiten(self, gradients: np.ndarray) -> np.ndarray:
        return self._mixed(gradients * self.sd, self.block)

    def standard(self, noise: np.ndarray) -> np.ndarray:
        return self._mixed((noise - self.centre) / self.sd, np.linalg.inv(self.block))


class Sampler:
    """A chain for each of the energy's lanes.

    A robust loss levels off away from the data. In a small sample that gives ``exp(-energy)`` long tails,
    towards fits that explain no row well. So its rise above its typical level is `stretched`, and the chains
    stay in the basin. In a large sample neither changes anything.
    """

    def __init__(self, energy: Energy, frame: Frame, random: np.random.Generator) -> None:
        self.energy, self.frame, self.random, size = energy, frame, random, energy.layout.size
        self.metric = Whitening(np.zeros(size), np.ones(size), np.zeros(0, int), np.eye(0))
        self.step, self.path, self.acceptance = 0.7, _QUARTER, 0.85
        #: The most that rounding leaves of the acceptance rate. It is measured once steps are short.
        self.ceiling: float | None = None
        #: Whether the last adaptation found little to learn.
        self.has_adapted = False
        #: The calls of the energy so far.
        self.calls, self._well = 0, (0.0, np.inf)
        self._standard = random.standard_normal((energy.lanes, size))
        self.here = self._spot(self._standard)
        # Draws in a Gaussian's tails may be where the model is not finite.
        for _ in range(8):
            if np.isfinite(self.here.energy).all():
                break
            self._standard[~np.isfinite(self.here.energy)] /= 3
            self.here = self._spot(self._standard)
        self._settle(self.here)

    @np.errstate(all="ignore")  # A path that diverges ends at infinities.
    def _spot(self, standard: np.ndarray) -> Spot:
        self.calls += 1
        noise = self.metric.centre + self.metric.colour(standard)
        points, log_volumes, pull_back = self.frame(noise)
        parts, gradients, *robust = self.energy.at(points, lambda own: own[:5], well=self._well)
        energy, gradients = total(parts) - log_volumes, pull_back(gradients)
        if np.isfinite(self._well[1]):
            energy += stretched(robust[0].astype(float), *self._well, np)
        is_finite = np.isfinite(energy + gradients.sum(1))
        return Spot(
            noise,
            np.where(is_finite[:, None], gradients, 0),
            np.where(is_finite, energy, np.inf),
            points,
            *robust,
        )

    def _settle(self, seen: Spot) -> None:
        """Take the robust losses' level from these spots."""
        level, depth = (
            float(np.median(part[np.isfinite(seen.energy)])) if np.isfinite(seen.energy).any() else 0.0
            for part in (seen.robust, seen.depth)
        )
        self._well = (level, depth) if 0 < depth < np.inf else (0.0, np.inf)
        self.here = self._spot(self._standard)

    @np.errstate(all="ignore")
    def move(self) -> Move:
        random, here, chains = self.random, self.here, len(self._standard)
        path = self.path * random.uniform(0.6, 1.6)
        steps = min(int(np.ceil(path / self.step)), _MOST_STEPS)
        # Steps of several sizes let a chain into a narrow place, and out of it again.
        sizes = min(self.step, path / steps) * 3 ** -(random.random((chains, 1)) ** 4)
        cos, sin, standard, there = np.cos(sizes), np.sin(sizes), self._standard, here
        momentum = before = random.standard_normal(standard.shape)
        kick = sizes / 2 * (self.metric.whiten(here.gradient) - standard)
        for _ in range(steps):
            momentum = momentum - kick
            standard, momentum = cos * standard + sin * momentum, cos * momentum - sin * standard
            there = self._spot(standard)
            kick = sizes / 2 * (self.metric.whiten(there.gradient) - standard)
            momentum -= kick
        gain = np.nan_to_num(
            here.energy - there.energy + np.sum(before**2 - momentum**2, 1) / 2, nan=-np.inf, neginf=-np.inf
        )
        rate = np.exp(np.minimum(gain, 0))
        taken = (random.random(chains) < rate) & ~(there.kept < np.minimum(_BASIN, here.kept))
        self.here = Spot(*(np.where(taken, new.T, old.T).T for new, old in zip(there, here, strict=True)))
        self._standard = np.where(taken[:, None], standard, self._standard)
        return Move(rate, gain < -_DIVERGENT, np.full(chains, steps), sizes[:, 0])

    def is_near_a_plateau(self, odds: float) -> bool:
        """Whether ``exp(-energy)`` is still so dense outside the basin, where the chains do not go."""
        if not np.isfinite(self._well[1]):
            return False
        centre = self.here.point.mean(0)
        outside = np.vstack([centre + reach * (self.here.point - centre) for reach in _REACHES])
        parts, kept = self.energy.at(outside, lambda own: (own.parts, own.kept))
        rise = total(parts) - np.median(self.energy.values(self.here.point))
        return bool(np.any((kept < min(_BASIN, self.here.kept.min())) & (rise < -np.log(odds))))

    @np.errstate(all="ignore")
    def _measure_ceiling(self) -> float:
        """The acceptance rate that the energy's rounding would leave even to exact paths."""
        ways = self.random.standard_normal(self._standard.shape)

        def jitter(spacing: float) -> float:
            energies = [self._spot(self._standard + place * spacing * ways).energy for place in range(5)]
            return np.median(np.abs(np.diff(energies, 4, 0))) / _MEDIAN_FOURTH_DIFFERENCE

        # At a quarter of the spacing, a kink's share falls eightfold, and a curve's far more.
        near, middle, far = (jitter(factor * _SHORT) for factor in (1 / 4, 1, 4))
        sd = np.fmin(far, 4 * middle) if middle < 4 * near else 0.0
        return float(max(scipy.special.erfc(sd / 2), _LEAST_RATE))

    @property
    def is_stopped_by_rounding(self) -> bool:
        return (self.ceiling or 1.0) < self.acceptance and self.step < _SHORT**2

    def tune(self, count: int) -> tuple[Spot, Move]:
        """Take moves while the step size adapts. The arrays have the moves first, and then the chains."""
        spots, moves, steps = [], [], []
        for place in range(count):
            moves.append(self.move())
            spots.append(self.here)
            if self.ceiling is None and self.step < _SHORT:
                self.ceiling = self._measure_ceiling()
            error = moves[-1].acceptance_rate.mean() / (self.ceiling or 1.0) - self.acceptance
            self.step = min(self.step * np.exp(error * (2 if place < 4 or error < -0.5 else 1)), _QUARTER)
            steps.append(self.step)
        self.step = float(np.exp(np.mean(np.log(steps[count // 2 :]))))
        return stacked(spots), stacked(moves)

    def lengthen(self, factor: float, is_rough: bool) -> float:
        """Ask for longer paths, and for shorter steps where those diverge. It gives the paths' growth."""
        before, self.path = self.path, max(self.path, min(factor * self.path, _MOST_STEPS * self.step))
        self.acceptance = min((1 + self.acceptance) / 2, 0.995) if is_rough else self.acceptance
        return self.path / before

    def learn(self, spots: Spot, moves: Move) -> None:
        """Adapt the metric and the path to what `tune` gave."""
        # A chain that was stranded at its start takes the place of another.
        typical = np.median(self.here.energy)
        is_sound = self.here.energy < typical + 5 * np.sqrt(self._standard.shape[1] / 2) + 10
        if not is_sound.any():
            return
        others = np.where(
            is_sound, np.arange(len(is_sound)), self.random.choice(np.flatnonzero(is_sound), len(is_sound))
        )
        spots = Spot(*(part[len(part) // 4 :, is_sound] for part in spots))
        flat = Spot(*(part.reshape(-1, *part.shape[2:]) for part in spots))
        old, self.metric = self.metric, Whitening.of(flat.noise, flat.gradient, self.frame.top)
        self._standard = self.metric.standard(self.here.noise[others])
        self._settle(flat)
        standard = self.metric.standard(flat.noise).reshape(spots.noise.shape)
        watched = self.metric.dense if len(self.metric.dense) else slice(None)
        memory = _memory(standard)
        slowest = max(np.mean(memory), np.max(memory[watched]) - 2.5 / np.sqrt(len(flat.noise)))
        # A path of a radian leaves a correlation of cos 1. One of many chains needs few independent draws.
        turned = np.arccos(np.clip(slowest, 0, 0.99))
        growth = float(np.clip(1 / turned, 1, 3)) if moves.acceptance_rate.mean() > 0.5 else 1.0
        growth = self.lengthen(growth, Move(*(part[len(part) // 2 :] for part in moves)).are_rough(0.005))
        shift, change = (
            np.abs(old.standard(self.metric.centre[None]))[0],
            np.abs(np.log(self.metric.sd / old.sd)),
        )
        is_alike = (
            max(shift[watched].max(), shift.mean()) < 1 and max(change[watched].max(), change.mean()) < 0.4
        )
        # Where the chains were before, a cliff may have passed for rounding.
        if not is_alike and (self.ceiling or 1.0) < self.acceptance:
            self.ceiling = self._measure_ceiling()
        self.has_adapted = bool(is_alike and is_sound.all() and growth < 1.6) or self.is_stopped_by_rounding


def _memory(standard: np.ndarray) -> np.ndarray:
    """For each coordinate, its correlation from one move to the next."""
    return 1 - np.mean(np.diff(standard, axis=0) ** 2, (0, 1)) / (2 * standard.var((0, 1)) + 1e-300)


def stacked(records: list[Any]) -> Any:
    return type(records[0])(*map(np.stack, zip(*records, strict=True)))
