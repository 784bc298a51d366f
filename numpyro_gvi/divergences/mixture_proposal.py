"""Importance sampling under a mixture guide, from a proposal that mixes as many Gaussians."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.linalg import solve_triangular

from numpyro_gvi.divergences.pair.view import Pair
from numpyro_gvi.foundation.gaussians import Gaussian, Triangular, whiten
from numpyro_gvi.foundation.keys import stream
from numpyro_gvi.foundation.numerics import log_mean_exp
from numpyro_gvi.tracing.gaussian_mixture import Mixture

_DRAWS = 32


def log_integral_by_mixture(pair: Pair, log_integrand: Callable[[Pair], Array]) -> Array:
    """The proposal learns a shift and a stretch of each component's noise."""
    if len(pair.pieces) > 1:
        raise pair.refusal(
            "the prior ties the sites of an AutoMixture to those of another guide. Use one AutoMixture for "
            "all of them, or PerSite."
        )
    pair.require_whole_pieces()
    q = pair.run.guide.mixture(pair.pieces[0])
    shift, log_stretch = pair.auxiliary("proposal", lambda _: (jnp.zeros(q.locs.size),) * 2)
    stretch = jnp.exp(log_stretch).reshape(q.locs.shape)
    proposal = Mixture(q.log_weights, q.push(shift), q.roots * stretch[:, None])
    return _sampled(pair, proposal, lambda point: log_integrand(pair.at(point)))


def mixture_renyi(pair: Pair, alpha: Any) -> Array | None:
    """Rényi's divergence of any order, if the guide is one mixture and the prior is Gaussian.

    Each component's own integrand is a Gaussian. Their sum is the proposal, and it is within a factor of
    ``components^|α - 1|`` of the whole integrand everywhere, so nothing is missed and nothing is learned.
    """
    prior = pair.prior_gaussian() if len(pair.pieces) == 1 and pair.pieces[0].components else None
    if prior is None:
        return None
    pair.require_whole_pieces()
    q = pair.run.guide.mixture(pair.pieces[0])
    log_masses, locs, roots = jax.vmap(partial(_tilted, prior, alpha))(*q)
    proposal = Mixture(jax.nn.log_softmax(log_masses), locs, roots)
    value = _sampled(
        pair, proposal, lambda point: alpha * q.log_prob(point) + (1 - alpha) * prior.log_prob(point)
    ) / (alpha - 1)
    return jnp.where((alpha > 1) & jnp.isnan(value), jnp.inf, value)


def _tilted(prior: Gaussian, alpha: Any, log_weight: Array, loc: Array, root: Array) -> tuple[Array, ...]:
    """The log-mass, mean and root of ``(weight * component)^α prior^(1 - α)``; NaN if it has no mass."""
    relative, identity = whiten(prior, root), jnp.eye(len(loc))
    precision = alpha * identity + (1 - alpha) * relative.T @ relative
    # Factorised from the last coordinate back, a precision gives a lower root of its inverse.
    factor = jnp.linalg.cholesky(precision[::-1, ::-1])[::-1, ::-1].T
    spread = solve_triangular(factor, identity, lower=True)
    mean = loc + (alpha - 1) * root @ (spread @ (spread.T @ (relative.T @ whiten(prior, loc - prior.loc))))
    component, tilted = Triangular(loc, root[None]), Triangular(mean, (root @ spread)[None])
    log_height = alpha * (log_weight + component.log_prob(mean)) + (1 - alpha) * prior.log_prob(mean)
    return log_height - tilted.log_prob(mean), mean, root @ spread


def _sampled(pair: Pair, proposal: Mixture, log_integrand: Callable[[Array], Array]) -> Array:
    """Each component gives equally many draws, and they count by its weight."""
    normal = jax.random.normal(stream(pair.key, 3), (pair.draws(_DRAWS) // 2, *proposal.locs.shape))
    points = jax.vmap(proposal.push)(jnp.concatenate([normal, -normal]))
    log_ratios = jax.vmap(jax.vmap(lambda point: log_integrand(point) - proposal.log_prob(point)))(points)
    return jax.nn.logsumexp(proposal.log_weights + log_mean_exp(log_ratios, 0))
