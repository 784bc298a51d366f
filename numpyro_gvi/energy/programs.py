"""The programs through which a fit sees its model: slopes at many points, and curvature at one.

The *energy* is ``loss / strength - log prior`` in unconstrained space. Under KL with that strength, the best
of all posteriors is ``exp(-energy)``. All numbers are arguments, so another power compiles nothing.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_gvi.foundation.compiling import exact_products, sized_jit
from numpyro_gvi.foundation.keys import fixed_key
from numpyro_gvi.foundation.solvers import with_limited_solvers
from numpyro_gvi.foundation.staging import staged
from numpyro_gvi.losses.density_power import DensityPowerLoss
from numpyro_gvi.losses.row_rules import DISCOUNTED
from numpyro_gvi.objective import Objective
from numpyro_gvi.tracing.arguments import Data
from numpyro_gvi.tracing.fingerprint import Keyed
from numpyro_gvi.tracing.model import BoundModel
from numpyro_gvi.tracing.plates import spread_rows
from numpyro_gvi.tracing.program import Params

# Rows are summed so many at a time, and the host adds the sums in float64.
_RUN = 1024
# A logarithm would end at the full depth, so from this share of it a stretched loss goes straight on.
_STRAIGHT_FROM = 0.9
#: Up to so many rows and coordinates, `expand` also gives each row's slope.
MOST_SCORED = 20_000
# Points are taken together only while their largest array holds no more numbers than this.
_MOST_AT_ONCE = 2**25
NO_WELL = (0.0, math.inf)


class Numbers(NamedTuple):
    objective: Objective
    data: Data
    params: Params
    #: For each site with an automatic weight, the log of the unit of its rows, or of each row.
    log_units: dict[str, Any]
    strength: Any


class Form(Keyed):
    """All that is static: the model, and the structure of the `Numbers`, whose leaves are passed flat."""

    def __init__(self, model: BoundModel, structure: Any, row_cost: int) -> None:
        #: Against a row of a log-loss. It tells the compiler how hard to try.
        self.row_cost = row_cost
        self.model, self.layout, self.structure, self.key = (
            model,
            model.layout,
            structure,
            (model.key, structure),
        )
        #: Traced once for both programs.
        self.at = staged(partial(_with_gradient, self))


class RowTerms(NamedTuple):
    """One site's rows. Those that are masked have a loss and a count of 0, and NaN for the rest."""

    losses: Any
    log_weights: Any
    log_densities: Any
    #: How many observations each stands for.
    counts: Any


class Evaluation(NamedTuple):
    #: They add up to the energy. The last is minus the log-prior.
    parts: Any
    gradient: Any
    #: The bounded part of the robust losses, and how far it would rise if no row were explained.
    robust: Any
    depth: Any
    #: The least share of a site's rows that is not discounted.
    kept: Any
    #: The natural units here: of each site, and of each of its rows in the shape of `Numbers.log_units`.
    site_units: dict[str, Any]
    log_units: dict[str, Any]
    #: Of every site if some loss is robust, or if rows have weights.
    rows: dict[str, RowTerms]


def stretched(robust: Any, level: Any, depth: Any, xp: Any = jnp) -> Any:
    """What makes a robust loss keep rising above ``level``, as a log-loss does. It is 0 at infinite depth."""
    share = xp.maximum(robust - level, 0.0) / depth
    bent = xp.minimum(share, _STRAIGHT_FROM)
    excess = -xp.log1p(-bent) + (share - bent) / (1 - _STRAIGHT_FROM) - share
    return xp.where(xp.isfinite(depth), depth, 0.0) * excess


def _in_runs(values: Array) -> Array:
    if values.size <= _RUN:
        return values.sum()[None]
    whole = values.size // _RUN * _RUN
    flat = values.ravel()
    return jnp.append(flat[:whole].reshape(-1, _RUN).sum(1), flat[whole:].sum())


def _evaluated(form: Form, leaves: Any, point: Array, weights: Array) -> tuple[Evaluation, list[Array]]:
    """Without the gradient, and with each loss by row. ``weights`` are for the losses, then the priors."""
    objective, data, params, log_units, strength = jax.tree.unflatten(form.structure, leaves)
    layout, key, losses = form.layout, jnp.asarray(fixed_key()), objective.losses(form.layout)
    run = form.model.run(
        data, params, key, unconstrained=layout.unpack(point), rows=spread_rows(layout.plates)
    )
    priors = [
        *(run.log_joint_prior([name]) for name in layout.latents),
        *map(run.log_prior, objective.prior_factors),
    ]
    prior = -sum(weights[place] * own for place, own in enumerate(priors, len(losses)))
    found = objective.rows(layout, run, log_units, key)
    by_row, rows, robust, depth, kept = [], {}, jnp.zeros(()), jnp.zeros(()), jnp.ones(())
    for place, (name, (site, own)) in enumerate(found.items()):
        loss, counts = losses[name], jnp.broadcast_to(jnp.where(site.mask, site.scale, 0.0), site.shape)
        values = jnp.where(site.mask, own.values, 0.0) * site.scale
        by_row.append(values * (weights[place] / strength))
        if isinstance(loss, DensityPowerLoss):
            robust += site.total(own.values - own.plain_values) / strength
            depth += site.total(loss.depths(site, own, log_units.get(name, 0.0))) / strength
        if loss.redescends:
            share = jnp.sum(counts * (own.log_relative_weights > math.log(DISCOUNTED))) / counts.sum()
            kept = jnp.fmin(kept, share)
        if objective.redescends(layout) or objective.rules.batch_weights:
            density = (
                site.log_prob()
                if loss.needs_density and (loss.redescends or name in objective.rules.batch_weights)
                else jnp.zeros(site.shape)
            )
            shown = (jnp.where(site.mask, part, jnp.nan) for part in (own.log_relative_weights, density))
            rows[name] = RowTerms(values, *shown, counts)  # type: ignore[call-arg]
    sites = {name: found[name][1] for name in log_units}
    evaluation = Evaluation(
        jnp.concatenate([*map(_in_runs, by_row), jnp.reshape(prior, 1)]),
        None,
        robust,
        depth,
        kept,
        {name: own.log_unit for name, own in sites.items()},
        {name: own.row_units for name, own in sites.items()},
        rows,
    )
    return evaluation, by_row


def _with_gradient(
    form: Form, leaves: Any, point: Array, weights: Array, well: Array
) -> tuple[Evaluation, Array]:
    """And every row's loss, end to end."""
    at = staged(lambda point: _evaluated(form, leaves, point, weights))

    def energy(point: Array) -> tuple[Array, Any]:
        found, by_row = at(point)
        return found.parts.sum() + (stretched(found.robust, *well) if found.rows else 0), (found, by_row)

    gradient, (found, by_row) = jax.grad(energy, has_aux=True)(point)
    return found._replace(gradient=gradient), jnp.concatenate([jnp.zeros(0), *map(jnp.ravel, by_row)])


def _at_once(form: Form, count: int) -> int:
    """How many of ``count`` points fit in memory together. It divides them, as a rest is compiled anew."""
    most = np.clip(_MOST_AT_ONCE // max(form.model.widest, 1), 1, count)
    return max(size for size in range(1, most + 1) if count % size == 0)


def _over(fn: Callable[[Array], Any], inputs: Array, at_once: int) -> Any:
    if at_once == len(inputs):
        return jax.vmap(fn)(inputs)
    return jax.lax.map(fn, inputs, batch_size=at_once if at_once > 1 else None)


@sized_jit(0, repeated=True)
def evaluate(form: Form, leaves: Any, points: Array, weights: Array, well: Array) -> Evaluation:
    """``well`` has the level and the depth by which the robust losses are `stretched` in the gradient."""
    with exact_products():
        return _over(lambda own: form.at(leaves, own, weights, well)[0], points, _at_once(form, len(points)))


@sized_jit(0, 1, repeated=True)
def scout(form: Form, patience: int, leaves: Any, points: Array, weights: Array) -> Evaluation:
    """With a gradient of 0, and NaN where a solver needs more steps than the ``patience``."""
    at = with_limited_solvers(lambda own: _evaluated(form, leaves, own, weights)[0], patience)
    with exact_products():
        return _over(at, points, _at_once(form, len(points)))._replace(gradient=jnp.zeros_like(points))


class Expansion(NamedTuple):
    gradient: Any
    #: The Hessian times each vector.
    products: Any
    #: Each row's slope along each vector; no rows in a large model.
    scores: Any
    log_units: dict[str, Any]


@sized_jit(0, passes=2000)
def expand(form: Form, leaves: Any, point: Array, weights: Array, vectors: Array) -> Expansion:
    is_scored = form.layout.rows + form.layout.size <= MOST_SCORED

    @staged
    def slopes(point: Array) -> tuple[tuple[Array, Array], Any]:
        found, by_row = form.at(leaves, point, weights, jnp.asarray(NO_WELL, point.dtype))
        return (found.gradient, by_row[: len(by_row) * is_scored]), found.log_units

    def along(vector: Array) -> Expansion:
        (gradient, _), (products, scores), units = jax.jvp(slopes, (point,), (vector,), has_aux=True)
        return Expansion(gradient, products, scores, units)

    with exact_products():
        if (at_once := _at_once(form, len(vectors))) < len(vectors):
            found = _over(along, vectors, at_once)
            gradient, units = jax.tree.map(lambda leaf: leaf[0], (found.gradient, found.log_units))
            return found._replace(gradient=gradient, log_units=units)
        return jax.vmap(along, out_axes=Expansion(None, 0, 0, None))(vectors)  # type: ignore[arg-type]
