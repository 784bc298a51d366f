"""Loops around compiled programs: in Python and NumPy, which compile nothing, unless a caller is tracing."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from numpyro_gvi.foundation.pytree import is_tracing


class Steering(NamedTuple):
    xp: Any
    while_loop: Callable[..., Any]
    map: Callable[..., Any]
    #: Makes arrays of `xp` from a program's results.
    fetch: Callable[[Any], Any]

    def in_blocks(self, fn: Callable[[Any], Any], inputs: Any, size: int) -> Any:
        """``fn`` of ``size`` rows at a time, so that one program serves any number of them."""
        count = len(jax.tree.leaves(inputs)[0])
        places = np.arange(-(-count // size) * size).reshape(-1, size) % count
        if len(places) == 1:
            found = self.fetch(fn(jax.tree.map(lambda leaf: leaf[places[0]], inputs)))
            return jax.tree.map(lambda leaf: leaf[:count], found)
        found = self.map(fn, jax.tree.map(lambda leaf: leaf[places], inputs))
        return jax.tree.map(lambda leaf: leaf.reshape(places.size, *leaf.shape[2:])[:count], found)


def _while_loop(unfinished: Callable[[Any], Any], iterate: Callable[[Any], Any], carry: Any) -> Any:
    while unfinished(carry):
        carry = iterate(carry)
    return carry


def _map(fn: Callable[[Any], Any], inputs: Any) -> Any:
    leaves, structure = jax.tree.flatten(inputs)
    results = [fn(jax.tree.unflatten(structure, each)) for each in zip(*leaves, strict=True)]
    return jax.tree.map(lambda *parts: np.stack(parts), *results)


ON_HOST = Steering(np, _while_loop, _map, lambda tree: jax.tree.map(np.asarray, tree))
IN_TRACE = Steering(jnp, jax.lax.while_loop, jax.lax.map, lambda tree: tree)


def steering_for(inputs: Any) -> Steering:
    return IN_TRACE if is_tracing(inputs) else ON_HOST
