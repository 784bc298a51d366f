"""Telling whether two Python functions do the same computation.

A model can read globals and closed-over data, so its identity is no safe key for a compiled program.
What it computes is: its jaxpr, with the constants at every depth, and the derivatives that it defines.
"""

import hashlib
import os
from collections.abc import Callable, Hashable
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from jax.extend.core import Literal

from numpyro_gvi import errors
from numpyro_gvi.foundation.batched_solves import with_small_solves
from numpyro_gvi.foundation.compiling import compiler_options, remembered
from numpyro_gvi.foundation.jaxprs import as_function, equations, input_shapes, nested
from numpyro_gvi.foundation.pytree import is_traced, is_tracing

# Their derivative rules read no globals, and nearly every model has some of them.
_LIBRARIES = tuple(os.path.dirname(str(module.__file__)) + os.sep for module in (jax, numpyro, errors))


def digest(text: str, arrays: list[Any]) -> Hashable:
    """A hash of text and arrays; with abstract arrays, a token that equals nothing else."""
    if is_traced(arrays):
        return object()
    hasher = hashlib.blake2b(text.encode())
    for array in arrays:
        if jnp.issubdtype(getattr(array, "dtype", float), jax.dtypes.prng_key):
            # Inside a trace, even a constant key's words would be abstract.
            with jax.core.eval_context():
                array = jax.random.key_data(array)
        hasher.update(np.ascontiguousarray(array).tobytes())
    return hasher.digest()


def _constants(traced: Any) -> list[Any]:
    """A ``jit`` keeps its own constants, and a printed jaxpr shows no array and may round a number."""
    inputs = (atom for equation in equations(traced) for atom in equation.invars)
    own = [constant for part in nested(traced) for constant in getattr(part, "consts", ())]
    return own + [atom.val for atom in inputs if isinstance(atom, Literal)]


def _has_users_derivative(equation: Any) -> bool:
    rule = {"custom_jvp_call": "jvp_jaxpr_fun", "custom_vjp_call": "bwd"}.get(equation.primitive.name)
    if rule is None:
        return False
    source = getattr(getattr(equation.params.get(rule), "debug_info", None), "func_filename", None)
    return not (source or "").startswith(_LIBRARIES)


def _derivative(equation: Any) -> Any:
    """The jaxpr of a custom derivative, which the function's own jaxpr only names."""
    fn, shapes = as_function(equation), input_shapes(equation)
    free = range(equation.params["num_consts"], len(shapes))
    moving = [place for place in free if jnp.issubdtype(shapes[place].dtype, jnp.floating)]

    def total(*inputs: Any) -> Any:
        return sum(part.sum() for part in fn(*inputs) if jnp.issubdtype(part.dtype, jnp.floating))

    return jax.make_jaxpr(jax.grad(total, moving))(*shapes)


def fingerprint_of(traced: Any) -> Hashable:
    # A rule that cannot be traced is in no compiled program either.
    rules = (
        errors.attempt(partial(_derivative, each))
        for each in filter(_has_users_derivative, equations(traced))
    )
    parts = [traced, *(rule for rule in rules if not isinstance(rule, Exception))]
    return digest("".join(map(str, parts)), [k for part in parts for k in _constants(part)])


def fingerprint(fn: Callable[..., Any], *args: Any) -> Hashable:
    return fingerprint_of(jax.make_jaxpr(fn)(*args))


class Keyed:
    """A static argument of ``jit`` that is compared by its `key`."""

    key: tuple[Any, ...]

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return other is self or (
            isinstance(other, Keyed) and type(other) is type(self) and other.key == self.key
        )


def call_compiled(fn: Callable[..., Any], *args: Any, level: int | None = None) -> Any:
    """``jit(fn)(*args)``, by the program of any earlier function that computed the same."""
    traced, shapes = jax.make_jaxpr(fn, return_shape=True)(*args)
    if not isinstance(computation := fingerprint_of(traced), bytes):
        return fn(*args)
    # Inside a caller's trace, only the caller may choose options.
    inside = is_tracing(args)
    options = None if inside else compiler_options(level)
    key = "jit", computation, jax.tree.structure((args, shapes)), inside
    return remembered(key, lambda: jax.jit(with_small_solves(fn), compiler_options=options))(*args)
