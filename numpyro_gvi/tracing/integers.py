"""Integers that go wrong in silence: a code that JAX clamps, wraps or drops, and a product that overflows.

``checkify`` would also report a padded row that is masked, and a branch that ``where`` drops. So each such
result is spoilt instead, and there is a fault only where that reaches a site.
"""

from collections.abc import Callable
from functools import partial, reduce
from itertools import islice
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import Literal, jaxpr_as_fun
from jax.lax import GatherScatterMode

from numpyro_gvi.foundation.jaxprs import Sources, as_function, equations, rewritten, with_results
from numpyro_gvi.foundation.numerics import differ

#: From an equation to a function of its inputs that flags the results that are wrong; None if none can be.
Detector = Callable[[Any, Sources], Callable[..., Array] | None]

# Past the end of any axis, and exact in float32.
_FAR = 2**30
# What a spoilt float and a spoilt integer become. The finite ones lie in nearly every support.
_GROSS, _LOW, _HIGH = (np.nan, _FAR), (0.25, 0), (0.75, 1)


def past_the_end(equation: Any, sources: Sources) -> Callable[..., Array] | None:
    name, params = equation.primitive.name, equation.params
    if name not in ("gather", "dynamic_slice"):
        return None
    operand = equation.invars[0].aval
    if jnp.issubdtype(operand.dtype, jax.dtypes.extended):
        return None
    if name == "dynamic_slice":
        # A longer window is moved back to fit, which is what its author asked of it.
        single = [axis for axis, size in enumerate(params["slice_sizes"]) if size == 1]
        return lambda _, *starts: jnp.any(
            jnp.array([(starts[axis] < 0) | (starts[axis] >= operand.shape[axis]) for axis in single], bool)
        )
    fill = params["fill_value"]
    # jnp.take fills with NaN or the most extreme integer. Any other value was chosen, as was "clip".
    is_chosen = fill is not None and np.isfinite(fill) and abs(float(fill)) < _FAR
    # vmap makes a clipped gather of x[i] too, but one that keeps the axis.
    axes = params["dimension_numbers"]
    was_scalar = not axes.collapsed_slice_dims and {
        params["slice_sizes"][k] for k in axes.start_index_map
    } == {1}
    if is_chosen or (params["mode"] == GatherScatterMode.CLIP and not was_scalar):
        return None
    probe = equation.params | {"mode": GatherScatterMode.FILL_OR_DROP, "fill_value": True}
    return lambda _, indices: equation.primitive.bind(jnp.zeros(operand.shape, bool), indices, **probe)


def overflows(equation: Any, sources: Sources) -> Callable[..., Array] | None:
    if (
        equation.primitive.name not in ("mul", "square", "integer_pow")
        or equation.outvars[0].aval.dtype != np.int32
    ):
        return None
    power = {"mul": 1, "square": 2}.get(equation.primitive.name) or equation.params["y"]

    def flags(*factors: Array) -> Array:
        sizes = [jnp.abs(factor.astype(float)) ** power for factor in factors]
        return (sizes[0] * sizes[1] if len(sizes) > 1 else sizes[0]) > np.iinfo(np.int32).max * 1.0

    return flags


def _wrapped_index(equation: Any, sources: Sources) -> tuple[int, int] | None:
    """If it is JAX's ``where(i < 0, i + n, i)`` before indexing: the place of ``i`` in its inputs, and n."""
    is_choice = equation.primitive.name == "select_n" or equation.params.get("name") == "_where"
    if not is_choice or len(equation.invars) != 3:
        return None
    if not jnp.issubdtype(equation.outvars[0].aval.dtype, jnp.signedinteger):
        return None
    for place, other in ((1, 2), (2, 1)):
        index, sum_ = equation.invars[place], sources.of(equation.invars[other])
        if sum_ is not None and sum_.primitive.name == "add" and sum_.invars[0] is index:
            # A remainder is made positive in the same way.
            is_remainder = (source := sources.of(index)) is not None and source.primitive.name == "rem"
            if isinstance(sum_.invars[1], Literal) and not is_remainder:
                return place, int(sum_.invars[1].val)
    return None


def _one_hot_size(equation: Any) -> tuple[int, int] | None:
    """If it is ``one_hot``: the axis of its classes, and their number."""
    if equation.params.get("name") != "_one_hot":
        return None
    iota = next((own for own in equations(equation.params["jaxpr"]) if own.primitive.name == "iota"), None)
    return iota and (iota.params["dimension"], iota.params["shape"][iota.params["dimension"]])


def negative(equation: Any, sources: Sources) -> Callable[..., Array] | None:
    """Any index below 0. It serves where the data hold negative integers, as a missing category's -1."""
    if found := _one_hot_size(equation):
        return lambda codes: jnp.expand_dims(codes < 0, found[0])
    wrapped = _wrapped_index(equation, sources)
    return wrapped and (lambda *inputs: inputs[wrapped[0]] < 0)


def joins_a_group(equation: Any, sources: Sources) -> Callable[..., Array] | None:
    """An index below 0 that lands where another does. One that closes a cycle has a place of its own."""
    if not (wrapped := _wrapped_index(equation, sources)) or not equation.outvars[0].aval.shape:
        return None

    def flags(*inputs: Array) -> Array:
        index, size = jnp.asarray(inputs[wrapped[0]], int), wrapped[1]
        taken = jnp.zeros(size, bool).at[jnp.where(index < 0, size, index)].set(True, mode="drop")
        return (index < 0) & taken[index]

    return flags


def dropped(equation: Any, sources: Sources) -> Callable[..., Array] | None:
    """A code with no place in ``one_hot``, ``segment_sum`` or ``x.at[codes]``, unless it adds only 0."""
    if found := _one_hot_size(equation):
        return lambda codes: jnp.expand_dims(codes >= found[1], found[0])
    name = equation.primitive.name
    if not name.startswith("scatter") or equation.params["mode"] == GatherScatterMode.CLIP:
        return None
    # nonzero, repeat and their kin drop positions that they counted up themselves.
    if any(
        "cumsum" in (own.primitive.name, own.params.get("name")) for own in sources.behind(equation.invars[1])
    ):
        return None

    def flags(operand: Array, codes: Array, updates: Array) -> Array:
        counts = (updates != 0 if name == "scatter-add" else jnp.ones(updates.shape)).astype(np.int32)
        axes, mode = equation.params["dimension_numbers"], GatherScatterMode.FILL_OR_DROP
        landed = jax.lax.scatter_add(jnp.zeros(operand.shape, np.int32), codes, counts, axes, mode=mode)
        return landed.sum() < counts.sum()

    return flags


def detectors_for(traced: Any) -> tuple[Detector, ...]:
    """Those that have something to look at in this jaxpr."""
    every = past_the_end, dropped, negative, joins_a_group, overflows
    sources = Sources(traced)
    return tuple(each for each in every if any(each(own, sources) for own in equations(traced)))


def may_flag(traced: Any, detectors: tuple[Detector, ...], inputs: list[Any]) -> Any:
    """False if these flag nothing, which takes only the integers. Inside a loop or a ``jit``, they may."""
    sources, outer = Sources(traced), {id(own) for own in traced.jaxpr.eqns}
    found = [(own, flags) for own in equations(traced) for each in detectors if (flags := each(own, sources))]
    if any(id(own) not in outer for own, _ in found):
        return True
    read = [atom for own, _ in found for atom in own.invars]
    # A float that is 0 here need not be so at other latents.
    values = (
        own if own.dtype.kind in "biu" else jnp.ones_like(own)
        for own in map(jnp.asarray, jaxpr_as_fun(with_results(traced, read))(*inputs))
    )
    return jnp.any(
        jnp.array([jnp.any(flags(*islice(values, len(own.invars)))) for own, flags in found], bool)
    )


def _spoiling(
    detectors: tuple[Detector, ...], sources: Sources, fills: tuple[float, int], equation: Any
) -> Callable[..., Array] | None:
    each = [found for detector in detectors if (found := detector(equation, sources))]
    if not each:
        return None

    def flags(*inputs: Array) -> Array:
        return reduce(jnp.logical_or, (own(*inputs) for own in each))

    def spoiling(*inputs: Array) -> Array:
        (values,), fill = as_function(equation)(*inputs), fills[0]
        if values.dtype == bool:
            return jnp.where(flags(*inputs), ~values if fills is _GROSS else bool(fills[1]), values)
        if jnp.issubdtype(values.dtype, jnp.integer):
            fill = min(fills[1], jnp.iinfo(values.dtype).max)
        return jnp.where(flags(*inputs), fill, values)

    return spoiling


def reached(fn: Callable[[Any], Any], detectors: tuple[Detector, ...], grossly: bool, inputs: Any) -> Any:
    """Which elements of ``fn(inputs)`` change if what the ``detectors`` flag is spoilt.

    NaN, which spoils ``grossly``, is never mistaken for rounding. But it survives a mask that multiplies by
    0, which a finite change does not. Only both together show a fault.
    """
    traced, shapes = jax.make_jaxpr(fn, return_shape=True)(inputs)

    def spoilt(fills: tuple[float, int]) -> list[Array]:
        return jaxpr_as_fun(rewritten(traced, partial(_spoiling, detectors, Sources(traced), fills)))(
            *jax.tree.leaves(inputs)
        )

    if grossly:
        pairs = zip(spoilt(_GROSS), jaxpr_as_fun(traced)(*jax.tree.leaves(inputs)), strict=True)
        changes = [differ(new, old) | ~jnp.isfinite(new) for new, old in pairs]
    else:
        pairs = zip(spoilt(_LOW), spoilt(_HIGH), strict=True)
        changes = [(low != high) & ~(jnp.isnan(low) & jnp.isnan(high)) for low, high in pairs]
    return jax.tree.unflatten(jax.tree.structure(shapes), changes)
