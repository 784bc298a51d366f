"""Which priors are top-level: those that state a belief, unlike those that pool groups.

A centred level has a parent that sets its spread or its centre. A non-centred one has no parent, but it is a
vector in standard units that the model multiplies by another latent.
"""

from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from numpyro_gvi.foundation.compiling import remembered
from numpyro_gvi.foundation.jaxprs import body_of
from numpyro_gvi.foundation.keys import fixed_key
from numpyro_gvi.foundation.pytree import is_traced
from numpyro_gvi.tracing.arguments import Data
from numpyro_gvi.tracing.layout import FEW_REALS, SMALL_SITE, Latent, Layout
from numpyro_gvi.tracing.model import BoundModel
from numpyro_gvi.tracing.model_run import ModelRun
from numpyro_gvi.tracing.private import is_scanned
from numpyro_gvi.tracing.wide_prior import Extent, extent_of, written_law

_PRODUCTS = {"mul", "div", "dot_general", "triangular_solve"}
_LINEAR = {
    *("add", "add_any", "sub", "neg", "cumsum", "reduce_sum", "fft", "select_n", "convert_element_type"),
    *("broadcast_in_dim", "reshape", "squeeze", "transpose", "rev", "copy", "tile", "pad", "concatenate"),
    *("stack", "unstack", "split", "slice", "dynamic_slice", "gather", "scatter", "scatter-add"),
}


class _Flow(NamedTuple):
    """The latents that a value depends on, those that it is linear in, and those that were multiplied."""

    sources: frozenset[str] = frozenset()
    linear: frozenset[str] = frozenset()
    multiplied: frozenset[str] = frozenset()


def _joined(flows: list[_Flow]) -> _Flow:
    return _Flow(*(frozenset().union(*part) for part in zip(*flows, strict=True)))


def _flows(jaxpr: Any, inputs: list[_Flow]) -> list[_Flow]:
    known = dict(zip(map(id, jaxpr.invars), inputs, strict=True))
    for equation in jaxpr.eqns:
        given, name = [known.get(id(own), _Flow()) for own in equation.invars], equation.primitive.name
        flow = _joined(given)
        if name in _PRODUCTS:
            for own, other in (given, given[::-1]):
                multiplied = {site for site in own.linear if other.sources - {site}}
                flow = flow._replace(multiplied=flow.multiplied | multiplied)
        elif name not in _LINEAR:
            flow = flow._replace(linear=frozenset())
        inner = body_of(equation)
        made = [flow] * len(equation.outvars) if inner is None else _flows(inner, given)
        known.update(zip(map(id, equation.outvars), made, strict=True))
    return [known.get(id(own), _Flow()) for own in jaxpr.outvars]


def _is_pooled_by_parents(layout: Layout, latent: Latent) -> bool:
    """The likelihood's own noise, as a conjugate prior's parent, only sets the units."""
    parameters = (own for site in layout.observed.values() for own in site.parameter_parents)
    noises = frozenset().union(*(own for own in parameters if latent.name not in own))
    return bool(latent.parents - ((latent.spread_parents | latent.support_parents) & noises))


def _may_be_effects(latent: Latent, run: ModelRun) -> bool:
    scale = getattr(written_law(run.sites[latent.name]["fn"]), "scale", 1.0)
    is_standard = is_traced(scale) or bool(np.all(np.asarray(scale) == 1))
    return is_standard and latent.size > (FEW_REALS if latent.is_linear else SMALL_SITE)


def _find(model: BoundModel) -> dict[str, Extent | None]:
    layout, found, vectors = model.layout, {}, set()

    def parameters(values: list[Array], data: Data) -> list[Any]:
        given = dict(zip(layout.latents, values, strict=True))
        run = model.run(data, {}, fixed_key(), given, sum_discrete=False)
        for name, latent in layout.latents.items():
            site = run.sites[name]
            is_field = written_law(site["fn"]).event_shape and latent.size > SMALL_SITE
            is_local = (
                latent.subsampled or site["scale"] is not None or is_scanned(site) or run.is_imputed(name)
            )
            if (
                latent.size
                and latent.proper
                and not (is_field or is_local or _is_pooled_by_parents(layout, latent))
            ):
                found[name] = extent_of(written_law(site["fn"]))
                vectors.update([name] * _may_be_effects(latent, run))
        laws = [site["fn"] for site in run.sites.values() if site["type"] == "sample"]
        return [leaf for leaf in jax.tree.leaves(laws) if is_traced(leaf)]

    blanks = [np.zeros(latent.shape) for latent in layout.latents.values()]
    jaxpr = jax.make_jaxpr(parameters)(blanks, model.data_shapes).jaxpr
    inputs = [_Flow(frozenset([name]), frozenset([name])) for name in layout.latents]
    inputs += [_Flow()] * (len(jaxpr.invars) - len(inputs))
    pooled = vectors & _joined(_flows(jaxpr, inputs)).multiplied if vectors else set()
    return {name: extent for name, extent in found.items() if name not in pooled}


def top_level(model: BoundModel) -> dict[str, Extent | None]:
    """The sites with a proper top-level prior, and the extent of each; None where it has no wide twin."""
    return remembered(("top level", model.key), lambda: _find(model))
