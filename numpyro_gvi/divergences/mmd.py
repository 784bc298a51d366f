"""The maximum mean discrepancy."""

import jax.numpy as jnp
from jax import Array

from numpyro_gvi.divergences.base import Estimate
from numpyro_gvi.divergences.metric import Metric, safe_sqrt
from numpyro_gvi.divergences.requirements import require_proper, require_unscaled
from numpyro_gvi.gaussians import DENSE_LIMIT, Diagonal, Gaussian, Triangular
from numpyro_gvi.kernels import RBF, KernelLike, checked_kernel, gram
from numpyro_gvi.tracing.pair import Pair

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

    def estimate(self, pair: Pair) -> Estimate:
        require_proper(pair)
        require_unscaled(pair)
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
