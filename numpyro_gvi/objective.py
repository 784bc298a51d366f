"""The objective: the expected loss plus a divergence from the prior."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array
from numpyro.infer import ELBO

from numpyro_gvi.divergences.divergence import Divergence, Estimate, checked_divergence
from numpyro_gvi.divergences.kl import KL
from numpyro_gvi.divergences.pair.view import Auxiliaries, Inputs, Occasion, Pair
from numpyro_gvi.errors import GVIError
from numpyro_gvi.foundation.compiling import COSTLY_LOSS, remembered
from numpyro_gvi.foundation.keys import checked, fixed_key, stream
from numpyro_gvi.foundation.pytree import Node, count
from numpyro_gvi.foundation.staging import staged
from numpyro_gvi.losses.density_power import DensityPowerLoss
from numpyro_gvi.losses.log import LogLoss
from numpyro_gvi.losses.loss import Loss, RowLosses
from numpyro_gvi.losses.row_rules import RowRules
from numpyro_gvi.tracing.arguments import Data
from numpyro_gvi.tracing.autoguides import laplace_in
from numpyro_gvi.tracing.component_sums import over_components
from numpyro_gvi.tracing.data_checks import check_data
from numpyro_gvi.tracing.layout import Layout
from numpyro_gvi.tracing.model import BoundModel, bind_model
from numpyro_gvi.tracing.model_run import ModelRun
from numpyro_gvi.tracing.observations import Observation
from numpyro_gvi.tracing.program import PARTICLE_AXES, Noise, Params, Particle, Program
from numpyro_gvi.tracing.row_mixtures import MOST_COMPONENTS
from numpyro_gvi.tracing.row_names import row_labels
from numpyro_gvi.tracing.wrappers import innermost

_AXIS = "particles"
_PLAIN = LogLoss()


class Setting(NamedTuple):
    """All that the objective depends on, beside the data and the noise."""

    #: Constrained parameters and mutable state together.
    params: Params
    #: The divergence's own parameters; None while the objective is only being laid out.
    auxiliary: Params | None
    #: For each site with ``weight="auto"``, the log of the unit that divides its loss.
    log_units: dict[str, Array]
    step: Any


class Terms(NamedTuple):
    """The objective's parts, averaged over the particles."""

    losses: dict[str, Array]
    divergences: dict[tuple[str, ...], Array]
    #: The natural units at these draws, which the fit follows.
    log_units: dict[str, Array]
    mutable: Params

    @property
    def value(self) -> Array:
        return sum([*self.losses.values(), *self.divergences.values()], jnp.zeros(()))


class Plan(NamedTuple):
    """What is settled before the first step."""

    estimators: dict[str, str]
    auxiliaries: dict[str, Callable[[Array], Any]]


class Objective(Node):
    """A loss, or one for each site, and a divergence."""

    def __init__(self, loss: Any, divergence: Any) -> None:
        by_site = loss if isinstance(loss, dict) else {}
        self.prior_factors = tuple(name for name, value in by_site.items() if value == "prior")
        self.by_site = {k: _checked_loss(v) for k, v in by_site.items() if k not in self.prior_factors}
        self.default = LogLoss() if isinstance(loss, dict) else _checked_loss(loss)
        self.divergence = checked_divergence(divergence)
        self.rules = RowRules()

    def losses(self, layout: Layout) -> dict[str, Loss]:
        """The loss of each term. A factor has no density, so only a log-loss applies to it."""
        if layout.joins_rows:
            return {", ".join(layout.observed): self.default}
        plain = self.default if isinstance(self.default, LogLoss) else _PLAIN
        return {
            name: self.by_site.get(name, plain if site.is_factor else self.default)
            for name, site in layout.observed.items()
            if name not in self.prior_factors
        }

    def with_losses(self, layout: Layout, changed: dict[str, Loss]) -> Self:
        """The objective with some sites' losses changed; of the same structure where that can be."""
        sharing = [name for name, loss in self.losses(layout).items() if loss is self.default]
        if sharing and all(name in changed and changed[name] is changed[sharing[0]] for name in sharing):
            own = {name: loss for name, loss in changed.items() if name not in sharing}
            return self.replace(default=changed[sharing[0]], by_site=self.by_site | own)
        return self.replace(by_site=self.by_site | changed)

    def with_power(self, layout: Layout, sites: list[str], power: Any) -> Self:
        """These sites' β- or γ-losses at another power. Sites that shared a loss still do."""
        losses: dict[str, Any] = self.losses(layout)
        changed = {id(losses[name]): losses[name].with_power(power) for name in sites}
        return self.with_losses(layout, {name: changed[id(losses[name])] for name in sites})

    def with_rules(self, **rules: dict[str, Any]) -> Self:
        return self.replace(rules=self.rules.replace(**rules))

    def without_rules(self) -> Self:
        """The objective as it applies to other rows than the fit's."""
        return self.replace(rules=RowRules())

    def uneven_sites(self, model: BoundModel) -> dict[str, tuple[int, ...]]:
        """The sites with an automatic weight whose rows differ in their units, and the shapes of those."""
        names = self.automatic_sites(model.layout)

        def offsets(objective: Objective, data: Data, key: Array) -> dict[str, Any]:
            rows = objective.rows(model.layout, model.run(data, {}, key), {}, key)
            return {name: rows[name][1].log_offsets for name in names}

        def find() -> dict[str, tuple[int, ...]]:
            found = jax.eval_shape(offsets, self.without_rules(), model.data_shapes, fixed_key())
            return {name: own.shape for name, own in found.items() if own is not None}

        kinds = tuple(type(loss) for loss in self.losses(model.layout).values())
        return remembered(("uneven", model.key, tuple(names), kinds), find) if names else {}

    def automatic_sites(self, layout: Layout) -> list[str]:
        return [name for name, loss in self.losses(layout).items() if loss.weighting != "fixed"]

    def defended_sites(self, layout: Layout) -> list[str]:
        """The sites whose rows a fit may give rules. With a weight of the user's, a loss stays as it is."""
        losses = self.losses(layout)
        return [name for name in self.automatic_sites(layout) if isinstance(losses[name], DensityPowerLoss)]

    def integrated_sites(self, layout: Layout) -> tuple[str, ...]:
        """The sites whose loss also looks at values that were not observed."""
        return tuple(name for name, loss in self.losses(layout).items() if not isinstance(loss, LogLoss))

    def loss_cost(self, layout: Layout) -> int:
        """About how many passes under the log-loss one under this loss costs, at worst."""
        return COSTLY_LOSS if self.integrated_sites(layout) else 1

    def redescends(self, layout: Layout) -> bool:
        return any(loss.redescends for loss in self.losses(layout).values())

    @property
    def couples_rows(self) -> bool:
        parts: list[Any] = [self.default, *self.by_site.values(), *self.divergence.terms()]
        return any(part.couples_rows for part in parts)

    @property
    def loss_text(self) -> str:
        by_site = self.by_site | dict.fromkeys(self.prior_factors, "prior")
        return repr(by_site or self.default)

    def rows(
        self, layout: Layout, run: ModelRun, log_units: dict[str, Array], rng_key: Array
    ) -> dict[str, tuple[Observation, RowLosses]]:
        """Each term's rows at one run of the model."""
        observations, found = run.observations, {}
        for index, (name, loss) in enumerate(self.losses(layout).items()):
            key = stream(rng_key, 10 + index)
            found[name] = self.rules.evaluate(name, loss, observations[name], key, log_units.get(name, 0.0))
        return found

    def pair(
        self,
        program: Program,
        data: Data,
        setting: Setting,
        noise: Noise,
        run: Particle,
        key: Array,
        **options: Any,
    ) -> Pair:
        """The guide and the prior over all latents, at one particle."""
        selection = program, tuple(program.layout.latents), (), self.prior_factors, program.pieces.factors
        occasion = Occasion(Auxiliaries(setting.auxiliary), setting.step, **options)
        return Pair(*selection, Inputs(data, setting.params, noise), run, key, occasion)

    def terms(
        self,
        program: Program,
        data: Data,
        setting: Setting,
        noise: Noise,
        key: Array,
        *,
        precise: bool = False,
        over_particles: Callable[..., Any] | None = None,
        observe: Callable[[Pair, Estimate], None] | None = None,
    ) -> Terms:
        """Evaluate the objective. ``key`` is for the draws that the particles share."""
        units = dict(setting.log_units)
        if following := [
            k for k in units and self.uneven_sites(program.model) if k not in self.rules.offsets
        ]:
            centre = self._at_centre(program, data, setting.params, noise.rows)
            units |= {k: units[k] + centre[k].row_units - centre[k].log_unit for k in following if k in units}

        # KL never averages over the particles, and under a named axis JAX traces its own functions again.
        axis = _AXIS if over_particles is None and type(self.divergence) is not KL else None

        def at_particle(noise: Noise) -> Terms:
            run = program.run(data, setting.params, noise)
            rows = self.rows(program.layout, run.model, units, noise.key)
            pair = self.pair(program, data, setting, noise, run, key, precise=precise, axis=axis)
            estimate = self.divergence.named_estimate(pair)
            if observe is not None:
                observe(pair, estimate)
            return Terms(
                {name: observation.total(losses.values) for name, (observation, losses) in rows.items()},
                estimate.shares,
                {name: rows[name][1].log_unit for name in setting.log_units},
                run.mutable,
            )

        summed = over_components(at_particle, program, data, setting.params)
        if over_particles is None:
            each = jax.vmap(staged(summed), (PARTICLE_AXES,), axis_name=axis)(noise)
        else:
            each = over_particles(
                lambda own: summed(Noise(own[0], own[1], noise.rows)), (noise.normal, noise.key)
            )
        first = jax.tree.map(lambda leaf: leaf[0], each.mutable)
        return jax.tree.map(jnp.mean, each._replace(mutable={}))._replace(mutable=first)

    def centre_units(
        self, program: Program, data: Data, params: Params, rows: Any = None
    ) -> dict[str, Array]:
        """The natural units at the centre of the guide."""
        names = self.automatic_sites(program.layout)
        centre = self._at_centre(program, data, params, rows) if names else {}
        return {name: centre[name].log_unit for name in names}

    def _at_centre(self, program: Program, data: Data, params: Params, rows: Any) -> dict[str, RowLosses]:
        noise = program.centre(rows)
        run = program.run(data, jax.lax.stop_gradient(params), noise).model
        return {name: losses for name, (_, losses) in self.rows(program.layout, run, {}, noise.key).items()}

    def plan(self, program: Program) -> Plan:
        """Choose the estimators, or refuse the model and the guide."""
        leaves, structure = jax.tree.flatten(self)
        key = "plan", program, structure, tuple(map(jnp.shape, leaves))
        return remembered(key, lambda: self._plan(program))

    def _plan(self, program: Program) -> Plan:
        layout = program.layout
        self.check_sites(layout)
        if program.pieces.refusal:
            raise GVIError(program.pieces.refusal)
        plan = Plan({}, {})

        def observe(pair: Pair, estimate: Estimate) -> None:
            plan.estimators.update(estimate.routes)
            plan.auxiliaries.update(pair.occasion.auxiliaries.initialisers)

        def lay_out(objective: Objective, data: Data, params: Params, key: Array) -> None:
            noise = program.noise(key, 1)
            plan.estimators.update(
                objective._routes(program.run(data, params, program.centre(noise.rows)).model, layout)
            )
            objective.terms(program, data, Setting(params, None, {}, 0), noise, key, observe=observe)

        shapes = program.param_shapes | program.mutable_shapes
        self._traced_by(lay_out, program.model.data_shapes, shapes, fixed_key())
        return plan

    def check_losses(self, model: BoundModel) -> None:
        """The part of `plan` that needs no guide."""

        def lay_out(objective: Objective, data: Data) -> None:
            objective._routes(model.run(data, {}, fixed_key()), model.layout)

        leaves, structure = jax.tree.flatten(self)
        key = "losses", model.key, structure, tuple(map(jnp.shape, leaves))
        remembered(key, lambda: self._traced_by(lay_out, model.data_shapes))

    def _routes(self, run: ModelRun, layout: Layout) -> dict[str, str]:
        found, observations = {}, run.observations
        for name, loss in self.losses(layout).items():
            _check_density(loss, observations[name])
            if not layout.joins_rows:
                loss.row_weights(observations[name])
            routes = ["discrete latents summed out"] * (layout.joins_rows or name in layout.mixtures)
            routes += [] if layout.joins_rows else [loss.estimator(observations[name])]
            found[name] = f"{type(loss).__name__}: {', '.join(routes)}"
        return found

    def _traced_by(self, lay_out: Callable[..., None], *inputs: Any) -> None:
        try:
            jax.eval_shape(lay_out, self, *inputs)
        except GVIError as error:
            refusal = error
        else:
            return
        # Closed over, the objective's numbers appear in the message.
        jax.eval_shape(partial(lay_out, self), *inputs)
        raise refusal

    def check_sites(self, layout: Layout) -> None:
        if not layout.observed:
            raise GVIError(
                f"The model has no observed site; its latent ones are {[*layout.latents, *layout.discrete]}. "
                "Pass the data, and check that no obs= argument is None. If the priors alone are the target, "
                'add numpyro.factor("target", 0.0) to the model.'
            )
        empty = [name for name, site in layout.observed.items() if not site.is_factor and 0 in site.shape]
        if empty and all(site.is_factor or 0 in site.shape for site in layout.observed.values()):
            raise GVIError(
                f"Site {empty[0]!r} has no rows. The data are empty, or too short for the model, as when it "
                "needs some rows for its lags."
            )
        for name in (*self.by_site, *self.prior_factors):
            if name not in layout.observed:
                raise GVIError(
                    f"The loss names {name!r}, but the observed sites are {list(layout.observed)}. If it is "
                    "one of the model's sites, its obs= argument is None."
                )
            plain = name in self.prior_factors or isinstance(self.by_site[name], LogLoss)
            if layout.observed[name].is_factor and not plain:
                raise GVIError(
                    f'Site {name!r} is a factor, with no density of data: give it LogLoss or "prior".'
                )
        if not isinstance(self.default, LogLoss) and all(site.is_factor for site in layout.observed.values()):
            raise GVIError(
                f"{self.default!r} needs an observed distribution, but {list(layout.observed)} are factors. "
                "Write the likelihood as numpyro.sample(..., obs=...)."
            )
        if layout.discrete:
            self._check_discrete(layout)

    def _check_discrete(self, layout: Layout) -> None:
        is_plain = type(self.default) is LogLoss and not jnp.ndim(self.default.weight)
        if layout.joins_rows and (self.by_site or self.prior_factors or not is_plain):
            raise GVIError(
                f"The discrete latent sites {list(layout.discrete)} can be summed out only under one "
                "LogLoss, as their sum leaves no density for a single row. Leave the loss out for ordinary "
                "inference. Another loss needs each in the plates of the one site that depends on it, with "
                f"up to {MOST_COMPONENTS} values for a row. If one is data, pass it; if it labels "
                "independent rows, write the likelihood as a MixtureSameFamily."
            )
        for name, latent in layout.latents.items():
            if latent.parents & set(layout.discrete):
                raise GVIError(
                    f"The prior of {name!r} depends on the discrete "
                    f"{sorted(latent.parents & set(layout.discrete))}. Write it as a MixtureSameFamily."
                )


def _by_pmap(fn: Callable[..., Any], inputs: Any) -> Any:
    return jax.pmap(fn)(inputs)


def _check_density(loss: Loss, observation: Observation) -> None:
    if not loss.needs_density:
        return
    needs = f"{type(loss).__name__} needs a normalised density, but the likelihood of {observation.name!r}"
    if not getattr(innermost(observation.distribution), "is_normalized", True):
        raise GVIError(f"{needs} has no normaliser. Use KSDLoss or HyvarinenLoss.")
    try:
        observation.log_prob()
    except NotImplementedError:
        raise GVIError(f"{needs} can only be sampled. Use MMDLoss, CRPSLoss or ABCLoss.") from None


def _checked_loss(loss: Any) -> Loss:
    if isinstance(loss, type) and issubclass(loss, Loss):
        raise GVIError(f"Pass an instance, {loss.__name__}(...), and not the class.")
    if not isinstance(loss, Loss):
        raise GVIError(
            "A loss is an object such as LogLoss() or BetaLoss(0.5), or a dict of them by site, not "
            f"{loss!r}. Wrap a function in GibbsLoss."
        )
    return loss


class GeneralizedELBO(ELBO):
    """The objective ``E_q[loss] + divergence``, as a loss for stock ``SVI``.

    Stock SVI keeps no state for a loss. So ``weight="auto"`` follows the guide's centre throughout, there
    is no robust start, and schedules and learned estimators are refused. `GVI` has all of these.

    Parameters
    ----------
    loss
        A `Loss`, or a dict of them by site. The default is `LogLoss`.
    divergence
        The default is `KL`.
    num_particles, vectorize_particles
        As in ``Trace_ELBO``.

    Examples
    --------
    >>> from numpyro_gvi import BetaLoss, Renyi
    >>> GeneralizedELBO(BetaLoss(0.5), Renyi(0.5))
    GeneralizedELBO(BetaLoss(beta=0.5, weight='auto'), Renyi(alpha=0.5))
    """

    can_infer_discrete = True

    def __init__(
        self,
        loss: Loss | dict[str, Any] | None = None,
        divergence: Divergence | None = None,
        num_particles: int = 1,
        vectorize_particles: Any = True,
    ) -> None:
        super().__init__(count(num_particles, "num_particles"), vectorize_particles)
        self.objective = Objective(
            LogLoss() if loss is None else loss, KL() if divergence is None else divergence
        )

    @property
    def over_particles(self) -> Callable[..., Any] | None:
        how = self.vectorize_particles
        # NumPyro's documentation offers jax.pmap, though it calls ``how(fn, keys)``.
        if how is jax.pmap or how is jax.vmap:
            return _by_pmap if how is jax.pmap else None
        return None if how is True else self.vectorize_particles_fn

    def loss_with_mutable_state(
        self, rng_key: Array, param_map: Params, model: Any, guide: Any, *args: Any, **kwargs: Any
    ) -> dict[str, Any]:
        rng_key, (bound, data) = checked(rng_key), bind_model(model, args, kwargs)
        program, objective = Program(bound, guide, data), self.objective
        plan = objective.plan(program)
        if laplace_in(guide) is not None:
            raise GVIError(
                "Under SVI, AutoLaplaceApproximation takes the Hessian of Trace_ELBO whatever the loss. Use "
                "GVI in place of SVI."
            )
        if plan.auxiliaries:
            raise GVIError(
                f"{objective.divergence!r} must learn {list(plan.auxiliaries)} for this model and guide, and "
                "stock SVI has no place for those parameters. Use GVI in place of SVI."
            )
        check_data(program.model, data, row_labels(args, kwargs), objective.integrated_sites(program.layout))
        noise = program.noise(rng_key, self.num_particles, simple=objective.couples_rows)
        setting = Setting(param_map, {}, objective.centre_units(program, data, param_map, noise.rows), None)
        terms = objective.terms(
            program, data, setting, noise, stream(rng_key, 99), over_particles=self.over_particles
        )
        return {"loss": terms.value, "mutable_state": terms.mutable or None}

    def __repr__(self) -> str:
        return f"GeneralizedELBO({self.objective.loss_text}, {self.objective.divergence!r})"
