"""A pair one coordinate at a time, for quadrature."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from numpyro.distributions.transforms import biject_to

from numpyro_gvi.divergences.pair.laws import missing_elements
from numpyro_gvi.divergences.pair.view import Pair
from numpyro_gvi.foundation.gaussians import Diagonal, Gaussian, standard_log_prob
from numpyro_gvi.tracing.gaussian_forms import same_map
from numpyro_gvi.tracing.model_run import to_support
from numpyro_gvi.tracing.wrappers import innermost, typical_value


def factorised(pair: Pair) -> bool:
    """Whether all coordinates are independent under both the guide and the prior."""
    return all(prior_is_elementwise(pair, name) and _q_is_elementwise(pair, name) for name in pair.names)


def prior_is_elementwise(pair: Pair, name: str) -> bool:
    site = pair.run.model.sites[name]
    single = pair.layout.latents[name].size == 1
    return not pair.prior_parents(name) and (single or not innermost(site["fn"]).event_dim)


def _q_is_elementwise(pair: Pair, name: str) -> bool:
    piece = pair.program.pieces.piece_of(name)
    if piece.parents & set(pair.names):
        return False
    if piece.gaussian:
        return piece.diagonal or isinstance(pair.q_gaussian(), Diagonal)
    if piece.kind != "direct" or not piece.invertible:
        return False
    q, site = innermost(pair.run.guide.sites[name]["fn"]), pair.run.model.sites[name]
    return not q.event_dim and same_map([biject_to(q.support)], [to_support(site)])


def coordinate_log_prior(pair: Pair, point: Array, *, constrained: bool = False) -> Array:
    """Each coordinate's log-prior, where the prior is elementwise; or the density of its image."""
    model, found = pair.model_at(point), []
    for name, own in pair.layout.unpack(point, pair.names).items():
        fn, value = model.sites[name]["fn"], model.sites[name]["value"]
        if constrained:
            found.append(jnp.ravel(innermost(fn).log_prob(value)))
            continue
        log_prior = _by_coordinate(pair.only([name]).prior_gaussian(), fn, own, value)
        if model.is_imputed(name):
            log_prior = jnp.where(
                missing_elements(pair, model, name).ravel(), log_prior, standard_log_prob(own.ravel())
            )
        found.append(log_prior)
    return jnp.concatenate(found)


def coordinate_log_q(pair: Pair, point: Array) -> Array:
    """Each coordinate's log-density under a `factorised` guide."""
    found = []
    for name, own in pair.layout.unpack(point, pair.names).items():
        gaussian, fn = pair.only([name]).q_gaussian(), pair.run.guide.sites[name]["fn"]
        value = None if isinstance(gaussian, Diagonal) else to_support(pair.run.model.sites[name])(own)
        found.append(_by_coordinate(gaussian, fn, own, value))
    return jnp.concatenate(found)


def prior_centre(pair: Pair) -> Array:
    """A point in the prior's bulk, where it has its kink if it has one."""
    sites = [pair.run.model.sites[name] for name in pair.names]
    centres = [jnp.broadcast_to(typical_value(site["fn"]), jnp.shape(site["value"])) for site in sites]
    points = [to_support(site).inv(centre).ravel() for site, centre in zip(sites, centres, strict=True)]
    return jax.lax.stop_gradient(jnp.concatenate(points))


def _by_coordinate(gaussian: Gaussian | None, fn: Any, point: Array, value: Any) -> Array:
    if isinstance(gaussian, Diagonal):
        return standard_log_prob((point.ravel() - gaussian.loc) / gaussian.scale) - gaussian.log_scales
    bare = innermost(fn)
    return jnp.ravel(bare.log_prob(value) + biject_to(bare.support).log_abs_det_jacobian(point, value))
