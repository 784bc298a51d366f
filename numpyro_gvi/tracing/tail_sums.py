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

from numpyro_gvi.foundation.numerics import expm1, stirling_remainder, stored

# By the size of a float: the step of the double-exponential rule, which Takahasi and Mori (1974) describe.
_STEP = {4: 0.5, 8: 0.25}
# The nodes go so far in logs. Second derivatives square the inverse of their distance from an end.
_FARTHEST, _NEAREST = 30.0, 1e-18
_NEGLIGIBLE = 40.0
_COUNTS = 128
# A Gamma's tail is a series below this point. Above it, by the size of a float, so many nodes go so far down.
_SERIES_END, _GAMMA_RULE = 1.5, {4: (12, 15.0), 8: (24, 26.0)}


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


def log_gamma_density(shape: Array, rate: Any, x: Array) -> Array:
    """In the ratio of ``x`` to the mean, where a large shape does not cancel."""
    excess = stored((x * rate - shape) / shape)
    is_close = jnp.abs(excess) < 0.5
    # Far away the ratio may underflow. At a shape of 1 the density at 0 is finite.
    far = jnp.log(jnp.where((x == 0) & (shape == 1), 1.0, x)) + jnp.log(rate) - jnp.log(shape)
    log_ratio = jnp.where(is_close, jnp.log1p(jnp.where(is_close, excess, 0.0)), far)
    peak = jnp.log(rate) - jnp.log(math.tau * shape) / 2 - stirling_remainder(shape)
    return (shape - 1) * log_ratio - shape * excess + peak


@jax.jit
def log_gamma_tail(shape: Array, x: Array) -> tuple[Array, Array]:
    """The log of one tail of a Gamma with rate 1, and whether it is the upper one.

    JAX's own underflows, loops until its slowest row is done, and has no second derivative in the shape.
    """
    info = jnp.finfo(x.dtype)
    (count, depth), x = _GAMMA_RULE[x.dtype.itemsize], jnp.clip(x, info.tiny, info.max**0.9)
    is_small = x < _SERIES_END
    near, far = jnp.where(is_small, x, 0.0), jnp.where(is_small, _SERIES_END, x)
    series = jnp.ones_like(near)
    for n in range(count, 0, -1):
        series = 1 + series * near * (1 / (shape + n))
    way = jnp.where(far > shape, 1.0, -1.0)

    def fall(v: Array) -> Array:
        """Of the density of ``log x``, at a distance ``v`` away from its mode."""
        return way * (far - shape) * v + far * (expm1(way * v) - way * v)

    # Where a parabola has fallen that far, and then by Newton's steps.
    rate = way * (far - shape)
    reach = 2 * depth / (rate + jnp.hypot(rate, jnp.sqrt(2 * depth * far)))
    for _ in range(2):
        reach -= (fall(reach) - depth) / (rate + way * far * expm1(way * reach))
    reach = stop_gradient(reach)
    roots, weights = (own.astype(x.dtype) for own in np.polynomial.legendre.leggauss(count))
    heights = jnp.exp(-fall(reach * (roots.reshape(-1, *(1,) * reach.ndim) + 1) / 2))
    area = reach / 2 * jnp.tensordot(weights, heights, 1, precision="highest")
    log_height = log_gamma_density(shape, 1.0, x) + jnp.log(x)
    return log_height + jnp.log(jnp.where(is_small, series / shape, area)), ~is_small & (way > 0)


def log_tail_sum(law: Any, count: Array, is_upper: Array) -> Array:
    """The log-probability above a count, or at and below it. NaN if the first terms do not hold it all."""
    steps = np.arange(_COUNTS).reshape(-1, *(1,) * count.ndim)
    counts = jnp.where(is_upper, count + 1 + steps, count - steps)
    possible = law.support(counts)
    terms = jnp.where(possible, law.log_prob(jnp.where(possible, counts, count)), -jnp.inf)
    total = logsumexp(terms, 0)
    return jnp.where(terms[-1] < total + math.log(1e-6), total, jnp.nan)
