"""KSD-Bayes in closed form, for exponential families with a Gaussian prior."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from numpy.typing import NDArray
from numpyro.distributions import constraints

from numpyro_gvi.errors import GVIError
from numpyro_gvi.foundation.kernels import IMQ, Kernel, KernelLike, between
from numpyro_gvi.foundation.keys import checked
from numpyro_gvi.foundation.pytree import number
from numpyro_gvi.losses.ksd import KSDLoss
from numpyro_gvi.losses.scores import data_score
from numpyro_gvi.losses.unnormalized import Unnormalized
from numpyro_gvi.reporting.arviz_data import to_arviz
from numpyro_gvi.tracing.observations import Observation
from numpyro_gvi.tracing.wrappers import element_mask, innermost


@dataclass(frozen=True)
class KSDPosterior:
    """A Gaussian posterior over the natural parameters θ.

    Attributes
    ----------
    mean, covariance
        Of shapes ``(p,)`` and ``(p, p)``.
    loss
        The `KSDLoss` whose posterior this is, with the kernel and the weight that were chosen.
    data
        The rows that it was fitted to.

    Examples
    --------
    >>> data = np.linspace(0, 2, 50)
    >>> posterior = ksd_bayes(data, lambda x: x, dist.Normal(0, 10), log_base=lambda x: -(x**2) / 2)
    >>> round(float(posterior.mean[0]), 1)
    1.0
    """

    mean: NDArray[np.float64]
    covariance: NDArray[np.float64]
    loss: KSDLoss
    data: NDArray[np.float64]

    @property
    def weight(self) -> float:
        """The multiplier of ``n KSD²``."""
        return self.loss.weight

    def sample(self, rng_key: Array, num_samples: int = 1000) -> dict[str, NDArray[np.float64]]:
        """Independent draws, as ``{"theta": array of shape (num_samples, p)}``."""
        noise = np.asarray(jax.random.normal(checked(rng_key), (num_samples, len(self.mean))))
        # Far rows can pin a direction so tightly that rounding leaves no Cholesky factor.
        sd = np.sqrt(np.diag(self.covariance))
        values, vectors = np.linalg.eigh(self.covariance / np.outer(sd, sd))
        return {"theta": self.mean + sd * (noise @ (vectors * np.sqrt(np.maximum(values, 0))).T)}

    def to_inference_data(self, rng_key: Array, num_samples: int = 1000, names: Any = None) -> Any:
        """``InferenceData`` on ArviZ 0.x, or a ``DataTree`` on 1.x. ``names`` labels the p parameters."""
        import xarray as xr

        names = np.arange(len(self.mean)) if names is None else list(names)
        if len(names) != len(self.mean):
            raise GVIError(f"There are {len(self.mean)} parameters, but {len(names)} names.")
        draws = self.sample(rng_key, num_samples)["theta"][None]
        posterior = xr.Dataset(
            {"theta": (("chain", "draw", "parameter"), draws)},
            {"chain": [0], "draw": np.arange(num_samples), "parameter": names},
        )
        observed = xr.Dataset({"x": (("row", "column")[: self.data.ndim], self.data)})
        return to_arviz({"posterior": posterior, "observed_data": observed}, {"loss_weight": self.weight})


def ksd_bayes(
    data: Any,
    statistic: Callable[[Array], Array],
    prior: dist.Distribution,
    *,
    log_base: Callable[[Array], Array] | None = None,
    support: constraints.Constraint = constraints.real,
    kernel: KernelLike | None = None,
    taper: Callable[[Array], Array] | None = None,
    weight: float | str = "calibrated",
) -> KSDPosterior:
    """The posterior ``∝ prior(θ) exp(-w n KSD²(θ))`` of the model ``log p(x) = θ·T(x) + b(x) + const``.

    Here ``n KSD² = θ'Aθ + v'θ + const``. So under the prior N(m, S) the posterior is Gaussian, with
    precision ``P = S⁻¹ + 2wA`` and mean ``P⁻¹(S⁻¹m - wv)``. It is computed in float64.

    Parameters
    ----------
    data
        Of shape ``(n,)`` or ``(n, d)``.
    statistic
        T, from one row to a number or a vector of length p.
    prior
        A ``Normal`` or a ``MultivariateNormal``. A scalar one applies to each parameter.
    log_base
        b, from one row to a number. The default is 0.
    support
        Where the rows lie. Give it if it has an edge.
    kernel
        The default is ``(1 + (x-y)'Σ⁻¹(x-y))^(-1/2)``, where Σ is the data's covariance with its
        correlations shrunk by ``n / (n + d)``.
    taper
        As in `KSDLoss`. The posterior is robust only with one.
    weight
        A number or a rule. Let ``H = 2A / n``, and let J be the mean outer product of the rows' gradients
        at the minimum-KSD estimate. ``"calibrated"`` is the paper's ``min(1, tr(H J⁻¹ H) / tr H)``.
        ``"sandwich"`` is ``tr(H J⁻¹ H) / (4 tr H)``, which matches the estimate's sampling variance,
        because each row enters the double sum twice. Its intervals are usually wider.

    References
    ----------
    Matsubara, Knoblauch, Briol and Oates (2022), Robust generalised Bayesian inference for intractable
    likelihoods.

    Examples
    --------
    >>> data = np.random.default_rng(0).normal(1.0, 1.0, 400)
    >>> posterior = ksd_bayes(data, lambda x: x, dist.Normal(0, 10), log_base=lambda x: -(x**2) / 2)
    >>> round(float(posterior.mean[0]))
    1
    """
    if not isinstance(weight, str):
        weight = number(weight, "The weight of ksd_bayes", above=0.0)
    elif weight not in ("calibrated", "sandwich"):
        raise GVIError(f'The weight must be a number, "calibrated" or "sandwich", not {weight!r}.')
    with jax.enable_x64(True):
        rows = _checked_rows(data, support)
        size = jax.eval_shape(lambda x: jnp.ravel(jnp.asarray(statistic(x))), rows[0]).size
        prior_mean, prior_precision = _gaussian_prior(prior, size)

        def observe(theta: Any, rows: Any) -> Observation:
            def log_density(x: Array) -> Array:
                base = 0.0 if log_base is None else log_base(x)
                return jnp.squeeze(theta @ jnp.ravel(jnp.asarray(statistic(x))) + base)

            family = Unnormalized(log_density, event_shape=rows.shape[1:], support=support)
            return Observation.of("x", family, rows)

        origin = jnp.zeros(size)
        if kernel is None:
            kernel = _default_kernel(np.asarray(data_score(observe(origin, rows))[0]))
        loss = KSDLoss(kernel, taper=taper)

        @jax.jit
        def drift_slopes(rows: Array) -> Array:
            return jax.jacfwd(lambda theta: loss._stein_rows(observe(theta, rows)).drift)(origin)

        def row_losses(coordinates: Array, rows: Array) -> Array:
            return loss.pointwise(observe(basis @ coordinates, rows), origin)

        @jax.jit
        def quadratic(rows: Array, slopes: Array) -> tuple[Array, Array]:
            points = data_score(observe(origin, rows))[0]
            return _hessian(loss.kernel, points, slopes), jax.grad(lambda at: row_losses(at, rows).sum())(
                origin
            )

        # One far row can make A's eigenvalues span more than float64 holds. So A is formed in a basis in
        # which the drift's slopes and the prior are together orthonormal.
        slopes = _finite(drift_slopes(rows))
        prior_root = np.linalg.cholesky(prior_precision).T
        root = np.linalg.qr(np.vstack([slopes.reshape(-1, size), prior_root])).R
        basis = np.linalg.inv(root)
        hessian, slope = map(_finite, quadratic(rows, slopes @ basis))
        hessian = (hessian + hessian.T) / 2
        if isinstance(weight, str):
            estimate = -_pseudo_inverse(hessian) @ slope
            gradients = np.asarray(jax.jit(jax.jacfwd(row_losses))(estimate, rows))
            ratio = _curvature_over_noise(hessian, gradients, root)
            weight = min(1.0, ratio) if weight == "calibrated" else ratio / 4
    whitener = prior_root @ basis
    inverse = np.linalg.inv(whitener.T @ whitener + weight * hessian)
    mean = basis @ (inverse @ (whitener.T @ prior_root @ prior_mean - weight * slope))
    covariance = basis @ inverse @ basis.T
    return KSDPosterior(mean, (covariance + covariance.T) / 2, KSDLoss(kernel, weight, taper=taper), rows)


def _finite(values: Array) -> NDArray[np.float64]:
    if not np.isfinite(values).all():
        raise GVIError(
            "The KSD is not finite on this data. Check that the statistic, the base, the kernel and the "
            "taper have finite derivatives at every row."
        )
    return np.asarray(values)


def _hessian(kernel: KernelLike, points: Array, slopes: Array) -> Array:
    """2A, from the drift's slopes in θ, of shape ``(n, d, p)``."""

    def smoothed(point: Array) -> Array:
        return jax.vmap(lambda other: between(kernel, point, other))(points) @ slopes.reshape(len(points), -1)

    sums = jax.lax.map(smoothed, points, batch_size=min(len(points), 256)).reshape(slopes.shape)
    return 2 / len(points) * jnp.einsum("icp,icq->pq", slopes, sums)


class _WhitenedIMQ(Kernel):
    def __init__(self, covariance: NDArray[np.float64]) -> None:
        self.whitener = np.linalg.inv(np.linalg.cholesky(covariance))

    def __call__(self, x: Array, y: Array) -> Array:
        return IMQ()(jnp.dot(self.whitener, x), jnp.dot(self.whitener, y))


def _default_kernel(points: NDArray[np.float64]) -> Kernel:
    count, width = points.shape
    covariance = np.atleast_2d(np.cov(points, rowvar=False))
    if not np.all(np.ptp(points, axis=0) > 0) or not np.isfinite(covariance).all():
        raise GVIError(
            "The default kernel needs each column to vary and to avoid the edge of the support. Drop the "
            "columns or rows that do not."
        )
    if width == 1:
        return IMQ(np.sqrt(covariance.item()))
    kept = count / (count + width)
    return _WhitenedIMQ(kept * covariance + (1 - kept) * np.diag(np.diag(covariance)))


def _pseudo_inverse(matrix: NDArray[np.float64]) -> NDArray[np.float64]:
    """Scaled to a unit diagonal first, so that the parameters' units do not decide the rank."""
    scales = np.sqrt(np.where(np.diag(matrix) > 0, np.diag(matrix), 1.0))
    outer = np.outer(scales, scales)
    return np.linalg.pinv(matrix / outer, rcond=1e-12, hermitian=True) / outer


def _curvature_over_noise(
    hessian: NDArray[np.float64], gradients: NDArray[np.float64], root: NDArray[np.float64]
) -> float:
    """The traces are those of θ, while the derivatives are in ``root @ θ``."""
    count, size = gradients.shape
    curvature = hessian / count
    matched = np.trace(
        root.T @ curvature @ _pseudo_inverse(gradients.T @ gradients / count) @ curvature @ root
    )
    if count <= size or not matched > 0:
        raise GVIError(
            f"The weight cannot be calibrated from {count} rows for {size} parameters: it needs more rows "
            "than parameters, and a statistic that varies. Give a number as the weight."
        )
    return float(matched / np.trace(root.T @ curvature @ root))


def _checked_rows(data: Any, support: constraints.Constraint) -> NDArray[np.float64]:
    try:
        rows = np.array(data, dtype=float)
    except (TypeError, ValueError) as error:
        raise GVIError(f"The data must be a table of numbers: {error}") from error
    if rows.ndim not in (1, 2) or len(rows) < 2 or rows.size == 0:
        raise GVIError(f"The data must have shape (n,) or (n, d) with n of 2 or more, not {rows.shape}.")
    usable = np.isfinite(rows).reshape(len(rows), -1).all(1)
    usable &= np.asarray(support(rows)).reshape(len(rows), -1).all(1)
    if not usable.all():
        raise GVIError(
            f"{np.sum(~usable)} rows are not finite or lie outside the support {support}, the first at index "
            f"{np.argmin(usable)}. Drop or correct them."
        )
    return rows


def _gaussian_prior(prior: Any, size: int) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    bare = innermost(prior)
    if isinstance(bare, dist.Normal | dist.MultivariateNormal) and element_mask(prior) is True:
        if prior.shape() not in ((), (size,)):
            raise GVIError(f"The statistic has {size} entries, but the prior has shape {prior.shape()}.")
        mean = np.broadcast_to(np.asarray(bare.loc, float), size)
        if isinstance(bare, dist.Normal):
            root = np.diag(np.broadcast_to(np.asarray(bare.scale, float), size))
        else:
            root = np.asarray(bare.scale_tril, float)
        if np.isfinite(mean).all() and np.isfinite(root).all() and np.all(np.diag(root) > 0):
            return mean, np.linalg.inv(root @ root.T)
    raise GVIError(
        "The closed form needs a Normal or MultivariateNormal prior with a finite mean and a positive scale. "
        "For another prior, use GVI with KSDLoss."
    )
