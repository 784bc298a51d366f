"""The maximum mean discrepancy."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_gvi.divergences.conjugates import Vector
from numpyro_gvi.divergences.divergence import Estimate
from numpyro_gvi.divergences.metric import Metric
from numpyro_gvi.divergences.pair.view import Pair
from numpyro_gvi.divergences.smooth_forms import KernelDistance, Smooth
from numpyro_gvi.errors import GVIError
from numpyro_gvi.foundation.gaussians import DENSE_LIMIT, Diagonal, Gaussian, Triangular
from numpyro_gvi.foundation.kernels import RBF, KernelLike, checked_kernel, gram
from numpyro_gvi.foundation.numerics import safe_sqrt

_DRAWS = 64


class MMD(Metric):
    """The squared maximum mean discrepancy, ``E k(q, q) - 2 E k(q, prior) + E k(prior, prior)``.

    It is bounded, so alone it gives a point. Its use is beside another divergence, or in `Aggregate`.

    Parameters
    ----------
    kernel
        `RBF`, `IMQ`, or a function ``k(x, y)`` of two vectors. The default is ``RBF(1.0)``.
    squared
        False takes the square root, whose sampled estimate is biased near 0.
    space
        ``"unconstrained"`` or ``"constrained"``: where the kernel acts.

    References
    ----------
    Gretton, Borgwardt, Rasch, Schölkopf and Smola (2012), A kernel two-sample test.

    Examples
    --------
    >>> MMD(RBF(2.0))
    MMD(kernel=RBF(bandwidth=2), squared=True, space='unconstrained')
    """

    def __init__(
        self, kernel: KernelLike | None = None, *, squared: bool = True, space: str = "unconstrained"
    ) -> None:
        self.kernel, self.squared = RBF() if kernel is None else checked_kernel(kernel), bool(squared)
        super().__init__(space)

    def between(self, pair: Pair) -> Estimate:
        gaussians = self.gaussians(pair) if type(self.kernel) is RBF else None
        if gaussians and (pair.size <= DENSE_LIMIT or isinstance(gaussians[0], Diagonal)):
            q, prior = gaussians
            self.kernel(q.loc, prior.loc)  # Checks the number of bandwidths.
            square = self.mean_kernel(q, q) - 2 * self.mean_kernel(q, prior) + self.mean_kernel(prior, prior)
            route = "closed form"
        else:
            count = pair.draws(_DRAWS, 512)
            x, y = self.in_space(pair, pair.sample_q(count)), self.in_space(pair, pair.sample_prior(count))
            square = self._within(x) - 2 * gram(self.kernel, x, y).mean() + self._within(y)
            route = "U-statistic"
        return Estimate.of(pair, square if self.squared else safe_sqrt(square), self.route(route))

    def best_response(self, pair: Pair) -> tuple[Array, Any]:
        factor = 2.0 if self.squared else 1 / self.estimate(pair).value
        gaussians = self.gaussians(pair) if type(self.kernel) is RBF else None
        count = pair.draws(_DRAWS, 512)
        samples = [self.in_space(pair, sample(count)) for sample in (pair.sample_q, pair.sample_prior)]

        def witness(draw: Pair) -> Array:
            if gaussians:
                means = [
                    self.mean_kernel(law, Diagonal(draw.point, jnp.zeros(pair.size))) for law in gaussians
                ]
            else:
                point = self.in_space(pair, draw.point[None])
                means = [gram(self.kernel, point, sample).mean() for sample in samples]
            return factor * (means[0] - means[1])

        return self.priced(pair, witness)

    def smooth_form(self, prior: Vector, locations: Callable[[], np.ndarray]) -> Smooth:
        return KernelDistance(prior, _gram_root(self, locations()), self.squared)

    def _within(self, points: Array) -> Array:
        others = 1 - jnp.eye(len(points))
        return jnp.sum(gram(self.kernel, points, points) * others) / others.sum()

    def mean_kernel(self, first: Gaussian, second: Gaussian) -> Array:
        """The RBF kernel's mean over two Gaussians."""
        assert isinstance(self.kernel, RBF)
        width = jnp.broadcast_to(self.kernel.bandwidth, (first.size,))
        blurred: Gaussian
        if isinstance(first, Diagonal) and isinstance(second, Diagonal):
            blurred = Diagonal(first.loc, jnp.sqrt(first.scale**2 + second.scale**2 + width**2))
        else:
            covariance = first.tril @ first.tril.T + second.tril @ second.tril.T + jnp.diag(width**2)
            blurred = Triangular(first.loc, jnp.linalg.cholesky(covariance)[None])
        return jnp.exp(jnp.sum(jnp.log(width) - blurred.log_scales) - blurred.mahalanobis(second.loc) / 2)


def _gram_root(term: MMD, points: np.ndarray) -> np.ndarray:
    with jax.enable_x64():
        matrix = np.asarray(jax.jit(lambda points: gram(term.kernel, points, points))(points))
    symmetric = np.isfinite(matrix).all() and np.allclose(matrix, matrix.T)
    values, vectors = np.linalg.eigh(matrix if symmetric else -np.eye(len(matrix)))
    if values[0] < -1e-8 * abs(values[-1]):
        raise GVIError(
            f"The kernel of {term!r} is not symmetric and positive definite on these atoms, so the "
            "divergence is not convex in q. Use RBF or IMQ."
        )
    return vectors * np.sqrt(np.maximum(values, 0))
