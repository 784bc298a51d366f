"""Discrete latents that each belong to one row. Summed out, they leave a mixture for each row."""

import itertools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array

from numpyro_gvi.foundation.pytree import is_traced
from numpyro_gvi.tracing.layout import Layout
from numpyro_gvi.tracing.model_run import ModelRun, is_latent, scale_of
from numpyro_gvi.tracing.observations import Observation
from numpyro_gvi.tracing.private import is_finished_scan_site, provenance
from numpyro_gvi.tracing.wrappers import element_mask

#: The model is traced once for each component, so compiling takes that much longer.
MOST_COMPONENTS = 16

RunWith = Callable[[dict[str, Array]], ModelRun]


def _choices(site: dict[str, Any]) -> Array:
    return site["fn"].enumerate_support(expand=False).ravel()


def _reads(run: ModelRun) -> dict[str, dict[str, Any]]:
    """For each sample site, its density, and what the components of a mixture must share."""
    found = {}
    for name, site in run.sites.items():
        if site["type"] == "sample":
            value = site["value"] if site["is_observed"] else jnp.zeros_like(site["value"])
            shared = [element_mask(site["fn"]), scale_of(site), jax.tree.leaves(site["fn"].support), value]
            found[name] = {"density": site["fn"].log_prob(jnp.asarray(value)), "shared": shared}
    return found


def _shares_rows(latent: dict[str, Any], observed: dict[str, Any], rows: tuple[int, ...]) -> bool:
    """Whether plates declare that each row has an element of the latent to itself."""
    frames, scales = set(latent["cond_indep_stack"]), (scale_of(latent), scale_of(observed))
    return (
        latent["fn"].has_enumerate_support
        and not is_finished_scan_site(latent)
        and frames == set(observed["cond_indep_stack"])
        and jnp.shape(latent["value"]) == rows
        and math.prod(frame.size for frame in frames) == math.prod(rows)
        and (
            scales[0] is scales[1]
            or (
                not is_traced(scales)
                and not jnp.ndim(scales[0]) + jnp.ndim(scales[1])
                and scales[0] == scales[1]
            )
        )
    )


def find_mixtures(run_with: RunWith, layout: Layout) -> dict[str, tuple[str, ...]]:
    """The discrete latents of each observed site that has some; nothing if one joins rows or sites."""
    if not layout.discrete or not layout.observed:
        return {}
    sites = run_with({}).sites
    try:
        reads = provenance(
            lambda **given: _reads(run_with(given)), **{k: sites[k]["value"] for k in layout.discrete}
        )
    except NotImplementedError:  # A likelihood can only be sampled.
        return {}
    found: dict[str, tuple[str, ...]] = {}
    for name, observed in layout.observed.items():
        own = set(reads[name]["density"])
        while parents := {parent for latent in own for parent in reads[latent]["density"]} - own:
            own |= parents
        if not own:
            continue
        if (
            observed.is_factor
            or own & {latent for others in found.values() for latent in others}
            or any(jax.tree.leaves([reads[site]["shared"] for site in (name, *own)]))
            or not all(_shares_rows(sites[latent], sites[name], observed.shape) for latent in own)
            or _components(sites, own) > MOST_COMPONENTS
        ):
            return {}
        found[name] = tuple(latent for latent in layout.discrete if latent in own)
    # One that nothing observed depends on is most likely data that were not passed.
    return found if sum(map(len, found.values())) == len(layout.discrete) else {}


def _components(sites: dict[str, Any], names: set[str]) -> float:
    try:
        return math.prod(len(_choices(sites[name])) for name in names)
    except (NotImplementedError, TypeError):  # The number of values is read from an array.
        return math.inf


def mixed(run_with: RunWith, run: ModelRun, name: str, discrete: tuple[str, ...]) -> Observation:
    """The site's rows, with these latents summed out at the run's values of all others."""
    values = {k: site["value"] for k, site in run.sites.items() if is_latent(site)}
    observation, logits, components = run.observation(name), [], []
    for picks in itertools.product(*(_choices(run.sites[k]) for k in discrete)):
        given = {
            k: jnp.broadcast_to(pick, observation.shape) for k, pick in zip(discrete, picks, strict=True)
        }
        at = run_with(values | given)
        logits.append(sum(at.sites[k]["fn"].log_prob(value) for k, value in given.items()))
        components.append(at.observation(name).distribution)
    shares = dist.CategoricalLogits(jnp.stack(logits, -1), validate_args=False)
    return replace(observation, distribution=dist.MixtureGeneral(shares, components, validate_args=False))


def drawn_by_row(
    rows: Observation, run: ModelRun, discrete: tuple[str, ...], rng_key: Array
) -> dict[str, Array]:
    """The discrete latents of `mixed` rows, each given its row's data unless that is masked."""
    law, choices = rows.distribution, [_choices(run.sites[name]) for name in discrete]
    fits = [replace(rows, distribution=part).log_prob() for part in law.component_distributions]
    logits = law.mixing_distribution.logits + jnp.stack([jnp.where(rows.mask, own, 0.0) for own in fits], -1)
    picks = jnp.unravel_index(jax.random.categorical(rng_key, logits), tuple(map(len, choices)))
    return {name: own[pick] for name, own, pick in zip(discrete, choices, picks, strict=True)}
