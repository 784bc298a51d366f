"""Coordinates in which the optimum is nearly standard Normal, so that chains cross it in a few steps."""

from collections.abc import Callable, Iterable, Iterator
from functools import cache, cached_property, partial
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np

from numpyro_gvi.energy.nest import Nest
from numpyro_gvi.energy.nesting import can_follow, nesting_of, with_small_core
from numpyro_gvi.foundation.batched_solves import with_small_solves
from numpyro_gvi.foundation.compiling import compiler_options, remembered
from numpyro_gvi.guides.nested import place

# A scale whose log has a larger sd than this makes a funnel, which must be followed exactly.
_NARROW = 0.2
# In sds: where the scales' tails are measured, and how far a local frame follows them.
_TAIL, _REACH = 3.0, 5.0
# The metric learns the correlations of up to so many of a hierarchy's last coordinates, and of its scales.
_MOST_ON_TOP = 24


class Pushed(NamedTuple):
    points: np.ndarray
    #: The map's log-determinant, up to a constant.
    log_volumes: Any
    #: From the energy's gradients at the points to those of ``energy - log_volumes`` in the noise.
    pull_back: Callable[[np.ndarray], np.ndarray]


class Frame(Protocol):
    #: The coordinates of the noise on which most others depend.
    top: np.ndarray
    #: The cost for each chain, in rows of a model.
    price: float

    def __call__(self, noise: np.ndarray) -> Pushed:
        """For a row of noise from each chain."""


class GaussianFrame:
    def __init__(self, loc: np.ndarray, root: np.ndarray) -> None:
        self.loc, self.root, self.top = loc, root, np.arange(len(loc) if len(loc) <= _MOST_ON_TOP else 0)
        self.price = root.size / 100

    def __call__(self, noise: np.ndarray) -> Pushed:
        if self.root.ndim == 1:
            return Pushed(self.loc + noise * self.root, 0.0, lambda gradients: gradients * self.root)
        return Pushed(self.loc + noise @ self.root.T, 0.0, lambda gradients: gradients @ self.root)


def _core_of(nest: Nest) -> int:
    return len(nest.surrogate.unit) - sum(nest.surrogate.pattern.counts)


def _top_of(nest: Nest) -> np.ndarray:
    size = nest.energy.layout.size
    return np.r_[: len(nest.root), size - min(_core_of(nest), _MOST_ON_TOP) : size]


class LocalFrame:
    """One factor for all scales. The rest's mean follows them to second order, and its spread to first."""

    def __init__(self, nest: Nest) -> None:
        self._surrogate, self.top, ends = nest.surrogate, _top_of(nest), nest.along_scales()
        self._mean, size = nest.surrogate.given.mean, len(nest.surrogate.unit)
        self.price = 300 + (nest.surrogate.precision.nnz + _core_of(nest) ** 2 / 10) / 10
        ahead, behind = (
            np.reshape([pair[side].given.mean for pair in ends], (-1, len(self._mean))) - self._mean
            for side in (0, 1)
        )
        self._slopes, self._bends = (ahead - behind) / 2, (ahead + behind) / 2
        self._of_scales = self._slopes * np.isin(np.arange(len(self._mean)), nest.surrogate.pattern.scales)
        self._widenings = np.reshape(
            [(back.given.factor.log_pivots - forth.given.factor.log_pivots) / 2 for forth, back in ends],
            (-1, size),
        )

    def __call__(self, noise: np.ndarray) -> Pushed:
        scales, rest = np.split(noise, [len(self._slopes)], 1)
        # What was measured near the centre says nothing of the far tails.
        near = _REACH * np.tanh(scales / _REACH)
        widths = np.exp(near @ self._widenings)
        moves = (scales - near) @ self._of_scales + near @ self._slopes + near**2 @ self._bends

        def pull_back(gradients: np.ndarray) -> np.ndarray:
            of_rest, fading = self._surrogate.whitened(gradients) * widths, 1 - (near / _REACH) ** 2
            of_near = gradients @ self._slopes.T + 2 * near * (gradients @ self._bends.T)
            of_near += (of_rest * rest - 1) @ self._widenings.T
            return np.hstack([fading * of_near + (1 - fading) * (gradients @ self._of_scales.T), of_rest])

        points = self._mean + moves + self._surrogate.offsets(widths * rest)
        return Pushed(points, near @ self._widenings.sum(1), pull_back)


class WithTails:
    """A frame whose first coordinates have tails that grow as ``powers`` of their noise, behind and ahead."""

    def __init__(self, frame: Frame, powers: np.ndarray) -> None:
        self._frame, self._powers, self.top, self.price = frame, powers, frame.top, frame.price + 100

    def __call__(self, noise: np.ndarray) -> Pushed:
        own, bent = noise[:, : self._powers.shape[1]], noise.copy()
        powers, squares = np.where(own < 0, *self._powers), 1 + own**2
        growth, steeper = squares ** ((powers - 1) / 2), 1 + powers * own**2
        bent[:, : own.shape[1]], slopes = own * growth, growth * steeper / squares
        inner = self._frame(bent)

        def pull_back(gradients: np.ndarray) -> np.ndarray:
            found = np.array(inner.pull_back(gradients), float)
            found[:, : own.shape[1]] *= slopes
            found[:, : own.shape[1]] -= own * ((powers - 3) / squares + 2 * powers / steeper)
            return found

        return Pushed(inner.points, inner.log_volumes + np.log(slopes).sum(1), pull_back)


def _forward(fn: Callable[..., Any], arrays: Any, noise: Any) -> Any:
    return jax.vjp(jax.vmap(partial(fn, arrays)), noise)


def _backward(pull_back: Any, gradients: Any) -> Any:
    return pull_back((gradients, -jax.numpy.ones(len(gradients), gradients.dtype)))[0]


class CompiledFrame:
    """``fn(arrays(), noise)`` gives a point and a log-determinant in JAX. The model is no part of it."""

    def __init__(
        self, fn: Callable[[Any, Any], Any], arrays: Callable[[], Any], top: np.ndarray, price: float = 500
    ) -> None:
        self.top, self.price, self._dtype = top, price, jax.numpy.result_type(float)
        self._fn, self._make_arrays = fn, arrays

    @cached_property
    def _programs(self) -> tuple[Callable[..., Any], Callable[..., Any]]:
        """Made late, as a frame may prove too dear to be tried."""
        arrays = jax.device_put(
            jax.tree.map(lambda x: np.asarray(x, jax.dtypes.canonicalize_dtype(x.dtype)), self._make_arrays())
        )
        jit = partial(jax.jit, compiler_options=compiler_options(1))
        forward, backward = remembered(
            ("frame", self._fn, str(jax.tree.map(jax.typeof, arrays))),
            lambda: [
                jit(with_small_solves(own)) for own in (partial(_forward, self._fn), partial(_backward))
            ],
        )
        return partial(forward, arrays), backward

    def __call__(self, noise: np.ndarray) -> Pushed:
        forward, backward = self._programs
        (points, log_volumes), pull_back = forward(noise.astype(self._dtype))
        return Pushed(
            np.asarray(points), np.asarray(log_volumes), lambda own: np.asarray(backward(pull_back, own))
        )


def _tail_powers(nest: Nest) -> np.ndarray:
    # A Normal would rise as much at this noise.
    noise = np.sqrt(2 * np.clip(np.nan_to_num(nest.rises(_TAIL), nan=np.inf), 0.5, 50))
    return np.clip(1 + 2 * np.log(_TAIL / noise) / np.log1p(noise**2), 0.7, 2.0)


def frames_of(nest: Nest, gaussian: Callable[[], Iterable[Frame]]) -> Iterator[Frame]:
    """Those worth a try, the cheapest first. ``gaussian`` gives any that ignore the hierarchy."""
    layout, scales = nest.energy.layout, nest.surrogate.pattern.scales
    is_wide = np.linalg.norm(nest.root, axis=1) > _NARROW
    nest = with_small_core(nest) if is_wide.any() else nest
    powers = cache(partial(_tail_powers, nest))
    # Chains can seem to do well without ever entering the neck of a centred funnel.
    spreads = layout.indices({parent for own in layout.latents.values() for parent in own.spread_parents})
    if not can_follow(nest) or not np.isin(scales[is_wide], spreads).any():
        yield WithTails(LocalFrame(nest), powers()) if is_wide.any() else LocalFrame(nest)
        yield from gaussian()
    if can_follow(nest):
        core = _core_of(nest)
        price = 1000 + (core + 10) * len(nest.surrogate.unit) * (len(nest.surrogate.terms) + core / 20) / 5
        yield WithTails(CompiledFrame(place, partial(nesting_of, nest), _top_of(nest), price), powers())
