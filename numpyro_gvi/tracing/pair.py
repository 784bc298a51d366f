"""The guide and the prior over some latents, as a divergence sees them."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro.distributions.transforms import biject_to

from numpyro_gvi.errors import GVIError
from numpyro_gvi.gaussians import DENSE_LIMIT, Diagonal, Gaussian, independent, standard_log_prob
from numpyro_gvi.keys import stream, streams
from numpyro_gvi.tracing.arguments import Data
from numpyro_gvi.tracing.gaussian_forms import gaussian_form, same_map
from numpyro_gvi.tracing.layout import Layout
from numpyro_gvi.tracing.mixture import selector_of
from numpyro_gvi.tracing.model_run import ModelRun, to_support
from numpyro_gvi.tracing.pieces import Piece
from numpyro_gvi.tracing.program import Noise, Params, Program, Run
from numpyro_gvi.tracing.wrappers import element_mask, innermost, over_event, split_mask, typical_value


@dataclass
class Auxiliaries:
    """Parameters that a divergence learns beside the guide's, and how to start each."""

    #: None while the objective is only being laid out.
    values: Params | None
    initialisers: dict[str, Callable[[Array], Any]] = field(default_factory=dict)


@dataclass(frozen=True)
class Pair:
    """The guide q and the prior over the latents in `names`.

    A *point* is a vector of `size` numbers: the latents' unconstrained values, flat and in the model's
    order. Densities are those of points, with the Jacobians included. All of it can be differentiated
    with respect to the guide's parameters. Latents in `given` are held at one particle's values.
    """

    program: Program
    data: Data
    params: Params
    #: The particle's noise, and the guide and the model at its draw.
    noise: Noise
    run: Run
    #: A key that all particles share, so that work which does not depend on the particle is done once.
    key: Array
    names: tuple[str, ...]
    auxiliaries: Auxiliaries
    given: tuple[str, ...] = ()
    #: The optimiser's step, for schedules; None under stock SVI.
    step: Any = None
    #: Whether the value will be reported, and so deserves more draws than a step does.
    precise: bool = False
    #: The model's factors that the user assigned to the prior, and the guide's own factors.
    prior_factors: tuple[str, ...] = ()
    guide_factors: tuple[str, ...] = ()
    #: The name of the particles' axis, if they run side by side.
    axis: str | None = None
    scope: str = ""
    #: Whether a point is one row of local latents, so that their scale does not apply.
    averages_rows: ClassVar[bool] = False

    @property
    def layout(self) -> Layout:
        return self.program.layout

    @property
    def size(self) -> int:
        return sum(self.layout.latents[name].size for name in self.names)

    @property
    def point(self) -> Array:
        """This particle's draw."""
        return self._point_of(self.run.model)

    def _point_of(self, model: ModelRun) -> Array:
        return self.layout.pack({name: model.unconstrained(name) for name in self.names}, self.names)

    def refusal(self, cause: str) -> GVIError:
        return GVIError(f"at {', '.join(map(repr, self.names))}: {cause}")

    def average(self, value: Array) -> Array:
        """The mean over the step's particles."""
        self.refuse_mixture()
        return value if self.axis is None else jax.lax.pmean(value, self.axis)

    def refuse_mixture(self) -> None:
        """A plain mean over draws is right as a value, but has no gradient in a mixture's weights."""
        if not self.precise and any(piece.components for piece in self.pieces):
            raise self.refusal(
                "its estimate has no gradient in the weights of AutoMixture. Use KL or Renyi(0.5), "
                "or a guide that is no mixture."
            )

    def draws(self, in_a_step: int, at_most: int = 4096) -> int:
        """How many draws to spend. A conditional law spends them again at each particle."""
        at_most = min(at_most, 512) if self._is_conditional else at_most
        return max(in_a_step, min(at_most, 2_000_000 // max(self.size, 1))) if self.precise else in_a_step

    def auxiliary(self, name: str, initialise: Callable[[Array], Any]) -> Any:
        """A pytree that the optimiser trains to lower the objective. ``initialise`` takes a key."""
        label = f"{self.scope}{name}({', '.join(self.names)})"
        self.auxiliaries.initialisers[label] = initialise
        values = self.auxiliaries.values
        return initialise(self.key) if values is None else values[label]

    def scoped(self, index: int) -> Self:
        """The same pair, with randomness and auxiliary parameters of its own."""
        return replace(self, key=stream(self.key, index), scope=f"{self.scope}{index}.")

    def only(self, names: Iterable[str], given: Iterable[str] = ()) -> Self:
        """The pair over fewer latents, conditional on ``given`` as well."""
        wanted, known = set(names), {*self.given, *given}
        ordered = tuple(name for name in self.names if name in wanted)
        return replace(
            self,
            names=ordered,
            given=tuple(name for name in self.layout.latents if name in known),
            key=stream(self.key, list(self.layout.latents).index(ordered[0]) + 100 if ordered else 0),
            prior_factors=(),
            guide_factors=(),
        )

    def moved_to(self, other: "Pair") -> Self:
        """The same latents at another pair's particle."""
        return replace(self, noise=other.noise, run=other.run)

    def with_model_at(self, point: Array) -> Self:
        """The pair with only its model moved, for questions about the prior that any guide allows."""
        return replace(self, run=Run(self.run.guide, self.model_at(point)))

    def with_frozen_auxiliaries(self) -> Self:
        values = jax.lax.stop_gradient(self.auxiliaries.values)
        return replace(self, auxiliaries=replace(self.auxiliaries, values=values))

    def with_frozen_guide(self) -> Self:
        params = jax.lax.stop_gradient(self.params)
        return replace(self, params=params, run=self.program.run(self.data, params, self.noise))

    # Structure

    @property
    def pieces(self) -> list[Piece]:
        return [piece for piece in self.program.pieces.pieces if set(piece.latents) & set(self.names)]

    def parts(self) -> list[Self]:
        """The pair cut along the guide's pieces."""
        return [self.only(piece.latents) for piece in self.pieces]

    def prior_parents(self, name: str) -> frozenset[str]:
        return self.layout.latents[name].parents & set(self.names)

    @property
    def _is_conditional(self) -> bool:
        """Whether the guide or the prior here depends on the particle's other latents."""
        inputs = [self.layout.latents[name].parents for name in self.names]
        inputs += [piece.parents | set(() if piece.diagonal else piece.latents) for piece in self.pieces]
        return not set().union(*inputs) <= set(self.names)

    def guide_ancestors(self, name: str) -> set[str]:
        found: set[str] = set()
        waiting = [name]
        while waiting:
            parents = self.program.pieces.piece_of(waiting.pop()).parents - found
            found |= parents
            waiting += parents
        return found

    def can_condition(self, name: str) -> bool:
        """Whether the guide's law of a site stays as it is written once its prior's parents are known."""
        parents = self.layout.latents[name].parents - {name}
        return not any(name in self.guide_ancestors(parent) for parent in parents)

    def components(self) -> list[Self]:
        """The pair cut into groups that are independent under both the guide and the prior."""
        groups: list[set[str]] = []
        for name in self.names:
            piece = self.program.pieces.piece_of(name)
            tied = {
                name,
                *self.prior_parents(name),
                *piece.parents,
                *(() if piece.diagonal else piece.latents),
            }
            tied &= set(self.names)
            joined = tied.union(*(group for group in groups if group & tied))
            groups = [*(group for group in groups if not group & tied), joined]
        return [self.only(group) for group in groups]

    # Gaussian forms

    def q_gaussian(self) -> Gaussian | None:
        """The guide, if it is Gaussian."""
        pieces, inside = self.pieces, set(self.names)
        if not all(piece.gaussian and not piece.parents & inside for piece in pieces):
            return None
        if not all(piece.diagonal for piece in pieces):
            whole = len(pieces) == 1 and pieces[0].latents == self.names
            spanned = sum(self.layout.latents[name].size for piece in pieces for name in piece.latents)
            if not whole and spanned > DENSE_LIMIT:
                return None
        parts, order = [], []
        for piece in pieces:
            wanted = [name for name in piece.latents if name in inside]
            given = [name for name in piece.latents if name in self.given]
            own, known = (self.layout.indices(names, piece.latents) for names in (wanted, given))
            values = self.layout.pack({name: self.run.model.unconstrained(name) for name in given}, given)
            parts.append(self.run.guide.gaussian(piece).conditional(own, known, values))
            order += wanted
        return independent(parts).conditional(self.layout.indices(self.names, order), _NONE, jnp.zeros(0))

    def prior_gaussian(self, *, stepwise: bool = False) -> Gaussian | None:
        """The prior, if it is Gaussian. ``stepwise`` gives each value's law at its parents' draws."""
        parts = []
        for name in self.names:
            site = self.run.model.sites[name]
            form = gaussian_form(site["fn"], jnp.shape(site["value"]))
            if form is None or not same_map(form.transforms, [to_support(site)]):
                return None
            if self.prior_parents(name) and not stepwise:
                return None
            prior, mask = form.gaussian, element_mask(site["fn"])
            if mask is not True:
                if not (self.run.model.is_imputed(name) and isinstance(prior, Diagonal)):
                    return None
                used = self._used(self.run.model, name).ravel()
                prior = Diagonal(jnp.where(used, prior.loc, 0.0), jnp.where(used, prior.scale, 1.0))
            parts.append(prior)
        if self.size > DENSE_LIMIT and not all(isinstance(part, Diagonal) for part in parts):
            return None
        return independent(parts)

    def gaussians(self) -> tuple[Gaussian, Gaussian] | None:
        """The guide and the prior, if both are Gaussian."""
        q, prior = self.q_gaussian(), self.prior_gaussian()
        return None if q is None or prior is None else (q, prior)

    def _used(self, model: ModelRun, name: str) -> Array:
        """Which unconstrained elements of an ``obs_mask`` latent stand for missing data."""
        fn, shape = model.sites[name]["fn"], self.layout.latents[name].unconstrained_shape
        return jnp.broadcast_to(over_event(split_mask(fn)[1], len(shape) - len(fn.batch_shape)), shape)

    # Densities

    def model_at(self, point: Array | None, key: Array | None = None) -> ModelRun:
        """The model with these latents at ``point``, or drawn from the prior if that is None."""
        base = self.run.model
        outside = [name for name in self.layout.latents if name not in self.names]
        unconstrained = {name: base.given[name] for name in outside if name in base.given}
        values = {name: base.sites[name]["value"] for name in outside if name not in base.given}
        if point is not None:
            unconstrained |= self.layout.unpack(point, self.names)
        return self.program.model.run(
            self.data,
            self.params,
            self.key if key is None else key,
            values,
            unconstrained=unconstrained,
            rows=self.program.rows_of(self.run.guide, self.noise),
            others=None,
            sum_discrete=False,
        )

    def _held_sources(self) -> Params:
        pieces = (piece for piece in self.program.pieces.pieces if piece not in self.pieces)
        return {name: self.run.guide.sites[name]["value"] for piece in pieces for name in piece.sources}

    def at(self, point: Array) -> Self:
        """The pair whose particle is at ``point``."""
        model, fixed = self.model_at(point), self._held_sources()
        for piece in self.pieces:
            source = piece.sources[0]
            if not piece.invertible:
                raise self.refusal(
                    "it needs the guide's density at given points, and this guide has it only at its own "
                    "draws. Use AutoIAFNormal or a Gaussian guide."
                )
            if piece.kind == "direct":
                fixed[source] = model.sites[source]["value"]
            else:
                packed = self.layout.pack({k: model.unconstrained(k) for k in piece.latents}, piece.latents)
                fixed[source] = packed.reshape(jnp.shape(self.run.guide.sites[source]["value"]))
        return replace(
            self, run=Run(self.program.run_guide(self.data, self.params, self.noise, fixed), model)
        )

    def log_q(self, point: Array | None = None) -> Array:
        """The guide's log-density at one point, or at this particle's draw."""
        gaussian = self.q_gaussian()
        if gaussian is not None:
            return gaussian.log_prob(self.point if point is None else point)
        if point is not None:
            return self.at(point).log_q()
        if len(self.pieces) > 1:
            return sum((part.log_q() for part in self.parts()), jnp.zeros(()))
        self.require_whole_pieces()
        jacobian = sum(self.run.model.log_jacobian(name).sum() for name in self.names)
        return self.run.guide.log_density(self.pieces[0].sites, scaled=False) + jacobian

    def log_prior(self, point: Array | None = None) -> Array:
        """The prior's log-density at one point, or at this particle's draw."""
        gaussian = self.prior_gaussian()
        if gaussian is not None:
            return gaussian.log_prob(self.point if point is None else point)
        model = self.run.model if point is None else self.model_at(point)
        return sum((model.log_prior_unconstrained(name).sum() for name in self.names), jnp.zeros(()))

    def require_whole_pieces(self) -> None:
        for piece in self.pieces:
            if not piece.diagonal and not set(piece.latents) <= set(self.names):
                raise self.refusal(
                    f"the guide draws {list(piece.latents)} together and has no law for a part of them. "
                    "Use one divergence for all, or an AutoGuideList with a guide for each site."
                )

    def constrain(self, point: Array) -> Array:
        """The latents' values on their supports, flat."""
        model = self.model_at(point)
        return jnp.concatenate([jnp.ravel(model.sites[name]["value"]) for name in self.names])

    # One coordinate at a time

    @property
    def factorised(self) -> bool:
        """Whether all coordinates are independent under both the guide and the prior."""
        return all(self.prior_is_elementwise(name) and self._q_is_elementwise(name) for name in self.names)

    def prior_is_elementwise(self, name: str) -> bool:
        site = self.run.model.sites[name]
        single = self.layout.latents[name].size == 1
        return not self.prior_parents(name) and (single or not innermost(site["fn"]).event_dim)

    def _q_is_elementwise(self, name: str) -> bool:
        piece = self.program.pieces.piece_of(name)
        if piece.parents & set(self.names):
            return False
        if piece.gaussian:
            return piece.diagonal or isinstance(self.q_gaussian(), Diagonal)
        if piece.kind != "direct" or not piece.invertible:
            return False
        q, site = innermost(self.run.guide.sites[name]["fn"]), self.run.model.sites[name]
        return not q.event_dim and same_map([biject_to(q.support)], [to_support(site)])

    def coordinate_log_prior(self, point: Array, *, constrained: bool = False) -> Array:
        """Each coordinate's log-prior, where the prior is elementwise; or the density of its image."""
        model, found = self.model_at(point), []
        for name, own in self.layout.unpack(point, self.names).items():
            fn, value = model.sites[name]["fn"], model.sites[name]["value"]
            if constrained:
                found.append(jnp.ravel(innermost(fn).log_prob(value)))
                continue
            log_prior = _by_coordinate(self.only([name]).prior_gaussian(), fn, own, value)
            if model.is_imputed(name):
                log_prior = jnp.where(
                    self._used(model, name).ravel(), log_prior, standard_log_prob(own.ravel())
                )
            found.append(log_prior)
        return jnp.concatenate(found)

    def coordinate_log_q(self, point: Array) -> Array:
        """Each coordinate's log-density under a `factorised` guide."""
        found = []
        for name, own in self.layout.unpack(point, self.names).items():
            gaussian, fn = self.only([name]).q_gaussian(), self.run.guide.sites[name]["fn"]
            value = None if isinstance(gaussian, Diagonal) else to_support(self.run.model.sites[name])(own)
            found.append(_by_coordinate(gaussian, fn, own, value))
        return jnp.concatenate(found)

    def prior_centre(self) -> Array:
        """A point in the prior's bulk, where it has its kink if it has one."""
        sites = [self.run.model.sites[name] for name in self.names]
        centres = [jnp.broadcast_to(typical_value(site["fn"]), jnp.shape(site["value"])) for site in sites]
        points = [to_support(site).inv(centre).ravel() for site, centre in zip(sites, centres, strict=True)]
        return jax.lax.stop_gradient(jnp.concatenate(points))

    # Draws

    def noise_indices(self) -> np.ndarray:
        """The entries of a particle's Normal noise that drive these latents."""
        self.require_whole_pieces()
        found, slices = [_NONE], self.program.pieces.noise
        for piece in self.pieces:
            sources = (*piece.sources, *map(selector_of, piece.sources))
            for part in (slices[source] for source in sources if source in slices):
                own = [name for name in piece.latents if name in self.names]
                whole = np.arange(part.stop - part.start)
                found.append(
                    part.start + (self.layout.indices(own, piece.latents) if piece.diagonal else whole)
                )
        return np.concatenate(found)

    def redrawn(self, normal: Array, key: Array, tilts: dict[str, Any] | None = None) -> Self:
        """The pair whose particle drew these latents anew, from ``normal`` at `noise_indices`."""
        rows = self.program.rows_of(self.run.guide, self.noise)
        # Without the particle's own noise, all the particles share these draws and their cost.
        others = self.noise.normal if self._is_conditional else jnp.zeros(self.noise.normal.shape)
        noise = Noise(others.at[self.noise_indices()].set(normal), key, rows)
        run = self.program.run(
            self.data, self.params, noise, fixed=self._held_sources(), tilts=tilts, sum_discrete=False
        )
        return replace(self, noise=noise, run=run)

    def over_q(self, fn: Callable[[Self], Any], count: int) -> Any:
        """``fn`` of the pair at each of ``count`` new draws from the guide."""
        self.refuse_mixture()
        key, gaussian = stream(self.key, 1), self.q_gaussian()
        if gaussian is not None:
            return jax.vmap(lambda point: fn(self.at(point)))(self.sample_q(count))
        normal = jax.random.normal(stream(key, count), (count, len(self.noise_indices())))
        return jax.vmap(lambda normal, key: fn(self.redrawn(normal, key)))(normal, streams(key, count))

    def sample_q(self, count: int) -> Array:
        """Reparameterised draws from the guide, of shape ``(count, size)``."""
        gaussian = self.q_gaussian()
        if gaussian is None:
            return self.over_q(lambda pair: pair.point, count)
        return jax.vmap(gaussian.push)(jax.random.normal(stream(self.key, 1), (count, gaussian.noise_size)))

    def sample_prior(self, count: int) -> Array:
        """Draws from the prior, of shape ``(count, size)``."""
        key, gaussian = stream(self.key, 2), self.prior_gaussian()
        if gaussian is not None:
            return jax.vmap(gaussian.push)(jax.random.normal(key, (count, gaussian.noise_size)))
        for name in self.names:
            conditional = self.layout.latents[name].parents - set(self.names)
            if conditional and not self.precise and not self.run.model.sites[name]["fn"].has_rsample:
                raise self.refusal("the prior's draws have no gradient in its parents. Use KL there.")

        def draw(key: Array) -> Array:
            model = self.model_at(None, key)
            values = {name: model.unconstrained(name) for name in self.names}
            for index, name in enumerate(filter(model.is_imputed, self.names)):
                padding = jax.random.normal(stream(key, index), values[name].shape)
                values[name] = jnp.where(self._used(model, name), values[name], padding)
            return self.layout.pack(values, self.names)

        return jax.vmap(draw)(streams(key, count))


_NONE = np.zeros(0, int)


def _by_coordinate(gaussian: Gaussian | None, fn: Any, point: Array, value: Any) -> Array:
    if isinstance(gaussian, Diagonal):
        return standard_log_prob((point.ravel() - gaussian.loc) / gaussian.scale) - gaussian.log_scales
    bare = innermost(fn)
    return jnp.ravel(bare.log_prob(value) + biject_to(bare.support).log_abs_det_jacobian(point, value))
