"""The Fisher divergence."""

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array
from jax.scipy.linalg import cho_solve

from numpyro_gvi.divergences.divergence import Divergence, Estimate
from numpyro_gvi.divergences.pair.requirements import additive_scale
from numpyro_gvi.divergences.pair.view import Pair
from numpyro_gvi.foundation.gaussians import DENSE_LIMIT, Diagonal, Gaussian, whiten
from numpyro_gvi.tracing.wrappers import innermost

_DRAWS = 32


class Fisher(Divergence):
    """``E_q |∇ log(q / prior)|²``, in unconstrained space. Its posterior is too wide, and depends on units.

    Examples
    --------
    >>> Fisher()
    Fisher()
    """

    needs_density = handles_scales = True

    def between(self, pair: Pair) -> Estimate:
        return Estimate.total(_fisher(part).times(additive_scale(part)) for part in pair.components())


def _fisher(pair: Pair) -> Estimate:
    gaussians = pair.gaussians()
    if gaussians and (pair.size <= DENSE_LIMIT or isinstance(gaussians[0], Diagonal)):
        return Estimate.of(pair, _gaussian_fisher(*gaussians), "closed form, in unconstrained space")
    score_gap = jax.grad(lambda point: pair.log_q(point) - pair.log_prior(point))
    gaps = jax.vmap(score_gap)(pair.sample_q(pair.draws(_DRAWS)))
    if not _is_smooth(pair):
        raise pair.refusal(
            "the prior's score jumps, as Laplace's does, and a sampled gradient cannot see a jump. Use a "
            "smooth prior such as StudentT, or another divergence."
        )
    return Estimate.of(pair, jnp.mean(jnp.sum(gaps**2, 1)), "Monte Carlo, in unconstrained space")


def _is_smooth(pair: Pair) -> bool:
    sites = [run.sites[name] for run in pair.run for name in pair.names]
    return not any(isinstance(innermost(site["fn"]), dist.Laplace | dist.AsymmetricLaplace) for site in sites)


def _gaussian_fisher(q: Gaussian, prior: Gaussian) -> Array:
    at_centre = jnp.sum(jax.grad(prior.log_prob)(q.loc) ** 2)
    if isinstance(q, Diagonal) and isinstance(prior, Diagonal):
        return at_centre + jnp.sum((q.scale / prior.scale**2 - 1 / q.scale) ** 2)
    gap = cho_solve((prior.tril, True), q.tril) - whiten(q, jnp.eye(q.size)).T
    return at_centre + jnp.sum(gap**2)
