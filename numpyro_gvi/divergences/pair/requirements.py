"""What every divergence but KL asks of a model and its guide."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from numpyro_gvi.divergences.pair.view import Pair
from numpyro_gvi.errors import Refusal, Unavailable
from numpyro_gvi.foundation.pytree import is_traced
from numpyro_gvi.tracing.model_run import scale_of
from numpyro_gvi.tracing.wrappers import element_mask


def guide_is_masked(pair: Pair) -> bool:
    sites = pair.run.guide.sites
    return any(element_mask(sites[name]["fn"]) is not True for piece in pair.pieces for name in piece.sites)


def shared_scale(pair: Pair) -> Any:
    """The one number by which model and guide both scale all these sites, or None if there is none."""
    scales = [scale_of(pair.run.model.sites[name]) for name in pair.names]
    scales += [scale_of(pair.run.guide.sites[name]) for piece in pair.pieces for name in piece.sources]
    if any(jnp.ndim(scale) for scale in scales):
        return None
    if is_traced(scales):
        return scales[0] if all(scale is scales[0] for scale in scales) else None
    return scales[0] if all(scale == scales[0] for scale in scales) else None


def require_proper(pair: Pair) -> None:
    """Refuse priors and guides that are not normalised densities."""
    if pair.prior_factors + pair.guide_factors:
        raise pair.refusal(
            f"the factors {list(pair.prior_factors + pair.guide_factors)} leave the prior or the guide "
            "without a known normaliser. Only KL is defined without one."
        )
    for name in pair.names:
        if name in pair.program.pieces.points:
            raise pair.only([name]).refusal(
                "the guide is a point mass, for which only KL has a meaning: it gives the MAP. Use KL, or a "
                "guide such as AutoNormal."
            )
        if not pair.layout.latents[name].proper or guide_is_masked(pair.only([name])):
            raise pair.only([name]).refusal(
                "the prior is improper, or the site is masked, so only KL is defined there. Give it a proper "
                f"prior, or use PerSite({{{name!r}: KL()}}, default=...)."
            )


def additive_scale(pair: Pair) -> Any:
    """The multiplier of a divergence that adds over independent rows."""
    scale = 1.0 if pair.averages_rows else shared_scale(pair)
    if scale is None:
        raise pair.refusal(
            "these sites are not scaled by one and the same number in the model and the guide, as when "
            "subsampled latents depend on global ones. Only KL is unbiased then. Use KL, or PerSite, which "
            "takes each site given its parents."
        )
    return scale


def is_subsampled(pair: Pair) -> bool:
    return any(pair.layout.latents[name].subsampled for name in pair.names)


def require_unscaled(pair: Pair) -> None:
    """Refuse a scale or a minibatch, for a divergence that does not add over rows."""
    for name in () if pair.averages_rows else pair.names:
        single = pair.only([name])
        if is_subsampled(single):
            raise single.refusal(
                "the site is subsampled, and this estimate does not add over rows, so a minibatch would bias "
                "it. Use KL, Renyi with a Gaussian guide, or Aggregate for the site, or do not subsample."
            )
        scale = shared_scale(single)
        if scale is None or is_traced(scale) or scale != 1:
            raise single.refusal(
                "a scale handler covers the site, which has no meaning for this divergence. Scale the "
                "observed sites alone, and weigh the divergence, as in 0.5 * divergence."
            )


def log_ratio_at(pair: Pair) -> Array:
    """``log(q / prior)`` at the particle, for a best response."""
    try:
        require_unscaled(pair)
    except Refusal:
        raise Unavailable(
            "a scale or a minibatch covers a latent site, so the objective is no divergence"
        ) from None
    factors = sum(map(pair.run.model.log_prior, pair.prior_factors))
    return (pair.log_q() - pair.log_prior() if pair.names else jnp.zeros(())) - factors
