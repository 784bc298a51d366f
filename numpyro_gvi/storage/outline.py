"""A model's arguments with the data left out: enough to run most models for their latents."""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from jax import Array

from numpyro_gvi.errors import GVIError
from numpyro_gvi.foundation.archive import Leaves
from numpyro_gvi.foundation.batched_solves import with_small_solves
from numpyro_gvi.foundation.compiling import sized_jit
from numpyro_gvi.foundation.isolation import HANDLERS
from numpyro_gvi.foundation.keys import fixed_key
from numpyro_gvi.foundation.staging import while_tracing
from numpyro_gvi.guides.default import STAGE, staged_program
from numpyro_gvi.guides.laplace import WithSpread
from numpyro_gvi.losses.integrals import Censored
from numpyro_gvi.losses.sites import find_part
from numpyro_gvi.problem.binding import bind_program
from numpyro_gvi.tracing.arguments import Data, as_array, is_foreign, is_number_list
from numpyro_gvi.tracing.autoguides import laplace_in, unused_copy
from numpyro_gvi.tracing.closures import words_in
from numpyro_gvi.tracing.frames import ByColumn, is_table
from numpyro_gvi.tracing.model import BoundModel, bind_model
from numpyro_gvi.tracing.program import Params, Program
from numpyro_gvi.tracing.wrappers import innermost

# Loading fills the arrays with ones, so a file may not ask for more of them than this.
_MOST_NUMBERS = 2**27
# In logs. Below this, one less a float32 cdf has fewer than four digits.
_FAR_TAIL = -6.0

#: ``["value", scalar]``, ``["array", shape, dtype]``, ``["scalar", dtype]``, or a container's name and its
#: outlined items.
Outline = list[Any]


def is_scalar(value: Any) -> bool:
    return value is None or isinstance(value, bool | int | float | str | np.number | np.bool_)


def _is_single(value: Any) -> bool:
    return is_scalar(value) or (isinstance(value, np.ndarray | jax.Array) and not value.ndim)


@dataclass(frozen=True)
class _Outliner:
    """It keeps a scalar only as a setting: an argument, or an entry that the model's code names.

    Whatever else is in a container may be a row's value, and any other key a row's label.
    """

    words: Collection[str]
    #: The lengths of the axes of the latents and parameters, and of the observed sites.
    sizes: Collection[int]
    rows: Collection[int]

    def setting(self, value: Any) -> Outline:
        if _is_single(value):
            return ["value", value]
        # Such as the widths of a network's layers, which the file shows anyway.
        is_sizes = type(value) is tuple and all(type(item) is int and item in self.sizes for item in value)
        if is_sizes and len(value) not in self.rows:
            return ["tuple", [["value", item] for item in value]]
        return self.data(value, self.setting)

    def data(self, value: Any, named: Callable[[Any], Outline] | None = None) -> Outline:
        if _is_single(value):
            return self._items([value])[0]
        if is_number_list(value):
            value = as_array(value)
        if isinstance(value, np.ndarray | jax.Array) and value.dtype.kind in "biuf":
            return ["array", list(value.shape), value.dtype.name]
        if (is_table(value) or isinstance(value, ByColumn)) and all(map(is_scalar, value.columns)):
            return ["frame", ["dict", {name: self._column(value[name]) for name in value.columns}]]
        if is_foreign(value) and np.ndim(value) == 1:
            return ["series", self._column(value)]
        if type(value) is dict and all(map(is_scalar, value)):
            known = {key: (named or self.data)(item) for key, item in value.items() if key in self.words}
            others = self._items([item for key, item in value.items() if key not in known])
            is_text = any(isinstance(key, str) for key in value)
            return ["dict", known | {f"#{at}" if is_text else at: own for at, own in enumerate(others)}]
        if type(value) in (list, tuple):
            return [type(value).__name__, self._items(list(value))]
        raise GVIError(f"an argument is a {type(value).__name__}")

    def _items(self, values: list[Any]) -> list[Outline]:
        """The scalars share one type, as their own would tell a 0 from a 0.5."""
        singles = [value for value in values if value is not None and _is_single(value)]
        dtype = np.asarray(singles).dtype
        single = (
            ["value", None] if not singles else ["scalar", dtype.name if dtype.kind in "biuf" else "text"]
        )
        return [single if _is_single(value) else self.data(value) for value in values]

    def _column(self, column: Any) -> Outline:
        values = as_array(column)
        return (
            self.data(values)
            if isinstance(values, np.ndarray)
            else ["text", ["array", [len(column)], "int64"]]
        )


def outline_of(program: Program, data: Data) -> Outline:
    """Raises `GVIError` for an object that only a pickle could hold."""
    model, layout = program.model, program.layout
    shapes = [own.shape for own in (*layout.latents.values(), *jax.tree.leaves(program.param_shapes))]
    outliner = _Outliner(
        {*words_in(model.fn), *words_in(program.guide)},
        {size for shape in shapes for size in shape},
        {len(layout.observed), *(size for name in layout.observed for size in layout.shapes.get(name, ()))},
    )
    args, kwargs = model.template.fill(data)
    by_keyword = {name: outliner.setting(value) for name, value in kwargs.items()}
    return ["tuple", [["tuple", list(map(outliner.setting, args))], ["dict", by_keyword]]]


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
            case ["scalar", "text"]:
                return str(of(["scalar", "int64"]))
            case ["scalar", dtype]:
                return of(["array", [], dtype]).item()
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
    with HANDLERS, numpyro.validation_enabled(False):
        guide = None if guide is None or STAGE in values else unused_copy(guide)
        program, data = bind_program(model, guide, None, fixed_key(), args, kwargs, blind=True)
        vet(program)
        return staged_program(program.model, data, values[STAGE])[0] if STAGE in values else program, data


def derived(
    model: Callable[..., Any], outline: Outline, params: Params, latents: dict[str, Any], names: list[str]
) -> dict[str, Array]:
    """The deterministic sites of these names, at each draw of the latents, on arrays of ones."""
    with HANDLERS, numpyro.validation_enabled(False):
        bound, data = bind_model(model, *filled(outline, np.ones))
        params = structured(bound, data, params)

        def at(values: dict[str, Array]) -> dict[str, Array]:
            sites = bound.run(data, params, fixed_key(), values, sum_discrete=False).sites
            return {name: jnp.asarray(sites[name]["value"]) for name in names if name in sites}

        return jax.jit(with_small_solves(jax.vmap(at)))(latents)


def structured(model: BoundModel, data: Data, params: Params) -> Params:
    """The model's own parameters. A module's have classes that the file cannot hold, and only it knows."""
    shapes = jax.eval_shape(
        lambda data: model.run(data, {}, fixed_key(), sum_discrete=False).values("param", "mutable"), data
    )
    return {name: in_structure(params[name], like, name) for name, like in shapes.items()}


def families(model: BoundModel) -> dict[str, str]:
    """The name of each sample site's distribution, whatever its parameterisation."""

    def look(data: Data) -> dict[str, str]:
        sites = model.run(data, {}, fixed_key(), sum_discrete=False).sites.values()
        kinds = {site["name"]: type(innermost(site["fn"])) for site in sites if site["type"] == "sample"}
        return {k: kind.__name__.removesuffix("Probs").removesuffix("Logits") for k, kind in kinds.items()}

    return while_tracing(look, model.data_shapes)


def as_in_old_files(law: Any, value: Array) -> Array:
    """The log-density, or NaN in rows where files before version 3 hold another.

    `Censored` then took its masses from a cdf, which loses a far tail, and it dropped its base's mask.
    """
    log_density = law.log_prob(value)
    if find_part(law, Censored) is None:
        return log_density
    return jnp.where((log_density < _FAR_TAIL) | (log_density == 0), jnp.nan, log_density)


@sized_jit(0)
def probe(program: Program, data: Data, params: Params) -> dict[str, Array]:
    """Each site's mean log-density at one fixed point, by which the first files tell models apart."""
    layout, found = program.layout, {}
    point = layout.unpack(0.5 * jnp.sin(1.0 + jnp.arange(layout.size)))
    rows = {plate.name: jnp.arange(plate.batch_size) for plate in layout.plates}
    run = program.model.run(data, params, fixed_key(), unconstrained=point, rows=rows, sum_discrete=False)
    # Discrete latents are drawn, and a later JAX may draw others.
    for name in layout.latents if layout.discrete else (*layout.latents, *layout.observed):
        try:
            found[name] = jnp.mean(
                as_in_old_files(run.sites[name]["fn"], jnp.asarray(run.sites[name]["value"]))
            )
        except NotImplementedError:
            continue
    return found
