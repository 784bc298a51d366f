"""Importance sampling from a proposal that is tied to the guide and learned beside it.

Draws from the guide itself miss the integrand as the dimension grows, and Rényi's divergence then turns
into KL in silence. The proposal shifts and stretches the guide's noise. The log of the estimate is too low
on average, so the same optimiser that lowers the objective also tightens it.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from numpyro_gvi.divergences.mixture_proposal import log_integral_by_mixture
from numpyro_gvi.divergences.pair.view import Pair
from numpyro_gvi.foundation.gaussians import standard_log_prob
from numpyro_gvi.foundation.keys import stream, streams
from numpyro_gvi.foundation.numerics import log_mean_exp
from numpyro_gvi.tracing.private import is_finished_scan_site

_DRAWS = 32


def log_integral_by_proposal(pair: Pair, log_integrand: Callable[[Pair], Array]) -> Array:
    """The log of the integral, over the pair's points, of a function that is given the pair at a point."""
    if any(piece.components for piece in pair.pieces):
        return log_integral_by_mixture(pair, log_integrand)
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
