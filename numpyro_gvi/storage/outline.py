"""A model's arguments with the arrays' values left out: enough to run most models for their latents."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from jax import Array

from numpyro_gvi.errors import GVIError
from numpyro_gvi.foundation.archive import Leaves
from numpyro_gvi.foundation.compiling import sized_jit
from numpyro_gvi.foundation.keys import fixed_key
from numpyro_gvi.guides.default import STAGE, staged_program
from numpyro_gvi.guides.laplace import WithSpread
from numpyro_gvi.problem.binding import bind_program
from numpyro_gvi.tracing.arguments import Data, as_array, is_foreign, is_number_list
from numpyro_gvi.tracing.autoguides import laplace_in, unused_copy
from numpyro_gvi.tracing.frames import ByColumn, is_table
from numpyro_gvi.tracing.model_run import ModelRun
from numpyro_gvi.tracing.program import Params, Program
from numpyro_gvi.tracing.wrappers import innermost

# Loading fills the arrays with ones, so a file may not ask for more of them than this.
_MOST_NUMBERS = 2**27

#: ``["value", scalar]``, ``["array", shape, dtype]``, or a container's name and its outlined items.
Outline = list[Any]


def is_scalar(value: Any) -> bool:
    return value is None or isinstance(value, bool | int | float | str | np.number | np.bool_)


def _of_column(column: Any) -> Outline:
    values = as_array(column)
    return (
        outline_of(values) if isinstance(values, np.ndarray) else ["text", ["array", [len(column)], "int64"]]
    )


def outline_of(value: Any) -> Outline:
    """Raises `GVIError` for an object that only a pickle could hold."""
    if is_scalar(value) or (isinstance(value, np.ndarray | jax.Array) and not value.ndim):
        return ["value", value]
    if is_number_list(value):
        value = as_array(value)
    if isinstance(value, np.ndarray | jax.Array) and value.dtype.kind in "biuf":
        return ["array", list(value.shape), value.dtype.name]
    if (is_table(value) or isinstance(value, ByColumn)) and all(map(is_scalar, value.columns)):
        return ["frame", ["dict", {name: _of_column(value[name]) for name in value.columns}]]
    if is_foreign(value) and np.ndim(value) == 1:
        return ["series", _of_column(value)]
    if type(value) is dict and all(map(is_scalar, value)):
        return ["dict", {key: outline_of(item) for key, item in value.items()}]
    if type(value) in (list, tuple):
        return [type(value).__name__, list(map(outline_of, value))]
    raise GVIError(f"an argument is a {type(value).__name__}")


def filled(outline: Outline, fill: Callable[[tuple[int, ...], np.dtype], np.ndarray]) -> Any:
    """The arguments, with ``fill(shape, dtype)`` for each array."""
    sizes = []

    def of(outline: Outline) -> Any:
        match outline:
            case ["array", shape, dtype]:
                sizes.append(math.prod(shape))
                if sum(sizes) > _MOST_NUMBERS or np.dtype(dtype).kind not in "biuf":
                    raise GVIError(
                        f"The file claims an argument of shape {tuple(shape)}, which is too large."
                    )
                # Under x64 a float32 argument would give a scan's carry two types.
                is_float = np.dtype(dtype).kind == "f"
                return fill(
                    tuple(shape), np.promote_types(dtype, jnp.result_type(float) if is_float else dtype)
                )
            case ["dict", items]:
                return {key: of(item) for key, item in items.items()}
            case ["list", items]:
                return list(map(of, items))
            case ["tuple", items]:
                return tuple(map(of, items))
            case ["series", values]:
                import pandas as pd

                return pd.Series(of(values))
            case ["text", codes]:
                return np.char.mod("%d", of(codes)).astype(object)
            case ["frame", columns]:
                import pandas as pd

                return pd.DataFrame(of(columns))
        return outline[1]

    return of(outline)


def in_structure(value: Any, like: Any, name: str) -> Any:
    """A saved parameter, in the structure and the dtypes that this model or guide uses."""
    parts = [leaf.arrays if isinstance(leaf, Leaves) else leaf for leaf in jax.tree.leaves(value)]
    return Leaves(jax.tree.leaves(parts)).like(like, f"The parameter {name!r}")


def bind_outline(
    model: Callable[..., Any],
    guide: Callable[..., Any] | None,
    outline: Outline,
    values: Params,
    vet: Callable[[Program], None] = lambda _: None,
) -> tuple[Program, Data]:
    """The model and the guide, on arrays of ones. ``vet`` comes before a nested guide, which assumes much."""
    args, kwargs = filled(outline, np.ones)
    guide = WithSpread(guide) if guide is not None and laplace_in(guide) is not None else guide
    with numpyro.validation_enabled(False):
        guide = None if guide is None or STAGE in values else unused_copy(guide)
        program, data = bind_program(model, guide, None, fixed_key(), args, kwargs, blind=True)
        vet(program)
        return staged_program(program.model, data, values[STAGE])[0] if STAGE in values else program, data


def families(run: ModelRun) -> dict[str, str]:
    """The name of each sample site's distribution, whatever its parameterisation."""
    names = {
        k: type(innermost(site["fn"])).__name__ for k, site in run.sites.items() if site["type"] == "sample"
    }
    return {site: name.removesuffix("Probs").removesuffix("Logits") for site, name in names.items()}


@sized_jit(0)
def probe(program: Program, data: Data, params: Params) -> dict[str, Array]:
    """Each site's mean log-density at one fixed point, by which the first files tell models apart."""
    layout, found = program.layout, {}
    point = layout.unpack(0.5 * jnp.sin(1.0 + jnp.arange(layout.size)))
    rows = {plate.name: jnp.arange(plate.batch_size) for plate in layout.plates}
    run = program.model.run(
        data, params, jnp.asarray(fixed_key()), unconstrained=point, rows=rows, sum_discrete=False
    )
    # Discrete latents are drawn, and a later JAX may draw others.
    for name in layout.latents if layout.discrete else (*layout.latents, *layout.observed):
        try:
            found[name] = jnp.mean(run.sites[name]["fn"].log_prob(jnp.asarray(run.sites[name]["value"])))
        except NotImplementedError:
            continue
    return found
