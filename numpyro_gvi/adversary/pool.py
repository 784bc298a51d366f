"""Draws that integrate against the prior at every scale of the loss.

They come from the guide, from the prior, and from a ladder of Gaussians between the prior and the data that
the loss's mean curvature defines. Each draw is weighed against the mixture of them all.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.special import logsumexp

from numpyro_gvi.divergences.divergence import Divergence
from numpyro_gvi.divergences.pair.view import Pair
from numpyro_gvi.errors import Unavailable
from numpyro_gvi.foundation.compiling import remembered, sized_jit
from numpyro_gvi.foundation.gaussians import LOG_SQRT_2PI
from numpyro_gvi.foundation.keys import fixed_key, host_random, stream, streams
from numpyro_gvi.foundation.numerics import differ, draws_within
from numpyro_gvi.result.fitted import Fitted
from numpyro_gvi.result.slopes import Slopes
from numpyro_gvi.tracing.program import Noise

GROUPS = 16


class Quadratic(NamedTuple):
    """The loss and minus the log-prior, to second order, in a basis where both are diagonal."""

    centre: np.ndarray
    #: A matrix of columns, or a vector for a diagonal one.
    basis: np.ndarray
    #: The loss's curvature along each column. The prior's is one minus that.
    share: np.ndarray
    loss_slope: np.ndarray
    prior_slope: np.ndarray

    @classmethod
    def of(cls, slopes: Slopes) -> "Quadratic":
        sd = np.maximum(slopes.sd, 1e-30)
        loss, total = slopes.curvature(slopes.loss), slopes.curvature(slopes.loss + slopes.prior)
        if loss.ndim == 1:
            basis = sd / np.sqrt(np.maximum(np.abs(total) * sd**2, 1e-8))
            share, along = loss * basis**2, [part.mean(0) * basis for part in (slopes.loss, slopes.prior)]
        else:
            curvatures, axes = np.linalg.eigh(sd[:, None] * total * sd)
            basis = sd[:, None] * axes / np.sqrt(np.maximum(np.abs(curvatures), 1e-8))
            share, axes = np.linalg.eigh(basis.T @ loss @ basis)
            basis = basis @ axes
            along = [part.mean(0) @ basis for part in (slopes.loss, slopes.prior)]
        return cls(slopes.points.mean(0), basis, np.clip(share, 0, 1 - 1e-7), *along)

    def tempered(self, coldness: float) -> tuple[np.ndarray, np.ndarray]:
        """The mean and sd, in the basis, of the prior times ``exp(-coldness * loss)``."""
        precision = coldness * self.share + 1 - self.share
        return -(coldness * self.loss_slope + self.prior_slope) / precision, precision**-0.5

    def to_points(self, own: np.ndarray) -> np.ndarray:
        return self.centre + (own * self.basis if self.basis.ndim == 1 else own @ self.basis.T)

    def from_points(self, points: np.ndarray) -> np.ndarray:
        offsets = np.nan_to_num(points - self.centre, nan=1e30)
        return offsets / self.basis if self.basis.ndim == 1 else np.linalg.solve(self.basis, offsets.T).T

    def log_densities(self, points: np.ndarray, ladder: np.ndarray) -> list[np.ndarray]:
        own = self.from_points(points)
        log_volume = np.log(self.basis).sum() if self.basis.ndim == 1 else np.linalg.slogdet(self.basis)[1]
        laws = map(self.tempered, ladder)
        return [
            -np.sum(((own - m) / s) ** 2, 1) / 2 - np.sum(np.log(s) + LOG_SQRT_2PI) - log_volume
            for m, s in laws
        ]

    def whole_ladder(self, coldest: float) -> np.ndarray:
        warmest = max(min(0.1 * np.min((1 - self.share) / np.maximum(self.share, 1e-12)), coldest / 10), 1e-8)
        rungs = np.log(coldest / warmest) * np.sqrt(len(self.share)) / 1.5
        return np.geomspace(warmest, coldest, int(np.clip(rungs, 6, 32)))


class Pool(NamedTuple):
    points: np.ndarray
    loss: np.ndarray
    log_q: np.ndarray
    log_prior: np.ndarray
    #: The best response and its price; NaN if there is none.
    response: np.ndarray
    price: float
    #: The log of each draw's share of the prior's mass.
    log_weights: np.ndarray
    from_q: np.ndarray
    from_prior: np.ndarray
    #: Whether the loss is simulated, and so differs between two calls at one point.
    noisy: bool


def best_response(divergence: Divergence, pair: Pair) -> tuple[Array, Array]:
    """The perturbation at the pair's particle, and its price: ``E_q l - D``."""
    if pair.guide_factors:
        raise Unavailable(f"the guide's factors {list(pair.guide_factors)} leave it without a known density")
    perturbation = price = jnp.zeros(())
    for weight, term, part in divergence.summands(pair):
        if not part.names and not part.prior_factors:
            continue
        value, cost = term.best_response(part)
        # A conditional term's price varies with what it is given, and so is part of the perturbation.
        if part.has_outside_parents:
            value, cost = value - cost, 0.0
        perturbation, price = perturbation + weight * value, price + weight * cost
    return perturbation, price


def _described(fitted: Fitted, pair: Pair, key: Array, responds: bool) -> tuple[Array, ...]:
    run = fitted.model_at(pair.point) if fitted.layout.discrete else pair.run.model
    response = best_response(fitted.objective.divergence, pair) if responds else (jnp.nan, jnp.nan)
    return fitted.loss(run, key), pair.log_q(), fitted.log_prior(run), *response


@sized_jit(2, passes=lambda fitted, points, _: len(points) * fitted.loss_cost)
def at_points(fitted: Fitted, points: Array, responds: bool) -> tuple[Array, ...]:
    """The loss, log q, the log-prior, the best response and its price at each point."""
    key = fixed_key()
    pair = fitted.pair(key)
    return fitted.in_batches(
        lambda own: _described(fitted, pair.at(own[0]), own[1], responds), (points, streams(key, len(points)))
    )


@sized_jit(2, 3)
def _at_own_draws(fitted: Fitted, rng_key: Array, count: int, responds: bool) -> tuple[Array, ...]:
    def at_draw(noise: Noise) -> tuple[Array, ...]:
        pair = fitted.pair(fixed_key(), noise)
        return pair.point, *_described(fitted, pair, noise.key, responds)

    return fitted.over_draws(at_draw, rng_key, count)


@sized_jit(2, 3)
def _sampled(fitted: Fitted, rng_key: Array, from_q: int, from_prior: int) -> Array:
    pair = fitted.pair(stream(rng_key, 1))
    return jnp.concatenate([pair.sample_q(from_q), *([pair.sample_prior(from_prior)] if from_prior else [])])


def can_sample_prior(fitted: Fitted) -> bool:
    return remembered(("samplable", jax.tree.structure(fitted)), lambda: _can_sample_prior(fitted))


def _can_sample_prior(fitted: Fitted) -> bool:
    if fitted.improper_sites:
        return False
    try:
        jax.eval_shape(lambda fitted: fitted.pair(fixed_key()).sample_prior(1), fitted)
    except NotImplementedError:
        return False
    return True


def is_invertible(fitted: Fitted) -> bool:
    return all(piece.invertible for piece in fitted.program.pieces.pieces)


def draw_pool(
    fitted: Fitted, rng_key: Array, quadratic: Quadratic, ladder: np.ndarray, responds: bool, most: int
) -> Pool:
    """``most`` bounds the draws from the guide in each group."""
    count = GROUPS * draws_within(2e5 / (fitted.layout.rows + fitted.layout.size), 8, most)
    if not is_invertible(fitted):
        points, loss, log_q, log_prior, response, price = (
            np.asarray(part, float) for part in _at_own_draws(fitted, rng_key, count, responds)
        )
        every, noisy = np.ones(count, bool), not all(loss.needs_density for loss in fitted.losses.values())
        return Pool(
            points,
            loss,
            log_q,
            log_prior,
            response,
            price[0],
            log_prior - log_q - np.log(count),
            every,
            ~every,
            noisy,
        )
    from_prior = count // 4 if can_sample_prior(fitted) else 0
    per_rung = GROUPS * max(1, count // GROUPS // len(ladder))
    generator = host_random(rng_key)
    laws = map(quadratic.tempered, ladder)
    rungs = [quadratic.to_points(generator.normal(mean, sd, (per_rung, len(mean)))) for mean, sd in laws]
    drawn = np.asarray(_sampled(fitted, rng_key, count, from_prior))
    points = np.concatenate([drawn, *rungs]).astype(drawn.dtype)
    # The first draws come again at the end, to see whether the loss is the same.
    found = jax.device_get(at_points(fitted, np.concatenate([points, points[:GROUPS]]), responds))
    noisy = bool(differ(*np.nan_to_num([found[0][:GROUPS], found[0][-GROUPS:]])).any())
    loss, log_q, log_prior, response, price = (np.asarray(part[:-GROUPS], float) for part in found)
    loss = np.where(np.isnan(loss), np.inf, loss)
    log_q, log_prior = (np.where(np.isfinite(part), part, -np.inf) for part in (log_q, log_prior))
    laws_here = np.stack([log_q, log_prior, *quadratic.log_densities(points.astype(float), ladder)])
    counts = np.array([count, from_prior, *[per_rung] * len(ladder)])
    log_weights = log_prior - logsumexp(laws_here, 0, b=counts[:, None])
    index = np.arange(len(points))
    sources = index < count, (index >= count) & (index < count + from_prior)
    return Pool(points, loss, log_q, log_prior, response, price[0], log_weights, *sources, noisy)
