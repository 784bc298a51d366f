"""Importance sampling from a proposal that is tied to the guide and learned beside it.

Draws from the guide itself miss the integrand as the dimension grows, and Rényi's divergence then turns
into KL in silence. The proposal shifts and stretches the guide's noise. The log of the estimate is too low
on average, so the same optimiser that lowers the objective also tightens it.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.linalg import solve_triangular

from numpyro_gvi.gaussians import Gaussian, Triangular, standard_log_prob, whiten
from numpyro_gvi.keys import stream, streams
from numpyro_gvi.numerics import log_mean_exp
from numpyro_gvi.tracing.guide_run import Mixture
from numpyro_gvi.tracing.pair import Pair
from numpyro_gvi.tracing.private import is_finished_scan_site

_DRAWS = 32


def log_integral_by_proposal(pair: Pair, log_integrand: Callable[[Pair], Array]) -> Array:
    """The log of the integral, over the pair's points, of a function that is given the pair at a point."""
    if any(piece.components for piece in pair.pieces):
        return _by_learned_mixture(pair, log_integrand)
    q = pair.q_gaussian()
    size = len(pair.noise_indices()) if q is None else q.noise_size
    sizes = {"": size} | ({} if q is not None else _sources_without_noise(pair))
    tilts = dict(
        pair.auxiliary("proposal", lambda _: {k: (jnp.zeros(n), jnp.zeros(n)) for k, n in sizes.items()})
    )
    shift, log_stretch = tilts.pop("")

    def log_weight(normal: Array, key: Array) -> Array:
        moved = shift + jnp.exp(log_stretch) * normal
        q_over_proposal = jnp.sum(standard_log_prob(moved) - standard_log_prob(normal) + log_stretch)
        if q is not None:
            at_draw = pair.at(q.push(moved))
        else:
            at_draw = pair.redrawn(moved, key, tilts)
            q_over_proposal += at_draw.run.guide.drive.log_tilt
        return log_integrand(at_draw) - at_draw.log_q() + q_over_proposal

    count = pair.draws(_DRAWS)
    normal = jax.random.normal(stream(pair.key, 3), (count, size))
    return log_mean_exp(jax.vmap(log_weight)(normal, streams(stream(pair.key, 4), count)))


def _by_mixture(pair: Pair, proposal: Mixture, log_integrand: Callable[[Array], Array]) -> Array:
    """Each component gives equally many draws, and they count by its weight."""
    normal = jax.random.normal(stream(pair.key, 3), (pair.draws(_DRAWS) // 2, *proposal.locs.shape))
    points = jax.vmap(proposal.push)(jnp.concatenate([normal, -normal]))
    log_ratios = jax.vmap(jax.vmap(lambda point: log_integrand(point) - proposal.log_prob(point)))(points)
    return jax.nn.logsumexp(proposal.log_weights + log_mean_exp(log_ratios, 0))


def _by_learned_mixture(pair: Pair, log_integrand: Callable[[Pair], Array]) -> Array:
    if len(pair.pieces) > 1:
        raise pair.refusal(
            "the prior ties the sites of an AutoMixture to those of another guide. Use one AutoMixture for "
            "all of them, or PerSite."
        )
    pair.require_whole_pieces()
    q = pair.run.guide.mixture(pair.pieces[0])
    shift, log_stretch = pair.auxiliary("proposal", lambda _: (jnp.zeros(q.locs.shape),) * 2)
    proposal = Mixture(q.log_weights, q.push(shift), q.roots * jnp.exp(log_stretch)[:, None])
    return _by_mixture(pair, proposal, lambda point: log_integrand(pair.at(point)))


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
    log_masses, locs, roots = jax.vmap(lambda *component: _tilted(*component, prior, alpha))(*q)
    proposal = Mixture(jax.nn.log_softmax(log_masses), locs, roots)
    value = _by_mixture(
        pair, proposal, lambda point: alpha * q.log_prob(point) + (1 - alpha) * prior.log_prob(point)
    ) / (alpha - 1)
    return jnp.where((alpha > 1) & jnp.isnan(value), jnp.inf, value)


def _tilted(log_weight: Array, loc: Array, root: Array, prior: Gaussian, alpha: Any) -> tuple[Array, ...]:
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


def _sources_without_noise(pair: Pair) -> dict[str, int]:
    """The guide's sites that are no function of Normal noise, with their numbers of coordinates."""
    sizes = {}
    for piece in pair.pieces:
        for name in piece.sources:
            site = pair.run.guide.sites[name]
            if is_finished_scan_site(site):
                raise pair.refusal(
                    f"the guide draws {name!r} inside a scan, where no proposal can be tied to it. Use KL, "
                    "or an autoguide."
                )
            if name not in pair.program.pieces.noise:
                direct = piece.kind == "direct"
                sizes[name] = pair.layout.latents[name].size if direct else jnp.size(site["value"])
    return sizes
