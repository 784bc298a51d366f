"""Naming the argument on which a model fails: one that is empty, sparse or text."""

import re
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
import scipy.sparse

from numpyro_gvi.errors import GVIError
from numpyro_gvi.tracing.arguments import as_array
from numpyro_gvi.tracing.frames import is_table
from numpyro_gvi.tracing.row_names import index_of

# A model may well take text, so that is blamed only for an error about a type.
_OF_A_TYPE = re.compile(r"type|\bstr|object|float|numeric|array|ind(ex|ices)|categor", re.IGNORECASE)


def _arrays(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    named = {f"argument {place}": value for place, value in enumerate(args, 1)}
    for name, value in (named | {f"argument {k!r}": v for k, v in kwargs.items()}).items():
        for path, leaf in jax.tree.leaves_with_path(value, is_leaf=lambda part: isinstance(part, list)):
            place = name + jax.tree_util.keystr(path)
            if is_table(leaf):
                yield from ((f"column {column!r} of {place}", leaf[column]) for column in leaf.columns)
            elif isinstance(leaf, list) or len(getattr(leaf, "shape", ())):
                yield place, leaf


def _about_text(values: Any) -> tuple[bool, str] | None:
    """Whether some entries are numbers, and what to do; None if none is text."""
    import pandas as pd

    if isinstance(array := as_array(values), np.ndarray | jax.Array) and array.dtype.kind in "biufc":
        return None
    entries = pd.Series(np.asarray(values, object).ravel())
    is_word = entries.map(lambda entry: isinstance(entry, str)).to_numpy(bool)
    if not is_word.any():
        return None
    is_number = pd.to_numeric(entries, errors="coerce").notna().to_numpy()
    first = int(np.argmax(is_word & ~is_number if (is_word & ~is_number).any() else is_word))
    row, index = first * len(values) // len(entries), index_of(values)
    found = f"holds text, such as {entries[first]!r} in row {row if index is None else index[row]}."
    if is_number.any():
        return (
            True,
            f'{found} Make it numbers with pd.to_numeric(..., errors="coerce"), and drop the rows of NaN.',
        )
    return False, f"{found} If those are categories, pass their codes: pd.factorize(...)[0]."


def blamed(error: Exception, args: tuple[Any, ...], kwargs: dict[str, Any]) -> GVIError | None:
    """The model's error with its likely cause, if an argument shows one."""
    if not isinstance(error, AssertionError | IndexError | TypeError | ValueError | ZeroDivisionError):
        return None
    arrays = dict(_arrays(args, kwargs))
    for name, values in arrays.items():
        if 0 in (values.shape if hasattr(values, "shape") else [len(values)]):
            return GVIError(
                f"The data have no rows: the model's {name} is empty. Check any filter that made it."
            )
    failure = f"The model fails with {repr(error)[:150]}"
    for name, values in arrays.items():
        if scipy.sparse.issparse(values):
            return GVIError(
                f"The model's {name} is a SciPy sparse matrix, with which JAX cannot compute. Pass "
                f"matrix.toarray(), or for indicators of groups, index by their codes. {failure}"
            )
    texts = {name: said for name, values in arrays.items() if (said := _about_text(values))}
    if texts and _OF_A_TYPE.search(str(error)):
        # A column of names is often never read, but text among numbers is always a mistake.
        worst = max(texts.values())[0]
        causes = " ".join(f"The model's {name} {own[1]}" for name, own in texts.items() if own[0] == worst)
        return GVIError(f"{causes} {failure}")
    return None
