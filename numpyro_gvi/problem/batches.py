"""Data that comes in batches from an iterable."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

import jax
import numpy as np

from numpyro_gvi.errors import GVIError
from numpyro_gvi.foundation.pytree import count
from numpyro_gvi.foundation.sharding import on_device
from numpyro_gvi.tracing.arguments import Data, as_array
from numpyro_gvi.tracing.headers import Call, headers_of

# The most data that `Stream.joined` holds.
_MOST_BYTES = 2**29


@dataclass(frozen=True)
class Batches:
    """A model's data as an iterable, for `GVI.fit`.

    Only a few batches are in memory at a time, unless the default guide needs them all, as in a hierarchy.

    Parameters
    ----------
    iterable
        Each item is a tuple or a list of the model's leading arguments, a dict of its keyword arguments,
        or one array. Every array has the rows first. When the iterable ends, it is begun again.
    size
        The number of rows in all.

    Examples
    --------
    >>> y = np.arange(6.0)
    >>> Batches([y[:3], y[3:]], size=6).size
    6
    """

    iterable: Iterable[Any]
    size: int

    def __post_init__(self) -> None:
        count(self.size, "size")
        if not hasattr(self.iterable, "__iter__") and not hasattr(self.iterable, "__getitem__"):
            raise GVIError(f"Batches takes an iterable, not a {type(self.iterable).__name__}.")


class Stacked(NamedTuple):
    """The data of several steps."""

    first: Data
    #: The arrays that change, by their places in `first`, each with an axis of steps.
    changing: dict[int, Any]

    def at(self, step: Any) -> Data:
        return tuple(
            self.changing[i][step] if i in self.changing else own for i, own in enumerate(self.first)
        )


def _call_of(item: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if isinstance(item, Mapping):
        return (), dict(item)
    return (tuple(item) if isinstance(item, tuple | list) else (item,)), {}


class Stream:
    """Batches of one length, in pass after pass. Others are cut and joined, so that no row is lost."""

    def __init__(self, batches: Batches) -> None:
        self.size = batches.size
        self._iterable = batches.iterable
        self._structure: Any = None
        self._items = self._passes()
        self._waiting = next(self._items, [])
        if not self._waiting:
            raise GVIError("The iterable gave no batch. An iterator or a generator can be used only once.")
        self.first, self.rows = self._waiting, len(self._waiting[0])
        self.steps_in_a_pass = self.size / self.rows
        #: The data of a step that was not finite.
        self.failed: Data | None = None

    def call(self, rows: int | None = None) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The first batch, or so many of its rows, as arguments."""
        return self._structure.unflatten(self.first if rows is None else [part[:rows] for part in self.first])

    def joined(self) -> Call | None:
        """All the rows as arguments, if memory allows and each pass gives each row once."""
        if sum(array.nbytes for array in self.first) * self.steps_in_a_pass > _MOST_BYTES:
            return None
        once, again = self._one_pass(), self._one_pass()
        if once is None or again is None:
            return None
        # Rows that are drawn with replacement, or changed at random, give other sums.
        sums = [[np.nansum(abs(array), dtype=float) for array in own] for own in (once, again)]
        return self._structure.unflatten(once) if np.allclose(sums[0], sums[1], 1e-9, 0) else None

    def _one_pass(self) -> list[np.ndarray] | None:
        parts, rows = [], 0
        for number, item in enumerate(self._iterable):
            parts.append(self._arrays(item, number))
            if (rows := rows + len(parts[-1][0])) > self.size:
                return None
        return list(map(np.concatenate, zip(*parts, strict=True))) if rows == self.size else None

    def places(self, data: Data) -> list[int]:
        """Where the first batch's arrays are in the data of a model that was bound to them."""
        places = [
            i for array in self.first for i, own in enumerate(data) if getattr(own, "base", None) is array
        ]
        if len(places) != len(self.first):
            raise GVIError(
                "The model or the guide computes on a batch with NumPy or Python, so its steps cannot be "
                "compiled for other batches. Use jax.numpy there, or do that work in the iterable."
            )
        return places

    def attach(self, data: Data) -> None:
        self._places, self._data = self.places(data), on_device(data)

    def _arrays(self, item: Any, number: int) -> list[np.ndarray]:
        leaves, structure = jax.tree.flatten(_call_of(item))
        arrays = [as_array(leaf) for leaf in leaves]
        lengths = {len(array) if isinstance(array, np.ndarray) and array.ndim else None for array in arrays}
        if len(lengths) != 1 or None in lengths:
            raise GVIError(
                f"Batch {number} must hold only numeric arrays with equally many rows, but their shapes are "
                f"{[np.shape(leaf) for leaf in leaves]}. Pass other arguments to fit, after the Batches."
            )
        kinds = [(array.shape[1:], array.dtype.kind) for array in arrays]
        headers = headers_of(*_call_of(item))
        if self._structure is None:
            self._structure, self._kinds, self.headers = structure, kinds, headers
        if (structure, kinds, headers) != (self._structure, self._kinds, self.headers):
            raise GVIError(
                f"Batch {number} differs from the first in its arguments, its columns or its dtypes: it has "
                f"{[f'{array.dtype}{list(array.shape)}' for array in arrays]}."
            )
        # A loader may reuse its buffers.
        return [np.array(array) for array in arrays]

    def _passes(self) -> Iterator[list[np.ndarray]]:
        while True:
            rows = longest = 0
            for number, item in enumerate(self._iterable):
                arrays = self._arrays(item, number)
                rows, longest = rows + len(arrays[0]), max(longest, len(arrays[0]))
                if len(arrays[0]):
                    yield arrays
            if not rows:
                return
            # A loader may drop its last batch, or hold several passes.
            if rows <= self.size - longest:
                raise GVIError(
                    f"The iterable ended after {rows:,} rows, but size is {self.size:,}. The posterior would "
                    "be too narrow: give the true number of rows."
                )

    def _batches(self) -> Iterator[list[np.ndarray]]:
        while True:
            while len(self._waiting[0]) < self.rows:
                more = next(self._items, None)
                if more is None:
                    return
                empty = not len(self._waiting[0])
                self._waiting = (
                    more if empty else list(map(np.concatenate, zip(self._waiting, more, strict=True)))
                )
            batch = [array[: self.rows] for array in self._waiting]
            self._waiting = [array[self.rows :] for array in self._waiting]
            yield batch

    def skip(self, steps: int) -> None:
        for _ in islice(self._batches(), steps):
            pass

    def take(self, steps: int, room: int) -> tuple[Stacked, int]:
        """The data of up to ``steps`` steps, padded to ``room`` for one program's sake, and their number."""
        stacked, taken = [np.empty((room, *array.shape), array.dtype) for array in self.first], 0
        for taken, batch in enumerate(islice(self._batches(), steps), 1):
            for target, array in zip(stacked, batch, strict=True):
                target[taken - 1] = array
        for target, array in zip(stacked, self.first, strict=True):
            target[taken:] = array
        return Stacked(self._data, dict(zip(self._places, stacked, strict=True))), taken
