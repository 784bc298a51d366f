"""A prior's wide twin, and the model in which some priors have a small share of theirs.

The twin is a Cauchy law in the prior's own units: about its centre on the line, or folded at the end of a
half-line. On an interval it is uniform.
"""

import math
from collections.abc import Callable
from enum import Enum, auto
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array
from numpyro.distributions import constraints
from numpyro.distributions.transforms import biject_to
from numpyro.primitives import Messenger

from numpyro_gvi.foundation.compiling import remembered
from numpyro_gvi.tracing.model_run import is_continuous_latent
from numpyro_gvi.tracing.wrappers import TRUNCATIONS, bounds_of, innermost, over_event, typical_value

#: The prior chance that a prior is wrong, and how many times as wide its twin is. Given a precise estimate,
#: a Normal prior is then as likely wrong as right at 4 sds.
DOUBT, WIDENING = 0.01, 30.0
_LOCATION_SCALE = (dist.Normal, dist.StudentT, dist.Cauchy, dist.Laplace, dist.Logistic)


class Extent(Enum):
    """The kind of a support."""

    LINE = auto()
    HALF_LINE = auto()
    INTERVAL = auto()
    #: A simplex, or correlations.
    BOUNDED_EVENT = auto()


def _bulk(law: dist.Distribution) -> tuple[Any, Any]:
    """Roughly the centre and the spread of its values. Raises `NotImplementedError` if they are unknown."""
    law = innermost(law)
    if isinstance(law, _LOCATION_SCALE):
        return law.loc, law.scale
    if isinstance(law, dist.HalfCauchy | dist.HalfNormal):
        return 0.0, law.scale
    if isinstance(law, TRUNCATIONS):
        return _bulk(law.base_dist)
    if isinstance(law, dist.TransformedDistribution) and not law.event_shape:
        centre, spread = _bulk(law.base_dist)
        ends = centre, centre + spread
        for transform in law.transforms:
            ends = transform(ends[0]), transform(ends[1])
        return ends[0], jnp.abs(ends[1] - ends[0])
    spread = jnp.sqrt(law.variance)
    return typical_value(law), jnp.where(jnp.isfinite(spread), spread, getattr(law, "scale", 1.0))


def extent_of(law: dist.Distribution) -> Extent | None:
    """None if the law has no twin."""
    support = law.support
    if (
        support is constraints.simplex
        or support is constraints.corr_cholesky
        or support is constraints.corr_matrix
    ):
        return Extent.BOUNDED_EVENT
    is_real = support is constraints.real_vector or isinstance(support, constraints.zero_sum)
    if (bounds := (None, None) if is_real else None if law.event_shape else bounds_of(support)) is None:
        return None
    if not (open_ends := sum(end is None for end in bounds)):
        return Extent.INTERVAL
    try:
        _bulk(law)
    except NotImplementedError:
        return None
    return Extent.LINE if open_ends == 2 else Extent.HALF_LINE


def twin_of(law: dist.Distribution) -> tuple[Any, Any]:
    """The centre and the scale of the twin of a law without two ends, in unconstrained space.

    On a half-line the centre is the log of the folded Cauchy's scale, and the scale is 1.
    """
    centre, spread = _bulk(law)
    if law.event_shape:
        centre = biject_to(law.support).inv(centre)
        return centre, WIDENING * (spread if spread.shape == centre.shape else spread.mean())
    ends = [end for end in bounds_of(law.support) or () if end is not None]
    return (
        (jnp.log(WIDENING * (jnp.abs(centre - ends[0]) + spread)), 1.0)
        if ends
        else (centre, WIDENING * spread)
    )


class Doubted(dist.Distribution):
    """``base``, but for a share of its wide twin."""

    arg_constraints: ClassVar[Any] = {"spread": constraints.positive}
    pytree_data_fields = ("base", "spread")

    def __init__(self, base: dist.Distribution) -> None:
        # The layout reads from this which latents set the spread.
        self.base, self.spread = base, _bulk(base)[1] if extent_of(base) is Extent.LINE else 1.0
        super().__init__(base.batch_shape, base.event_shape, validate_args=False)

    @property
    def support(self) -> constraints.Constraint:
        return self.base.support

    @property
    def has_rsample(self) -> bool:
        return self.base.has_rsample

    @property
    def mean(self) -> Array:
        """That of ``base``, by which a start is placed."""
        return typical_value(self.base)

    @property
    def variance(self) -> Array:
        return self.base.variance

    def _twin(self) -> dist.Distribution:
        extent, (low, high) = extent_of(self.base), bounds_of(self.support) or (None, None)
        if extent is Extent.INTERVAL:
            return dist.Uniform(low, high, validate_args=False)
        centre, scale = twin_of(self.base)
        if extent is Extent.HALF_LINE:
            law = dist.HalfCauchy(jnp.exp(centre), validate_args=False)
            shift = dist.transforms.AffineTransform(*((high, -1.0) if low is None else (low, 1.0)))
        else:
            law, shift = dist.Cauchy(centre, scale, validate_args=False), biject_to(self.support)
        return dist.TransformedDistribution(law.to_event(self.event_dim), shift, validate_args=False)

    def log_prob(self, value: Array, intermediates: Any = None) -> Array:
        return jnp.logaddexp(
            math.log1p(-DOUBT) + self.base.log_prob(value), math.log(DOUBT) + self._twin().log_prob(value)
        )

    def sample(self, key: Array, sample_shape: tuple[int, ...] = ()) -> Array:
        keys = jax.random.split(key, 3)
        is_wide = jax.random.bernoulli(keys[0], DOUBT, sample_shape + self.batch_shape)
        wide = self._twin().expand(self.batch_shape).sample(keys[1], sample_shape)
        return jnp.where(over_event(is_wide, self.event_dim), wide, self.base.sample(keys[2], sample_shape))


def written_law(fn: dist.Distribution) -> dist.Distribution:
    """The innermost law of a site, as the model's author wrote it."""
    law = innermost(fn)
    return law.base if isinstance(law, Doubted) else law


class Doubting(Messenger):
    """The model, with a `Doubted` prior at the named sites."""

    def __init__(self, fn: Callable[..., Any], names: tuple[str, ...]) -> None:
        self.names = names
        super().__init__(fn)

    def process_message(self, msg: dict[str, Any]) -> None:
        if is_continuous_latent(msg) and msg["name"] in self.names:
            fn, law = msg["fn"], written_law(msg["fn"])
            elements = fn.shape()[: len(fn.shape()) - law.event_dim]
            msg["fn"] = Doubted(law).expand(elements).to_event(fn.event_dim - law.event_dim)


def doubting(model: Callable[..., Any], names: tuple[str, ...]) -> Callable[..., Any]:
    """The same object for the same model and names, so that its compiled programs are reused."""
    return remembered(("doubting", id(model), names), lambda: Doubting(model, names))


def doubted_names(model: Callable[..., Any]) -> tuple[str, ...]:
    return model.names if isinstance(model, Doubting) else ()
