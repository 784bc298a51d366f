"""Telling whether two Python functions do the same computation.

A model can read globals and closed-over data, so its identity is no safe key for a compiled program.
What it computes is: its jaxpr, with the constants in it.
"""

import hashlib
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, ClassVar, Generic, TypeVar
from weakref import WeakSet

import jax
import jax.numpy as jnp
import numpy as np

from numpyro_gvi.pytree import is_traced

T = TypeVar("T")


def digest(text: str, arrays: list[Any]) -> Hashable:
    """A hash of text and arrays; with abstract arrays, a token that equals nothing else."""
    if is_traced(arrays):
        return object()
    hasher = hashlib.blake2b(text.encode())
    for array in arrays:
        if jnp.issubdtype(getattr(array, "dtype", float), jax.dtypes.prng_key):
            array = jax.random.key_data(array)
        hasher.update(np.ascontiguousarray(array).tobytes())
    return hasher.digest()


def fingerprint(fn: Callable[..., Any], *args: Any) -> Hashable:
    traced = jax.make_jaxpr(fn)(*args)
    return digest(str(traced.jaxpr), list(traced.consts))


class Keyed:
    """A static argument of ``jit`` that is compared by its `key`."""

    key: tuple[Any, ...]

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Keyed) and type(other) is type(self) and other.key == self.key


class Recent(Generic[T]):
    """A small cache by key that forgets its oldest entries."""

    _all: ClassVar[WeakSet[Any]] = WeakSet()

    @classmethod
    def forget_all(cls) -> None:
        for cache in cls._all:
            cache._entries.clear()

    def __init__(self, size: int = 64) -> None:
        self._all.add(self)
        self._size = size
        self._entries: OrderedDict[Hashable, T] = OrderedDict()

    def find(self, key: Hashable) -> T | None:
        return self._entries.get(key)

    def get(self, key: Hashable, make: Callable[[], T]) -> T:
        if key not in self._entries:
            self._entries[key] = make()
            if len(self._entries) > self._size:
                self._entries.popitem(last=False)
        self._entries.move_to_end(key)
        return self._entries[key]


_COMPILED: Recent[Callable[..., Any]] = Recent()


def compiled(fn: Callable[..., Any], *args: Any) -> Callable[..., Any]:
    """``jit(fn)``, or that of an earlier function which computes the same from such arguments."""
    traced, shapes = jax.make_jaxpr(fn, return_shape=True)(*args)
    if is_traced(traced.consts):
        return fn
    key = digest(str(traced.jaxpr), list(traced.consts)), jax.tree.structure((args, shapes))
    return _COMPILED.get(key, lambda: jax.jit(fn))
