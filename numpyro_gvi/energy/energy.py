"""A model's energy on one data set, as NumPy sees it: any number of points, through its `programs`."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from numpyro_gvi.divergences.kl import KL
from numpyro_gvi.divergences.schedule import LAST_STEP
from numpyro_gvi.energy.programs import NO_WELL, Evaluation, Expansion, Form, Numbers, evaluate, expand, scout
from numpyro_gvi.errors import attempt
from numpyro_gvi.foundation.compiling import exact_products, recalled, remembered
from numpyro_gvi.foundation.jaxprs import work
from numpyro_gvi.foundation.sharding import on_device
from numpyro_gvi.foundation.steering import ON_HOST, Steering, steering_for
from numpyro_gvi.losses.log import LogLoss
from numpyro_gvi.objective import Objective
from numpyro_gvi.tracing.arguments import Data
from numpyro_gvi.tracing.model import WORK_OF_A_ROW, BoundModel
from numpyro_gvi.tracing.program import Params

# One call holds about so many rows and coordinates over all its points. That outweighs the call's own cost.
_NUMBERS_IN_A_CALL = 2**16
_FEWEST_LANES, _MOST_LANES = 8, 32
# Beyond so many rows in a call, a CPU maps fresh memory each time, which doubles its cost.
_MOST_ROWS_ON_A_CPU = 2**20
# With a robust loss in closed form and its gradient, a regression takes up to so many operations a row.
_WORK_OF_A_ROBUST_ROW = 300
# A robust loss of counts sums over them, at about the cost of so many rows.
_OF_A_SUM = 10
# Without second derivatives, gradients are taken this share of a vector apart.
_DIFFERENCE = 0.05
# Precise data lie about so many of a coordinate's sds from 0, and a difference loses those digits.
_DATA_IN_SDS = 1e4
# The steps that a search allows a solver between two outputs: the first of these that is enough at its start.
_PATIENCES = (256, 4096, 65536)


def total(parts: Any) -> Any:
    """The energy of each point; infinite where it is not a number."""
    xp = np if isinstance(parts, np.ndarray) else jnp
    with np.errstate(invalid="ignore"):
        sums = parts.sum(-1, dtype=float)
    return xp.where(xp.isfinite(sums), sums, np.inf)


def _parts(found: Evaluation) -> Any:
    return found.parts


class Energy:
    """``loss / strength - log prior``. A *term* is a vector of weights on the `sites`.

    Attributes
    ----------
    lanes
        The points that it pays to evaluate together.
    cost
        Of one point. See `BoundModel.cost`.
    """

    def __init__(self, model: BoundModel, inputs: Numbers, steering: Steering) -> None:
        self.model, self.layout, self.inputs, self.steering = model, model.layout, inputs, steering
        self.dtype = jnp.result_type(float)
        self.sites = [
            *inputs.objective.losses(self.layout),
            *self.layout.latents,
            *inputs.objective.prior_factors,
        ]
        self.whole = np.ones(len(self.sites), self.dtype)
        self.cost = model.cost
        summed = inputs.objective.integrated_sites(self.layout)
        row_cost = _OF_A_SUM if any(self.layout.observed[name].is_discrete for name in summed) else 1
        self.lanes, self._calls = self._together(self.cost), 0
        self._evaluate, self._expand = evaluate.for_a_loop(), expand.for_a_loop()
        # A Python float and an array of one would each get a program.
        own = jax.tree.map(self._canonical, (inputs.objective, inputs.log_units, inputs.strength))
        leaves, structure = jax.tree.flatten(Numbers(own[0], inputs.data, inputs.params, *own[1:]))
        self._fixed = (
            remembered(("form", model.key, structure), lambda: Form(model, structure, row_cost)),
            tuple(leaves),
        )

    @classmethod
    def of(
        cls,
        model: BoundModel,
        objective: Objective,
        data: Data,
        params: Params,
        log_units: dict[str, Any] | None = None,
        share: Any = 1.0,
    ) -> Self:
        """``share`` is that of all rows which the data hold. Units that are not given are 1."""
        steering, layout = steering_for((objective, data, params, log_units)), model.layout
        uneven, offsets = objective.uneven_sites(model), objective.rules.offsets
        units = {
            name: np.zeros(uneven.get(name, ())) + (log_units or {}).get(name, 0.0) + offsets.get(name, 0.0)
            for name in objective.automatic_sites(layout)
        }
        strength = steering.xp.maximum(objective.divergence.strength(LAST_STEP), 1e-6) * share
        ruled = [] if layout.plates else [layout.observed[name] for name in objective.defended_sites(layout)]
        objective = objective.replace(divergence=KL(), rules=objective.rules.in_full(ruled))
        own = params if model.has_variables else {}
        return cls(model, Numbers(objective, on_device(data), on_device(own), units, strength), steering)

    def changed(self, **inputs: Any) -> Self:
        """With other numbers among the `Numbers`."""
        return type(self)(self.model, self.inputs._replace(**inputs), self.steering)

    def following(self, centre: np.ndarray, points: np.ndarray) -> tuple[Self, float]:
        """With the sites' mean units at the points and the rows' offsets at the centre; and their change."""
        sites, rows = self.at(centre[None], lambda found: (found.site_units, found.log_units))
        means = self.at(points[:256], lambda found: found.site_units)
        later = {
            name: np.nan_to_num(rows[name][0] - sites[name][0] + means[name].mean(), posinf=0.0, neginf=0.0)
            for name in rows
        }
        drift = max(np.mean(np.abs(later[name] - own)) for name, own in self.inputs.log_units.items())
        return self.changed(log_units=later), float(drift)

    def with_rules(self, **rules: dict[str, Any]) -> Self:
        return self.changed(objective=self.objective.with_rules(**rules))

    def with_power(self, sites: list[str], power: Any) -> Self:
        return self.changed(objective=self.objective.with_power(self.layout, sites, power))

    def log_loss(self, weights: dict[str, Any]) -> Self:
        """With the log-loss at every site, and these weights for the rows of some."""
        plain = self.objective.without_rules().replace(default=LogLoss(), by_site={})
        objective = plain.with_rules(blur=self.objective.rules.blur, batch_weights=weights)
        return self.changed(objective=objective, log_units={})

    @property
    def objective(self) -> Objective:
        return self.inputs.objective

    def _together(self, price: float) -> int:
        """Points share a call, and a pass over the data. They do not share their sums and integrals."""
        affordable = max(_NUMBERS_IN_A_CALL, _FEWEST_LANES * self.cost) / price
        return int(np.clip(2 ** round(np.log2(affordable)), 1, _MOST_LANES))

    @cached_property
    def _work(self) -> float:
        (form, leaves), point = self._fixed, np.zeros(self.layout.size, self.dtype)

        def traced() -> Any:
            with exact_products():
                return jax.make_jaxpr(form.at)(leaves, point, self.whole, self._floats(NO_WELL))

        return remembered(("work", form), lambda: work(traced()))

    @cached_property
    def effort(self) -> float:
        """The `cost`, with that of the losses' sums and integrals."""
        is_plain = not self.objective.integrated_sites(self.layout)
        return self.cost if is_plain else max(self.cost, self._work / _WORK_OF_A_ROBUST_ROW)

    @property
    def price(self) -> float:
        """The `effort`, with that of summing out discrete latents, which the model's own trace lacks."""
        return max(self.effort, self._work / WORK_OF_A_ROW) if self.layout.discrete else self.effort

    @cached_property
    def block(self) -> int:
        """The points in one call, which fewer are padded to."""
        is_tall = self.lanes * self.layout.rows > _MOST_ROWS_ON_A_CPU and jax.default_backend() == "cpu"
        return 1 if is_tall else self._together(self.effort)

    @property
    def _vectors(self) -> int:
        return min(self.block, self.layout.size)

    def _canonical(self, leaf: Any) -> Any:
        return self._floats(leaf) if isinstance(leaf, float) or leaf.dtype.kind == "f" else leaf

    def _floats(self, values: Any) -> Any:
        return (jnp if isinstance(values, jax.Array) else np).asarray(values, self.dtype)

    def at(
        self,
        points: Any,
        read: Callable[[Evaluation], Any] = lambda all_: all_,
        term: Any = None,
        well: Any = NO_WELL,
    ) -> Any:
        """The part of each point's `Evaluation` that ``read`` picks."""
        weights, well = self.whole if term is None else self._floats(term), self._floats(well)

        def of_block(block: Any) -> Any:
            self._calls += 1
            # An energy that is used again repays one copy of its numbers to the device.
            if self._calls == 4 and self.steering is ON_HOST:
                form, leaves = self._fixed
                self._fixed = (
                    form,
                    tuple(own if isinstance(own, jax.Array) else jax.device_put(own) for own in leaves),
                )
            return read(self._evaluate(*self._fixed, block, weights, well))

        if len(points) == self.block:
            return self.steering.fetch(of_block(self._floats(points)))
        return self.steering.in_blocks(of_block, self._floats(points), self.block)

    def patience_at(self, point: Any) -> int | None:
        """For `scouted` points about this one. None if the model has no solver, or no limit suits it."""
        limits = _PATIENCES if self.model.has_solver and self.steering is ON_HOST else ()
        return next((own for own in limits if np.isfinite(self.scouted(point[None], own)).all()), None)

    def scouted(self, points: Any, patience: int | None, read: Callable[[Evaluation], Any] = _parts) -> Any:
        """As `at`, for points that may be wild. With a ``patience`` there is no gradient."""
        if patience is None:
            return self.at(points, read)
        form, leaves = self._fixed
        return self.steering.in_blocks(
            lambda block: read(scout(form, patience, leaves, block, self.whole)),
            self._floats(points),
            self.block,
        )

    def values(self, points: Any) -> Any:
        return total(self.at(points, _parts))

    def gradients(self, points: Any, term: Any = None) -> Any:
        return self.at(points, lambda found: found.gradient, term)

    def prepare(self, with_curvature: bool = True) -> None:
        """Compile both programs in the background, side by side."""
        if self.steering is ON_HOST and not recalled(("prepared", self._fixed[0])):
            remembered(("prepared", self._fixed[0]), lambda: True)
            points = np.zeros((self.block, self.layout.size), self.dtype)
            evaluate.prepare(*self._fixed, points, self.whole, self._floats(NO_WELL))
        if with_curvature:
            self._has_curvature  # noqa: B018

    @cached_property
    def _has_curvature(self) -> bool:
        """An ODE's solver has no forward mode. A robust loss's takes longer to compile than it saves."""
        if self.objective.redescends(self.layout) or self.model.has_solver:
            return False
        points = np.zeros((self._vectors, self.layout.size), self.dtype)
        look = expand.prepare if self.steering is ON_HOST else expand

        def try_it() -> bool:
            return not isinstance(
                attempt(lambda: look(*self._fixed, points[0], self.whole, points)), Exception
            )

        return remembered(("has curvature", self._fixed[0]), try_it)

    @property
    def rounding(self) -> float:
        """About the error of a curvature from `expansion`, against that of one coordinate."""
        eps = float(np.finfo(self.dtype).eps)
        return eps * max(self.layout.rows, 0 if self._has_curvature else _DATA_IN_SDS / _DIFFERENCE)

    def expansion(self, point: Any, vectors: Any, term: Any = None, scored: bool = False) -> Expansion:
        """The gradient, and the Hessian times each row of ``vectors``. Those should be about an sd long."""
        point = self._floats(point)
        if not self._has_curvature:
            return self._by_differences(point, vectors, term, scored)
        weights = self.whole if term is None else self._floats(term)
        if self.steering is not ON_HOST:
            return self._expand(*self._fixed, point, weights, self._floats(vectors))
        blocks = np.zeros((-(-len(vectors) // self._vectors), self._vectors, len(point)), self.dtype)
        blocks.reshape(-1, len(point))[: len(vectors)] = vectors
        found = [self._expand(*self._fixed, point, weights, block) for block in blocks]
        products = np.concatenate([each.products for each in found])[: len(vectors)]
        # Second derivatives overflow first, as at a probability that is clamped near 0.
        if not np.isfinite(products).all() and np.isfinite(found[0].gradient).all():
            return self._by_differences(point, vectors, term, scored)
        scores = np.concatenate([each.scores for each in found])[: len(vectors)] if scored else None
        return Expansion(np.asarray(found[0].gradient), products, scores, ON_HOST.fetch(found[0].log_units))

    def newtons(self, point: Any, vectors: Any, caution: Any) -> tuple[Any, Any, dict[str, Any]]:
        """The gradient and the Hessian along the ``vectors``, and the units at the point.

        A loss or a prior with kinks has no curvature between them. With ``caution``, squared scores stand in.
        """
        xp, found = self.steering.xp, self.expansion(point, vectors, scored=True)
        hessian = found.products @ vectors.T
        if xp is jnp or caution > 0:
            priors = self.gradients(point[None], np.isin(self.sites, list(self.layout.latents)))
            scores = xp.hstack([found.scores, vectors * priors])
            hessian = hessian + xp.where(caution > 0, caution * xp.nan_to_num(scores @ scores.T), 0.0)
        return vectors @ found.gradient, hessian, found.log_units

    def _by_differences(self, point: Any, vectors: Any, term: Any, scored: bool) -> Expansion:
        xp = self.steering.xp
        step, count = _DIFFERENCE, len(vectors)
        points = point + xp.concatenate([step * vectors, -step * vectors, 0 * vectors[:1]])

        def read(found: Evaluation) -> Any:
            rows = [own.losses.reshape(len(found.parts), -1) for own in found.rows.values() if scored]
            return found.gradient, xp.hstack([found.parts[:, :0], *rows]), found.log_units

        gradients, losses, units = self.at(points, read, term)
        products, scores = ((own[:count] - own[count:-1]) / (2 * step) for own in (gradients, losses))
        scores = scores / self.inputs.strength
        return Expansion(gradients[-1], products, scores, {k: v[-1] for k, v in units.items()})
