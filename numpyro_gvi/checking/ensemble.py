"""Many short Hamiltonian chains, side by side, from a guide's own draws.

If the guide is right they stay as they began. If not they drift, and go on to sample the optimum. Only the
leapfrogs are compiled, with one evaluation of the model. Drawing and accepting cost less in NumPy.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_gvi.checking.optimum_density import Frame, Well, in_basin, log_optimum, watched
from numpyro_gvi.foundation.compiling import sized_jit
from numpyro_gvi.foundation.sharding import on_device
from numpyro_gvi.foundation.staging import staged
from numpyro_gvi.result.fitted import Fitted

CHAINS = 32
#: Transitions between two looks at the chains.
TRANSITIONS = 16
# Up to this many coordinates, the metric learns correlations too.
_DENSE_METRIC = 50
# A path of half a period takes a standard Normal to its opposite. Paths are uniform up to this.
_LONGEST_PATH = np.pi
# A round holds at most about this many numbers of the chains' points.
_MOST_NUMBERS = 2**22
# A move diverges if its energy rises by more than this, as in Stan.
_DIVERGENT = 1000


class Leg(NamedTuple):
    """One round. Each array has the transitions first, and then the chains."""

    noise: Any
    points: Any
    values: dict[str, Any]
    acceptance_rate: Any
    diverging: Any
    #: Whether a move was undone for leaving the basin.
    strayed: Any
    n_steps: Any
    step_size: Any


class _Spot(NamedTuple):
    """Where each chain is."""

    noise: Any
    gradient: Any
    log_density: Any
    point: Any
    values: dict[str, Any]
    in_basin: Any


class _Push(NamedTuple):
    """The start of a path. A momentum is standard Normal, and `root` makes a velocity of it."""

    noise: Any
    gradient: Any
    momentum: Any
    sizes: Any
    root: Any
    leapfrogs: Any


@sized_jit(repeated=True)
def _glide(fitted: Fitted, frame: Frame, well: Well, push: _Push) -> tuple[_Spot, Array]:
    """The end of each chain's path, and its momentum there."""

    @staged
    def log_density(noise: Array) -> tuple[Array, Any]:
        point, log_volume = frame.push(noise)
        run = fitted.model_at(point)
        inside = in_basin(fitted, run) if fitted.objective.redescends(fitted.layout) else jnp.array(True)
        return log_optimum(fitted, well, run) + log_volume, (point, watched(fitted.layout, run), inside)

    @staged
    def place_of(noise: Array) -> _Spot:
        (value, described), gradient = jax.value_and_grad(log_density, has_aux=True)(noise)
        return _Spot(noise, gradient, value, *described)

    def times(rows: Array, matrix: Array) -> Array:
        return push.sizes[:, None] * (
            rows * matrix if matrix.ndim == 1 else jnp.dot(rows, matrix, precision="highest")
        )

    def leapfrog(_: Array, carry: tuple[_Spot, Array]) -> tuple[_Spot, Array]:
        place, momentum = carry
        momentum += times(place.gradient, push.root) / 2
        place = fitted.in_batches(place_of, place.noise + times(momentum, push.root.T))
        return place, momentum + times(place.gradient, push.root) / 2

    shapes = jax.eval_shape(place_of, push.noise[0])
    blank = jax.tree.map(lambda leaf: jnp.zeros((CHAINS, *leaf.shape), leaf.dtype), shapes)
    start = blank._replace(noise=push.noise, gradient=push.gradient)
    return jax.lax.fori_loop(0, push.leapfrogs, leapfrog, (start, push.momentum))


def _first_metric(size: int) -> np.ndarray:
    return np.eye(size) if size <= _DENSE_METRIC else np.ones(size)


def _standing(noise: np.ndarray) -> _Push:
    """A move of length 0, which finds each chain's density and gradient."""
    return _Push(noise, 0 * noise, 0 * noise, np.zeros(CHAINS), _first_metric(noise.shape[1]), 1)


def _as_arrays(well: Well, push: _Push) -> tuple[Well, _Push]:
    as_floats = partial(np.asarray, dtype=jax.dtypes.canonicalize_dtype(float))
    return Well(*map(as_floats, well)), _Push._make([*map(as_floats, push[:-1]), push.leapfrogs])


def prepare_chains(fitted: Fitted, frame: Frame) -> None:
    """Compile the chains in the background, for a fit and a frame of these shapes."""
    _glide.prepare(fitted, frame, *_as_arrays(Well(1.0), _standing(np.zeros((CHAINS, fitted.layout.size)))))


class Ensemble:
    """The chains, with a step size and a metric that they tune between rounds."""

    def __init__(
        self, fitted: Fitted, frame: Frame, well: Well, noise: Any, random: np.random.Generator
    ) -> None:
        self._target, self._random, size = on_device((fitted, frame)), random, fitted.layout.size
        self.well, self._noise = well, np.asarray(noise)
        self._step, self._metric = size**-0.25, _first_metric(size)
        self.path, self.most_leapfrogs, self.acceptance = _LONGEST_PATH, 24, 0.85
        self.legs: list[Leg] = []
        self._program = _glide.for_a_loop()

    @property
    def leapfrogs(self) -> int:
        """Of each chain, so far."""
        return int(sum(leg.n_steps[:, 0].sum() for leg in self.legs))

    def _glide(self, push: _Push) -> tuple[_Spot, np.ndarray]:
        return jax.tree.map(np.asarray, self._program(*self._target, *_as_arrays(self.well, push)))

    @np.errstate(invalid="ignore", over="ignore")  # A path that diverges ends at infinities.
    def _transition(self, here: _Spot, root: np.ndarray) -> tuple[_Spot, tuple[np.ndarray, ...]]:
        random, dtype = self._random, here.noise.dtype
        # Steps of several sizes let a chain into a narrow place, and out of it again.
        sizes = (self._step * 4 ** -(random.random(CHAINS) ** 2)).astype(dtype)
        leapfrogs = 1 + int(random.random() * min(1.5 * self.path / self._step, self.most_leapfrogs))
        before, known = random.standard_normal(here.noise.shape, dtype), np.isfinite(here.log_density)
        gradient = np.where(known[:, None], here.gradient, 0)
        there, after = self._glide(_Push(here.noise, gradient, before, sizes, root, leapfrogs))
        gain = there.log_density.astype(float) - here.log_density
        gain += np.sum(before**2 - after**2, 1, float) / 2
        gain = np.where(np.isnan(gain), -np.inf, gain)
        rate = np.exp(np.minimum(gain, 0))
        accepted = random.random(CHAINS) < rate
        strayed = accepted & known & ~there.in_basin
        self._step = min(self._step * np.exp(rate.mean() - self.acceptance), 2.0)
        later = jax.tree.map(lambda new, old: np.where(accepted & ~strayed, new.T, old.T).T, there, here)
        return later, (rate.astype(dtype), gain < -_DIVERGENT, strayed, np.full(CHAINS, leapfrogs), sizes)

    def advance(self, *, adapt: bool) -> None:
        # The well may have changed since the last round.
        place, history = self._glide(_standing(self._noise))[0], []
        root = np.linalg.cholesky(self._metric) if self._metric.ndim == 2 else np.sqrt(self._metric)
        stride = min(TRANSITIONS, 2 ** int(np.log2(max(TRANSITIONS * place.noise.size / _MOST_NUMBERS, 1))))
        kept = []
        for count in range(TRANSITIONS):
            place, statistics = self._transition(place, root)
            history.append((place.values, *statistics))
            kept += [(place.noise, place.point)] * (count % stride == 0)
        self._noise = place.noise
        self.legs.append(Leg(*_stacked(kept), *_stacked(history)))
        if adapt:
            recent = np.concatenate([leg.noise for leg in self.legs[len(self.legs) // 2 :]]).astype(float)
            recent = recent.reshape(-1, recent.shape[-1])
            spread = np.atleast_2d(np.cov(recent.T)) if self._metric.ndim == 2 else recent.var(0)
            self._metric = 0.8 * spread + 0.2 * self._metric

    def last(self, rounds: int) -> Leg:
        return jax.tree.map(lambda *parts: np.concatenate(parts), *self.legs[-rounds:])


def _stacked(trees: list[Any]) -> Any:
    return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)
