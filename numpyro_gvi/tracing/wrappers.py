"""Looking through NumPyro's distribution wrappers."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from numpyro.distributions import constraints

from numpyro_gvi.foundation.pytree import is_traced
from numpyro_gvi.tracing.private import mask_of, with_support, with_true_batch

WRAPPERS = (dist.ExpandedDistribution, dist.Independent, dist.MaskedDistribution)
_LOCATION_SCALE_TRUNCATIONS = (
    dist.LeftTruncatedDistribution,
    dist.RightTruncatedDistribution,
    dist.TwoSidedTruncatedDistribution,
)
TRUNCATIONS = (
    *_LOCATION_SCALE_TRUNCATIONS,
    dist.LeftTruncatedGamma,
    dist.RightTruncatedGamma,
    dist.TwoSidedTruncatedGamma,
)
CENSORINGS = (
    dist.LeftCensoredDistribution,
    dist.RightCensoredDistribution,
    dist.IntervalCensoredDistribution,
)


#: Laws over a few labels, which have no scale and no tails.
LABELS = (dist.BernoulliLogits, dist.BernoulliProbs, dist.CategoricalLogits, dist.CategoricalProbs)


def innermost(distribution: dist.Distribution) -> dist.Distribution:
    """The distribution under any ``expand``, ``to_event`` and ``mask``."""
    while isinstance(distribution, WRAPPERS):
        distribution = distribution.base_dist
    return distribution


def split_mask(distribution: dist.Distribution) -> tuple[dist.Distribution, Any]:
    """Take off the masks that cover whole events. A mask inside an event stays in place."""
    if isinstance(distribution, dist.MaskedDistribution):
        bare, inner = split_mask(distribution.base_dist)
        return bare, mask_of(distribution) & inner
    if isinstance(distribution, dist.ExpandedDistribution):
        bare, mask = split_mask(distribution.base_dist)
        return bare.expand(distribution.batch_shape), mask
    return distribution, True


def element_mask(distribution: dist.Distribution) -> Any:
    """All masks together, broadcastable to the batch of the innermost distribution."""
    mask: Any = True
    while isinstance(distribution, WRAPPERS):
        if isinstance(distribution, dist.MaskedDistribution):
            mask = mask & mask_of(distribution)
        distribution = distribution.base_dist
    return mask


def over_event(per_row: Any, event_dim: int) -> Array:
    """Append axes, so that one value per row broadcasts against the rows' events."""
    return jnp.reshape(per_row, jnp.shape(per_row) + (1,) * event_dim)


def base_of(wrapper: Any) -> dist.Distribution:
    """Censoring, truncation and ``scan`` give a base's parameters leading axes that its batch lacks."""
    base = wrapper.base_dist
    extra = len(wrapper.batch_shape) - len(base.batch_shape)

    def trimmed(leaf: Any) -> Any:
        is_padded = jnp.ndim(leaf) == len(wrapper.batch_shape) and set(jnp.shape(leaf)[:extra]) == {1}
        return jnp.reshape(leaf, jnp.shape(leaf)[extra:]) if is_padded else leaf

    base = with_true_batch(jax.tree.map(trimmed, base)) if extra > 0 else base
    return with_support(base, wrapper.support) if base.support is None else base


def bounds_of(support: Any) -> tuple[Any, Any] | None:
    """The ends of a scalar support, with None for an infinite end. None if it is not an interval."""
    if support is constraints.boolean:
        return 0, 1
    low, high = getattr(support, "lower_bound", None), getattr(support, "upper_bound", None)
    if low is None and high is None and support is not constraints.real:
        return None
    return (None if is_absent(low) else low), (None if is_absent(high) else high)


def is_absent(end: Any) -> bool:
    """Whether an end is known, while compiling, to be infinite in every row."""
    return end is None or (not is_traced(end) and bool(np.isinf(end).all()))


def window_of(truncated: Any) -> tuple[Any, Any]:
    return getattr(truncated, "low", -np.inf), getattr(truncated, "high", np.inf)


def interval_of(censored: Any, value: Any) -> tuple[Array, Array]:
    """The ends of each row of an ``IntervalCensoredDistribution``. One flag alone opens its end."""
    left, right, value = censored.left_censored, censored.right_censored, jnp.asarray(value, float)
    return jnp.where(left & ~right, -jnp.inf, value[..., 0]), jnp.where(right & ~left, jnp.inf, value[..., 1])


def typical_value(distribution: dist.Distribution) -> Array:
    """A point of the support where the density is not extreme. It carries no gradient."""
    bare = innermost(distribution)
    value = bare.support.feasible_like(jnp.zeros(bare.shape()))
    if isinstance(bare, dist.Cauchy | dist.StudentT):
        centre = bare.loc
    elif isinstance(bare, dist.HalfCauchy | dist.Weibull):
        centre = bare.scale
    elif isinstance(bare, dist.LogNormal):
        centre = jnp.exp(bare.loc)
    elif isinstance(bare, _LOCATION_SCALE_TRUNCATIONS):
        low, high = window_of(bare)
        margin = jnp.minimum(bare.base_dist.scale, high - low) / 2
        centre = jnp.clip(bare.base_dist.loc, low + margin, high - margin)
    elif isinstance(bare, dist.IntervalCensoredDistribution):
        centre = typical_value(base_of(bare))[..., None]
    else:
        try:
            centre = bare.mean
        except NotImplementedError:
            is_wrapper = hasattr(bare, "base_dist") and bare.base_dist.support is bare.support
            centre = typical_value(base_of(bare)) if is_wrapper else value
    centre = jnp.broadcast_to(jnp.round(centre) if bare.support.is_discrete else centre, bare.shape())
    usable = over_event(bare.support(centre), bare.support.event_dim) & jnp.isfinite(centre)
    return jax.lax.stop_gradient(jnp.broadcast_to(jnp.where(usable, centre, value), distribution.shape()))
