"""The guide and the prior over some latents, where they are Gaussian."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_gvi.divergences.pair.selection import Selection
from numpyro_gvi.foundation.gaussians import DENSE_LIMIT, Diagonal, Gaussian, independent
from numpyro_gvi.tracing.gaussian_forms import gaussian_form, same_map
from numpyro_gvi.tracing.model_run import ModelRun, to_support
from numpyro_gvi.tracing.program import Particle
from numpyro_gvi.tracing.wrappers import element_mask, over_event, split_mask


def guide_as_gaussian(pair: Selection, run: Particle) -> Gaussian | None:
    """The guide, if it is Gaussian."""
    pieces, inside = pair.pieces, set(pair.names)
    if not all(piece.gaussian and not piece.parents & inside for piece in pieces):
        return None
    if not all(piece.diagonal for piece in pieces):
        whole = len(pieces) == 1 and pieces[0].latents == pair.names
        spanned = sum(pair.layout.latents[name].size for piece in pieces for name in piece.latents)
        if not whole and spanned > DENSE_LIMIT:
            return None
    parts, order = [], []
    for piece in pieces:
        wanted = [name for name in piece.latents if name in inside]
        given = [name for name in piece.latents if name in pair.given]
        own, known = (pair.layout.indices(names, piece.latents) for names in (wanted, given))
        values = pair.layout.point_of(run.model, given)
        parts.append(run.guide.gaussian(piece).conditional(own, known, values))
        order += wanted
    return independent(parts).conditional(
        pair.layout.indices(pair.names, order), np.zeros(0, int), jnp.zeros(0)
    )


def prior_as_gaussian(pair: Selection, model: ModelRun, *, stepwise: bool = False) -> Gaussian | None:
    """The prior, if it is Gaussian. ``stepwise`` gives each value's law at its parents' draws."""
    parts = []
    for name in pair.names:
        site = model.sites[name]
        form = gaussian_form(site["fn"], jnp.shape(site["value"]))
        if form is None or not same_map(form.transforms, [to_support(site)]):
            return None
        if pair.prior_parents(name) and not stepwise:
            return None
        prior, mask = form.gaussian, element_mask(site["fn"])
        if mask is not True:
            if not (model.is_imputed(name) and isinstance(prior, Diagonal)):
                return None
            used = missing_elements(pair, model, name).ravel()
            prior = Diagonal(jnp.where(used, prior.loc, 0.0), jnp.where(used, prior.scale, 1.0))
        parts.append(prior)
    if pair.size > DENSE_LIMIT and not all(isinstance(part, Diagonal) for part in parts):
        return None
    return independent(parts)


def missing_elements(pair: Selection, model: ModelRun, name: str) -> Array:
    """Which unconstrained elements of an ``obs_mask`` latent stand for missing data."""
    fn, shape = model.sites[name]["fn"], pair.layout.latents[name].unconstrained_shape
    return jnp.broadcast_to(over_event(split_mask(fn)[1], len(shape) - len(fn.batch_shape)), shape)
