"""Hyperparameters that follow the optimiser's step."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from numpyro_gvi.errors import GVIError
from numpyro_gvi.pytree import Node, number

_STEPS = np.unique(np.geomspace(1, 10**7, 200).astype(np.int32)) - 1


class Schedule(Node):
    """A function of the step, such as an Optax schedule, with what a fit must know of it."""

    def __init__(self, fn: Callable[[Any], Any], name: str) -> None:
        with jax.ensure_compile_time_eval():
            values = np.asarray(jax.jit(jax.vmap(lambda step: jnp.asarray(fn(step), float)))(_STEPS))
        if values.shape != _STEPS.shape or not np.all(np.isfinite(values) & (values >= 0)):
            raise GVIError(f"{name} follows a schedule that must give one finite number, 0 or more, a step.")
        self.fn = fn
        self.lowest, self.highest = float(values.min()), float(values.max())
        moving = np.flatnonzero(np.abs(values - values[-1]) > 1e-3 * self.highest)
        #: The step from which it stays at its last value.
        self.settles = int(_STEPS[moving[-1] + 1]) if len(moving) else 0

    def __repr__(self) -> str:
        return "<schedule>"


def number_or_schedule(value: Any, name: str, *, above: float) -> Any:
    return Schedule(value, name) if callable(value) else number(value, name, above=above)


def at_step(value: Any, step: Any) -> Any:
    if not isinstance(value, Schedule):
        return value
    if step is None:
        raise GVIError("A schedule needs the step count, which stock SVI does not give a loss. Use GVI.")
    return jnp.asarray(value.fn(step), float)


def settling_step(tree: Any) -> int:
    """The step from which no schedule in ``tree`` moves."""
    leaves = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, Schedule))
    return max((leaf.settles for leaf in leaves if isinstance(leaf, Schedule)), default=0)
