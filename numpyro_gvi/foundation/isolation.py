"""Keeping a call apart from other threads, and from JAX's debugging switches."""

import inspect
import threading
from collections.abc import Callable
from functools import cached_property, wraps
from typing import Any, TypeVar

import jax

from numpyro_gvi.foundation.compiling import exact_products

T = TypeVar("T", bound=type)
#: NumPyro has one stack of handlers for the whole process. Whoever puts a handler on it holds this.
HANDLERS = threading.RLock()
_calls = [0]


def current_call() -> int:
    """A number that changes whenever the user's own code may have run."""
    return _calls[0]


def _undebugged(method: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(method)
    def call(*args: Any, **kwargs: Any) -> Any:
        _calls[0] += 1
        with jax.disable_jit(False), jax.debug_nans(False), jax.debug_infs(False), exact_products():
            return method(*args, **kwargs)

    return call


def undebugged(kind: T) -> T:
    """The class, with public members that ignore ``disable_jit``, ``debug_nans`` and ``debug_infs``.

    A healthy fit tries points where the model is not finite, and marks masked rows with NaN. They also
    multiply matrices with all digits, so that no result depends on the device.
    """
    for name, member in list(vars(kind).items()):
        if name.startswith("_") and "repr" not in name:
            continue
        if inspect.isfunction(member):
            setattr(kind, name, _undebugged(member))
        elif isinstance(member, staticmethod):
            setattr(kind, name, staticmethod(_undebugged(member.__func__)))
        elif isinstance(member, property) and member.fget is not None:
            setattr(kind, name, member.getter(_undebugged(member.fget)))
        elif isinstance(member, cached_property):
            member.func = _undebugged(member.func)
    return kind
