"""The loss's and the prior's mean slopes and curvatures under the guide, from gradients alone."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_gvi.foundation.compiling import sized_jit
from numpyro_gvi.foundation.numerics import draws_within
from numpyro_gvi.guides.slots import slots_of
from numpyro_gvi.result.fitted import Fitted
from numpyro_gvi.tracing.program import Noise, Params

#: The most coordinates for which whole Hessians are estimated.
DENSE_CURVATURE = 200


class Slopes(NamedTuple):
    """Draws from the guide in mirrored pairs, with the gradients of L and of minus the log-prior at each."""

    points: np.ndarray
    loss: np.ndarray
    prior: np.ndarray
    #: The gradient of the guide's log-density; NaN if that is known only at its draws.
    guide: np.ndarray

    @property
    def sd(self) -> np.ndarray:
        return self.points.std(0)

    def curvature(self, gradients: np.ndarray) -> np.ndarray:
        """The mean Hessian, by Stein's identity; only its diagonal, as a vector, in many coordinates.

        As a regression of the gradients on the draws, it is exact for a quadratic.
        """
        sd = np.maximum(self.sd, 1e-300)
        scores, centred = (self.points - self.points.mean(0)) / sd, gradients - gradients.mean(0)
        if scores.shape[1] > DENSE_CURVATURE:
            return np.mean(scores * centred, 0) / sd
        hessian = np.linalg.lstsq(scores, centred, rcond=1e-7)[0] / sd[:, None]
        return (hessian + hessian.T) / 2

    def own_curvature(self, gradients: np.ndarray) -> np.ndarray:
        curvature = self.curvature(gradients)
        return curvature if curvature.ndim == 1 else curvature.diagonal()


@sized_jit(2)
def _gradients(fitted: Fitted, rng_key: Array, count: int) -> tuple[Array, ...]:
    invertible = all(piece.invertible for piece in fitted.program.pieces.pieces)

    def at_draw(noise: Noise) -> tuple[Array, ...]:
        pair = fitted.pair(rng_key, noise)

        def terms(point: Array) -> tuple[Array, ...]:
            run = fitted.model_at(point)
            return fitted.loss(run, noise.key), -fitted.log_prior(run)

        pull_back = jax.vjp(terms, pair.point)[1]
        loss, prior = (pull_back(tuple(unit))[0] for unit in np.eye(2, dtype=pair.point.dtype))
        guide = jax.grad(pair.log_q)(pair.point) if invertible else jnp.full_like(loss, jnp.nan)
        return pair.point, loss, prior, guide

    return fitted.over_draws(at_draw, rng_key, count, paired=True)


def slopes(fitted: Fitted, rng_key: Array) -> Slopes:
    size = fitted.layout.size
    affordable = draws_within(2e7 / (fitted.layout.rows + size), 32, 1024)
    count = max(affordable, 8 * size) if size <= DENSE_CURVATURE else min(affordable, 128)
    found = [np.asarray(part, float) for part in _gradients(fitted, rng_key, count)]
    usable = np.isfinite(np.hstack(found[:3])).all(1)
    return Slopes(*(part[usable] for part in found))


@sized_jit()
def divergence_slope(fitted: Fitted, rng_key: Array) -> Array:
    """The divergence's gradient in each coordinate's mean; NaN where that is no parameter of the guide."""
    program, setting = fitted.program, fitted.setting
    slots = [slot for slot in slots_of(program) if not slot.logits]

    def divergence(locs: Params) -> Array:
        moved, noise = setting._replace(params=setting.params | locs), fitted.noise(rng_key, 16, paired=True)
        terms = fitted.objective.terms(program, fitted.data, moved, noise, rng_key, precise=True)
        return sum(terms.divergences.values(), jnp.zeros(()))

    gradients = jax.grad(divergence)({slot.loc: setting.params[slot.loc] for slot in slots})
    slope = jnp.full(fitted.layout.size, jnp.nan)
    for slot in slots:
        slope = slope.at[fitted.layout.indices(slot.latents)].set(gradients[slot.loc].ravel())
    return slope
