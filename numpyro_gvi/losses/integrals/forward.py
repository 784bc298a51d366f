"""Derivatives of a sum for each row, taken forwards so that none of its terms is stored."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero

from numpyro_gvi.foundation.staging import staged
from numpyro_gvi.losses.integrals.special import along


def by_slopes(fn: Callable[..., Array]) -> Callable[..., Array]:
    """``fn``, which may loop, but must act element by element on floats that broadcast together."""
    fn = staged(fn)
    wrapped = jax.custom_jvp(jax.jit(fn))

    @cache
    def with_slopes(moving: tuple[int, ...]) -> Callable[..., Array]:
        return by_slopes(partial(_value_and_slopes, fn, moving))

    def rule(inputs: tuple[Array, ...], tangents: tuple[Any, ...]) -> tuple[Array, Array]:
        moving = tuple(place for place, own in enumerate(tangents) if not isinstance(own, SymbolicZero))
        value, *slopes = with_slopes(moving)(*inputs)
        return value, along(tuple(slopes), tuple(tangents[place] for place in moving), value)

    wrapped.defjvp(rule, symbolic_zeros=True)
    return wrapped


def _value_and_slopes(fn: Callable[..., Array], moving: tuple[int, ...], *inputs: Array) -> Array:
    def shifted(shifts: Array) -> Array:
        by_place = dict(zip(moving, shifts, strict=True))
        return fn(*(own + by_place[at] if at in by_place else own for at, own in enumerate(inputs)))

    along_each = jax.vmap(lambda way: jax.jvp(shifted, (jnp.zeros(len(moving)),), (way,)), out_axes=(None, 0))
    value, slopes = along_each(jnp.eye(len(moving)))
    return jnp.concatenate([value[None], slopes])
