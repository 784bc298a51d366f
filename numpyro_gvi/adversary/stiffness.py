"""Is the guide too stiff?"""

from typing import NamedTuple

import jax
import numpy as np
from jax import Array

from numpyro_gvi.adversary.pool import Pool
from numpyro_gvi.foundation.compiling import sized_jit
from numpyro_gvi.foundation.keys import fixed_key
from numpyro_gvi.result.fitted import Fitted
from numpyro_gvi.result.slopes import Slopes

#: An sd that is too small by this factor is reported.
SEVERALFOLD = 2.0
_LANCZOS_STEPS = 40
# Of a unit diagonal: no curvature in float64, and a negative one that is more than float32's noise.
_FLAT, _NOT_CONVEX = 1e-9, -1e-3


class Flatness(NamedTuple):
    """The sd of the perturbed loss under the guide, which is 0 at the optimum over all distributions.

    ``shares`` holds, by site, each coordinate's mean squared slope of it, per sd given the others.
    """

    value: float
    shares: dict[str, np.ndarray]


def flatness(fitted: Fitted, pool: Pool, slopes: Slopes, weight: float) -> Flatness:
    gradient = slopes.loss + weight * (slopes.guide + slopes.prior)
    shares = np.mean(gradient**2, 0) / np.mean(slopes.guide**2, 0)
    return Flatness(float(np.std((pool.loss + pool.response)[pool.from_q])), fitted.layout.unpack(shares))


def understatement(fitted: Fitted, slopes: Slopes, strength: float) -> np.ndarray:
    """By what factor each sd is too small because the guide lacks correlations that the loss has.

    It compares the ratio of marginal to conditional sd under the curvature with that under the guide, so
    it does not depend on the width that the divergence chose.
    """
    curvature = slopes.curvature(slopes.loss + strength * slopes.prior)
    if curvature.ndim == 1:
        if not all(piece.diagonal for piece in fitted.program.pieces.pieces):
            return np.ones(len(curvature))
        return _by_lanczos(fitted, slopes.points.mean(0), np.abs(curvature) + 1e-300, strength)
    correlation = np.atleast_2d(np.corrcoef(slopes.points.T))
    return np.sqrt(np.maximum(_inflation(curvature) / _inflation(np.nan_to_num(correlation)), 1))


def _inflation(matrix: np.ndarray) -> np.ndarray:
    """Each coordinate's marginal variance over its conditional one, given a precision or a covariance."""
    scale = np.sqrt(np.abs(matrix.diagonal())) + 1e-300
    values, vectors = np.linalg.eigh(matrix / scale / scale[:, None])
    # Along a direction of no curvature, or of a negative one, nothing can be said.
    return np.maximum(vectors[:, values > _FLAT] ** 2 @ (1 / values[values > _FLAT]), 1)


@sized_jit()
def _hessian_times(fitted: Fitted, point: Array, strength: Array, vector: Array) -> Array:
    def energy(point: Array) -> Array:
        run = fitted.model_at(point)
        return fitted.loss(run, fixed_key()) - strength * fitted.log_prior(run)

    return jax.jvp(jax.grad(energy), (point,), (vector,))[1]


def _by_lanczos(fitted: Fitted, mean: np.ndarray, diagonal: np.ndarray, strength: float) -> np.ndarray:
    """A lower bound from the flattest directions, which is all that thousands of coordinates allow."""
    scale, vector = diagonal**-0.5, np.random.default_rng(0).standard_normal(len(mean))
    basis, images = np.zeros((0, len(mean))), []
    for _ in range(_LANCZOS_STEPS):
        for _ in range(2):
            vector = vector - (basis @ vector) @ basis
        if not np.linalg.norm(vector) > 1e-5:
            break
        basis = np.vstack([basis, vector / np.linalg.norm(vector)])
        vector = scale * np.asarray(_hessian_times(fitted, mean, strength, scale * basis[-1]), float)
        images.append(np.nan_to_num(vector))
    values, vectors = np.linalg.eigh(basis @ np.transpose(images))
    if values[0] < _NOT_CONVEX:
        return np.ones(len(mean))
    return np.sqrt(np.maximum((basis.T @ vectors) ** 2 @ (1 / np.maximum(values, 1e-6)), 1))
