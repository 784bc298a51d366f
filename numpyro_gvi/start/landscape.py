"""The energies that the search for a start minimises."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_gvi.divergences.schedule import LAST_STEP
from numpyro_gvi.foundation.keys import fixed_key
from numpyro_gvi.foundation.staging import staged
from numpyro_gvi.losses.density_power import DensityPowerLoss
from numpyro_gvi.losses.row_rules import DISCOUNTED
from numpyro_gvi.objective import Objective
from numpyro_gvi.start.leverage import ordinariness, remoteness
from numpyro_gvi.tracing.arguments import Data
from numpyro_gvi.tracing.layout import Layout
from numpyro_gvi.tracing.model import BoundModel
from numpyro_gvi.tracing.model_run import ModelRun
from numpyro_gvi.tracing.observations import Observation
from numpyro_gvi.tracing.program import Params

# Under a convex loss the model alone can make several minima. The best of so many points are polished.
_SCATTERED = 128
# A second opinion comes from a power that is larger by this much, and at least `_FIRM`.
_FIRMER_BY, _FIRM = 0.25, 0.5


class Terrain(NamedTuple):
    """Which robust energy is meant."""

    log_units: dict[str, Array]
    #: Whether the losses have a larger power, and whether rows with unusual covariates lose their weight.
    firmer: Any = np.False_
    guarded: Any = np.False_


class Assessed(NamedTuple):
    """What the robust loss makes of a point."""

    #: Each row's loss, and then minus the log-prior.
    terms: Array
    log_units: dict[str, Array]
    #: The least share of a site's rows that the point does not discount.
    share: Array
    #: For the rows of the robust sites, end to end.
    log_densities: Array
    log_weights: Array


def firmer_power(power: Any) -> Any:
    return jnp.maximum(power + _FIRMER_BY, _FIRM)


def counts_of(site: Observation) -> Array:
    """How many observations each row stands for, against 1 for the average row."""
    counted = jnp.broadcast_to(site.mask, site.shape)
    counts = jnp.where(counted, site.scale, 0.0)
    return counts * counted.sum() / jnp.maximum(counts.sum(), jnp.finfo(counts.dtype).tiny)


def end_to_end(arrays: Any) -> Array:
    return jnp.concatenate([jnp.zeros(0), *map(jnp.ravel, arrays)])


def robust_sites(model: BoundModel, objective: Objective) -> list[str]:
    """The sites whose rows are trimmed; none if some robust loss has no density to trim by."""
    losses = objective.losses(model.layout)
    if not all(loss.needs_density for loss in losses.values()):
        return []
    return [name for name, loss in losses.items() if loss.redescends]


def held_latents(layout: Layout) -> set[str]:
    """A joint density has its mode where a hierarchy's spread is 0, so such latents stay where they are."""
    return {parent for name, latent in layout.latents.items() for parent in latent.spread_parents - {name}}


def has_free_latents(layout: Layout) -> bool:
    return held_latents(layout) != set(layout.latents) and not any(
        own.subsampled for own in layout.latents.values()
    )


def _tethers(layout: Layout) -> np.ndarray:
    """For each coordinate, the stiffness of a spring that keeps a scale near its typical value.

    A joint mode ignores volume, which pulls on a scale with a force of up to one for each effect. So the
    scale of non-centred effects would run off, and the noise would sink to 0 if the effects can fit each row.
    """
    effects = set(layout.effects)
    count = sum(layout.latents[name].size for name in effects)
    parents = (own for site in layout.observed.values() for own in site.parameter_parents)
    noises = set().union(*(own for own in parents if not own & effects)) if 2 * count < layout.rows else set()
    tethers = np.zeros(layout.size, np.float32)
    tethers[layout.indices(name for name in layout.bounded if name not in noises)] = count
    return tethers


@partial(
    jax.tree_util.register_dataclass,
    data_fields=["objective", "data", "params", "share", "typical", "remote"],
    meta_fields=["model"],
)
@dataclass(frozen=True)
class Landscape:
    """The energies of one model and data set, as functions of the coordinates that are free."""

    model: BoundModel
    objective: Objective
    data: Data
    params: Params
    #: The share of all rows that `data` holds.
    share: Any
    #: The point of the priors' typical values, and the rows' `remoteness`. `measured` finds them.
    typical: Any = None
    remote: Any = None

    def measured(self) -> Self:
        model, inputs = self.model, (self.data, self.params)
        typical = self.flat(model.run(*inputs, self.key, rows=self.rows, sum_discrete=False))
        remote = remoteness(model, *inputs, self.robust, self.rows) if self.robust else {}
        return replace(self, typical=typical, remote=remote)

    @property
    def layout(self) -> Layout:
        return self.model.layout

    @property
    def key(self) -> Array:
        return jnp.asarray(fixed_key())

    @property
    def strength(self) -> Array:
        return jnp.maximum(self.objective.divergence.strength(LAST_STEP), 1e-6)

    @cached_property
    def free(self) -> np.ndarray:
        return self.layout.indices(k for k in self.layout.latents if k not in held_latents(self.layout))

    @property
    def rows(self) -> dict[str, np.ndarray]:
        return {p.name: np.linspace(0, p.size - 1, p.batch_size).astype(int) for p in self.layout.plates}

    @property
    def ordinary(self) -> dict[str, Array]:
        return jax.tree.map(ordinariness, self.remote)

    @property
    def robust(self) -> list[str]:
        return robust_sites(self.model, self.objective)

    @property
    def powered(self) -> list[str]:
        losses = self.objective.losses(self.layout)
        return [name for name in self.robust if isinstance(losses[name], DensityPowerLoss)]

    @property
    def bounded(self) -> list[str]:
        """A bounded density cannot tell a row that is far off from one that is near a wrong fit."""
        sites = [] if self.objective.rules.ordinary else self.objective.defended_sites(self.layout)
        return [name for name in sites if name in self.robust and self.layout.observed[name].is_discrete]

    @property
    def no_units(self) -> dict[str, Any]:
        shapes, names = self.objective.uneven_sites(self.model), self.objective.automatic_sites(self.layout)
        return {name: np.zeros(shapes.get(name, ()), jnp.result_type(float)) for name in names}

    @cached_property
    def energy(self) -> Callable[[Array, Terrain], tuple[Array, Terrain]]:
        """The objective's terms at a point, and the terrain with the losses' units there."""

        def energy(point: Array, terrain: Terrain) -> tuple[Array, Terrain]:
            found = self.assess(point, terrain)
            return found.terms, terrain._replace(log_units=found.log_units)

        return staged(energy)

    @cached_property
    def log_loss(self) -> Callable[[Array, dict[str, Array]], tuple[Array, dict[str, Array]]]:
        return staged(self._log_loss)

    def flat(self, run: ModelRun) -> Array:
        return self.layout.pack({name: run.unconstrained(name) for name in self.layout.latents})

    def scatter(self) -> Array:
        """Offsets from the typical point: none, and then of sizes from 1 to the prior's own sd."""
        sites, spreads = self.run(self.typical[self.free]).sites, {}
        for name, latent in self.layout.latents.items():
            spread: Any = 1.0
            if latent.is_linear and latent.shape == latent.unconstrained_shape:
                with suppress(NotImplementedError):
                    spread = jnp.nan_to_num(jnp.sqrt(sites[name]["fn"].variance), nan=1.0, posinf=1.0)
            spreads[name] = jnp.broadcast_to(spread, latent.unconstrained_shape)
        spread, random = self.layout.pack(spreads), np.random.default_rng(0)
        noise = (
            random.standard_normal((_SCATTERED, self.layout.size), np.float32)
            * (np.arange(_SCATTERED) > 0)[:, None]
        )
        return jnp.minimum(spread, spread ** random.random((_SCATTERED, 1), np.float32)) * noise

    def whole(self, point: Array) -> Array:
        return point if len(self.free) == len(self.typical) else self.typical.at[self.free].set(point)

    def run(self, point: Array) -> ModelRun:
        unconstrained = self.layout.unpack(self.whole(point))
        return self.model.run(self.data, self.params, self.key, unconstrained=unconstrained, rows=self.rows)

    def _terms(self, run: ModelRun, by_row: list[tuple[Any, Array]]) -> Array:
        log_prior = run.log_joint_prior(self.layout.latents)
        log_prior += sum(run.log_prior(name) for name in self.objective.prior_factors)
        if (tethers := _tethers(self.layout)).any():
            log_prior -= jnp.sum(tethers * (self.flat(run) - self.typical) ** 2) / 2
        losses = [jnp.where(site.mask, values, 0.0) * site.scale for site, values in by_row]
        return jnp.concatenate(
            [*(jnp.ravel(loss) / (self.share * self.strength) for loss in losses), -log_prior[None]]
        )

    def _rows(self, run: ModelRun, terrain: Terrain) -> Any:
        objective, losses = self.objective, self.objective.losses(self.layout)
        own: dict[str, Any] = {name: losses[name] for name in self.powered}
        powers = {k: jnp.where(terrain.firmer, firmer_power(own[k].power), own[k].power) for k in own}
        objective = objective.with_losses(self.layout, {k: own[k].with_power(powers[k]) for k in own})
        rows = objective.rows(self.layout, run, terrain.log_units, self.key)
        for name in self.bounded:
            site, found = rows[name]
            weights = jnp.where(terrain.guarded, self.ordinary[name], 1.0)
            rows[name] = site, found._replace(values=found.values * weights)
        return rows

    def _log_loss(self, point: Array, weights: dict[str, Array]) -> tuple[Array, dict[str, Array]]:
        """The log-loss of the weighted rows, scaled as if they were all the rows."""
        run, by_row = self.run(point), []
        for name in self.objective.losses(self.layout):
            site, weight = self.objective.rules.blurred(run.observations[name]), jnp.ones(())
            if name in weights:
                whole, part = (site.total(each) for each in (jnp.ones(site.shape), weights[name]))
                site, weight = site.only(weights[name] > 0), weights[name] * whole / jnp.maximum(part, 1e-30)
            by_row.append((site, -weight * site.log_prob()))
        return self._terms(run, by_row), weights

    def surprises(self, point: Array, chance: dict[str, Array] | None = None, first: Any = False) -> Any:
        """How far each row's log-density is below that of the likelier half of the rows.

        At ``first`` the rows are ranked by ``chance`` instead, and d + 1 of them are the likely ones.
        """
        observations, found = self.run(point).observations, {}
        for name in self.robust:
            site = self.objective.rules.blurred(observations[name])
            counts, score = counts_of(site), jnp.nan_to_num(site.log_prob(), nan=-jnp.inf, neginf=-jnp.inf)
            rows = jnp.sum(counts > 0)
            wanted = jnp.minimum((rows + len(self.free) + 1) // 2, (4 * rows + 4) // 5)
            if chance is not None:
                score, counts = jnp.where(first, chance[name], score), jnp.where(first, counts > 0, counts)
                wanted = jnp.where(first, jnp.minimum(len(self.free) + 1, wanted), wanted)
            score = jnp.where(counts > 0, score, -jnp.inf)
            if jnp.size(site.scale) == 1:
                least = jnp.sort(score.ravel())[-jnp.maximum(wanted, 1)]
            else:
                ranked, counts = jax.lax.sort((-score.ravel(), counts.ravel()), num_keys=1)
                least = -ranked[jnp.sum(jnp.cumsum(counts) < wanted)]
            found[name] = jnp.where(score >= least, 0.0, least - score)
        return found

    def assess(self, point: Array, terrain: Terrain) -> Assessed:
        run = self.run(point)
        rows = self._rows(run, terrain)
        shares = [
            jnp.sum(counts_of(site) * (own.log_relative_weights > math.log(DISCOUNTED)))
            / counts_of(site).sum()
            for site, own in rows.values()
        ]
        return Assessed(
            self._terms(run, [(site, losses.values) for site, losses in rows.values()]),
            {name: rows[name][1].row_units for name in terrain.log_units},
            jnp.nanmin(jnp.stack(shares)),
            end_to_end(rows[name][0].log_prob() for name in self.robust),
            end_to_end(
                jnp.where(rows[k][0].mask, rows[k][1].log_relative_weights, -jnp.inf) for k in self.robust
            ),
        )
