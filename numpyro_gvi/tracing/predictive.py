"""Fresh draws of a model's observed sites, and of the latents of new groups."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from jax import Array
from numpyro import handlers
from numpyro.primitives import Messenger

from numpyro_gvi.errors import GVIError
from numpyro_gvi.foundation.compiling import remembered
from numpyro_gvi.foundation.keys import fixed_key, stream
from numpyro_gvi.foundation.staging import while_tracing
from numpyro_gvi.tracing.arguments import Data
from numpyro_gvi.tracing.in_turn import JOINT
from numpyro_gvi.tracing.limits import flags_of, imputed_limits
from numpyro_gvi.tracing.model import BoundModel, execute
from numpyro_gvi.tracing.model_run import is_latent
from numpyro_gvi.tracing.observations import Observation
from numpyro_gvi.tracing.plates import UseRows
from numpyro_gvi.tracing.private import is_scanned
from numpyro_gvi.tracing.program import Params
from numpyro_gvi.tracing.wrappers import innermost


class Sampled(NamedTuple):
    """A sample site that is no factor."""

    shape: tuple[int, ...]
    plates: tuple[str, ...]
    is_observed: bool
    is_scanned: bool


def sampled_sites(model: BoundModel) -> dict[str, Sampled]:
    def look(data: Data) -> dict[str, Sampled]:
        found = {}
        for name, site in model.run(data, {}, fixed_key(), sum_discrete=False).sites.items():
            if site["type"] == "sample" and (is_latent(site) or not model.layout.observed[name].is_factor):
                plates = tuple(frame.name for frame in site["cond_indep_stack"])
                found[name] = Sampled(jnp.shape(site["value"]), plates, site["is_observed"], is_scanned(site))
        return found

    return remembered(("sampled", model.key), lambda: while_tracing(look, model.data_shapes))


def fresh_sites(model: BoundModel, names: tuple[str, ...]) -> frozenset[str]:
    """The named sites, the latents of the named plates, and all whose law depends on those."""
    sites, latents, fresh = sampled_sites(model), model.layout.latents, set()
    for name in names:
        own = [k for k, site in sites.items() if k == name or (name in site.plates and not site.is_observed)]
        if not own:
            plates = dict.fromkeys(
                plate for site in sites.values() if not site.is_observed for plate in site.plates
            )
            raise GVIError(
                f"afresh takes the plates {list(plates)} and the sites {list(sites)}, but not {name!r}. A "
                "reparameterised site goes by its new name."
            )
        fresh.update(own)
    while children := {name for name, latent in latents.items() if latent.parents & fresh} - fresh:
        fresh |= children
    for name in sorted(fresh & set(latents)):
        if not latents[name].proper:
            raise GVIError(
                f"The prior of {name!r} is improper or masked, so it has no draws. Give it a proper one."
            )
    # The data belong to the fitted states, so fresh states need fresh observations too.
    if any(sites[name].is_scanned for name in fresh):
        fresh |= {name for name, site in sites.items() if site.is_scanned and site.is_observed}
    return frozenset(fresh)


def replicate(observation: Observation, rng_key: Array) -> Array:
    """New data of the shape of the old, and censored as they were."""
    if isinstance(innermost(observation.distribution), dist.IntervalCensoredDistribution):
        raise NotImplementedError("The data do not show the intervals in which other values would be found.")
    values = _uncensored(observation, rng_key)
    if flags_of(observation.distribution) is None:
        return values
    low, high, _ = imputed_limits(observation, stream(rng_key, 0))
    return jnp.clip(values, low, high).astype(values.dtype)


def _uncensored(observation: Observation, rng_key: Array) -> Array:
    return observation.distribution.expand(observation.shape).sample(rng_key)


def _redraw(site: dict[str, Any], draw: Callable[[Observation, Array], Array] = replicate) -> None:
    observation = Observation.of(site["name"], site["fn"], site["value"])
    if isinstance(innermost(site["fn"]), dist.IntervalCensoredDistribution):
        draw = _uncensored
    if not observation.is_factor:
        site["value"] = draw(observation, numpyro.prng_key())


class _Redraw(Messenger):
    """Draw observed sites afresh. It sees a scan's after its end, so each step is given the data."""

    def __init__(self, drawn: frozenset[str]) -> None:
        self.drawn = drawn
        super().__init__()

    def process_message(self, msg: dict[str, Any]) -> None:
        if JOINT in msg:
            msg["fn"] = msg[JOINT]
        is_drawn = msg["type"] == "sample" and msg["name"] in self.drawn and is_scanned(msg)
        if msg["type"] == "sample" and msg["is_observed"] and not is_drawn:
            _redraw(msg)


def _along_the_path(fresh: frozenset[str]) -> Messenger:
    """Draw these observed sites inside their scan, which only a ``substitute`` handler can enter."""

    def draw(site: dict[str, Any]) -> None:
        if site["type"] == "sample" and site["name"] in fresh and site["is_observed"] and is_scanned(site):
            given = jnp.result_type(site["value"])
            # A fresh path owes nothing to the data, nor to their censoring.
            _redraw(site, _uncensored)
            # Counts that were passed as floats stay floats, as the carry must keep its type.
            site["value"] = site["value"].astype(jnp.promote_types(site["value"].dtype, given))

    return handlers.substitute(substitute_fn=draw)


def guide_draw(
    guide: Callable[..., Any], call: Any, model: BoundModel, params: Params, rng_key: Array
) -> Params:
    """The latents, for all the rows of the plates that ``model`` would subsample."""
    drawn = execute(guide, call, stream(rng_key, 0), handlers.substitute(data=params), _all_rows(model))
    return {name: site["value"] for name, site in drawn.items() if is_latent(site)}


def _all_rows(model: BoundModel) -> UseRows:
    return UseRows({plate.name: jnp.arange(plate.batch_size) for plate in model.plates})


def sites_given(
    model: BoundModel, data: Data, values: Params, fresh: frozenset[str], rng_key: Array
) -> dict[str, dict[str, Any]]:
    """The model's sites at these parameters and latents, with new draws in place of the data."""
    # A mutable site's dictionary is updated in place, so each run gets containers of its own.
    given = handlers.substitute(data=jax.tree.map(lambda leaf: leaf, values))
    inner = _Redraw(fresh), _along_the_path(fresh), given, _all_rows(model)
    return execute(model.fn, model.template.fill(data), stream(rng_key, 1), *inner)


def predict_once(
    model: BoundModel, data: Data, values: Params, fresh: frozenset[str], rng_key: Array
) -> Params:
    """One draw of all that ``model`` computes from these parameters and latents."""
    sites, wanted = (
        sites_given(model, data, values, fresh, rng_key),
        (*sampled_sites(model), *model.layout.deterministic),
    )
    return {name: sites[name]["value"] for name in wanted if name not in values}
