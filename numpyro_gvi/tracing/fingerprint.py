"""Telling whether two Python functions do the same computation.

A model can read globals and closed-over data, so its identity is no safe key for a compiled program.
What it computes is: its jaxpr, with the constants at every depth, and the derivatives that it defines.
"""

import hashlib
import os
from collections.abc import Callable, Hashable
from functools import cached_property, partial
from typing import Any
from weakref import WeakKeyDictionary

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal

from numpyro_gvi import errors
from numpyro_gvi.foundation.compiling import compiler_options, remembered
from numpyro_gvi.foundation.pytree import is_traced, is_tracing
from numpyro_gvi.tracing.jaxprs import as_function, equations, input_shapes, nested

# Their derivative rules read no globals, and nearly every model has some of them.
_LIBRARIES = tuple(os.path.dirname(str(module.__file__)) + os.sep for module in (jax, numpyro, errors))
_outlines: WeakKeyDictionary[Jaxpr, bytes] = WeakKeyDictionary()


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
    """A ``jit`` keeps its own constants, and a printed jaxpr shows no array."""
    literals = (
        atom for equation in equations(traced) for atom in equation.invars if isinstance(atom, Literal)
    )
    own = [constant for part in nested(traced) for constant in getattr(part, "consts", ())]
    return own + [literal.val for literal in literals if np.ndim(literal.val)]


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


def _outline(traced: Any) -> bytes:
    """A hash of all that printing a jaxpr shows. Those of JAX's own functions recur in every trace."""
    jaxpr = getattr(traced, "jaxpr", traced)
    if jaxpr not in _outlines:
        _outlines[jaxpr] = hashlib.blake2b(repr(_lines(jaxpr)).encode()).digest()
    return _outlines[jaxpr]


def _lines(jaxpr: Any) -> list[Any]:
    places: dict[Any, int] = {}

    def named(atoms: Any) -> list[Any]:
        return [
            (np.asarray(atom.val).tolist() if not np.ndim(atom.val) else None, atom.aval)
            if isinstance(atom, Literal)
            else places.setdefault(atom, len(places))
            for atom in atoms
        ]

    def shown(value: Any) -> Any:
        if type(value) is tuple:
            return tuple(map(shown, value))
        return _outline(value) if isinstance(value, ClosedJaxpr | Jaxpr) else str(value)

    inputs = [*jaxpr.constvars, *jaxpr.invars]
    lines: list[Any] = [named(inputs), [(own.aval.shape, str(own.aval.dtype)) for own in inputs]]
    for equation in jaxpr.eqns:
        name, values = equation.primitive.name, equation.params.values()
        # Only JAX's printer knows what to say of a function.
        holds_function = name.startswith("custom") or any(map(callable, values))
        said = str(equation) if holds_function else [(k, shown(v)) for k, v in equation.params.items()]
        lines.append((name, said, named(equation.invars), named(equation.outvars)))
    return [*lines, named(jaxpr.outvars)]


def fingerprint_of(traced: Any) -> Hashable:
    # A rule that cannot be traced is in no compiled program either.
    rules = (
        errors.attempt(partial(_derivative, each))
        for each in filter(_has_users_derivative, equations(traced))
    )
    parts = [traced, *(rule for rule in rules if not isinstance(rule, Exception))]
    return digest(repr(list(map(_outline, parts))), [k for part in parts for k in _constants(part)])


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


def computation_of(fn: Callable[..., Any], *args: Any) -> Hashable:
    traced, shapes = jax.make_jaxpr(fn, return_shape=True)(*args)
    return fingerprint_of(traced), jax.tree.structure((args, shapes))


def compiled(fn: Callable[..., Any], computation: Any, level: int | None = None) -> Callable[..., Any]:
    """``jit(fn)``, or that of an earlier function with the same `computation_of`."""
    if not isinstance(computation[0], bytes):
        return fn

    def call(*args: Any) -> Any:
        # Inside a caller's trace, only the caller may choose options.
        inside = is_tracing(args)
        jitted = partial(jax.jit, fn, compiler_options=None if inside else compiler_options(level))
        return remembered(("jit", computation, inside), jitted)(*args)

    return call
