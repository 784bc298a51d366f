"""Limiting the steps of a solver, which at wild values may take hours."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import jaxpr_as_fun

from numpyro_gvi.foundation.jaxprs import inner_jaxprs, rewritten


def is_solver(equation: Any) -> bool:
    """An ODE's solver has a rule of its own for gradients, and none for the forward mode."""
    return "custom_vjp" in equation.primitive.name


def _limited_loop(most: int, equation: Any) -> Callable[..., Any] | None:
    if equation.primitive.name != "while":
        return None
    test, step = (jaxpr_as_fun(equation.params[name]) for name in ("cond_jaxpr", "body_jaxpr"))
    first = equation.params["cond_nconsts"]
    last = first + equation.params["body_nconsts"]

    def where(flags: Any, chosen: Any, other: Any) -> Any:
        """A loop under ``vmap`` has a flag for each of its first entries."""
        return jnp.where(jnp.expand_dims(flags, range(flags.ndim, other.ndim)), chosen, other)

    def loop(*inputs: Any) -> Any:
        def turn(state: Any) -> Any:
            count, goes_on, carry = state
            carry = list(map(partial(where, goes_on), step(*inputs[first:last], *carry), carry))
            return count + 1, test(*inputs[:first], *carry)[0], carry

        start = 0, test(*inputs[:first], *inputs[last:])[0], list(inputs[last:])
        _, is_cut, carry = jax.lax.while_loop(lambda state: (state[0] < most) & state[1].any(), turn, start)
        return [
            where(is_cut, jnp.nan, own) if jnp.issubdtype(own.dtype, jnp.inexact) else own for own in carry
        ]

    return loop


def with_limited_solvers(fn: Callable[[Any], Any], most: int) -> Callable[[Any], Any]:
    """A function of one array, in which a solver gives NaN if it needs more steps between two outputs."""

    def limited(equation: Any) -> Callable[..., Any] | None:
        if not is_solver(equation):
            return None
        return jaxpr_as_fun(rewritten(inner_jaxprs(equation)[0], partial(_limited_loop, most)))

    def call(point: Any) -> Any:
        traced, shapes = jax.make_jaxpr(fn, return_shape=True)(point)
        return jax.tree.unflatten(jax.tree.structure(shapes), jaxpr_as_fun(rewritten(traced, limited))(point))

    return call
