"""Which priors are top-level: those that state a belief, unlike those that pool groups.

A centred level has a parent that sets its spread or its centre. A non-centred one has no parent, but it is a
vector in standard units that the model multiplies by another latent.
"""

from typing import Any

import jax
import numpy as np
from jax import Array

from numpyro_gvi.foundation.compiling import remembered
from numpyro_gvi.foundation.flows import flows, of_all
from numpyro_gvi.foundation.keys import fixed_key
from numpyro_gvi.foundation.pytree import is_traced
from numpyro_gvi.tracing.arguments import Data
from numpyro_gvi.tracing.layout import FEW_REALS, SMALL_SITE, Latent, Layout
from numpyro_gvi.tracing.model import BoundModel
from numpyro_gvi.tracing.model_run import ModelRun
from numpyro_gvi.tracing.private import is_scanned
from numpyro_gvi.tracing.wide_prior import Extent, extent_of, written_law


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

    def parameters(given: dict[str, Array], data: Data) -> list[Any]:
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

    blanks = {name: np.zeros(latent.shape) for name, latent in layout.latents.items()}
    pooled = of_all(flows(parameters, blanks, model.data_shapes)).multiplied & vectors
    return {name: extent for name, extent in found.items() if name not in pooled}


def top_level(model: BoundModel) -> dict[str, Extent | None]:
    """The sites with a proper top-level prior, and the extent of each; None where it has no wide twin."""
    return remembered(("top level", model.key), lambda: _find(model))
