"""The energies that the search for a start minimises."""

import copy
from contextlib import suppress
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from numpyro_gvi.energy.energy import Energy, total
from numpyro_gvi.energy.programs import Evaluation
from numpyro_gvi.fitting.leverage import ordinariness, remoteness
from numpyro_gvi.fitting.newton import Surface, descend
from numpyro_gvi.foundation.compiling import sized_jit
from numpyro_gvi.foundation.keys import fixed_key, streams
from numpyro_gvi.losses.density_power import DensityPowerLoss
from numpyro_gvi.objective import Objective
from numpyro_gvi.tracing.arguments import Data
from numpyro_gvi.tracing.layout import Layout
from numpyro_gvi.tracing.model import BoundModel
from numpyro_gvi.tracing.plates import spread_rows
from numpyro_gvi.tracing.program import Params

# Under a convex loss the model alone can make several minima. The best of so many points are polished.
_SCATTERED = 128
# A larger power resists more outliers. The one that checks a fit is larger by this, and at least `_FIRM`.
_FIRMER_BY, _FIRM = 0.25, 0.5
# In logs: a noise that is so far below its prior's typical value may be on its way to 0.
_SUNKEN = 6.0
# In nats for each row: from a larger energy, so many of the scales are first tried at so many logs higher.
_VAST, _MOST_RAISED, _RAISES = 1000, 12, np.arange(25)


#: Fits to a few rows at random, or draws from the prior, from which a robust loss is minimised.
RANDOM_STARTS = 32
#: The most coordinates for which those are tried, and for which a dense Hessian is taken.
MOST_FOR_MANY_STARTS, MOST_FOR_NEWTON = 30, 300


def firmer_power(power: Any) -> Any:
    return (jnp if isinstance(power, jax.Array) else np).maximum(power + _FIRMER_BY, _FIRM)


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


def _springs(layout: Layout, is_wary: bool = False) -> np.ndarray:
    """For each coordinate, the stiffness of a spring that keeps a scale near its typical value.

    A joint mode ignores volume, which pulls on a scale with a force of up to one for each effect. So the
    scale of non-centred effects would run off, and the noise would sink to 0 if the effects can fit its rows.
    If it ``is_wary``, all effects may serve the rows of one of several noises, as a factor's scores do.
    """
    effects = set(layout.effects)
    count = sum(layout.latents[name].size for name in effects)
    parents = (own for site in layout.observed.values() for own in site.parameter_parents)
    noises = set().union(*(own for own in parents if not own & effects)) & set(layout.bounded)
    noises = {k for k in noises if 2 * count * (layout.latents[k].size if is_wary else 1) < layout.rows}
    springs = np.zeros(layout.size, np.float32)
    springs[layout.indices(name for name in layout.bounded if name not in noises)] = count
    return springs


class Overview(NamedTuple):
    """What the model shows at its priors' typical values."""

    typical: Any
    #: Each coordinate's prior sd, or 1.
    spread: Any
    #: For the robust sites: each row's `remoteness`, and how many observations it stands for.
    remote: dict[str, Any]
    counts: dict[str, Any]
    #: A sample of those sites' data.
    values: Any
    #: Draws from the prior, if they were asked for.
    drawn: Any


@sized_jit(0, 1, 2, passes=lambda model, robust, *_: 1 + model.layout.size * len(robust))
def _overview(model: BoundModel, robust: tuple[str, ...], draws: int, data: Data, params: Params) -> Overview:
    layout, key, rows = model.layout, fixed_key(), spread_rows(model.layout.plates)

    run, spreads = model.run(data, params, key, rows=rows, sum_discrete=bool(robust)), {}
    for name, latent in layout.latents.items():
        spread: Any = 1.0
        if latent.is_linear and latent.shape == latent.unconstrained_shape:
            with suppress(NotImplementedError):
                spread = jnp.nan_to_num(jnp.sqrt(run.sites[name]["fn"].variance), nan=1.0, posinf=1.0)
        spreads[name] = jnp.broadcast_to(spread, latent.unconstrained_shape)
    sites = {name: run.observations[name] for name in robust}
    from_prior = jax.vmap(
        lambda key: layout.point_of(model.run(data, params, key, rows=rows, others=None, sum_discrete=False))
    )
    return Overview(
        layout.point_of(run),
        layout.pack(spreads),
        remoteness(model, data, params, list(robust), rows) if robust else {},
        {
            name: jnp.broadcast_to(jnp.where(own.mask, own.scale, 0.0), own.shape)
            for name, own in sites.items()
        },
        [own.value.ravel()[:: 1 + layout.rows // 256] for own in sites.values()],
        from_prior(streams(key, draws)) if draws else None,
    )


def prepare(energy: Energy, robust: list[str], *, with_curvature: bool) -> None:
    """Each program compiles while the next is traced. A robust fit begins with the log-loss."""
    layout = energy.layout
    if robust and not layout.plates and energy.steering.xp is np:
        energy.log_loss({k: np.ones(layout.observed[k].shape) for k in robust}).prepare(with_curvature)
    energy.prepare(with_curvature)


class Landscape:
    """The energies of one model and data set, as functions of the coordinates that are free."""

    def __init__(
        self, model: BoundModel, objective: Objective, data: Data, params: Params, share: Any
    ) -> None:
        self.layout, self.objective, self.robust = model.layout, objective, robust_sites(model, objective)
        self.energy = Energy.of(model, objective.with_rules(offsets={}), data, params, share=share)
        self.steering, self.xp = self.energy.steering, self.energy.steering.xp
        self.free = self.layout.indices(k for k in self.layout.latents if k not in held_latents(self.layout))
        self._springs = _springs(self.layout)[self.free]
        prepare(self.energy, self.robust, with_curvature=self.layout.size <= MOST_FOR_NEWTON)
        is_proper = all(latent.proper for latent in self.layout.latents.values())
        draws = RANDOM_STARTS * (is_proper and not self.robust and objective.redescends(self.layout))
        self.overview: Overview = self.steering.fetch(
            _overview(model, tuple(self.robust), draws, *self.energy.inputs[1:3])
        )
        self._patience = self.energy.patience_at(self.overview.typical)
        self.ordinary = jax.tree.map(ordinariness, self.overview.remote)
        #: How many observations each row stands for, against 1 for the average row.
        self.counts = {
            k: own * (own > 0).sum() / self.xp.maximum(own.sum(), 1e-30)
            for k, own in self.overview.counts.items()
        }

    @property
    def most_iterations(self) -> int:
        """Newton's iterations from a point that is a fit. A robust hierarchy's start is refitted anyway."""
        return (
            6
            if self.robust and self.layout.is_hierarchical and self.layout.size > MOST_FOR_MANY_STARTS
            else 40
        )

    @property
    def sites_with_a_power(self) -> list[str]:
        losses = self.objective.losses(self.layout)
        return [name for name in self.robust if isinstance(losses[name], DensityPowerLoss)]

    @property
    def discrete_sites(self) -> list[str]:
        """Those whose rows with unusual covariates may lose their weight.

        A probability is bounded, so the loss cannot tell a far-off row from one that is near a wrong fit.
        """
        sites = (
            []
            if self.objective.rules.ordinary or self.layout.plates
            else self.objective.defended_sites(self.layout)
        )
        return [name for name in sites if name in self.robust and self.layout.observed[name].is_discrete]

    @property
    def at_larger_powers(self) -> Energy:
        objective = self.energy.objective
        losses: dict[str, Any] = {
            name: objective.losses(self.layout)[name] for name in self.sites_with_a_power
        }
        raised = {id(loss): loss.with_power(firmer_power(loss.power)) for loss in losses.values()}
        return self.energy.changed(
            objective=objective.with_losses(self.layout, {k: raised[id(v)] for k, v in losses.items()})
        )

    @property
    def on_ordinary_rows(self) -> Energy:
        """The energy in which the `discrete_sites` give no weight to rows with unusual covariates."""
        objective = self.energy.objective
        weights = objective.rules.ordinary | {name: self.ordinary[name] for name in self.discrete_sites}
        return self.energy.changed(objective=objective.with_rules(ordinary=weights))

    def log_loss(self, weights: dict[str, Any]) -> Energy:
        """The log-loss's energy on the weighted rows, scaled as if they were all the rows."""
        counts, least = self.overview.counts, 1e-30
        scaled = {
            k: own * counts[k].sum() / self.xp.maximum((own * counts[k]).sum(), least)
            for k, own in weights.items()
        }
        return self.energy.log_loss(scaled)

    def holding_sunken_noises(self, point: np.ndarray) -> Self | None:
        """With more springs, if a noise has sunk at this point. Without need they would hide outliers."""
        springs = _springs(self.layout, is_wary=True)[self.free]
        if not np.any(self._offsets(point[self.free])[springs > self._springs] < -_SUNKEN):
            return None
        held = copy.copy(self)
        held._springs = springs
        return held

    def with_room_for_rows(self, energy: Energy, point: Any) -> Any:
        """The point with its scales raised, if they are so far too small that rounding hides the priors."""
        limit, scales = _VAST * self.layout.rows, self.layout.indices(self.layout.bounded)[:_MOST_RAISED]
        for way in self.free == scales[:, None]:
            if self.xp is not np or not total(self.at(energy, point[None], False).parts)[0] > limit:
                break
            points = (point + _RAISES[:, None] * way).astype(point.dtype)
            values = total(self.at(energy, points, False).parts)
            if values.min() < values[0] / 2:
                point = points[np.argmax(values <= values.min() + limit)]
        return point

    def scatter(self) -> Any:
        """Points about the typical one: itself, and then at distances from 1 to the prior's own sd."""
        random, spread = np.random.default_rng(0), self.overview.spread
        noise = (
            random.standard_normal((_SCATTERED, self.layout.size), np.float32)
            * (np.arange(_SCATTERED) > 0)[:, None]
        )
        offsets = self.xp.minimum(spread, spread ** random.random((_SCATTERED, 1), np.float32)) * noise
        return (self.overview.typical + offsets)[:, self.free].astype(self.energy.dtype)

    def whole(self, points: Any, others: Any = None) -> Any:
        """With the held coordinates too: at their typical values, or at ``others``."""
        if len(self.free) == self.layout.size:
            return points
        is_free = np.isin(np.arange(self.layout.size), self.free)
        places = np.maximum(np.cumsum(is_free) - 1, 0)
        return self.xp.where(
            is_free, points[..., places], self.overview.typical if others is None else others
        )

    def _offsets(self, points: Any) -> Any:
        return points - self.overview.typical[self.free]

    def at(self, energy: Energy, points: Any, with_rows: bool = True) -> Evaluation:
        """Without the gradient."""
        found = energy.scouted(
            self.whole(points),
            self._patience,
            lambda all_: all_._replace(gradient=None, **{} if with_rows else {"rows": {}, "log_units": {}}),
        )
        springs = self.xp.sum(self._springs * self._offsets(points) ** 2, 1, keepdims=True) / 2
        return found._replace(parts=self.xp.hstack([found.parts, springs]))

    def descended(self, energy: Energy, point: Any, steps: int) -> Any:
        def slope(own: Any) -> Any:
            return energy.gradients(self.whole(own[None]))[0, self.free] + self._springs * self._offsets(own)

        return descend(slope, point, steps, self.steering)

    def surface(self, energy: Energy) -> Surface:
        """Its context is the losses' units, which follow the point."""

        def in_units(units: Any) -> Energy:
            return energy.changed(log_units=units) if units else energy

        def expansion(point: Any, basis: Any, units: Any, caution: Any) -> tuple[Any, Any, Any]:
            gradient, hessian, later = in_units(units).newtons(
                self.whole(point), self.whole(basis.T, 0), caution
            )
            sprung = basis.T * self._springs
            return gradient + sprung @ self._offsets(point), hessian + sprung @ basis, later

        def terms(points: Any, units: Any) -> Any:
            return self.at(in_units(units), points, False).parts

        return Surface(expansion, terms, self.steering, energy.block)

    def surprises(self, point: Any, chance: dict[str, Any] | None = None) -> dict[str, Any]:
        """How far each row's log-density is below that of the likelier half of the rows.

        With ``chance`` the rows are ranked by that instead, and d + 1 of them are the likely ones.
        """
        xp, found = self.xp, {}
        plain = self.log_loss(jax.tree.map(xp.ones_like, self.counts))
        scores = chance or plain.at(
            self.whole(point)[None], lambda all_: {k: v.log_densities for k, v in all_.rows.items()}
        )
        for name, counts in self.counts.items():
            rows, score = xp.sum(counts > 0), scores[name].reshape(counts.shape)
            wanted = xp.minimum((rows + len(self.free) + 1) // 2, (4 * rows + 4) // 5)
            if chance is not None:
                counts, wanted = 1.0 * (counts > 0), xp.minimum(len(self.free) + 1, wanted)
            score = xp.where((counts > 0) & ~xp.isnan(score), score, -np.inf)
            order = xp.argsort(-score.ravel())
            last = xp.minimum(xp.sum(xp.cumsum(counts.ravel()[order]) < wanted - 1e-3), counts.size - 1)
            least = score.ravel()[order[last]]
            found[name] = xp.where(score >= least, 0.0, least - score)
        return found
