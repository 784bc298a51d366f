"""The duality gap: how far the objective lies above its minimum over all distributions."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.special import logsumexp, softmax

from numpyro_gvi.adversary.floor import Floor, along
from numpyro_gvi.adversary.pool import GROUPS, Pool, Quadratic
from numpyro_gvi.divergences.conjugates import Best, Conjugate
from numpyro_gvi.errors import Unavailable
from numpyro_gvi.fitting.newton import descend
from numpyro_gvi.foundation.compiling import sized_jit
from numpyro_gvi.foundation.numerics import safe_sqrt
from numpyro_gvi.result.fitted import Fitted

_SAMPLING = "importance sampling"
#: Importance weights with a heavier Pareto tail give no usable estimate (Vehtari et al., 2024).
GOOD_KHAT = 0.7
# The draws that an estimate needs, and the share of effective ones above which no tail matters.
_FEWEST_EFFECTIVE, _NEARLY_EQUAL = 100, 0.2


class Gap(NamedTuple):
    """How much a guide with no constraints could lower the objective.

    Every estimator errs towards too small a gap, as it can miss a mode. A large gap is evidence; a small
    one proves nothing.

    Attributes
    ----------
    value, se
        The estimate and its Monte Carlo error.
    method
        How it was estimated, or why it was not.
    status
        ``"estimate"``; ``"at least"`` if the sampler was seen to miss mass; or ``"unavailable"``.
    khat
        The Pareto shape of the importance weights, if there are any.
    atom
        The mass that the unconstrained optimum puts on the loss's minimiser.
    """

    value: float
    se: float
    method: str
    status: str
    khat: float | None = None
    atom: float = 0.0

    @classmethod
    def unavailable(cls, reason: str) -> "Gap":
        return cls(np.nan, np.nan, reason, "unavailable")


def pareto_shape(weights: np.ndarray) -> float:
    tail = np.sort(weights)[-int(min(len(weights) / 5, 3 * np.sqrt(len(weights)))) - 1 :]
    excess = tail[1:] - tail[0]
    if not excess[len(excess) // 2] > 0:
        return np.inf if excess[-1] > 1e-3 * tail[-1] else -np.inf
    # The posterior mean of Zhang and Stephens (2009), over their grid of shape / scale.
    excess, size = excess / excess[len(excess) // 2], 30 + int(np.sqrt(len(excess)))
    quartile = max(excess[len(excess) // 4], 1e-3)
    ratios = (np.sqrt(size / (np.arange(size) + 0.5)) - 1) / (3 * quartile) - 1 / excess[-1]
    shapes = np.log1p(ratios[:, None] * excess).mean(1)
    likelihoods = len(excess) * (np.log(ratios / shapes) - shapes - 1)
    return float(np.log1p(softmax(likelihoods) @ ratios * excess).mean())


def judged(value: float, se: float, method: str, weights: np.ndarray, atom: float = 0.0) -> Gap:
    """A gap whose status follows from its importance weights."""
    weights = weights / weights.max() if weights.max() > 0 else np.eye(1, len(weights))[0]
    khat, effective = pareto_shape(weights), weights.sum() ** 2 / np.sum(weights**2)
    # Weights that are nearly equal have a tail whose shape means nothing.
    sound = effective > _NEARLY_EQUAL * len(weights) or (khat < GOOD_KHAT and effective > _FEWEST_EFFECTIVE)
    return Gap(max(float(value), 0.0), float(se), method, "estimate" if sound else "at least", khat, atom)


def jackknife(estimates: list[float]) -> float:
    """The standard error, from the estimates that each leave out one group."""
    return float(np.std(estimates) * np.sqrt(len(estimates) - 1))


def _subsets(pool: Pool) -> list[np.ndarray]:
    """All the draws, and then all but each group."""
    groups = np.arange(len(pool.loss)) % GROUPS
    return [groups != group for group in range(-1, GROUPS)]


def of_kl(pool: Pool, weight: float) -> Gap:
    # Both terms come from the same draws, so that the noise of a good guide cancels.
    own = pool.loss / weight + pool.log_q - pool.log_prior
    log_terms = pool.log_weights - pool.loss / weight
    gaps = [
        weight * (own[kept & pool.from_q].mean() + logsumexp(log_terms[kept]) - np.log(kept.mean()))
        for kept in _subsets(pool)
    ]
    return judged(gaps[0], jackknife(gaps[1:]), _SAMPLING, np.exp(log_terms - log_terms.max()))


def conjugates(conjugate: Conjugate, pool: Pool, h: np.ndarray, peak: float = -np.inf) -> list[Best]:
    """The conjugate from all the draws and without each group. ``peak`` is h's maximum off the draws."""
    h, found = np.append(np.nan_to_num(h, nan=-np.inf, neginf=-np.inf), peak), []
    for kept in _subsets(pool):
        log_weights = np.append(pool.log_weights[kept] - logsumexp(pool.log_weights[kept]), -np.inf)
        found.append(Best(*conjugate(np.maximum(h[np.append(kept, True)], -1e100), log_weights)))
    return found


def by_conjugate(
    conjugate: Conjugate, pool: Pool, floor: Floor, weight: float, divergences: np.ndarray
) -> Gap:
    """``divergences`` holds independent estimates of the fit's weighted divergence."""
    bests = conjugates(conjugate, pool, -pool.loss / weight, -floor.loss / weight)
    if bests[0].atom and not floor.bounded:
        raise Unavailable(
            "the loss has no lower bound, and so under this divergence neither has the objective"
        )
    gaps = [
        pool.loss[kept & pool.from_q].mean() + weight * best.value
        for kept, best in zip(_subsets(pool), bests, strict=True)
    ]
    se = np.hypot(jackknife(gaps[1:]), divergences.std(ddof=1) / np.sqrt(len(divergences)))
    return judged(gaps[0] + divergences.mean(), se, _SAMPLING, bests[0].masses, bests[0].atom)


@sized_jit()
def _transport_gains(
    fitted: Fitted, divergence: Any, weight: Array, basis: Array, points: Array, key: Array
) -> Array:
    pair = fitted.pair(key)
    to_prior = divergence.transport(pair).to_prior

    def gain(point: Array) -> Array:
        target = divergence.in_space(pair, to_prior(point)[None])[0]

        def cost(offset: Array) -> Array:
            moved = point + along(basis, offset)
            square = jnp.sum((divergence.in_space(pair, moved[None])[0] - target) ** 2)
            return fitted.loss(fitted.model_at(moved), key) + weight * (
                square if divergence.squared else safe_sqrt(square)
            )

        start = jnp.zeros_like(point)
        return jnp.fmax(
            -jnp.diff(jax.vmap(cost)(jnp.stack([start, descend(jax.grad(cost), start, 150)])))[0], 0.0
        )

    return fitted.in_batches(gain, points)


def by_transport(
    fitted: Fitted, divergence: Any, weight: float, quadratic: Quadratic, pool: Pool, key: Array
) -> Gap:
    """Move each draw of the guide to where its loss and its distance from its partner add up least."""
    if not divergence.convex:
        raise Unavailable(
            "the root of the squared distance is not convex in q; Wasserstein(2, squared=True) is"
        )
    gains = np.asarray(
        _transport_gains(fitted, divergence, weight, quadratic.basis, pool.points[pool.from_q][:1024], key),
        float,
    )
    return Gap(
        float(gains.mean()),
        float(gains.std() / np.sqrt(len(gains))),
        "descent from transported draws",
        "estimate",
    )
