"""The gradients and Hessians of the terms of a fit's energy: its losses and its priors."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jax import Array

from numpyro_gvi.divergences.schedule import LAST_STEP
from numpyro_gvi.foundation.compiling import exact_products, sized_jit
from numpyro_gvi.foundation.keys import fixed_key
from numpyro_gvi.foundation.staging import staged
from numpyro_gvi.guides.nested import turned
from numpyro_gvi.result.fitted import Fitted

# Products are taken this many at a time, which bounds the memory and needs one program for any number.
_BATCH = 16
# About as many products as measuring a hierarchy takes.
_PASSES = 2000


@sized_jit(passes=lambda fitted, *_: _PASSES * fitted.loss_cost)
def _products(
    fitted: Fitted, turning: Any, point: Array, weights: Array, vectors: Array
) -> tuple[Array, Array]:
    def energy(point: Array) -> Array:
        point, log_slopes = turned(point, *turning)
        run, by_site = fitted.model_at(point), fitted.layout.unpack(log_slopes)
        losses = fitted.site_losses(run, fixed_key())
        priors = [run.log_joint_prior([name]) + by_site[name].sum() for name in fitted.layout.latents]
        priors += map(run.log_prior, fitted.objective.prior_factors)
        return weights @ jnp.stack([*(losses[name] for name in fitted.losses), *(-prior for prior in priors)])

    with exact_products():
        gradient, times = jax.linearize(staged(jax.grad(staged(energy))), point)
        return gradient, jax.vmap(times)(vectors)


class EnergyTerms:
    """``loss / strength - log prior``. A *term* is a vector of weights on the sites, as in `sites`."""

    def __init__(self, fitted: Fitted, turning: tuple[np.ndarray, np.ndarray]) -> None:
        self.turning, self._products = turning, _products.for_a_loop()
        self.fitted, self.dtype = fitted, jnp.result_type(float)
        self.sites = [*fitted.losses, *fitted.layout.latents, *fitted.objective.prior_factors]
        strength = float(fitted.objective.divergence.strength(LAST_STEP))
        self.whole = np.where(np.arange(len(self.sites)) < len(fitted.losses), 1 / strength, 1.0)

    def products(
        self, point: np.ndarray, term: np.ndarray, vectors: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The term's gradient, and its Hessian times each row of ``vectors``."""
        padded = np.zeros((-(-len(vectors) // _BATCH), _BATCH, len(point)), self.dtype)
        padded.reshape(-1, len(point))[: len(vectors)] = vectors
        found = [
            self._products(self.fitted, self.turning, point.astype(self.dtype), term.astype(self.dtype), v)
            for v in padded
        ]
        return np.asarray(found[0][0], float), np.vstack([each[1] for each in found], dtype=float)[
            : len(vectors)
        ]


class Pattern(NamedTuple):
    """Coordinates of the flat vector, by their part in the Hessian."""

    scales: np.ndarray
    locals: np.ndarray
    core: np.ndarray
    #: The links among the locals, and colours that tell them apart.
    graph: Any
    colours: np.ndarray

    @property
    def rest(self) -> np.ndarray:
        return np.concatenate([self.locals, self.core])


class Expansion(NamedTuple):
    """One term's gradient and sparse Hessian in the rest, and that gradient's slopes in the scales."""

    gradient: np.ndarray
    hessian: Any
    cross: np.ndarray


def expansion(energy: EnergyTerms, pattern: Pattern, point: np.ndarray, term: np.ndarray) -> Expansion:
    colours, dense = pattern.colours.max(initial=-1) + 1, np.concatenate([pattern.core, pattern.scales])
    vectors = np.zeros((colours + len(dense), len(point)), np.float32)
    vectors[pattern.colours, pattern.locals] = vectors[colours + np.arange(len(dense)), dense] = 1
    gradient, products = energy.products(point, term, vectors)
    by_colour, by_core, by_scale = np.split(products[:, pattern.rest], [colours, colours + len(pattern.core)])
    rows, columns = pattern.graph.nonzero()
    within = scipy.sparse.csr_array(
        (by_colour[pattern.colours[columns], rows], (rows, columns)), pattern.graph.shape
    )
    border, core = map(scipy.sparse.csr_array, np.split(by_core, [len(pattern.locals)], 1))
    hessian = scipy.sparse.block_array([[within, border.T], [border, core]], format="csr")
    return Expansion(gradient[pattern.rest], (hessian + hessian.T) / 2, by_scale.T)
