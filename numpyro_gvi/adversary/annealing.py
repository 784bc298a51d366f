"""KL's gap by annealed importance sampling from the guide (Neal, 2001)."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.special import logsumexp

from numpyro_gvi.adversary.floor import along
from numpyro_gvi.adversary.gap import Gap, jackknife
from numpyro_gvi.adversary.pool import Pool, Quadratic
from numpyro_gvi.foundation.compiling import sized_jit
from numpyro_gvi.result.fitted import Fitted

_CHAINS, _TEMPERATURES, _LEAPFROGS = 64, 400, 8


@sized_jit(repeated=True)
def _log_weights(
    fitted: Fitted,
    weight: Array,
    centre: Array,
    basis: Array,
    precisions: Array,
    points: Array,
    rng_key: Array,
) -> Array:
    import blackjax

    pair, kernel = fitted.pair(rng_key), blackjax.hmc.build_kernel()

    def log_ratio(own: Array) -> Array:
        point = centre + along(basis, own)
        run = fitted.model_at(point)
        return fitted.log_prior(run) - fitted.loss(run, rng_key) / weight - pair.log_q(point)

    def anneal(
        carry: tuple[Array, Array], inputs: tuple[Array, Array, Array]
    ) -> tuple[tuple[Array, Array], Array]:
        (points, step_size), (coldness, rise, key) = carry, inputs

        precision = (1 - coldness) * precisions[0] + coldness * precisions[1]
        metric = 1 / precision if precision.ndim == 1 else jnp.linalg.inv(precision)

        def log_density(point: Array) -> Array:
            return pair.log_q(centre + along(basis, point)) + coldness * log_ratio(point)

        def move(key: Array, point: Array, stretch: Array) -> tuple[Array, Array]:
            state, info = kernel(
                key,
                blackjax.hmc.init(point, log_density),
                log_density,
                stretch * step_size,
                metric,
                _LEAPFROGS,
            )
            return state.position, info.acceptance_rate

        # A step size that varies keeps a path from ending where it began.
        stretches = jax.random.uniform(key, (_CHAINS,), minval=0.5, maxval=1.0)
        moved, accepted = jax.vmap(move)(jax.random.split(key, _CHAINS), points, stretches)
        return (moved, step_size * jnp.exp(0.5 * (accepted.mean() - 0.8))), rise * jax.vmap(log_ratio)(points)

    ladder = (1 - jnp.cos(jnp.linspace(0, jnp.pi, _TEMPERATURES + 1))) / 2
    inputs = ladder[1:], jnp.diff(ladder), jax.random.split(rng_key, _TEMPERATURES)
    return jax.lax.scan(anneal, (points, jnp.asarray(0.3, points.dtype)), inputs)[1].sum(0)


def by_annealing(fitted: Fitted, weight: float, quadratic: Quadratic, pool: Pool, rng_key: Array) -> Gap:
    points, basis = pool.points[pool.from_q].astype(float), quadratic.basis
    # The chains move in the quadratic's basis, where the target's curvature is diagonal.
    target = quadratic.tempered(1 / weight)[1] ** -2
    own = quadratic.from_points(points)
    if basis.ndim == 1:
        precisions = np.stack([1 / own.var(0), target])
    else:
        precisions = np.stack([np.linalg.inv(np.atleast_2d(np.cov(own.T))), np.diag(target)])
    inputs = quadratic.centre, basis, precisions, own[:_CHAINS]
    log_weights = np.asarray(_log_weights(fitted, weight, *inputs, rng_key), float)
    own = (pool.loss / weight + pool.log_q - pool.log_prior)[pool.from_q]
    without_each = [logsumexp(np.delete(log_weights, chain)) for chain in range(_CHAINS)]
    value = weight * (own.mean() + logsumexp(log_weights) - np.log(_CHAINS))
    se = weight * np.hypot(jackknife(without_each), own.std() / np.sqrt(len(own)))
    effective = np.exp(2 * logsumexp(log_weights) - logsumexp(2 * log_weights))
    status = "estimate" if effective > _CHAINS / 4 else "at least"
    return Gap(max(float(value), 0.0), float(se), "annealed importance sampling", status)
