"""The guide and the prior over some latents, as a divergence sees them."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array

from numpyro_gvi.divergences.pair.laws import guide_as_gaussian, missing_elements, prior_as_gaussian
from numpyro_gvi.divergences.pair.selection import Selection
from numpyro_gvi.foundation.gaussians import Gaussian
from numpyro_gvi.foundation.keys import stream, streams
from numpyro_gvi.tracing.arguments import Data
from numpyro_gvi.tracing.model_run import ModelRun
from numpyro_gvi.tracing.program import Noise, Params, Particle


@dataclass
class Auxiliaries:
    """Parameters that a divergence learns beside the guide's, and how to start each."""

    #: None while the objective is only being laid out.
    values: Params | None
    initialisers: dict[str, Callable[[Array], Any]] = field(default_factory=dict)


class Occasion(NamedTuple):
    """When and why the divergence is evaluated."""

    auxiliaries: Auxiliaries
    #: The optimiser's step, for schedules; None under stock SVI.
    step: Any
    #: Whether the value will be reported, and so deserves more draws than a step does.
    precise: bool = False
    #: The name of the particles' axis, if they run side by side.
    axis: str | None = None
    scope: str = ""


class Inputs(NamedTuple):
    """What the guide and the model ran on."""

    data: Data
    params: Params
    noise: Noise


@dataclass(frozen=True)
class Pair(Selection):
    """The guide q and the prior over some latents, as a `Divergence` receives them.

    A *point* is a vector of `size` numbers: the latents' unconstrained values, flat and in the model's
    order. Densities are those of points, with the Jacobians included. All of it can be differentiated
    with respect to the guide's parameters.

    Examples
    --------
    >>> from numpyro_gvi import Divergence
    >>> class SampledKL(Divergence):
    ...     def between(self, pair):
    ...         return pair.log_q(pair.point) - pair.log_prior(pair.point)
    """

    inputs: Inputs
    #: The guide and the model at one draw, which also holds the latents in `given`.
    run: Particle
    #: A key that all particles share, so that work which does not depend on the particle is done once.
    key: Array
    occasion: Occasion
    #: Whether a point is one row of local latents, so that their scale does not apply.
    averages_rows: ClassVar[bool] = False

    @property
    def point(self) -> Array:
        """This particle's draw."""
        return self.layout.point_of(self.run.model, self.names)

    def average(self, value: Array) -> Array:
        """The mean over the step's particles."""
        self.refuse_mixture()
        return value if self.occasion.axis is None else jax.lax.pmean(value, self.occasion.axis)

    def refuse_mixture(self) -> None:
        """A plain mean over draws is right as a value, but has no gradient in a mixture's weights."""
        if not self.occasion.precise and any(piece.components for piece in self.pieces):
            raise self.refusal(
                "its estimate has no gradient in the weights of AutoMixture. Use KL or Renyi(0.5), "
                "or a guide that is no mixture."
            )

    def draws(self, in_a_step: int, at_most: int = 4096) -> int:
        """How many draws to spend. A conditional law spends them again at each particle."""
        at_most = min(at_most, 512) if self.is_conditional else at_most
        return (
            max(in_a_step, min(at_most, 2_000_000 // max(self.size, 1)))
            if self.occasion.precise
            else in_a_step
        )

    def auxiliary(self, name: str, initialise: Callable[[Array], Any]) -> Any:
        """A pytree that the optimiser trains to lower the objective. ``initialise`` takes a key."""
        label = f"{self.occasion.scope}{name}({', '.join(self.names)})"
        self.occasion.auxiliaries.initialisers[label] = initialise
        values = self.occasion.auxiliaries.values
        return initialise(self.key) if values is None else values[label]

    def scoped(self, index: int) -> Self:
        """The same pair, with randomness and auxiliary parameters of its own."""
        occasion = self.occasion._replace(scope=f"{self.occasion.scope}{index}.")
        return replace(self, key=stream(self.key, index), occasion=occasion)

    def only(self, names: Iterable[str], given: Iterable[str] = ()) -> Self:
        fewer = super().only(names, given)
        index = list(self.layout.latents).index(fewer.names[0]) + 100 if fewer.names else 0
        return replace(fewer, key=stream(self.key, index))

    def q_gaussian(self) -> Gaussian | None:
        return guide_as_gaussian(self, self.run)

    def prior_gaussian(self) -> Gaussian | None:
        return prior_as_gaussian(self, self.run.model)

    def gaussians(self) -> tuple[Gaussian, Gaussian] | None:
        """The guide and the prior, if both are Gaussian."""
        q, prior = self.q_gaussian(), self.prior_gaussian()
        return None if q is None or prior is None else (q, prior)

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
            *self.inputs[:2],
            self.key if key is None else key,
            values,
            unconstrained=unconstrained,
            rows=self.program.rows_of(self.run.guide, self.inputs.noise),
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
                packed = self.layout.point_of(model, piece.latents)
                fixed[source] = packed.reshape(jnp.shape(self.run.guide.sites[source]["value"]))
        return replace(self, run=Particle(self.program.run_guide(*self.inputs, fixed), model))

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

    def constrain(self, point: Array) -> Array:
        """The latents' values on their supports, flat."""
        model = self.model_at(point)
        return jnp.concatenate([jnp.ravel(model.sites[name]["value"]) for name in self.names])

    # Draws

    def redrawn(self, normal: Array, key: Array, tilts: dict[str, Any] | None = None) -> Self:
        """The pair whose particle drew these latents anew, from ``normal`` at `noise_indices`."""
        rows = self.program.rows_of(self.run.guide, self.inputs.noise)
        # Without the particle's own noise, all the particles share these draws and their cost.
        others = (
            self.inputs.noise.normal if self.is_conditional else jnp.zeros(self.inputs.noise.normal.shape)
        )
        inputs = self.inputs._replace(noise=Noise(others.at[self.noise_indices()].set(normal), key, rows))
        run = self.program.run(*inputs, fixed=self._held_sources(), tilts=tilts, sum_discrete=False)
        return replace(self, inputs=inputs, run=run)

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
            if conditional and not self.occasion.precise and not self.run.model.sites[name]["fn"].has_rsample:
                raise self.refusal("the prior's draws have no gradient in its parents. Use KL there.")

        def draw(key: Array) -> Array:
            model = self.model_at(None, key)
            values = {name: model.unconstrained(name) for name in self.names}
            for index, name in enumerate(filter(model.is_imputed, self.names)):
                padding = jax.random.normal(stream(key, index), values[name].shape)
                values[name] = jnp.where(missing_elements(self, model, name), values[name], padding)
            return self.layout.pack(values, self.names)

        return jax.vmap(draw)(streams(key, count))
