"""The columns of a new data frame, matched by name with those of the fit. ``X @ b`` goes by position."""

import inspect
from collections.abc import Callable, Hashable, Iterator
from functools import partial
from typing import Any

import jax
import numpy as np
import numpyro
from jax import Array
from numpyro.primitives import Messenger

from numpyro_gvi.errors import GVIError, attempt
from numpyro_gvi.foundation.keys import fixed_key
from numpyro_gvi.foundation.staging import staged
from numpyro_gvi.tracing.arguments import Template, is_number_list, readings
from numpyro_gvi.tracing.data_checks import listed
from numpyro_gvi.tracing.fingerprint import fingerprint
from numpyro_gvi.tracing.frames import is_table
from numpyro_gvi.tracing.model import BoundModel

Call = tuple[Any, dict[str, Any]]
#: For each frame among the arguments: its argument's position or keyword, and the names of its columns.
Headers = list[tuple[int | str, list[str]]]


def _columns(value: Any) -> list[Any] | None:
    """Those of a frame, or the text labels of an xarray matrix's second axis."""
    if is_table(value):
        return list(value.columns)
    if hasattr(value, "get_index") and getattr(value, "ndim", 0) == 2:
        labels = value.get_index(value.dims[1])
        return list(labels) if labels.inferred_type == "string" else None
    return None


def _leaves(call: Call) -> Iterator[tuple[int | str, Any]]:
    for path, leaf in jax.tree.flatten_with_path(call, is_leaf=is_number_list)[0]:
        yield path[1].key if path[0].idx else path[1].idx, leaf


def headers_of(args: Any, kwargs: dict[str, Any]) -> Headers:
    return [
        (place, list(map(str, own))) for place, leaf in _leaves((args, kwargs)) if (own := _columns(leaf))
    ]


def _keywords(model: Any) -> dict[int | str, int | str]:
    """The keyword for each position, as far as the model's signature says."""
    while isinstance(model, Messenger):
        model = model.fn
    found = attempt(lambda: inspect.signature(model).parameters.values())
    parameters = () if isinstance(found, Exception) else found
    return {place: own.name for place, own in enumerate(parameters) if own.kind == own.POSITIONAL_OR_KEYWORD}


def _counterparts(model: Any, headers: Headers, call: Call) -> Iterator[tuple[int, int | str, list[str]]]:
    """For each leaf that is where the fit had a frame: its number, its argument, and that frame's names."""
    keywords = _keywords(model)
    fitted = [(keywords.get(place, place), names) for place, names in headers]
    leaves = [(keywords.get(place, place), leaf) for place, leaf in _leaves(call)]
    given = {place for place, _ in leaves}
    seen: list[int | str] = []
    for number, (place, leaf) in enumerate(leaves):
        columns = _columns(leaf)
        candidates = [names for at, names in fitted if at == place]
        # Behind ``*args``, nothing says which keyword a position has.
        candidates = candidates or [k for at, k in fitted if at not in given and type(at) is not type(place)]
        if columns and candidates:
            # One argument may hold several frames. The likest counts, and among equals the one in its turn.
            turn, own = seen.count(place), set(map(str, columns))
            likeness = [(len(own & set(names)), at == turn) for at, names in enumerate(candidates)]
            seen.append(place)
            yield number, place, candidates[likeness.index(max(likeness))]
        elif hasattr(leaf, "iloc") and not columns:
            # One row of a frame is a Series, with the names as its index.
            alike = (k for k in candidates if len(k) == len(leaf) and set(k) == set(map(str, leaf.index)))
            yield from ((number, place, names) for names in list(alike)[:1])


def _ordered(leaf: Any, names: list[str], place: int | str) -> Any:
    """With the fit's columns in the fit's order, and then any others."""
    own, rank = list(map(str, _columns(leaf) or leaf.index)), {name: at for at, name in enumerate(names)}
    if own == names:
        return leaf
    if len(rank) < len(names):
        raise _refusal(place, own, names, "its names repeat, so they cannot be matched")
    order = sorted(range(len(own)), key=lambda at: rank.get(own[at], len(names)))
    return getattr(leaf, "iloc", leaf)[(slice(None), order) if _columns(leaf) else order]


def _predicted(model: Callable[..., Any], call: Call) -> Hashable | Exception:
    """What the model's distributions and deterministic sites compute from these arguments' values."""

    def laws(template: Template, rng_key: Array) -> list[Any]:
        sites = BoundModel(model, template, ()).run((), {}, rng_key, sum_discrete=False).sites.values()
        parts = [site["fn" if site["type"] == "sample" else "value"] for site in sites]
        return [leaf for leaf in jax.tree.leaves(parts) if isinstance(leaf, jax.Array | np.ndarray | float)]

    errors = []
    with numpyro.validation_enabled(False):
        for template in (template for template, data, _ in readings(*call) if not data):
            found = attempt(partial(fingerprint, staged(partial(laws, template)), fixed_key()))
            if not isinstance(found, Exception):
                return found
            errors.append(found)
    return errors[-1]


def _rebuilt(frame: Any, names: list[Any]) -> Any:
    """A frame of this kind with these columns. Those that it lacks are made up."""
    table = frame if is_table(frame) else frame.to_pandas()
    own = {name: getattr(table, "iloc", table)[:, at] for at, name in enumerate(table.columns)}
    table = type(table)({name: own.get(name, 7919 + np.arange(len(table))) for name in names})
    return table if is_table(frame) else type(frame)(table, dims=frame.dims)


def _fault(frame: Any, names: list[str], predicted: Callable[[Any], Hashable | Exception]) -> str | None:
    """Why a frame whose columns are not just those of the fit cannot serve."""
    columns, as_given = _columns(frame) or [], predicted(frame)
    if isinstance(as_given, Exception):
        return f"the model fails on it with {repr(as_given)[:150]}"
    padding = [f" {at}" for at in range(2 * len(columns))]
    by_text = {str(name): name for name in columns}
    # A model that picks by name minds no move. Any other must compute as it would with the fit's columns.
    moved = [*padding[::2], *columns[::-1], *padding[1::2]]
    if any(
        predicted(_rebuilt(frame, own)) == as_given for own in (moved, [by_text.get(k, k) for k in names])
    ):
        return None
    return "the model takes columns by position"


def _refusal(place: int | str, own: list[str], names: list[str], cause: str) -> GVIError:
    argument = repr(place) if isinstance(place, str) else place + 1
    return GVIError(
        f"The frame in argument {argument} has the columns [{listed(own)}], but the fit's had "
        f"[{listed(names)}], and {cause}. Give it the fit's columns; if their positions are what is meant, "
        "pass .to_numpy()."
    )


def aligned(model: Callable[..., Any], headers: Headers, args: Any, kwargs: dict[str, Any]) -> Call:
    """These arguments, with each frame's columns where the fit had them."""
    matches = list(_counterparts(model, headers, (args, kwargs))) if headers else []
    if not matches:
        return args, kwargs
    leaves, structure = jax.tree.flatten((args, kwargs), is_leaf=is_number_list)
    for number, place, names in matches:
        leaves[number] = _ordered(leaves[number], names, place)

    def predicted(number: int, frame: Any) -> Hashable | Exception:
        changed = [*leaves[:number], frame, *leaves[number + 1 :]]
        return _predicted(model, jax.tree.unflatten(structure, changed))

    for number, place, names in matches:
        own = list(map(str, _columns(leaves[number]) or names))
        if own != names and (cause := _fault(leaves[number], names, partial(predicted, number))):
            raise _refusal(place, own, names, cause)
    return jax.tree.unflatten(structure, leaves)
