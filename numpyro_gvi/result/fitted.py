"""A fitted guide with its objective and data: what every report is computed from."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_gvi.divergences.pair.view import Pair
from numpyro_gvi.energy.energy import Energy
from numpyro_gvi.foundation.compiling import sized_jit
from numpyro_gvi.foundation.keys import fixed_key, streams
from numpyro_gvi.foundation.memory import require_room
from numpyro_gvi.guides.default import STAGE
from numpyro_gvi.guides.laplace import widened
from numpyro_gvi.guides.nested import core_size
from numpyro_gvi.losses.density_power import DensityPowerLoss
from numpyro_gvi.losses.log import LogLoss
from numpyro_gvi.losses.loss import Loss, RowLosses
from numpyro_gvi.objective import Objective, Setting
from numpyro_gvi.problem.placement import Placement, Reached, as_setting
from numpyro_gvi.problem.row_blocks import in_row_blocks, plate_to_cut
from numpyro_gvi.problem.stepper import Stepper
from numpyro_gvi.tracing.arguments import Data
from numpyro_gvi.tracing.layout import Layout
from numpyro_gvi.tracing.model_run import ModelRun
from numpyro_gvi.tracing.observations import Observation
from numpyro_gvi.tracing.program import PARTICLE_AXES, Noise, Params, Particle, Program

# Draws are evaluated in batches that hold about this many rows and coordinates together.
_BATCH_ELEMENTS = 2**20
# A loss may sum in a loop for each draw, and all the draws of a batch then take as long as the longest.
_MOST_WITH_SUMS = 64


@partial(
    jax.tree_util.register_dataclass, data_fields=["objective", "data", "setting"], meta_fields=["program"]
)
@dataclass(frozen=True)
class Fitted:
    """A pytree, so that a jitted function of it compiles once for each program. It covers all rows."""

    program: Program
    objective: Objective
    data: Data
    setting: Setting

    @classmethod
    def of(cls, stepper: Stepper, reached: Reached, objective: Objective, data: Data) -> "Fitted":
        program, setting = widened(stepper.program.whole(data), objective, data, as_setting(stepper, reached))
        if isinstance(reached, Placement) and not objective.rules.offsets:
            objective = objective.with_rules(offsets=reached.offsets)
        return cls(program, objective, data, setting).with_row_units()

    @cached_property
    def energy(self) -> Energy:
        setting = jax.device_get(self.setting.log_units)
        energy = Energy.of(self.program.model, self.objective, self.data, self.model_params, setting)
        robust = [name for name, loss in self.losses.items() if loss.redescends]
        # At a power of 0 the log-loss's program serves, which the search compiled and which is faster.
        if robust and all(_is_bayes(loss) for loss in self.losses.values()):
            return energy.log_loss({name: np.ones(self.layout.observed[name].shape) for name in robust})
        return energy

    @property
    def model_params(self) -> Params:
        """What the model itself may read: all but the guide's own parameters."""
        program, params = self.program, self.setting.params
        return {
            name: params[name] for name in (*program.model_params, *program.mutable_shapes) if name != STAGE
        }

    def with_row_units(self) -> "Fitted":
        """With each row's unit held as at the guide's centre, which makes the objective a fixed one."""
        objective = self.objective
        if objective.rules.offsets or self.layout.plates or not objective.uneven_sites(self.program.model):
            return self
        return replace(self, objective=objective.with_rules(offsets=_centre_offsets(self)))

    @property
    def layout(self) -> Layout:
        return self.program.layout

    @property
    def losses(self) -> dict[str, Loss]:
        return self.objective.losses(self.layout)

    @property
    def loss_weights(self) -> dict[str, Any]:
        return {
            name: np.asarray(loss.weight, float)[()] * np.exp(-float(self.setting.log_units.get(name, 0.0)))
            for name, loss in self.losses.items()
        }

    @property
    def improper_sites(self) -> list[str]:
        """Where the prior is improper, or has an unknown normaliser."""
        improper = [name for name, latent in self.layout.latents.items() if not latent.proper]
        return improper + list(self.objective.prior_factors)

    @cached_property
    def labels(self) -> list[str]:
        """A name for each unconstrained coordinate."""
        latents = self.layout.latents.values()
        return [
            label for latent in latents for label in element_labels(latent.name, latent.unconstrained_shape)
        ]

    def noise(self, rng_key: Array, count: int, *, paired: bool = False) -> Noise:
        return self.program.noise(rng_key, count, paired=paired)._replace(rows={})

    def run(self, noise: Noise) -> Particle:
        """The guide and the model at one draw."""
        return self.program.run(self.data, self.setting.params, noise)

    def model_at(self, point: Array) -> ModelRun:
        """The model at a flat vector of unconstrained values."""
        unconstrained = self.layout.unpack(point)
        return self.program.model.run(
            self.data, self.setting.params, fixed_key(), unconstrained=unconstrained
        )

    def completed(self, run: ModelRun, rng_key: Array) -> ModelRun:
        """The run with its discrete latents drawn given the data."""
        return (
            self.program.model.completed(self.data, self.setting.params, rng_key, run)
            if self.program.sums_discrete
            else run
        )

    def point_of(self, run: ModelRun) -> Array:
        return self.layout.point_of(run)

    def rows(self, run: ModelRun, rng_key: Array) -> dict[str, tuple[Observation, RowLosses]]:
        return self.objective.rows(self.layout, run, self.setting.log_units, rng_key)

    def by_rows(self, fn: Callable[[ModelRun, Array], Any], run: ModelRun, rng_key: Array) -> Any:
        """``fn(run, rng_key)``, in blocks if the model is tall and its rows stand alone."""
        if self.objective.couples_rows:
            return fn(run, rng_key)
        return in_row_blocks(fn, self.program.model, self.data, self.setting.params, run, rng_key)

    def site_losses(self, run: ModelRun, rng_key: Array) -> dict[str, Array]:
        def values(run: ModelRun, key: Array) -> dict[str, Array]:
            return {name: losses.values for name, (_, losses) in self.rows(run, key).items()}

        sites = run.observations
        return {name: sites[name].total(rows) for name, rows in self.by_rows(values, run, rng_key).items()}

    def loss(self, run: ModelRun, rng_key: Array) -> Array:
        """L: the weighted loss of all the data."""
        return sum(self.site_losses(run, rng_key).values(), jnp.zeros(()))

    def log_prior(self, run: ModelRun) -> Array:
        """In unconstrained space, with the factors that were assigned to the prior."""
        return run.log_joint_prior(self.layout.latents) + sum(
            map(run.log_prior, self.objective.prior_factors)
        )

    def pair(self, rng_key: Array, noise: Noise | None = None) -> Pair:
        """The guide and the prior, at a draw or at the guide's centre."""
        noise = self.program.centre() if noise is None else noise
        return self.objective.pair(
            self.program, self.data, self.setting, noise, self.run(noise), rng_key, precise=True
        )

    @property
    def loss_cost(self) -> int:
        return self.objective.loss_cost(self.layout)

    def in_batches(self, fn: Callable[[Any], Any], inputs: Any, mean: bool = False) -> Any:
        # A nested guide holds its core's precision for each draw.
        limit = _BATCH_ELEMENTS // max(core_size(self.setting.params.get(STAGE, {})), 1) ** 2
        if self.objective.integrated_sites(self.layout):
            limit = min(limit, _MOST_WITH_SUMS)
        return in_batches(self.layout, fn, inputs, mean, limit)

    def over_draws(
        self,
        fn: Callable[[Noise], Any],
        rng_key: Array,
        count: int,
        *,
        paired: bool = False,
        mean: bool = False,
    ) -> Any:
        """``fn`` of the noise of each of ``count`` draws from the guide: stacked, or their mean."""
        noise = self.noise(rng_key, count, paired=paired)
        return self.in_batches(lambda own: fn(Noise(own[0], own[1], {})), noise[:2], mean)


def _is_bayes(loss: Loss) -> bool:
    is_plain = type(loss) is LogLoss or (isinstance(loss, DensityPowerLoss) and loss.power == 0)
    return bool(is_plain and np.all(loss.weight == 1))


def in_batches(
    layout: Layout, fn: Callable[[Any], Any], inputs: Any, mean: bool = False, limit: int | None = None
) -> Any:
    """``vmap(fn)(inputs)``, in batches that bound the memory. ``mean`` averages the results."""
    count = len(jax.tree.leaves(inputs)[0])
    most = max(1, _BATCH_ELEMENTS // (layout.rows + layout.size))
    most = most if limit is None else max(1, min(most, limit))
    size = max(size for size in range(1, min(count, most) + 1) if count % size == 0)
    if size == count and not mean:
        return jax.vmap(fn)(inputs)
    batches = jax.tree.map(lambda leaf: leaf.reshape(count // size, size, *leaf.shape[1:]), inputs)
    if not mean:
        stacked = jax.lax.map(jax.vmap(fn), batches)
        # The caller is being traced, so nothing has been computed yet.
        require_room(
            count, jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape[2:], leaf.dtype), stacked)
        )
        return jax.tree.map(lambda leaf: leaf.reshape(count, *leaf.shape[2:]), stacked)

    def add(total: Any, batch: Any) -> tuple[Any, None]:
        return jax.tree.map(lambda sofar, new: sofar + new.sum(0) / count, total, jax.vmap(fn)(batch)), None

    shapes = jax.eval_shape(fn, jax.tree.map(lambda leaf: leaf[0], inputs))
    return jax.lax.scan(add, jax.tree.map(lambda leaf: jnp.zeros(leaf.shape), shapes), batches)[0]


def element_labels(name: str, shape: tuple[int, ...]) -> list[str]:
    return [f"{name}[{', '.join(map(str, index))}]" if shape else name for index in np.ndindex(shape)]


@sized_jit(passes=1)
def _centre_offsets(fitted: Fitted) -> dict[str, Array]:
    def offsets(run: ModelRun, key: Array) -> dict[str, Any]:
        rows = fitted.rows(run, key)
        return {
            name: rows[name][1].log_offsets for name in fitted.objective.uneven_sites(fitted.program.model)
        }

    centre = fitted.program.centre()
    return fitted.by_rows(offsets, fitted.run(centre).model, centre.key)


@sized_jit()
def repeated_terms(fitted: Fitted, rng_key: Array) -> tuple[dict[str, Array], dict[tuple[str, ...], Array]]:
    """Sixteen independent, careful estimates of each loss and of each share of the divergence."""

    def of_batch(key: Array) -> Any:
        noise = fitted.noise(key, particles, paired=True)
        terms = fitted.objective.terms(fitted.program, fitted.data, fitted.setting, noise, key, precise=True)
        if plate_to_cut(fitted.program.model) is None:
            return terms.losses, terms.divergences
        each = jax.vmap(lambda own: fitted.site_losses(fitted.run(own).model, own.key), (PARTICLE_AXES,))
        return jax.tree.map(jnp.mean, each(noise)), terms.divergences

    particles = int(np.clip(2**16 // (fitted.layout.rows + fitted.layout.size), 2, 256)) // 2 * 2
    return jax.lax.map(of_batch, streams(rng_key, 16))
