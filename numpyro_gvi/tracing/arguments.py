"""A model's arguments, split into arrays that are traced and the rest that is closed over."""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from functools import cache
from itertools import compress
from typing import Any, Literal, NamedTuple

import jax
import numpy as np
from numpyro.primitives import Messenger

from numpyro_gvi.errors import GVIError
from numpyro_gvi.foundation.sharding import automatic
from numpyro_gvi.tracing.frames import ByColumn, is_table

Data = tuple[Any, ...]
Form = Literal["as it came", "by column", "as an array"]


@dataclass(frozen=True, eq=False)
class Template:
    """The arguments with holes where the traced arrays go."""

    treedef: Any
    leaves: tuple[Any, ...]
    holes: tuple[int, ...]

    def fill(self, data: Data) -> tuple[tuple[Any, ...], dict[str, Any]]:
        leaves = list(self.leaves)
        for hole, array in zip(self.holes, data, strict=True):
            leaves[hole] = array
        return self.treedef.unflatten(leaves)

    @property
    def signature(self) -> Any:
        """A hashable stand-in, or None if something that is closed over could change unseen."""
        if all(leaf is None or isinstance(leaf, int | str | np.integer) for leaf in self.leaves):
            return self.treedef, tuple((type(leaf), leaf) for leaf in self.leaves), self.holes
        return None


#: What a model computes from these arguments, or None if it fails on them.
Computes = Callable[[Template], Hashable | None]


class Arguments(NamedTuple):
    template: Template
    data: Data
    #: What became of lists and data frames. None says that no argument was touched.
    form: Form | None


def is_number_list(value: Any) -> bool:
    if not isinstance(value, list | range) or not value:
        return False
    known = [item for item in value if item is not None]
    return bool(known) and all(
        isinstance(item, int | float | np.number) or is_number_list(item) for item in known
    )


def as_array(value: Any) -> Any:
    """A numeric NumPy array with NaN for missing entries, or ``value`` if it holds something else."""
    if isinstance(value, np.ma.MaskedArray):
        return np.ma.filled(value.astype(float), np.nan) if np.ma.is_masked(value) else value.data
    try:
        array = np.asarray(value)
        if array.dtype == object:
            import pandas as pd

            kind = {"integer": int, "boolean": bool}.get(pd.api.types.infer_dtype(array.ravel()), float)
            missing = pd.isna(array)
            array = np.where(missing, np.nan, array).astype(float if missing.any() else kind)
    except (OverflowError, TypeError, ValueError):
        return value
    return array if array.dtype.kind in "biufc" else value


def is_foreign(leaf: Any) -> bool:
    """Whether it is an array whose methods may not be NumPy's, such as a Series or a masked array."""
    is_plain = type(leaf) is np.ndarray or isinstance(leaf, jax.Array | np.generic)
    return hasattr(leaf, "__array__") and not is_plain and not is_table(leaf)


def arrays_in(template: Template, data: Data) -> list[Any]:
    """The numeric arrays among the arguments, traced or closed over."""
    leaves = (*data, *template.leaves)
    parts = (
        own for leaf in leaves for own in ([leaf[k] for k in leaf.columns] if is_table(leaf) else [leaf])
    )
    found = (
        as_array(own) if is_foreign(own) or is_number_list(own) or isinstance(own, float) else own
        for own in parts
    )
    return [own for own in found if isinstance(own, np.ndarray | jax.Array) and own.dtype.kind in "biuf"]


class ObservedAsArrays(Messenger):
    """For NumPyro's own code, whose densities fail on a Series that was passed as it came."""

    def process_message(self, msg: dict[str, Any]) -> None:
        if msg["type"] == "sample" and is_foreign(msg["value"]):
            msg["value"] = as_array(msg["value"])


def _clean(leaf: Any, form: Form) -> Any:
    if isinstance(leaf, jax.Array | np.generic):
        return automatic(leaf)
    if is_table(leaf) and form == "by column":
        return ByColumn(tuple(as_array(leaf[name]) for name in leaf.columns), tuple(leaf.columns))
    if is_number_list(leaf) or is_table(leaf):
        return leaf if form == "as it came" else as_array(leaf)
    array = as_array(leaf) if hasattr(leaf, "__array__") else leaf
    # JAX remembers a 64-bit array's conversion by its identity, and would miss a change in place.
    return array.view() if isinstance(array, np.ndarray) else array


def _is_traceable(leaf: Any) -> bool:
    if isinstance(leaf, np.ndarray):
        return leaf.dtype.kind in "biufc"
    return isinstance(leaf, jax.Array | float | np.floating)


def _check_integer_range(array: Any) -> None:
    if isinstance(array, np.ndarray) and array.dtype.kind in "iu" and array.size:
        limits = np.iinfo(jax.dtypes.canonicalize_dtype(array.dtype))
        if array.max() > limits.max or array.min() < limits.min:
            raise GVIError(
                f"An integer argument spans {array.min()} to {array.max()}, which overflows {limits.dtype}. "
                "Rescale it, or call numpyro.enable_x64()."
            )


def _unconvertible(given: list[Any], treedef: Any, computes: Computes) -> set[int]:
    """The foreign arrays that the model can take as they came, if it computes something else from NumPy's."""
    foreign = {place for place, leaf in enumerate(given) if is_foreign(leaf)}

    @cache
    def keeping(kept: frozenset[int]) -> Hashable | None:
        leaves = (leaf if place in kept else _clean(leaf, "as it came") for place, leaf in enumerate(given))
        return computes(Template(treedef, tuple(leaves), ()))

    kept = frozenset(foreign)
    if kept and keeping(kept) is None:
        kept = frozenset()
        for place in sorted(foreign):
            kept = kept if keeping(kept | {place}) is None else kept | {place}
    return set(kept) if kept and keeping(kept) != keeping(frozenset()) else set()


def readings(
    args: tuple[Any, ...], kwargs: dict[str, Any], computes: Computes | None = None
) -> Iterator[Arguments]:
    """The ways to hand these arguments to a model, best first.

    Tracing an array lets new data reuse a compiled program, but a model that calls NumPy on it needs it
    closed over. Lists and data frames become arrays only if the model fails on them as they are, because
    ``+`` and ``[...]`` would change their meaning. A Series does unless ``computes`` shows that it would.
    """
    given, outer = jax.tree.flatten((args, kwargs), is_leaf=is_number_list)
    kept = set() if computes is None else _unconvertible(given, outer, computes)
    has_tables = any(map(is_table, given))
    forms: list[Form] = ["as it came", "by column", "as an array"]
    for form in compress(forms, (True, has_tables, has_tables or any(map(is_number_list, given)))):
        cleaned = [leaf if place in kept else _clean(leaf, form) for place, leaf in enumerate(given)]
        leaves, treedef = jax.tree.flatten(jax.tree.unflatten(outer, cleaned), is_leaf=is_number_list)
        holes = tuple(i for i, leaf in enumerate(leaves) if _is_traceable(leaf) and not is_foreign(leaf))
        for hole in holes:
            _check_integer_range(leaves[hole])
        closed = tuple(None if i in holes else leaf for i, leaf in enumerate(leaves))
        yield Arguments(Template(treedef, closed, holes), tuple(leaves[hole] for hole in holes), form)
        yield Arguments(Template(treedef, tuple(leaves), ()), (), form)
    yield Arguments(Template(outer, tuple(given), ()), (), None)


def foreign_kinds(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
    """What must stay the same for a conversion to stay right: the class, and whether ``y[0]`` is row 0."""
    foreign = filter(is_foreign, jax.tree.leaves((args, kwargs), is_leaf=is_number_list))
    return tuple(
        (type(leaf), hasattr(leaf, "iloc") and np.array_equal(leaf.index, np.arange(len(leaf))))
        for leaf in foreign
    )
