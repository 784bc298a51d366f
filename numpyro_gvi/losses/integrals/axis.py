"""The coordinate in which a scalar density is integrated."""

import math
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array

# Second derivatives square a distance and its inverse, and both must fit float32.
_FARTHEST = 1e18


class Axis(NamedTuple):
    """A map from the support onto the real line, under which a power law at any end decays exponentially.

    It is a log on a half-line, a logit on an interval, and ``asinh((x - centre) / width)`` otherwise.
    """

    low: Any = None
    high: Any = None
    centre: Any = 0.0
    width: Any = 1.0

    @classmethod
    def between(cls, low: Any, high: Any) -> Self:
        return cls(*(None if end is None else jnp.asarray(end, float) for end in (low, high)))

    @property
    def is_real_line(self) -> bool:
        return self.low is None and self.high is None

    def contains(self, x: Array) -> Array:
        """Whether ``x`` is finite and strictly inside."""
        inside = jnp.isfinite(x)
        if self.low is not None:
            inside &= x > self.low
        return inside if self.high is None else inside & (x < self.high)

    def hugs_an_end(self, x: Array) -> Array:
        """Whether ``x`` shares half of its digits with an end."""
        near = jnp.zeros(x.shape, bool)
        for end in (self.low, self.high):
            if end is not None:
                near |= jnp.abs(x - end) < math.sqrt(jnp.finfo(x.dtype).eps) * jnp.abs(end)
        return near

    def coordinate(self, x: Array) -> Array:
        """The coordinate of ``x``, or of the nearest point that floats can tell from an end."""
        if self.is_real_line:
            return jnp.arcsinh(jnp.clip(x - self.centre, -_FARTHEST, _FARTHEST) / self.width)
        above = 0.0 if self.low is None else _log_distance(x - self.low, self.low)
        below = 0.0 if self.high is None else _log_distance(self.high - x, self.high)
        return jnp.asarray(above - below)

    def point(self, u: Array) -> tuple[Array, Array]:
        """``x`` and ``log dx/du``."""
        if self.is_real_line:
            growth = jnp.exp(u)
            slope = self.width * (growth + 1 / growth) / 2
            return self.centre + self.width * (growth - 1 / growth) / 2, jnp.log(slope)
        if self.high is None:
            return self.low + jnp.exp(u), u
        if self.low is None:
            return self.high - jnp.exp(-u), -u
        span, inward = self.high - self.low, jnp.where(u < 0, u, -u)
        log_share = jnp.log1p(jnp.exp(inward))
        distance = span * jnp.exp(inward - log_share)
        x = jnp.where(u < 0, self.low + distance, self.high - distance)
        return x, jnp.log(span) + inward - 2 * log_share

    def limits(self) -> tuple[Array, Array]:
        """The range of the coordinate that floats can represent."""
        if self.is_real_line:
            return jnp.asarray(-math.log(_FARTHEST)), jnp.asarray(math.log(_FARTHEST))
        ends = (-jnp.inf if self.low is None else self.low, jnp.inf if self.high is None else self.high)
        first, last = jax.lax.stop_gradient([self.coordinate(jnp.asarray(end)) for end in ends])
        return first, last


def _log_distance(distance: Array, end: Array) -> Array:
    nearest = jnp.maximum(16 * jnp.finfo(end.dtype).eps * jnp.abs(jax.lax.stop_gradient(end)), 1 / _FARTHEST)
    return jnp.log(jnp.clip(distance, nearest, _FARTHEST))
