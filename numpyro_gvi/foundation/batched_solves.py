"""Keeping batches of matrix factorisations and solves from hanging a CPU.

JAX spreads a large batch over its threads, and waits for them in one of those threads. A few such batches
side by side can take them all, and then wait for ever. So a large batch is taken a piece at a time.
"""

import math
from collections.abc import Callable
from functools import wraps
from typing import Any

import jax
from jax.extend.core import jaxpr_as_fun

from numpyro_gvi.foundation.jaxprs import MATRIX_OPERATIONS, rewritten

# JAX does not spread a batch of under 200,000 operations.
_MOST_OPERATIONS = 2**17


def _in_pieces(equation: Any) -> Callable[..., Any] | None:
    if (operations := MATRIX_OPERATIONS.get(equation.primitive.name)) is None:
        return None
    shapes = [own.aval.shape for own in equation.invars]
    batch, each = shapes[0][:-2], operations * max(shapes[0][-2:]) * math.prod(shapes[-1][-2:])
    count, most = math.prod(batch), max(1, _MOST_OPERATIONS // max(each, 1))
    if count <= most:
        return None

    def piece_by_piece(*inputs: Any) -> Any:
        found = jax.lax.map(
            lambda matrices: equation.primitive.bind(*matrices, **equation.params),
            [own.reshape(count, *own.shape[-2:]) for own in inputs],
            batch_size=most if most > 1 else None,
        )
        return jax.tree.map(lambda own: own.reshape(batch + own.shape[1:]), found)

    return piece_by_piece


def with_small_solves(fn: Callable[..., Any], static_argnums: tuple[int, ...] = ()) -> Callable[..., Any]:
    """``fn``, to be put under ``jit`` with nothing mapped over it."""
    if jax.default_backend() != "cpu":
        return fn
    # As one equation, it need not be traced a second time.
    whole = jax.jit(fn, static_argnums=static_argnums)

    @wraps(fn)
    def call(*args: Any) -> Any:
        traced, shapes = jax.make_jaxpr(whole, static_argnums, return_shape=True)(*args)
        leaves = jax.tree.leaves([own for place, own in enumerate(args) if place not in static_argnums])
        results = jaxpr_as_fun(rewritten(traced, _in_pieces))(*leaves)
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    return call
