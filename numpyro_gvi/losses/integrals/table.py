"""A costly sum for many rows that differ in one parameter: summed at a few of its values, and interpolated.

In a regression the rows share all but their mean. The table holds only the stretch that they span, on a
lattice that is the same whatever they are.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import stop_gradient

from numpyro_gvi.foundation.staging import staged
from numpyro_gvi.losses.integrals.forward import by_slopes

# In the log of the parameter, times 1 + power. Six points at this spacing interpolate to about 1e-6.
_SPACING, _POINTS = 0.3, 6
# Entries are made so many at a time. Rows that would need more than the most get a wider spacing.
_BLOCK, _MOST_ENTRIES = 32, 512
# Beyond this log, a count's law is that at the bound to within rounding.
_LARGEST_LOG = 60.0

#: From the power and positive parameters that broadcast together, to the log of the sum.
LogSum = Callable[..., Array]


def tabulated(log_sum: LogSum) -> LogSum:
    """``log_sum``, by a table where only one of its parameters differs between the rows."""
    by_table = {}

    def log_integral(power: Any, *parameters: Any) -> Array:
        inputs = [jnp.asarray(part, float) for part in (power, *parameters)]
        varying = [place for place, part in enumerate(inputs) if part.size != 1]
        if len(varying) != 1 or inputs[varying[0]].size <= _BLOCK:
            return log_sum(*inputs)
        (place,) = varying
        if place not in by_table:
            # The table has slopes of its own, in the shared parameters alone.
            table = by_slopes(partial(_table, staged(log_sum), place))
            by_table[place] = by_slopes(partial(_interpolated, table))
        shared = [part.reshape(()) for part in inputs if part.size == 1]
        bounds = math.exp(-_LARGEST_LOG), math.exp(_LARGEST_LOG)
        return by_table[place](jnp.log(jnp.clip(inputs[place], *bounds)), *shared)

    return log_integral


def _table(log_sum: LogSum, place: int, first: Array, spacing: Array, needed: Array, *shared: Array) -> Array:
    def fill(block: Array, table: Array) -> Array:
        at = jnp.exp((first + _BLOCK * block + np.arange(_BLOCK)) * spacing)
        found = log_sum(*shared[:place], at, *shared[place:])
        return jax.lax.dynamic_update_slice_in_dim(table, found, _BLOCK * block, 0)

    blocks = jnp.clip(jnp.ceil(needed / _BLOCK).astype(int), 1, _MOST_ENTRIES // _BLOCK)
    return jax.lax.fori_loop(0, blocks, fill, jnp.zeros(_MOST_ENTRIES))


def _interpolated(table_of: Callable[..., Array], logs: Array, *shared: Array) -> Array:
    known = stop_gradient(jnp.nan_to_num(logs))
    low, high = known.min(), known.max()
    finest = _SPACING / (1 + stop_gradient(shared[0]))
    spacing = jnp.maximum(finest, (high - low) / (_MOST_ENTRIES - 2 * _POINTS))
    first = jnp.floor(low / spacing) - _POINTS // 2
    needed = jnp.floor(high / spacing) - first + _POINTS // 2 + 2
    table = table_of(first, spacing, needed, *shared)
    cells = jnp.floor(known / spacing)
    share, index = logs / spacing - cells, (cells - first).astype(int)
    # Newton's form, from the cell outwards, keeps the digits of the derivatives.
    offsets = sorted(range(1 - _POINTS // 2, 1 + _POINTS // 2), key=lambda offset: abs(offset - 0.25))
    differences = [jnp.roll(table, -offset) for offset in offsets]
    for order in range(1, _POINTS):
        for later in range(_POINTS - 1, order - 1, -1):
            width = offsets[later] - offsets[later - order]
            differences[later] = (differences[later] - differences[later - 1]) * (1 / width)
    # One lookup for each row, as a lookup costs more than the arithmetic.
    own = jnp.stack(differences, -1).at[index].get(mode="clip", wrap_negative_indices=False)
    value = own[..., -1]
    for order in range(_POINTS - 2, -1, -1):
        value = own[..., order] + (share - offsets[order]) * value
    return value
