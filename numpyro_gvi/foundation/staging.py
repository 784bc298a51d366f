"""Tracing a function to plain equations before it is differentiated or mapped.

Every ``jnp`` operation is a small ``jit``, which each transformation must trace and transform again. And a
run of a model computes much that its caller never reads. Both cost more than another pass over what is left.
"""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Literal, Var, jaxpr_as_fun
from jax.extend.core.primitives import jit_p

T = TypeVar("T")


def staged(fn: Callable[..., Any]) -> Callable[..., Any]:
    """``fn``, for pytrees of arrays. It runs once for each shape, so what it closes over must not change."""
    known: dict[Hashable, Any] = {}

    def call(*args: Any) -> Any:
        leaves, structure = jax.tree.flatten(args)
        key = structure, tuple(map(jax.typeof, leaves)), jax.default_matmul_precision.value
        if key not in known:
            traced, shapes = jax.make_jaxpr(fn, return_shape=True)(*args)
            known[key] = jaxpr_as_fun(_plain(traced)), jax.tree.structure(shapes)
        return jax.tree.unflatten(known[key][1], known[key][0](*leaves))

    return call


def _plain(traced: Any) -> Any:
    """With inner ``jit``s opened, and with no equation that is repeated or unused."""
    equations: list[Any] = []
    seen: dict[Hashable, list[Any]] = {}
    constants = dict(zip(traced.jaxpr.constvars, traced.consts, strict=True))

    def copy(jaxpr: Any, names: dict[Any, Any]) -> list[Any]:
        def read(atoms: Any) -> list[Any]:
            return [atom if isinstance(atom, Literal) else names[atom] for atom in atoms]

        for equation in jaxpr.eqns:
            inputs = read(equation.invars)
            if equation.primitive is jit_p and not equation.params["jaxpr"].consts:
                inner = equation.params["jaxpr"].jaxpr
                outputs = copy(inner, dict(zip(inner.invars, inputs, strict=True)))
            elif (outputs := seen.get(key := _identity(equation, inputs))) is None:  # type: ignore[assignment]
                outputs = seen[key] = [Var(own.aval) for own in equation.outvars]
                equations.append(equation.replace(invars=inputs, outvars=outputs))
            names.update(zip(equation.outvars, outputs, strict=True))
        return read(jaxpr.outvars)

    results = copy(traced.jaxpr, {own: own for own in (*constants, *traced.jaxpr.invars)})
    needed, kept = {atom for atom in results if isinstance(atom, Var)}, []
    for equation in reversed(equations):
        if equation.effects or not needed.isdisjoint(equation.outvars):
            kept.append(equation)
            needed.update(atom for atom in equation.invars if isinstance(atom, Var))
    return ClosedJaxpr(traced.jaxpr.replace(eqns=kept[::-1], outvars=results), traced.consts)


def _identity(equation: Any, inputs: list[Any]) -> Hashable:
    """Equal for equations that compute the same; where that is unsure, equal to nothing."""
    atoms = (
        (np.asarray(atom.val).tobytes(), atom.aval) if isinstance(atom, Literal) else atom for atom in inputs
    )
    key = equation.primitive, tuple(atoms), tuple(equation.params.items())
    try:
        hash(key)
    except TypeError:
        return object()
    return object() if equation.effects else key


def while_tracing(fn: Callable[..., T], *shapes: Any) -> T:
    """What ``fn`` learns from abstract arguments: any Python object that holds no traced value."""
    found = []
    jax.eval_shape(lambda *args: found.append(fn(*args)), *shapes)
    return found[0]
