"""Reading and rewriting a jaxpr at every depth. In later JAX, open and closed jaxprs are one class."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal, jaxpr_as_fun

# A guess at those of a loop whose length is not known, such as an ODE's solver.
_TURNS = 30
#: Each takes at most so many operations for each entry and each row of its matrix.
MATRIX_OPERATIONS = {
    "cholesky": 1,
    "triangular_solve": 1,
    "lu": 1,
    "qr": 32,
    "eigh": 32,
    "eig": 32,
    "svd": 32,
}


def _is_jaxpr(value: Any) -> bool:
    return isinstance(value, ClosedJaxpr | Jaxpr)


def opened(jaxpr: Any) -> Any:
    return jaxpr if isinstance(jaxpr, Jaxpr) else jaxpr.jaxpr


def inner_jaxprs(equation: Any) -> list[Any]:
    parts = (own if isinstance(own, tuple) else (own,) for own in equation.params.values())
    return [own for part in parts for own in part if _is_jaxpr(own)]


def nested(jaxpr: Any) -> Iterator[Any]:
    """The jaxpr, and those of every ``jit``, loop and branch in it."""
    yield jaxpr
    for equation in opened(jaxpr).eqns:
        for part in inner_jaxprs(equation):
            yield from nested(part)


def equations(jaxpr: Any) -> Iterator[Any]:
    return (equation for part in nested(jaxpr) for equation in opened(part).eqns)


def widest(traced: Any) -> int:
    """The size of the largest array that is computed; 0 if an input or a constant is as large."""
    given = [*(own.aval for own in opened(traced).invars), *traced.consts]
    made = (own.aval for equation in equations(traced) for own in equation.outvars)
    inputs, results = (max((getattr(own, "size", 0) for own in each), default=0) for each in (given, made))
    return results if results > inputs else 0


def work(jaxpr: Any) -> float:
    """About how many elementwise operations it is worth. A matrix's products cost a quarter of one each."""
    found = 0.0
    for equation in opened(jaxpr).eqns:
        name, size = equation.primitive.name, sum(getattr(own.aval, "size", 0) for own in equation.outvars)
        if inner := inner_jaxprs(equation):
            found += sum(map(work, inner)) * equation.params.get("length", _TURNS if name == "while" else 1)
        elif name == "dot_general":
            summed = equation.params["dimension_numbers"][0][0]
            found += size * np.prod([equation.invars[0].aval.shape[axis] for axis in summed]) / 4
        elif name in MATRIX_OPERATIONS:
            found += size * equation.invars[0].aval.shape[-1] / 4
        elif name not in ("broadcast_in_dim", "reshape", "squeeze", "convert_element_type"):
            found += size
    return found


def body_of(equation: Any) -> Any:
    """The body of a ``jit`` or a ``scan``, whose variables match the equation's one to one; else None."""
    bodies = [opened(own) for own in inner_jaxprs(equation)]
    counts = [(len(own.invars), len(own.outvars)) for own in (*bodies, equation)]
    return bodies[0] if len(bodies) == 1 and counts[0] == counts[1] else None


class Sources:
    """The equations that a jaxpr's variables come from, each within its own ``jit``, loop or branch."""

    def __init__(self, jaxpr: Any) -> None:
        self._made_by = {id(made): equation for equation in equations(jaxpr) for made in equation.outvars}

    def of(self, variable: Any) -> Any:
        """None for an input or a constant."""
        return self._made_by.get(id(variable))

    def behind(self, variable: Any) -> Iterator[Any]:
        seen, waiting = set(), [variable]
        while waiting:
            if (equation := self.of(waiting.pop())) is not None and id(equation) not in seen:
                seen.add(id(equation))
                waiting += equation.invars
                yield equation


def _changed(jaxpr: Any, **changes: Any) -> Any:
    changed = opened(jaxpr).replace(**changes)
    return changed if isinstance(jaxpr, Jaxpr) else jaxpr.replace(jaxpr=changed)


def with_own_constants(traced: Any) -> Any:
    """With copies of the host's arrays: none can change in place, or keep JAX's conversion of one alive."""
    return ClosedJaxpr(
        traced.jaxpr, [own if isinstance(own, jax.Array) else np.array(own) for own in traced.consts]
    )


def with_results(jaxpr: Any, variables: list[Any]) -> Any:
    """The jaxpr that gives these variables, with only the equations that they need."""
    sources = Sources(jaxpr)
    needed = {id(equation) for variable in variables for equation in sources.behind(variable)}
    frame = jax.make_jaxpr(lambda *_: [0] * len(variables))(*[0] * len(opened(jaxpr).invars))
    kept = [equation for equation in opened(jaxpr).eqns if id(equation) in needed]
    return _changed(jaxpr, eqns=kept, outvars=variables, debug_info=frame.jaxpr.debug_info)


def input_shapes(equation: Any) -> list[jax.ShapeDtypeStruct]:
    avals = (variable.aval for variable in equation.invars)
    return [jax.ShapeDtypeStruct(aval.shape, aval.dtype, weak_type=aval.weak_type) for aval in avals]


def as_function(equation: Any) -> Callable[..., list[Any]]:
    """One equation, as a function of its inputs."""
    frame = jax.make_jaxpr(lambda *inputs: [0] * len(equation.outvars))(*input_shapes(equation))
    alone = equation.replace(invars=frame.jaxpr.invars)
    return jaxpr_as_fun(_changed(frame, eqns=[alone], outvars=alone.outvars))


def evaluated(traced: Any, inputs: list[Any], given: dict[int, Any]) -> tuple[dict[int, Any], list[Any]]:
    """Each variable that the first inputs decide, by its id, and the results, or None for the others.

    The ``given`` variables take other values.
    """
    jaxpr = opened(traced)
    known = dict(zip(map(id, jaxpr.invars), inputs, strict=False))
    known |= dict(zip(map(id, jaxpr.constvars), traced.consts, strict=True)) | given

    def read(variable: Any) -> Any:
        return known.get(id(variable), variable.val if isinstance(variable, Literal) else None)

    for equation in jaxpr.eqns:
        if all(own is not None for own in map(read, equation.invars)):
            made = as_function(equation)(*map(read, equation.invars))
            known |= dict(zip(map(id, equation.outvars), made, strict=True)) | given
    return known, [*map(read, jaxpr.outvars)]


def rewritten(jaxpr: Any, substitute: Callable[[Any], Callable[..., Any] | None]) -> Any:
    """The jaxpr with ``substitute(equation)``, a function of the same inputs, wherever there is one."""

    def of_parameter(value: Any) -> Any:
        if isinstance(value, tuple) and any(map(_is_jaxpr, value)):
            return getattr(value, "_make", tuple)(map(of_parameter, value))
        return rewritten(value, substitute) if _is_jaxpr(value) else value

    def of_equation(equation: Any) -> Any:
        fn = substitute(equation)
        if fn is None:
            return equation.replace(params={k: of_parameter(value) for k, value in equation.params.items()})
        (call,) = jax.make_jaxpr(jax.jit(fn))(*input_shapes(equation)).eqns
        return call.replace(invars=equation.invars, outvars=equation.outvars)

    if not any(map(substitute, equations(jaxpr))):
        return jaxpr
    return _changed(jaxpr, eqns=list(map(of_equation, opened(jaxpr).eqns)))
