"""One execution of a model, read as priors and observations."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array
from numpyro.distributions.transforms import Transform, biject_to

from numpyro_gvi.errors import GVIError
from numpyro_gvi.foundation.gaussians import standard_log_prob
from numpyro_gvi.tracing.intervals import keeping_digits
from numpyro_gvi.tracing.observations import Observation, PlateRows
from numpyro_gvi.tracing.plates import Sites
from numpyro_gvi.tracing.precise import precise
from numpyro_gvi.tracing.private import scan_index
from numpyro_gvi.tracing.wrappers import split_mask, typical_value


def is_latent(site: dict[str, Any]) -> bool:
    return site["type"] == "sample" and not site["is_observed"]


def is_continuous_latent(site: dict[str, Any]) -> bool:
    return is_latent(site) and not site["fn"].support.is_discrete


def scale_of(site: dict[str, Any]) -> Any:
    return 1.0 if site["scale"] is None else site["scale"]


def to_support(site: dict[str, Any]) -> Transform:
    """The bijection from unconstrained space to the site's support."""
    try:
        return keeping_digits(biject_to(site["fn"].support))
    except NotImplementedError as error:
        raise GVIError(
            f"Latent site {site['name']!r} has support {site['fn'].support}, which has no unconstrained "
            "form. Reparameterise it with numpyro.handlers.reparam."
        ) from error


def _value_shape(site: dict[str, Any]) -> tuple[int, ...]:
    return site["fn"].shape(site["kwargs"]["sample_shape"])


def from_unconstrained(values: dict[str, Array]) -> Callable[[dict[str, Any]], Array | None]:
    """A ``substitute_fn`` that constrains as the model runs, so a support may depend on other latents."""

    def constrain(site: dict[str, Any]) -> Array | None:
        if not is_latent(site) or site["name"] not in values:
            return None
        value, step, transform = values[site["name"]], scan_index(site), to_support(site)
        if step is not None:
            value = value[step].reshape(transform.inverse_shape(_value_shape(site)))
        return transform(value)

    return constrain


def at_typical_values(site: dict[str, Any]) -> Array | None:
    """A ``substitute_fn`` that puts each continuous latent in the bulk of its prior."""
    if not is_continuous_latent(site):
        return None
    return jnp.broadcast_to(typical_value(site["fn"]), _value_shape(site))


def sum_to(per_element: Array, ndim: int) -> Array:
    """Sum away the axes after the first ``ndim``."""
    return jnp.sum(per_element, tuple(range(ndim, jnp.ndim(per_element))))


@dataclass
class ModelRun:
    """A finished trace of the model."""

    sites: Sites
    #: The unconstrained values that the run was given, which are more exact than an inverse.
    given: dict[str, Array] = field(default_factory=dict)
    #: Stands in for the observed sites when discrete latents are summed out.
    summed: dict[str, Observation] | None = None

    def values(self, *types: str) -> dict[str, Any]:
        return {name: site["value"] for name, site in self.sites.items() if site["type"] in types}

    def unconstrained(self, name: str) -> Array:
        if name in self.given:
            return self.given[name]
        return to_support(self.sites[name]).inv(self.sites[name]["value"])

    def _batch_ndim(self, name: str) -> int:
        return jnp.ndim(self.sites[name]["value"]) - self.sites[name]["fn"].event_dim

    def log_jacobian(self, name: str) -> Array:
        """For each batch element, the log-Jacobian of the map to the support."""
        site = self.sites[name]
        jacobian = to_support(site).log_abs_det_jacobian(self.unconstrained(name), site["value"])
        return sum_to(jacobian, self._batch_ndim(name))

    def is_imputed(self, name: str) -> bool:
        """Whether the latent is the missing half of an ``obs_mask`` site."""
        stem = name.removesuffix("_unobserved")
        return stem != name and f"{stem}_observed" in self.sites

    def log_prior(self, name: str) -> Array:
        """NumPyro's scaled log-prior of a site, in constrained space."""
        site = self.sites[name]
        return jnp.sum(site["fn"].log_prob(site["value"]) * scale_of(site))

    def log_prior_unconstrained(self, name: str) -> Array:
        """The unscaled log-prior of each batch element, in unconstrained space.

        An ``obs_mask`` latent has an element for every row, and those of the observed rows are unused.
        They get a standard Normal prior: the guide then has somewhere to settle, at no cost.
        """
        site = self.sites[name]
        log_prob = precise(site["fn"]).log_prob(site["value"]) + self.log_jacobian(name)
        if not self.is_imputed(name):
            return log_prob
        padding = sum_to(standard_log_prob(self.unconstrained(name)), self._batch_ndim(name))
        return jnp.where(split_mask(site["fn"])[1], log_prob, padding)

    def log_joint_prior(self, names: Iterable[str]) -> Array:
        """The log-density that a sampler in unconstrained space needs: scaled priors, plain Jacobians."""
        total = jnp.zeros(())
        for name in names:
            total += self.log_prior_unconstrained(name).sum()
            if self.sites[name]["scale"] is not None:
                site = self.sites[name]
                total += jnp.sum((site["scale"] - 1) * precise(site["fn"]).log_prob(site["value"]))
        return total

    def observation(self, name: str) -> Observation:
        site = self.sites[name]
        batches = []
        for frame in site["cond_indep_stack"]:
            plate = self.sites.get(frame.name, {"type": None})
            if plate["type"] == "plate" and frame.size < plate["args"][0]:
                batches.append(PlateRows(frame.dim, plate["args"][0], plate["value"]))
        return Observation.of(name, site["fn"], site["value"], scale=scale_of(site), batches=tuple(batches))

    @property
    def observed_sites(self) -> dict[str, Observation]:
        names = (k for k, site in self.sites.items() if site["type"] == "sample" and site["is_observed"])
        return {name: self.observation(name) for name in names}

    @property
    def observations(self) -> dict[str, Observation]:
        """The terms of the loss."""
        return self.observed_sites if self.summed is None else self.summed


def factor_observation(name: str, log_factor: Array) -> Observation:
    return Observation(name, dist.Unit(log_factor), jnp.empty((0,)))
