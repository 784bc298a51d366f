"""What is known about a model before any value is: its sites, their shapes and their dependencies."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from numpyro.distributions import constraints
from numpyro.distributions.transforms import Transform, ZeroSumTransform

from numpyro_gvi.errors import GVIError
from numpyro_gvi.foundation.flows import Flow, flows, of_all
from numpyro_gvi.foundation.pytree import is_traced
from numpyro_gvi.tracing.gaussian_forms import same_map
from numpyro_gvi.tracing.model_run import ModelRun, is_continuous_latent, is_latent, scale_of, to_support
from numpyro_gvi.tracing.plates import Subsampled, subsampled_plates
from numpyro_gvi.tracing.private import is_scanned, provenance
from numpyro_gvi.tracing.wrappers import element_mask, innermost

Axes = tuple[str | None, ...]

#: A larger site holds no scales. Nor does a vector of more real numbers than `FEW_REALS`.
SMALL_SITE, FEW_REALS = 16, 3
_POSITIVE = constraints.positive, constraints.nonnegative


@dataclass(frozen=True)
class Latent:
    """A continuous latent site."""

    name: str
    shape: tuple[int, ...]
    unconstrained_shape: tuple[int, ...]
    event_dim: int
    #: The latents on which its prior depends; itself too, in a ``scan``.
    parents: frozenset[str]
    #: Those that set its prior's spread. A joint density has no useful mode in them.
    spread_parents: frozenset[str]
    #: Those on which its support depends.
    support_parents: frozenset[str]
    #: The map to the support, if neither data nor latents change it.
    transform: Transform | None
    #: Whether the prior is a normalised density.
    proper: bool
    subsampled: bool
    #: Whether its elements are independent given its parents.
    is_elementwise: bool
    #: Whether it is one of a few real numbers that the model exponentiates alone, as the log of a scale.
    is_logarithm: bool
    #: Whether the model multiplies it by another latent ahead of any link, as it does non-centred effects.
    is_multiplied: bool

    @property
    def size(self) -> int:
        return math.prod(self.unconstrained_shape)

    @property
    def is_linear(self) -> bool:
        """Whether its values are a linear map of its coordinates, as effects are and scales are not."""
        transform = getattr(self.transform, "base_transform", self.transform)
        return transform is not None and (
            same_map([transform], []) or isinstance(transform, ZeroSumTransform)
        )


@dataclass(frozen=True)
class Observed:
    name: str
    #: The shape of the rows.
    shape: tuple[int, ...]
    event_shape: tuple[int, ...]
    is_factor: bool
    is_discrete: bool
    support_parents: frozenset[str]
    #: For each of the likelihood's parameters, the latents on which it depends.
    parameter_parents: tuple[frozenset[str], ...]
    is_masked: bool
    is_positive: bool
    has_atoms: bool


@dataclass(frozen=True)
class Layout:
    """The sites of a model. The latents' unconstrained values, in order, make the *flat vector*."""

    latents: dict[str, Latent]
    discrete: tuple[str, ...]
    #: The discrete latents of each observed site, if every one of them belongs to one row of one site.
    mixtures: dict[str, tuple[str, ...]] = field(default_factory=dict, kw_only=True)
    #: The discrete latents in a ``scan``. NumPyro can sum those out, but not draw them given the data.
    hidden_states: tuple[str, ...] = field(default=(), kw_only=True)
    observed: dict[str, Observed]
    deterministic: tuple[str, ...]
    plates: tuple[Subsampled, ...]
    #: For each sample or deterministic site, the name of each axis where the model gives one.
    axes: dict[str, Axes]
    shapes: dict[str, tuple[int, ...]]

    @property
    def size(self) -> int:
        return sum(latent.size for latent in self.latents.values())

    @property
    def rows(self) -> int:
        return sum(math.prod(site.shape) for site in self.observed.values())

    @property
    def drawn(self) -> tuple[str, ...]:
        """The sites that a posterior gives."""
        return (*self.latents, *(() if self.hidden_states else (*self.discrete, *self.deterministic)))

    @property
    def is_hierarchical(self) -> bool:
        """Whether some latents may set the spread of effects, in the centred form or the other."""
        effects = {name for name in self.effects if self.latents[name].is_multiplied}
        shared = (own for site in self.observed.values() for own in site.parameter_parents if own & effects)
        centred = any(own.spread_parents - own.support_parents - {name} for name, own in self.latents.items())
        return centred or any(own & set(self.bounded) for own in shared)

    @property
    def parentless(self) -> list[str]:
        """The sites whose priors read no other latent."""
        return [name for name, own in self.latents.items() if not own.parents]

    @property
    def effects(self) -> list[str]:
        """The sites that hold many real numbers of one kind."""
        return [name for name, own in self.latents.items() if own.is_linear and own.size > FEW_REALS]

    @property
    def bounded(self) -> list[str]:
        """The small sites with bounds, and logs of such, the smallest first: scales, shares, correlations."""
        latents = self.latents.values()
        found = (own for own in latents if own.is_logarithm or (not own.is_linear and own.size <= SMALL_SITE))
        return [own.name for own in sorted(found, key=lambda own: own.size)]

    def pack(self, values: dict[str, Array], names: Iterable[str] | None = None) -> Array:
        parts = [jnp.ravel(values[name]) for name in (self.latents if names is None else names)]
        return jnp.concatenate(parts) if parts else jnp.zeros(0)

    def point_of(self, run: ModelRun, names: Iterable[str] | None = None) -> Array:
        """The flat vector at which the model ran, or its part for ``names``."""
        names = list(self.latents if names is None else names)
        return self.pack({name: run.unconstrained(name) for name in names}, names)

    @property
    def joins_rows(self) -> bool:
        """Whether the sum over discrete latents leaves one term for all the data."""
        return bool(self.discrete) and not self.mixtures

    def has_a_latent_for_each_value(self, name: str) -> bool:
        site = self.observed[name]
        parents = self.latents.keys() & set().union(*site.parameter_parents)
        return sum(self.latents[k].size for k in parents) >= math.prod(site.shape + site.event_shape)

    def indices(self, names: Iterable[str], among: Iterable[str] | None = None) -> np.ndarray:
        """Where the coordinates of ``names`` lie in the flat vector of ``among``."""
        among = list(self.latents if among is None else among)
        places = self.unpack(np.arange(sum(self.latents[name].size for name in among)), among)
        return np.concatenate([np.zeros(0, int), *(places[name].ravel() for name in names)])

    def unpack(self, flat: Any, names: Iterable[str] | None = None) -> dict[str, Any]:
        """Split the last axis into the sites' unconstrained shapes."""
        values, start = {}, 0
        for name in self.latents if names is None else names:
            latent = self.latents[name]
            part = flat[..., start : start + latent.size]
            values[name] = part.reshape(flat.shape[:-1] + latent.unconstrained_shape)
            start += latent.size
        return values


def _axes(site: dict[str, Any], shape: tuple[int, ...], event_dim: int) -> Axes:
    names: list[str | None] = [None] * len(shape)
    for frame in site["cond_indep_stack"]:
        axis = len(shape) - event_dim + frame.dim
        if axis >= 0 and shape[axis] == frame.size:
            names[axis] = frame.name
    event_names = list(site.get("infer", {}).get("event_dims", ()))
    if 0 < len(event_names) <= len(shape):
        names[-len(event_names) :] = event_names
    return tuple(names)


def check_shapes(run: ModelRun) -> None:
    """Refuse data that cannot broadcast against its likelihood, or that broadcasts into copies."""
    for name, site in run.sites.items():
        if site["type"] != "sample" or not site["is_observed"]:
            continue
        fn, shape = site["fn"], jnp.shape(jnp.asarray(site["value"]))
        if innermost(fn).support is None:
            raise GVIError(
                f"The {type(innermost(fn)).__name__} at site {name!r} declares no support. Give its class "
                "one, as in support = constraints.real."
            )
        rows = shape[: max(len(shape) - fn.event_dim, 0)]
        found = f"Site {name!r} observes data of shape {shape} under a likelihood of shape {fn.shape()}"
        try:
            jnp.broadcast_shapes(shape, fn.shape())
        except (ValueError, TypeError):
            raise GVIError(f"{found}. Make their lengths and the order of their axes agree.") from None
        joint = jnp.broadcast_shapes(rows, fn.batch_shape)
        plated = {frame.dim for frame in site["cond_indep_stack"]}
        undeclared = any(size > 1 and dim not in plated for dim, size in enumerate(joint, -len(joint)))
        if 1 < math.prod(rows) < math.prod(joint) and undeclared:
            raise GVIError(
                f"{found}. They broadcast to {joint}, which counts each value many times. Drop the extra "
                "axis of the data or of a covariate, as in y.ravel(); if the copies are meant, declare a "
                "plate for each axis."
            )


def _dependencies(run: ModelRun) -> dict[str, dict[str, Any]]:
    """For each sample site, the arrays whose provenance gives its parents."""
    found: dict[str, dict[str, Any]] = {}
    for name, site in run.sites.items():
        if site["type"] != "sample":
            continue
        fn, bare = site["fn"], innermost(site["fn"])
        found[name] = {"support": jax.tree.leaves(fn.support)}
        if is_continuous_latent(site):
            # The density at a constant sees parameters that a user's class does not declare as leaves.
            density = fn.log_prob(jnp.ones(jnp.shape(site["value"])))
            found[name]["prior"] = [density, scale_of(site), found[name]["support"]]
            spreads = [k for k, c in bare.arg_constraints.items() if k in vars(bare) and not is_real(c)]
            found[name]["spread"] = [getattr(bare, k) for k in spreads]
        elif site["is_observed"]:
            found[name]["parameters"] = jax.tree.leaves(bare)
    return found


def is_real(constraint: constraints.Constraint) -> bool:
    while isinstance(constraint, constraints.independent):
        constraint = constraint.base_constraint
    return isinstance(constraint, type(constraints.real))


def _union(sets: Any) -> frozenset[str]:
    return frozenset().union(*jax.tree.leaves(sets))


def _drop_unread_states(
    sources: Any, run: ModelRun, run_with: Callable[[dict[str, Array]], ModelRun]
) -> None:
    """A prior does not depend on a discrete latent just because they share a ``scan``."""
    sites = {name: site for name, site in run.sites.items() if is_latent(site)}
    discrete = {name: site["value"] for name, site in sites.items() if not is_continuous_latent(site)}
    doubted = [name for name in sites if _union(sources[name].get("prior")) & set(discrete)]
    if doubted:
        reads = flows(lambda given: _dependencies(run_with(given)), discrete)
        for name in doubted:
            unread = set(discrete) - of_all(reads[name]).sources
            sources[name] = jax.tree.map(lambda own, unread=unread: own - unread, sources[name])


def _into_parameters(sources: Any, run: ModelRun, run_with: Callable[[dict[str, Array]], ModelRun]) -> Flow:
    """What the model makes of its latents. It is traced only if some may be scales of its effects."""
    values = {name: site["value"] for name, site in run.sites.items() if is_continuous_latent(site)}
    many = {name for name, own in values.items() if jnp.size(own) > FEW_REALS}
    has_reals = any(is_real(run.sites[name]["fn"].support) for name in set(values) - many)
    parents = (own for site in sources.values() for own in site.get("parameters", ()))
    if not many or not (has_reals or any(own & many and len(own) > 1 for own in parents)):
        return Flow()

    def parameters(given: dict[str, Array]) -> list[Any]:
        return [own.get("parameters", own.get("spread")) for own in _dependencies(run_with(given)).values()]

    return of_all(flows(parameters, values))


def analyse(run_with: Callable[[dict[str, Array]], ModelRun]) -> Layout:
    """Lay out the model that ``run_with`` runs at given values of some latents. Call it while tracing."""
    run = run_with({})
    values = {name: site["value"] for name, site in run.sites.items() if is_latent(site)}
    sources = provenance(lambda **given: _dependencies(run_with(given)), **values) if values else {}
    _drop_unread_states(sources, run, run_with)
    plates, flow = subsampled_plates(run.sites), _into_parameters(sources, run, run_with)
    latents, axes, shapes = {}, {}, {}
    for name, site in run.sites.items():
        if site["type"] == "deterministic":
            if isinstance(site["value"], jax.Array) or hasattr(site["value"], "__array__"):
                shapes[name] = jnp.shape(site["value"])
                axes[name] = _axes(site, shapes[name], 0)
        elif site["type"] == "sample":
            shape = jnp.broadcast_shapes(jnp.shape(jnp.asarray(site["value"])), site["fn"].shape())
            axes[name], shapes[name] = _axes(site, shape, site["fn"].event_dim), shape
        if is_continuous_latent(site):
            transform, shape, mask = to_support(site), jnp.shape(site["value"]), element_mask(site["fn"])
            flat_prior = isinstance(innermost(site["fn"]), dist.ImproperUniform)
            latents[name] = Latent(
                name,
                shape,
                tuple(transform.inverse_shape(shape)),
                site["fn"].event_dim,
                parents=_union(sources[name]["prior"]),
                spread_parents=_union(sources[name]["spread"]),
                support_parents=_union(sources[name]["support"]),
                transform=None if is_traced(transform) else transform,
                proper=not flat_prior and (mask is True or run.is_imputed(name)),
                subsampled=any(plate.name in axes[name] for plate in plates),
                is_elementwise=not innermost(site["fn"]).event_shape and not is_scanned(site),
                is_logarithm=name in flow.exponentiated
                and jnp.size(site["value"]) <= FEW_REALS
                and is_real(site["fn"].support),
                is_multiplied=name in flow.multiplied,
            )
    observed = {
        name: Observed(
            name,
            site.shape,
            site.distribution.event_shape,
            site.is_factor,
            is_discrete=site.distribution.support is not None and site.distribution.support.is_discrete,
            support_parents=_union(sources.get(name, {}).get("support")),
            parameter_parents=tuple(sources.get(name, {}).get("parameters", ())),
            is_masked=site.mask is not True,
            is_positive=any(site.distribution.support is own for own in _POSITIVE),
            has_atoms=site.has_atoms,
        )
        for name, site in run.observed_sites.items()
    }
    deterministic = tuple(name for name in run.values("deterministic") if name in axes)
    discrete = tuple(name for name in values if name not in latents)
    states = tuple(name for name in discrete if is_scanned(run.sites[name]))
    return Layout(latents, discrete, observed, deterministic, plates, axes, shapes, hidden_states=states)
