"""Derived PRNG keys that cost no hashing.

JAX's generators are block ciphers, so keys that differ in any bit give independent draws. Adding to a
key's words instead of splitting it keeps several hash functions out of every compiled program.

All keys here are Threefry's, whatever JAX's default: under ``vmap``, the others read only the first key.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_gvi.errors import GVIError

_GENERATOR = "threefry2x32"


def _with_words(key: Array, words: Array) -> Array:
    if jnp.issubdtype(key.dtype, jax.dtypes.prng_key):
        return jax.random.wrap_key_data(words, impl=jax.random.key_impl(key))
    return words


@jax.jit
def advance(key: Array, steps: Any) -> Array:
    """The key of a later step. Start from a key that came out of ``split``, as seeds are neighbours."""
    words = jax.random.key_data(key)
    last = np.arange(words.shape[-1]) == words.shape[-1] - 1
    return _with_words(key, words + jnp.asarray(steps).astype(jnp.uint32) * last.astype(np.uint32))


@jax.jit
def stream(key: Array, index: Any) -> Array:
    """An independent key for each index. Nested calls do not commute, so they do not collide."""
    words = jax.random.key_data(key)
    first = words[..., :1] * np.uint32(0x9E3779B1) + jnp.asarray(index).astype(jnp.uint32) + np.uint32(1)
    first = (first ^ (first >> 15)) * np.uint32(0x85EBCA6B)
    return _with_words(key, jnp.concatenate([first, words[..., 1:]], -1))


def streams(key: Array, count: int) -> Array:
    """``count`` independent keys."""
    return jax.vmap(lambda index: stream(key, index))(jnp.arange(count))


def typed(words: Array) -> Array:
    return jax.random.wrap_key_data(words, impl=_GENERATOR)


def key_of(words: Any) -> Array:
    """The key of two unsigned words, concrete even inside a trace."""
    with jax.ensure_compile_time_eval():
        return typed(jax.device_put(words))


def fixed_key(seed: int = 0) -> Array:
    """A key built on the host, for results that should be the same at every call."""
    return key_of(np.array([0x243F6A88, seed], np.uint32))


def host_random(rng_key: Array) -> np.random.Generator:
    """NumPy's generator, seeded by the key. Its draws compile nothing."""
    return np.random.default_rng(np.asarray(jax.random.key_data(rng_key)))


def host_key(random: np.random.Generator) -> Array:
    """A new key, for which no program is compiled."""
    return key_of(random.integers(2**32, size=2, dtype=np.uint32))


def checked(rng_key: Any) -> Array:
    """``rng_key`` if it is one Threefry key, typed or raw; one drawn from it if it is another generator's."""
    dtype, shape = getattr(rng_key, "dtype", None), getattr(rng_key, "shape", None)
    is_typed = dtype is not None and jnp.issubdtype(dtype, jax.dtypes.prng_key) and shape == ()
    if not is_typed and not (shape in ((2,), (4,)) and dtype == np.uint32):
        found = type(rng_key).__name__ + ("" if shape is None else f" of shape {shape}")
        raise GVIError(f"The first argument must be a PRNG key such as jax.random.key(0), not a {found}.")
    if str(jax.random.key_impl(rng_key)) == _GENERATOR:
        return rng_key
    return typed(jax.random.bits(rng_key, (2,), jnp.uint32))
