"""Which inputs of a function each result depends on, and what became of them on the way."""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from numpyro_gvi.foundation.jaxprs import body_of, opened

_EXPONENTIALS = {"exp", "exp2", "pow", "logistic"}
_PRODUCTS = {
    "mul",
    "div",
    "dot_general",
    "bcoo_dot_general",
    "triangular_solve",
    "custom_linear_solve",
    "conv_general_dilated",
}
_LINEAR = {
    *("add", "add_any", "sub", "neg", "cumsum", "reduce_sum", "fft", "select_n", "convert_element_type"),
    *("broadcast_in_dim", "reshape", "squeeze", "transpose", "rev", "copy", "tile", "pad", "concatenate"),
    *("stack", "unstack", "split", "slice", "dynamic_slice", "gather", "scatter", "scatter-add"),
    *("dynamic_update_slice", "real", "imag", "complex", "conj"),
}


class Flow(NamedTuple):
    """Of one value. Each field holds names of inputs."""

    sources: frozenset[str] = frozenset()
    #: Those that it is linear in, one at a time.
    linear: frozenset[str] = frozenset()
    #: Those that were multiplied by another while they were still linear.
    multiplied: frozenset[str] = frozenset()
    #: Those that passed through an exponential before they met any other, or were spread over rows.
    exponentiated: frozenset[str] = frozenset()


def joined(*flows: Flow) -> Flow:
    return Flow(*(frozenset().union(*part) for part in zip(*flows, strict=True)))


def _through(equation: Any, given: list[Flow], sizes: dict[str, int]) -> Flow:
    flow, name = joined(*given), equation.primitive.name
    if name in _PRODUCTS:
        pairs = itertools.permutations(given, 2)
        multiplied = {site for own, other in pairs for site in own.linear if other.sources - {site}}
        return flow._replace(multiplied=flow.multiplied | multiplied)
    if name in _EXPONENTIALS and len(flow.sources) == 1:
        alone = {site for site in flow.sources if equation.outvars[0].aval.size <= sizes[site]}
        flow = flow._replace(exponentiated=flow.exponentiated | alone)
    return flow if name in _LINEAR else flow._replace(linear=frozenset())


def _alike(outer: list[Any], inner: list[Any]) -> int:
    return sum(one.aval.ndim == other.aval.ndim for one, other in zip(outer, inner, strict=True))


def _through_a_scan(equation: Any, given: list[Flow], sizes: dict[str, int]) -> list[Flow]:
    # The constants and then the carry come first, and only they have no axis of steps.
    body = body_of(equation)
    end, count = _alike(equation.invars, body.invars), _alike(equation.outvars, body.outvars)
    carried = slice(end - count, end)
    while True:
        made = _results(body, given, sizes)
        grown = [*map(joined, given[carried], made)]
        if grown == given[carried]:
            return grown + made[count:]
        given[carried] = grown


def _results(jaxpr: Any, inputs: list[Flow], sizes: dict[str, int]) -> list[Flow]:
    known = dict(zip(map(id, jaxpr.invars), inputs, strict=True))
    for equation in jaxpr.eqns:
        given, body = [known.get(id(own), Flow()) for own in equation.invars], body_of(equation)
        if not any(own.sources for own in given):
            continue
        if body is None:
            made = [_through(equation, given, sizes)] * len(equation.outvars)
        elif equation.primitive.name == "scan":
            made = _through_a_scan(equation, given, sizes)
        else:
            made = _results(body, given, sizes)
        known.update(zip(map(id, equation.outvars), made, strict=True))
    return [known.get(id(own), Flow()) for own in jaxpr.outvars]


def flows(fn: Callable[..., Any], inputs: dict[str, Any], *others: Any) -> Any:
    """A `Flow` for each leaf of ``fn(inputs, *others)``. Unlike NumPyro's provenance, it sees into scans."""
    traced, shapes = jax.make_jaxpr(fn, return_shape=True)(inputs, *others)
    jaxpr, names = opened(traced), sorted(inputs)
    sizes = {name: own.aval.size for name, own in zip(names, jaxpr.invars, strict=False)}
    given = [Flow(frozenset([name]), frozenset([name])) for name in names]
    found = _results(jaxpr, given + [Flow()] * (len(jaxpr.invars) - len(given)), sizes)
    return jax.tree.unflatten(jax.tree.structure(shapes), found)


def of_all(tree: Any) -> Flow:
    """Joins the flows in a tree."""
    return joined(*jax.tree.leaves(tree, is_leaf=lambda own: isinstance(own, Flow)))
