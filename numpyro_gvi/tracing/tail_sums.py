"""The mass of a tail from the density alone, for where the distribution function has no digits left."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import stop_gradient
from jax.nn import logsumexp

# By the size of a float: the step of the double-exponential rule, which Takahasi and Mori (1974) describe.
_STEP = {4: 0.5, 8: 0.25}
# The nodes go so far in logs. Second derivatives square the inverse of their distance from an end.
_FARTHEST, _NEAREST = 30.0, 1e-18
_NEGLIGIBLE = 40.0
_COUNTS = 128


def log_tail_integral(log_density: Callable[[Array], Array], x: Array, end: Array, centre: Array) -> Array:
    """``log ∫ p`` from ``x`` outwards to ``end``, which may be infinite. NaN if ``p`` does not fall there.

    The variable is the log of the distance from a finite end, or else from past the ``centre``. Any tail
    then decays at least exponentially, and the nodes are spaced by its rate at ``x``.
    """
    info, is_open = jnp.finfo(x.dtype), jnp.isinf(end)
    reach = jnp.where(x == centre, 1.0, 2 * jnp.abs(x - centre))
    pole = jnp.where(is_open, stop_gradient(x - jnp.where(end > 0, reach, -reach)), end)
    arm, way = x - pole, jnp.where(is_open, 1.0, -1.0)

    start, pullback = jax.vjp(log_density, x)
    rate = -way * (1 + arm * pullback(jnp.ones_like(start))[0])
    falls = (rate > 0) & jnp.isfinite(rate)
    rate = jnp.where(falls, rate, 1.0)

    step = _STEP[x.dtype.itemsize]
    grid = np.arange(-3.0, 6.1, step).reshape(-1, *(1,) * x.ndim)
    nodes = np.exp(grid - np.exp(-grid))
    log_weights = jnp.asarray(np.log(step * nodes * (1 + np.exp(-grid))) - nodes, x.dtype)
    room = jnp.log(jnp.abs(arm) / jnp.maximum(16 * info.eps * jnp.abs(pole), _NEAREST))
    last = stop_gradient(jnp.where(is_open, _FARTHEST, jnp.clip(room, 0.0, _FARTHEST)))

    def excess(v: Array) -> Array:
        """Over a plain exponential. Nodes that floats cannot reach share the last one's."""
        at = pole + arm * jnp.exp(way * v)
        v += stop_gradient(way * jnp.log((at - pole) / arm) - v)
        return log_density(at) - start + (way + rate) * v

    v = jnp.minimum(jnp.asarray(nodes, x.dtype) / rate, last)
    # A node that adds nothing can have a gradient of 0 * inf.
    terms = stop_gradient(log_weights + excess(v))
    matters = jnp.isfinite(terms) & (terms > -_NEGLIGIBLE)
    total = logsumexp(jnp.where(matters, log_weights + excess(jnp.where(matters, v, 0.0)), -_NEGLIGIBLE), 0)
    return jnp.where(falls, start + jnp.log(jnp.abs(arm) / rate) + total, jnp.nan)


def log_tail_sum(law: Any, count: Array, is_upper: Array) -> Array:
    """The log-probability above a count, or at and below it. NaN if the first terms do not hold it all."""
    steps = np.arange(_COUNTS).reshape(-1, *(1,) * count.ndim)
    counts = jnp.where(is_upper, count + 1 + steps, count - steps)
    possible = law.support(counts)
    terms = jnp.where(possible, law.log_prob(jnp.where(possible, counts, count)), -jnp.inf)
    total = logsumexp(terms, 0)
    return jnp.where(terms[-1] < total + math.log(1e-6), total, jnp.nan)
