"""Small functions that keep their precision in float32."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array


@jax.custom_jvp
def expm1(x: Array) -> Array:
    """``exp(x) - 1``. JAX's own derivative is ``result + 1``, which cancels for very negative x."""
    if jnp.result_type(x) != jnp.float32:
        return jnp.expm1(x)
    # This shares its one exp with the derivative.
    series = x + x * x * (1 / 2 + x * (1 / 6 + x * (1 / 24 + x * (1 / 120 + x * (1 / 720 + x * (1 / 5040))))))
    return jnp.where(jnp.abs(x) < 0.35, series, jnp.exp(x) - 1)


expm1.defjvps(lambda tangent, _, x: tangent * jnp.exp(x))


def stored(x: Array) -> Array:
    """``x``, computed once however many kernels use it.

    On a CPU, XLA copies a chain of cheap operations into each of its users. It never copies a division.
    """
    return _divided_by_one(x) if jnp.size(x) > 1 else x


@jax.custom_jvp
def _divided_by_one(x: Array) -> Array:
    return x / jnp.where(jnp.isnan(x), 2, 1).astype(x.dtype)


_divided_by_one.defjvps(lambda tangent, *_: tangent)


def box_cox(log_x: Array, power: Any) -> Array:
    """``(x^power - 1) / power``, which is ``log x`` at power 0."""
    zero = power == 0
    safe = jnp.where(zero, 1.0, power)
    return jnp.where(zero, log_x, expm1(jnp.where(zero, 0.0, safe * log_x)) / safe)


def log_mean_exp(x: Array, axis: int | None = None, where: Any = True) -> Array:
    """``log(mean(exp(x)))`` over the entries that ``where`` selects; 0 if there is none."""
    where = jnp.broadcast_to(where, x.shape)
    x = jnp.where(where, x, -jnp.inf)
    top = jax.lax.stop_gradient(jnp.max(x, axis, keepdims=True))
    top = jnp.where(jnp.isfinite(top), top, 0.0)
    count = jnp.sum(where, axis)
    mean = jnp.sum(jnp.exp(x - top), axis) / jnp.maximum(count, 1)
    return jnp.squeeze(top, axis) + jnp.log(jnp.where(count > 0, mean, 1.0))
