"""Following an energy from a nearby Gaussian to its minimum, and how much mass that holds."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from numpyro_gvi.checking.stages import gaussian_near
from numpyro_gvi.energy.energy import Energy
from numpyro_gvi.energy.nest import Nest, even_noise
from numpyro_gvi.fitting.gaussian_fit import Settled, as_gaussian, settled
from numpyro_gvi.guides.default import FULL_RANK_LIMIT
from numpyro_gvi.result.finished import Result

_DRAWS, _FOR_AN_SD = 32, 256
# A minimum is reached once a round moves it by fewer sds than this, or gains fewer nats.
_ROUNDS, _AT_REST = 6, 0.5


def _noise(size: int) -> np.ndarray:
    return even_noise(_DRAWS if size > FULL_RANK_LIMIT else max(_DRAWS, size), size)


@dataclass(frozen=True)
class Basin:
    """A Gaussian about a minimum. A hierarchy's ``nest`` knows its width better."""

    energy: Energy
    mean: np.ndarray
    root: np.ndarray
    nest: Nest | None = None

    @classmethod
    def of_fit(cls, result: Result) -> Self:
        if result.nest:
            return cls(result.nest.energy, *as_gaussian(result.nest), result.nest)
        loc, root = gaussian_near(result)
        # A point guide has no width, and a search needs some to begin with.
        return cls(result.own.energy, loc, root if root.ndim == 2 else np.where(root > 0, root, 0.1))

    def _offsets(self, noise: np.ndarray) -> np.ndarray:
        """With a nest's scales held."""
        if self.nest:
            return self.nest.surrogate.offsets(noise)
        return noise * self.root if self.root.ndim == 1 else noise @ self.root.T

    @cached_property
    def _size(self) -> int:
        return len(self.nest.surrogate.unit if self.nest else self.mean)

    @cached_property
    def _along_scales(self) -> np.ndarray:
        pairs = self.nest.along_scales() if self.nest else []
        return np.reshape(
            [(one.given.mean - other.given.mean) / 2 for one, other in pairs], (-1, len(self.mean))
        )

    @cached_property
    def sd(self) -> np.ndarray:
        is_small = self._size <= _FOR_AN_SD
        noise = (
            np.eye(self._size) if is_small else even_noise(_FOR_AN_SD, self._size)[::2] / np.sqrt(_FOR_AN_SD)
        )
        return np.linalg.norm(np.vstack([self._offsets(noise), self._along_scales]), axis=0)

    @cached_property
    def draws(self) -> np.ndarray:
        """A few, in mirrored pairs."""
        noise = even_noise(_DRAWS // 2, self._size + len(self._along_scales))
        return self.mean + self._offsets(noise[:, : self._size]) + noise[:, self._size :] @ self._along_scales

    def distance(self, point: np.ndarray) -> float:
        """In sds, along the coordinate that is furthest off."""
        return float(np.max(np.abs(self.mean - point) / self.sd))

    def free_energy(self, log_units: dict[str, np.ndarray]) -> float:
        """Minus the log of its mass, with the losses in these units."""
        energy = self.energy.changed(log_units=log_units) if log_units else self.energy
        value = energy.values(self.mean + self._offsets(_noise(self._size))).mean()
        volume = Settled(energy, self.mean, self.root, [], self.nest).log_volume
        # A nest's scales are summed out by Laplace's method.
        return float(value - volume - len(self.mean) * np.log(2 * np.pi) / 2 - self._size / 2)


def log_odds(one: Basin, other: Basin) -> float:
    """Of the first's mass to the second's. An automatic weight is taken halfway between theirs."""
    units, others = one.energy.inputs.log_units, other.energy.inputs.log_units
    shared = {name: (own + others[name]) / 2 for name, own in units.items()}
    return other.free_energy(shared) - one.free_energy(shared)


def _once(energy: Energy, loc: np.ndarray, root: np.ndarray) -> Basin | None:
    follows = bool(energy.inputs.log_units)
    energy = energy.following(loc, loc[None])[0] if follows else energy
    # Given correlations, a nest may take a location for a scale, whose steps and width it bounds.
    if root.ndim == 2 and energy.layout.is_hierarchical:
        root = 1 / np.linalg.norm(np.linalg.inv(root), axis=0)
    found = settled(energy, loc, root, follows)
    return found and Basin(*found[:3], found.nest)


@np.errstate(all="ignore")  # A start may lie where the energy is not finite.
def followed(energy: Energy, loc: np.ndarray, root: np.ndarray, rounds: int = _ROUNDS) -> Basin | None:
    """None if no minimum is found. A nest can stop short in a curved valley, so it is begun again."""
    found = None
    for _ in range(rounds):
        if (later := _once(energy, loc, root)) is None or not np.isfinite(later.sd).all():
            break
        if not (gain := log_odds(later, found) if found else np.inf) > 0:
            break
        found, before, (loc, root) = later, loc, (later.mean, later.root)
        if later.distance(before) < _AT_REST or gain < _AT_REST:
            break
    return found
