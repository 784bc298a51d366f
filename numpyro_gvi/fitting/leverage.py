"""Rows with unusual covariates, found without knowing what the covariates are.

A row's likelihood moves with each latent at some rate: in a regression, the row's covariate. A row is
unusual if those rates are far from the other rows', by medians.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from numpyro.distributions import constraints

from numpyro_gvi.foundation.keys import fixed_key
from numpyro_gvi.tracing.arguments import Data
from numpyro_gvi.tracing.model import BoundModel
from numpyro_gvi.tracing.observations import Observation
from numpyro_gvi.tracing.program import Params
from numpyro_gvi.tracing.wrappers import innermost

#: In the units of `remoteness`: where a row's weight begins to fall, and where it is 0. A wrong row pulls
#: hard even with a tenth of its weight, and sound rows lose a tenth of theirs in all.
UNUSUAL, FOREIGN = 1.0, 2.0
# Medians are taken over at most so many rows.
_SAMPLE = 255
# Coordinates times rows. The largest sites, which hold group effects and no covariates, are left out first.
_BUDGET = 10**8
_NUDGE = 0.01
_MAD_OF_NORMAL = 0.6745
# In a designed experiment all rows are about equally far out, and none of them is unusual.
_LEAST_SPREAD = 0.4
# Its square fits float32.
_FARTHEST = 1e15
_POSITIVE = constraints.positive, constraints.nonnegative, constraints.simplex


def _linked(value: Array, constraint: Any) -> Array:
    """A parameter on the scale where models are usually linear."""
    constraint = getattr(constraint, "base_constraint", constraint)
    if constraint is constraints.unit_interval:
        return jnp.log(value) - jnp.log1p(-value)
    is_positive = any(constraint is own for own in _POSITIVE)
    return jnp.log(value) if is_positive else value


def _predictor(distribution: dist.Distribution, site: Observation) -> Array:
    """For each row, the sum of its likelihood's linked parameters."""
    bare, total = innermost(distribution), jnp.zeros(site.shape)
    within = site.distribution.event_dim - bare.event_dim
    for name, value in vars(bare).items():
        if isinstance(value, dist.Distribution) and not isinstance(bare, dist.MixtureSameFamily):
            total += _predictor(value, site)
        elif isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jnp.floating):
            constraint = bare.arg_constraints.get(name, constraints.real)
            axes = within + (0 if constraints.is_dependent(constraint) else constraint.event_dim)
            by_row = _linked(value, constraint).sum(tuple(range(max(value.ndim - axes, 0), value.ndim)))
            sizes = zip(by_row.shape[::-1], site.shape[::-1], strict=False)
            if by_row.ndim <= len(site.shape) and all(own in (1, rows) for own, rows in sizes):
                total += by_row
    return total


def _median(values: Array, counted: Array) -> Array:
    """Of the counted values among a sample of the rows; infinite if there is none."""
    chosen = np.random.default_rng(0).permutation(values.size)[:_SAMPLE]
    values, counted = values.ravel()[chosen], counted.ravel()[chosen]
    return jnp.sort(jnp.where(counted, values, jnp.inf))[counted.sum() // 2]


def _standardised(rates: Array, counted: Array) -> Array:
    rates = jnp.nan_to_num(rates, posinf=0.0, neginf=0.0)
    offsets = jnp.where(counted, jnp.abs(rates - _median(rates, counted)), 0.0)
    # An indicator is at its median in most rows, and its other value is no outlier. Nor is rounding.
    differs = offsets > 1e-5 * jnp.abs(rates)
    return jnp.where(
        differs, jnp.minimum(_MAD_OF_NORMAL * offsets / _median(offsets, differs), _FARTHEST), 0.0
    )


def remoteness(
    model: BoundModel, data: Data, params: Params, sites: list[str], rows: dict[str, Any] | None = None
) -> dict[str, Array]:
    """For each row, how much further out than a typical row it is, in robust sds of that distance."""
    layout, key = model.layout, fixed_key()
    origin = layout.point_of(model.run(data, params, key, rows=rows, sum_discrete=False))
    smallest_first = sorted(layout.latents, key=lambda name: layout.latents[name].size)
    used = np.cumsum([layout.latents[name].size for name in smallest_first]) * layout.rows <= _BUDGET
    columns = layout.indices(name for name, fits in zip(smallest_first, used, strict=True) if fits)

    def predictors(point: Array) -> tuple[dict[str, Array], dict[str, Array]]:
        found = model.run(data, params, key, unconstrained=layout.unpack(point), rows=rows).observations
        counted = {name: jnp.broadcast_to(found[name].mask, found[name].shape) for name in sites}
        return {name: _predictor(found[name].distribution, found[name]) for name in sites}, counted

    at_origin, counted = predictors(origin)

    def rates_along(way: Array) -> dict[str, Array]:
        if not model.has_solver:
            return jax.jvp(lambda point: predictors(point)[0], (origin,), (way,))[1]
        return jax.tree.map(jnp.subtract, predictors(origin + _NUDGE * way)[0], at_origin)

    def add(squares: dict[str, Array], column: Array) -> tuple[dict[str, Array], None]:
        rates = rates_along((jnp.arange(layout.size) == column).astype(origin.dtype))
        return {k: squares[k] + _standardised(rates[k], counted[k]) ** 2 for k in sites}, None

    def beyond(squares: Array, counted: Array) -> Array:
        excess = jnp.sqrt(squares) - _median(jnp.sqrt(squares), counted)
        spread = jnp.maximum(_median(jnp.abs(excess), counted) / _MAD_OF_NORMAL, _LEAST_SPREAD)
        return jnp.where(counted, jnp.nan_to_num(excess / spread), 0.0)

    squares = jax.lax.scan(add, jax.tree.map(jnp.zeros_like, at_origin), jnp.asarray(columns))[0]
    return jax.tree.map(beyond, squares, counted)


def ordinariness(remote: Any) -> Any:
    """A weight for each row, from its `remoteness`."""
    return ((FOREIGN - remote) / (FOREIGN - UNUSUAL)).clip(0.0, 1.0)
