"""NumPy arrays that a model reads from outside its arguments, and that were changed in place.

JAX reuses a 64-bit array's 32-bit copy for as long as a compiled program holds that copy, and ours are kept.
"""

import gc
import inspect
from collections.abc import Iterator
from functools import partial
from types import CodeType
from typing import Any

import jax
import numpy as np
from numpyro.primitives import Messenger

from numpyro_gvi.errors import GVIError
from numpyro_gvi.foundation.compiling import forget_all

_DEPTH, _MOST_ITEMS = 5, 100
_LIBRARIES = ("jax", "numpy", "numpyro", "numpyro_gvi", "flax", "equinox", "pandas", "builtins")


def _held_by(value: Any) -> dict[Any, Any]:
    if isinstance(value, Messenger):
        return {"fn": value.fn}
    if isinstance(value, partial):
        return {"func": value.func, **dict(enumerate(value.args)), **value.keywords}
    if inspect.ismethod(value):
        return {"self": value.__self__, "func": value.__func__}
    if isinstance(value, dict | list | tuple):
        return (
            {} if len(value) > _MOST_ITEMS else dict(value if isinstance(value, dict) else enumerate(value))
        )
    owner = value if inspect.isfunction(value) else type(value)
    if str(owner.__module__).partition(".")[0] in _LIBRARIES:
        return {}
    if not inspect.isfunction(value):
        return getattr(value, "__dict__", {})
    try:
        cells = {
            name: cell.cell_contents
            for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
        }
    except ValueError:  # A variable that it closes over has no value yet.
        return {}
    # Inner functions read globals too.
    read = {name: value.__globals__[name] for name in words_in(value.__code__) if name in value.__globals__}
    return {**read, **cells, "defaults": value.__defaults__}


def words_in(value: Any, depth: int = _DEPTH) -> Iterator[str]:
    """The names and strings that are written in a model's code, and in the user's code that it reaches."""
    if isinstance(value, CodeType):
        yield from (*value.co_names, *value.co_varnames)
        for constant in value.co_consts:
            own = constant if isinstance(constant, tuple) else (constant,)
            yield from (word for word in own if isinstance(word, str))
            yield from words_in(constant) if isinstance(constant, CodeType) else ()
    elif depth and callable(value):
        held = list(_held_by(value).values())
        if inspect.isfunction(value):
            yield from words_in(value.__code__) if held else ()
        else:
            held.append(getattr(type(value), "__call__", None))  # noqa: B004
        for item in held:
            yield from words_in(item, depth - 1)


def _stale(name: Any, value: Any, depth: int = _DEPTH) -> Iterator[str]:
    if type(value) is np.ndarray:
        if value.dtype.kind in "iuf" and jax.dtypes.canonicalize_dtype(value.dtype) != value.dtype:
            seen = np.asarray(jax.device_put(value))
            if not np.array_equal(seen, np.asarray(jax.device_put(value.view())), equal_nan=True):
                yield str(name)
    elif depth:
        for item in _held_by(value).items():
            yield from _stale(*item, depth - 1)


def refresh_closures(*functions: Any) -> None:
    """Make JAX read these functions' arrays anew if it would not, or else refuse."""
    with jax.ensure_compile_time_eval():
        if not any(_stale("", functions)):
            return
        forget_all()
        gc.collect()
        for name in _stale("", functions):
            raise GVIError(
                f"The array {name!r} was changed in place, and JAX still holds its old values. Pass it to "
                "the model as an argument, or replace it by a copy."
            )
