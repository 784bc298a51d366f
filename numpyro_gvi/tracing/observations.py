"""An observed site, as a loss sees it."""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array

from numpyro_gvi.errors import GVIError
from numpyro_gvi.tracing.precise import precise
from numpyro_gvi.tracing.wrappers import (
    CENSORINGS,
    WRAPPERS,
    innermost,
    over_event,
    split_mask,
    typical_value,
)


class PlateRows(NamedTuple):
    """The part of a subsampled plate that one step sees."""

    dim: int
    size: int
    indices: Array


@dataclass(frozen=True)
class Observation:
    """One observed site. A *row* is one element of `shape`; an event is one row.

    Attributes
    ----------
    distribution
        The likelihood, without the masks that cover whole rows.
    value
        The data. Masked rows hold a harmless stand-in.
    mask
        ``True``, or a boolean array that broadcasts to `shape`: which rows count.
    scale
        NumPyro's multiplier, tempering and subsampling together. The objective applies it after the loss.
    batches
        The subsampled plates around the site.

    Examples
    --------
    >>> site = Observation.of("y", dist.Normal(0.0, 1.0), jnp.array([0.0, 2.0]))
    >>> site.shape, [round(float(row), 2) for row in site.log_prob()]
    ((2,), [-0.92, -2.92])
    """

    name: str
    distribution: dist.Distribution
    value: Array
    mask: Any = True
    scale: Any = 1.0
    batches: tuple[PlateRows, ...] = ()

    @classmethod
    def of(cls, name: str, distribution: dist.Distribution, value: Any, **fields: Any) -> Self:
        """Build one from a distribution that may be masked."""
        if isinstance(law := innermost(distribution), CENSORINGS) and isinstance(law.base_dist, WRAPPERS):
            raise GVIError(
                f"Site {name!r} censors a masked or expanded distribution, which has no cdf. Apply mask, "
                "expand and to_event to the censored distribution, and not to its base."
            )
        bare, mask = split_mask(distribution)
        observation = cls(name, bare, jnp.asarray(value), **fields)
        return observation if mask is True else observation.only(mask)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of ``log_prob``: one entry for each row."""
        rows = self.value.shape[: self.value.ndim - self.distribution.event_dim]
        return jnp.broadcast_shapes(rows, self.distribution.batch_shape, jnp.shape(self.mask))

    @property
    def is_factor(self) -> bool:
        """Whether the site is a ``factor`` or an observed ``Delta``: a term with no density of data."""
        return isinstance(innermost(self.distribution), dist.Unit | dist.Delta)

    @property
    def has_atoms(self) -> bool:
        """Whether some values have a probability of their own, so that ties are to be expected."""
        law = innermost(self.distribution)
        is_discrete = law.support is not None and law.support.is_discrete
        # `Censored` is in a layer above this one, and is known by its method.
        return is_discrete or isinstance(law, (*CENSORINGS, dist.HurdleProbs)) or hasattr(law, "log_masses")

    @property
    def sampled_share(self) -> float:
        """The share of all rows that this minibatch holds."""
        return math.prod(len(batch.indices) / batch.size for batch in self.batches)

    def only(self, rows: Any) -> Self:
        """Mask all but ``rows``. Their values are swapped too, as a NaN would poison the gradient."""
        mask = self.mask & rows
        if self.is_factor:
            return replace(self, mask=mask)
        stand_in = typical_value(self.distribution).astype(self.value.dtype)
        value = jnp.where(over_event(rows, self.distribution.event_dim), self.value, stand_in)
        return replace(self, mask=mask, value=value)

    def log_prob(self) -> Array:
        """The log-density of each row, of no meaning where the row is masked."""
        return jnp.broadcast_to(precise(self.distribution).log_prob(self.value), self.shape)

    def total(self, per_row: Array) -> Array:
        """Mask, scale and sum."""
        return jnp.sum(jnp.where(self.mask, per_row, 0.0) * self.scale)

    def take_rows(self, array: Any, what: str) -> Array:
        """This minibatch's part of an array that has an entry for every row of the whole data."""
        array = jnp.asarray(array)
        whole = list(self.shape)
        for batch in self.batches:
            whole[batch.dim] = batch.size
        trailing = zip(array.shape[::-1], whole[::-1], strict=False)
        if array.ndim > len(whole) or any(size not in (1, rows) for size, rows in trailing):
            raise GVIError(
                f"Site {self.name!r} has rows of shape {tuple(whole)}, but {what} has shape "
                f"{array.shape}. Give one entry for each row."
            )
        for batch in self.batches:
            if array.ndim >= -batch.dim and array.shape[batch.dim] != 1:
                array = jnp.take(array, batch.indices, batch.dim)
        return array
