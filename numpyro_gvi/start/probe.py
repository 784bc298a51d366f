"""The two programs through which the search sees its landscape, and its loops around them."""

from typing import Any

import jax
import numpy as np
from jax import Array

from numpyro_gvi.foundation.compiling import exact_products, sized_jit
from numpyro_gvi.foundation.sharding import on_device
from numpyro_gvi.foundation.staging import staged
from numpyro_gvi.foundation.steering import Steering
from numpyro_gvi.start.landscape import Assessed, Landscape, Terrain
from numpyro_gvi.start.newton import Surface, expansion

# Points are assessed this many at a time, so that one program serves any number.
_BATCH = 16
# What a search is worth to the compiler, in passes over the model, by whether the loss redescends.
_PASSES = {False: 500, True: 4000}


def search_passes(landscape: Landscape, *_: Any) -> float:
    return _PASSES[landscape.objective.redescends(landscape.layout)]


@sized_jit(passes=search_passes)
def _assessed(landscape: Landscape, points: Array, terrain: Terrain) -> Assessed:
    with exact_products():
        return jax.vmap(staged(landscape.assess), (0, None))(points, terrain)


@sized_jit(passes=search_passes)
def _expansion(landscape: Landscape, *at: Any) -> Any:
    return expansion(landscape.energy, *at)


def prepare_probe(landscape: Landscape) -> None:
    """Compile both programs in the background, for a landscape of these shapes."""
    size, dtype, terrain = len(landscape.free), landscape.typical.dtype, Terrain(landscape.no_units)
    point, basis = np.zeros(size, dtype), np.eye(size, dtype=dtype)
    _expansion.prepare(landscape, point, basis, terrain, np.zeros((), dtype))
    _assessed.prepare(landscape, np.zeros((_BATCH, size), dtype), terrain)


class Probe:
    """A landscape, as seen by one who steers the search."""

    def __init__(self, landscape: Landscape, steering: Steering) -> None:
        self._landscape, self._steering = on_device(landscape), steering
        self._expansion, self._assessed = _expansion.for_a_loop(), _assessed.for_a_loop()
        self.surface = Surface(self._expand, self._terms, steering)

    def _expand(self, *at: Any) -> Any:
        return self._steering.fetch(self._expansion(self._landscape, *at))

    def _batch(self, points: Array, terrain: Terrain) -> Assessed:
        return self._assessed(self._landscape, points[np.arange(_BATCH) % len(points)], terrain)

    def _terms(self, points: Array, terrain: Terrain) -> Array:
        return self._steering.fetch(self._batch(points, terrain).terms)[: len(points)]

    def _assess(self, points: Array, terrain: Terrain) -> Assessed:
        return self._steering.in_blocks(lambda batch: self._batch(batch, terrain), points, _BATCH)

    def compare(self, points: Array) -> Assessed:
        """What the loss makes of each point, with terms that share their units."""
        found = self._assess(points, Terrain(self._landscape.no_units))
        if not found.log_units:
            return found
        return self._assess(points, Terrain(jax.tree.map(self._median, found.log_units)))

    def _median(self, values: Array) -> Array:
        """Along the first axis, of those that are finite."""
        xp = self._steering.xp
        finite = xp.isfinite(values)
        ranked = xp.sort(xp.where(finite, values, np.inf), 0)
        return xp.nan_to_num(xp.take_along_axis(ranked, finite.sum(0, keepdims=True) // 2, 0)[0], posinf=0.0)
