"""A long sum of a smooth function of a count, as its first terms plus an integral (Euler-Maclaurin)."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_gvi.losses.integrals.special import leading

#: Where the integral takes over from the exact terms, counted from an end of the support.
HANDOVER = 31.5
# The last weights add the midpoint rule's corrections in the first and third derivatives.
_EDGE_WEIGHTS = np.r_[np.ones(32), 0.0, 0.0]
_EDGE_WEIGHTS[31:33] += np.array([-1, 1]) / 24
_EDGE_WEIGHTS[30:34] -= np.array([-1, 3, -3, 1]) * 17 / 5760
_EDGE = len(_EDGE_WEIGHTS)
_LONGEST_EXACT_SUM = 128


def edge_terms(batch_dim: int) -> tuple[Array, Array]:
    """The counts next to one end, and their weights."""
    return leading(np.arange(_EDGE), batch_dim), leading(_EDGE_WEIGHTS, batch_dim)


def both_edges(total: Array, batch_dim: int) -> tuple[Array, Array, Array]:
    """The counts next to 0 and to ``total``, their weights, and whether an integral joins them."""
    steps, weights = edge_terms(batch_dim)
    is_long = total >= 2 * _EDGE
    counts = jnp.concatenate([jnp.minimum(steps, total), jnp.maximum(total - steps, 0)])
    head, tail = (jnp.where(is_long, weights, new) for new in (steps <= total, total - steps >= _EDGE))
    return counts, jnp.concatenate([head, tail]), is_long


def all_terms(total: Any, batch_dim: int) -> tuple[Array, Array]:
    """Every count from 0 to a concrete ``total``, with weight 0 beyond each row's own."""
    counts = leading(np.arange(int(np.max(total)) + 1), batch_dim)
    return jnp.minimum(counts, total), counts <= total


def is_short(total: Any, longest: int = _LONGEST_EXACT_SUM) -> bool:
    """Whether the number of terms is known while compiling, and small enough to add them all."""
    return not isinstance(total, jax.core.Tracer) and bool(np.max(total) <= longest)
