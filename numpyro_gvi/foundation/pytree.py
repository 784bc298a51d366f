"""The base that makes losses, divergences and kernels pytrees."""

import copy
from typing import Any, Self

import jax
import numpy as np

from numpyro_gvi.errors import GVIError

_LEAF_NAMES = "_leaf_names"


class Node:
    """Subclassing is all it takes to become a pytree.

    Attributes that hold floats, arrays, other nodes or containers of these are leaves, so a new
    value compiles nothing. The rest (ints, bools, strings, functions) are static and must be hashable.
    ``__init__`` is not called when a node is rebuilt, so it may validate its arguments.
    """

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        jax.tree_util.register_pytree_node(cls, cls._flatten, cls._unflatten)

    def _attributes(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != _LEAF_NAMES}

    def _flatten(self) -> tuple[list[Any], tuple[Any, ...]]:
        attributes = self._attributes()
        # A rebuilt node may hold JAX's placeholders, so it remembers which attributes were leaves.
        names = vars(self).get(_LEAF_NAMES)
        if names is None:
            names = tuple(sorted(name for name, value in attributes.items() if _is_dynamic(value)))
        static = tuple((name, attributes[name]) for name in sorted(attributes) if name not in names)
        return [attributes[name] for name in names], (names, static)

    @classmethod
    def _unflatten(cls, structure: tuple[Any, ...], leaves: Any) -> Self:
        names, static = structure
        node = object.__new__(cls)
        vars(node).update(static, **dict(zip(names, leaves, strict=True)), **{_LEAF_NAMES: names})
        return node

    def replace(self, **changes: Any) -> Self:
        """A copy with some attributes changed, without validation."""
        node = copy.copy(self)
        vars(node).pop(_LEAF_NAMES, None)
        vars(node).update(changes)
        return node

    def __repr__(self) -> str:
        shown = (f"{name}={show(value)}" for name, value in self._attributes().items() if name[0] != "_")
        return f"{type(self).__name__}({', '.join(shown)})"


def _is_dynamic(value: Any) -> bool:
    if isinstance(value, dict):
        return all(map(_is_dynamic, value.values()))
    if isinstance(value, list | tuple):
        return all(map(_is_dynamic, value))
    return isinstance(value, float | np.floating | np.ndarray | jax.Array | Node)


def is_traced(tree: Any) -> bool:
    """Whether any leaf is abstract, as under ``jit`` or ``vmap``."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def is_tracing(inputs: Any) -> bool:
    """Whether a computation on these would be traced. Under ``jit``, even one on constants is."""
    return is_traced((inputs, jax.device_put(0)))


def show(value: Any) -> str:
    """A short text for a hyperparameter."""
    if isinstance(value, jax.core.Tracer):
        return "<traced>"
    if isinstance(value, float | np.floating | np.ndarray | jax.Array):
        return f"{float(value):g}" if np.ndim(value) == 0 else f"<array of shape {np.shape(value)}>"
    return getattr(value, "__name__", None) or repr(value)


def number(value: Any, name: str, *, above: float | None = None, at_least: float | None = None) -> Any:
    """Check a scalar hyperparameter and return it as a float. Traced values pass unchecked."""
    if isinstance(value, jax.core.Tracer):
        return value
    if np.ndim(value) != 0 or np.asarray(value).dtype.kind not in "iuf" or not np.isfinite(value):
        raise GVIError(f"{name} must be one finite number, but it is {value!r}.")
    if above is not None and value <= above:
        raise GVIError(f"{name} must be above {above:g}, but it is {value:g}.")
    if at_least is not None and value < at_least:
        raise GVIError(f"{name} must be {at_least:g} or more, but it is {value:g}.")
    return float(value)


def count(value: Any, name: str) -> int:
    """Check a number of steps, draws or particles."""
    if isinstance(value, bool) or not hasattr(value, "__index__") or np.ndim(value) or value < 1:
        raise GVIError(f"{name} must be a positive integer, but it is {value!r}.")
    return int(value)
