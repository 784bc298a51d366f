"""Discrete latents, summed out or drawn given the data by NumPyro."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array
from numpyro import handlers

from numpyro_gvi.errors import GVIError
from numpyro_gvi.foundation.isolation import HANDLERS
from numpyro_gvi.foundation.keys import stream
from numpyro_gvi.tracing.arguments import ObservedAsArrays
from numpyro_gvi.tracing.model_run import ModelRun, factor_observation, is_continuous_latent, is_latent
from numpyro_gvi.tracing.observations import Observation
from numpyro_gvi.tracing.precise import PreciseLikelihoods


def marginal_name(observed: Any) -> str:
    return ", ".join(observed)


def _check(run: ModelRun) -> None:
    for name, site in run.sites.items():
        if is_latent(site) and not is_continuous_latent(site):
            if not site["fn"].has_enumerate_support:
                raise GVIError(
                    f"Discrete latent site {name!r} has no finite support, so it cannot be summed out. "
                    "Observe it, or write the likelihood with it integrated out."
                )
        elif site["type"] != "sample" or is_latent(site):
            continue
        if site["scale"] is not None:
            raise GVIError(
                f"Site {name!r} is scaled or subsampled in a model with discrete latents, and a sum over "
                "them cannot be scaled from inside. Use MixtureSameFamily, or a stock TraceEnum_ELBO."
            )


def _funsor() -> Any:
    try:
        from numpyro.contrib import funsor
    except ImportError as error:
        raise GVIError("Summing out discrete latents needs funsor: install the `enumerate` extra.") from error
    return funsor


def _free_dim(run: ModelRun) -> int:
    samples = [site for site in run.sites.values() if site["type"] == "sample"]
    return -1 - max(jnp.ndim(site["fn"].log_prob(site["value"])) for site in samples)


def summed_out(
    model: Callable[..., Any], call: tuple[Any, Any], params: dict[str, Any], rng_key: Array, run: ModelRun
) -> Observation:
    """The log-likelihood of all the data at the run's continuous latents, as one factor.

    As in NumPyro, a masked element of a discrete latent is uniform. If nothing reads it, it adds a constant.
    """
    _check(run)
    funsor = _funsor()
    values = {name: site["value"] for name, site in run.sites.items() if is_continuous_latent(site)}
    enumerated = funsor.config_enumerate(handlers.seed(PreciseLikelihoods(ObservedAsArrays(model)), rng_key))
    with HANDLERS:
        log_joint, _ = funsor.log_density(funsor.enum(enumerated, _free_dim(run)), *call, params | values)
    log_prior = sum(run.log_prior(name) for name in values)
    return factor_observation(marginal_name(run.observed_sites), log_joint - log_prior)


def drawn_jointly(
    model: Callable[..., Any], call: tuple[Any, Any], known: dict[str, Any], rng_key: Array, run: ModelRun
) -> dict[str, Array]:
    """The discrete latents, given the data and the ``known`` parameters and latents."""

    def hide_unknown(site: dict[str, Any]) -> None:
        if is_continuous_latent(site) and site["name"] not in known:
            site["fn"] = site["fn"].mask(False)

    funsor = _funsor()
    names = [k for k, site in run.sites.items() if is_latent(site) and site["fn"].has_enumerate_support]
    given = handlers.substitute(handlers.seed(PreciseLikelihoods(ObservedAsArrays(model)), rng_key), known)
    enumerated = funsor.config_enumerate(handlers.substitute(given, substitute_fn=hide_unknown))
    with HANDLERS:
        drawing = handlers.trace(
            funsor.infer_discrete(enumerated, _free_dim(run), rng_key=stream(rng_key, 0))
        )
        sites = drawing.get_trace(*call[0], **call[1])
    return {name: sites[name]["value"].reshape(jnp.shape(run.sites[name]["value"])) for name in names}
