"""Importance sampling under a mixture guide, from a proposal that mixes as many Gaussians."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from numpyro_gvi.keys import stream
from numpyro_gvi.numerics import log_mean_exp
from numpyro_gvi.tracing.mixture import Mixture
from numpyro_gvi.tracing.pair import Pair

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


def _sampled(pair: Pair, proposal: Mixture, log_integrand: Callable[[Array], Array]) -> Array:
    """Each component gives equally many draws, and they count by its weight."""
    normal = jax.random.normal(stream(pair.key, 3), (pair.draws(_DRAWS) // 2, *proposal.locs.shape))
    points = jax.vmap(proposal.push)(jnp.concatenate([normal, -normal]))
    log_ratios = jax.vmap(jax.vmap(lambda point: log_integrand(point) - proposal.log_prob(point)))(points)
    return jax.nn.logsumexp(proposal.log_weights + log_mean_exp(log_ratios, 0))
