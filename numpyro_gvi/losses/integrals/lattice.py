"""A long sum of a smooth function of a count, as its first terms plus an integral (Euler-Maclaurin)."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_gvi.losses.integrals.special import leading

_LONGEST_EXACT_SUM = 128


def edge_terms(batch_dim: int, handover: float) -> tuple[Array, Array]:
    """The counts next to one end, and their weights. The integral takes over half way between two."""
    whole = int(handover) + 1
    # The last weights add the midpoint rule's corrections in the first and third derivatives.
    weights = np.r_[np.ones(whole), 0.0, 0.0]
    weights[-4:] += np.array([0, -1, 1, 0]) / 24 - np.array([-1, 3, -3, 1]) * 17 / 5760
    return leading(np.arange(whole + 2), batch_dim), leading(weights, batch_dim)


def both_edges(total: Array, batch_dim: int, handover: float) -> tuple[Array, Array, Array]:
    """The counts next to 0 and to ``total``, their weights, and whether an integral joins them."""
    steps, weights = edge_terms(batch_dim, handover)
    is_long = total >= 2 * len(steps)
    counts = jnp.concatenate([jnp.minimum(steps, total), jnp.maximum(total - steps, 0)])
    head, tail = (jnp.where(is_long, weights, new) for new in (steps <= total, total - steps >= len(steps)))
    return counts, jnp.concatenate([head, tail]), is_long


def all_terms(total: Any, batch_dim: int) -> tuple[Array, Array]:
    """Every count from 0 to a concrete ``total``, with weight 0 beyond each row's own."""
    counts = leading(np.arange(int(np.max(total)) + 1), batch_dim)
    return jnp.minimum(counts, total), counts <= total


def is_short(total: Any, longest: int = _LONGEST_EXACT_SUM) -> bool:
    """Whether the number of terms is known while compiling, and small enough to add them all."""
    return not isinstance(total, jax.core.Tracer) and bool(np.max(total) <= longest)
