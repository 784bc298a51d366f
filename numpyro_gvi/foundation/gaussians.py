"""Gaussians over a flat vector, each kept in the structure that makes it cheap."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from math import log, pi
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.linalg import block_diag, solve_triangular

LOG_SQRT_2PI = log(2 * pi) / 2
#: The most coordinates for which a step may factorise a dense matrix.
DENSE_LIMIT = 500


def standard_log_prob(noise: Array) -> Array:
    """The standard Normal log-density of each element."""
    return -0.5 * noise**2 - LOG_SQRT_2PI


@dataclass(frozen=True)
class Gaussian(ABC):
    """A Gaussian written as a linear map of standard Normal noise."""

    loc: Array

    @property
    def size(self) -> int:
        return self.loc.shape[0]

    @property
    def noise_size(self) -> int:
        return self.size

    @property
    @abstractmethod
    def sd(self) -> Array:
        """The marginal standard deviations."""

    @property
    @abstractmethod
    def log_scales(self) -> Array:
        """One term for each coordinate; they sum to half the covariance's log-determinant."""

    @property
    @abstractmethod
    def tril(self) -> Array:
        """The dense Cholesky factor of the covariance."""

    @abstractmethod
    def push(self, noise: Array) -> Array:
        """The draw that belongs to this noise."""

    @abstractmethod
    def mahalanobis(self, value: Array) -> Array:
        """The squared distance from `loc`."""

    def log_prob(self, value: Array) -> Array:
        return -0.5 * self.mahalanobis(value) - self.log_scales.sum() - self.size * LOG_SQRT_2PI

    def conditional(self, wanted: np.ndarray, given: np.ndarray, values: Array) -> "Gaussian":
        """The law of the ``wanted`` coordinates when the ``given`` ones have these values."""
        if np.array_equal(wanted, np.arange(self.size)):
            return self
        order, known = np.concatenate([given, wanted]), len(given)
        if np.array_equal(order, np.arange(len(order))):
            tril = self.tril[: len(order), : len(order)]
        else:
            tril = cholesky_of_root(self.tril[order])
        loc = take(self.loc, wanted)
        if known:
            noise = solve_triangular(tril[:known, :known], values - take(self.loc, given), lower=True)
            loc = loc + tril[known:, :known] @ noise
        if len(wanted) == 1:
            return Diagonal(loc, tril[known:, known])
        return Triangular(loc, tril[None, known:, known:])

    def relative_to(self, other: "Gaussian") -> "Gaussian":
        """This law in the coordinates where ``other`` is standard Normal."""
        return Triangular(whiten(other, self.loc - other.loc), whiten(other, self.tril)[None])

    def blended(self, share: Any) -> "Gaussian":
        """The Gaussian of covariance ``share * covariance + (1 - share) * I``; NaN if that is indefinite."""
        return Triangular(self.loc, self.tril[None]).blended(share)


@dataclass(frozen=True)
class Diagonal(Gaussian):
    scale: Array

    @property
    def sd(self) -> Array:
        return self.scale

    @property
    def log_scales(self) -> Array:
        return jnp.log(self.scale)

    @property
    def tril(self) -> Array:
        return jnp.diag(self.scale)

    def push(self, noise: Array) -> Array:
        return self.loc + self.scale * noise

    def mahalanobis(self, value: Array) -> Array:
        return jnp.sum(((value - self.loc) / self.scale) ** 2)

    def conditional(self, wanted: np.ndarray, given: np.ndarray, values: Array) -> Gaussian:
        return Diagonal(take(self.loc, wanted), take(self.scale, wanted))

    def relative_to(self, other: Gaussian) -> Gaussian:
        if not isinstance(other, Diagonal):
            return super().relative_to(other)
        return Diagonal((self.loc - other.loc) / other.scale, self.scale / other.scale)

    def blended(self, share: Any) -> Gaussian:
        return Diagonal(self.loc, jnp.sqrt(share * self.scale**2 + (1 - share)))


@dataclass(frozen=True)
class Triangular(Gaussian):
    """Independent consecutive blocks; `blocks` holds their Cholesky factors, of shape (count, k, k)."""

    blocks: Array

    @property
    def sd(self) -> Array:
        return jnp.sqrt(jnp.sum(self.blocks**2, -1)).ravel()

    @property
    def log_scales(self) -> Array:
        return jnp.log(diagonal(self.blocks)).ravel()

    @property
    def tril(self) -> Array:
        between = np.eye(len(self.blocks), dtype=self.blocks.dtype)[:, None, :, None]
        return (between * self.blocks[:, :, None, :]).reshape(self.size, self.size)

    def push(self, noise: Array) -> Array:
        return self.loc + jnp.einsum("bij,bj->bi", self.blocks, noise.reshape(self.blocks.shape[:2])).ravel()

    def mahalanobis(self, value: Array) -> Array:
        offset = (value - self.loc).reshape(*self.blocks.shape[:2], 1)
        return jnp.sum(solve_triangular(self.blocks, offset, lower=True) ** 2)

    def relative_to(self, other: Gaussian) -> Gaussian:
        if not isinstance(other, Diagonal):
            return super().relative_to(other)
        by_row = other.scale.reshape(*self.blocks.shape[:2], 1)
        return Triangular((self.loc - other.loc) / other.scale, self.blocks / by_row)

    def blended(self, share: Any) -> Gaussian:
        covariance = share * self.blocks @ self.blocks.mT + (1 - share) * jnp.eye(self.blocks.shape[1])
        return Triangular(self.loc, jnp.linalg.cholesky(covariance))


@dataclass(frozen=True)
class LowRank(Gaussian):
    """Blocks with covariance ``diag(scale²) + factor factorᵀ``; `factor` has shape (count, k, rank)."""

    scale: Array
    factor: Array

    @property
    def noise_size(self) -> int:
        return self.size + self.factor.shape[0] * self.factor.shape[2]

    @property
    def sd(self) -> Array:
        return jnp.sqrt(self.scale**2 + jnp.sum(self.factor**2, -1).ravel())

    @property
    def _relative_factor(self) -> Array:
        return self.factor / self.scale.reshape(*self.factor.shape[:2], 1)

    @property
    def _capacitance_tril(self) -> Array:
        relative = self._relative_factor
        return jnp.linalg.cholesky(jnp.eye(relative.shape[2]) + relative.mT @ relative)

    @property
    def log_scales(self) -> Array:
        return jnp.log(self.scale) + jnp.log(diagonal(self._capacitance_tril)).sum() / self.size

    @property
    def tril(self) -> Array:
        relative = self._relative_factor
        blocks = jnp.linalg.cholesky(jnp.eye(relative.shape[1]) + relative @ relative.mT)
        return self.scale[:, None] * Triangular(self.loc, blocks).tril

    def push(self, noise: Array) -> Array:
        shared = jnp.einsum("bir,br->bi", self.factor, noise[self.size :].reshape(len(self.factor), -1))
        return self.loc + self.scale * noise[: self.size] + shared.ravel()

    def mahalanobis(self, value: Array) -> Array:
        offset = ((value - self.loc) / self.scale).reshape(*self.factor.shape[:2], 1)
        explained = solve_triangular(self._capacitance_tril, self._relative_factor.mT @ offset, lower=True)
        return jnp.sum(offset**2) - jnp.sum(explained**2)

    def relative_to(self, other: Gaussian) -> Gaussian:
        if not isinstance(other, Diagonal):
            return super().relative_to(other)
        by_row = other.scale.reshape(*self.factor.shape[:2], 1)
        return LowRank((self.loc - other.loc) / other.scale, self.scale / other.scale, self.factor / by_row)

    def blended(self, share: Any) -> Gaussian:
        if self.size <= DENSE_LIMIT:
            return super().blended(share)
        return LowRank(self.loc, jnp.sqrt(share * self.scale**2 + (1 - share)), jnp.sqrt(share) * self.factor)


def take(vector: Array, indices: np.ndarray) -> Array:
    """``vector[indices]``, as a slice where it is one: a gather's gradient is slow."""
    if len(indices) and np.array_equal(indices, np.arange(indices[0], indices[0] + len(indices))):
        return vector[indices[0] : indices[0] + len(indices)]
    return vector[indices]


def diagonal(matrices: Array) -> Array:
    """The diagonals. A product with the identity fuses, where a gather and its gradient do not."""
    return jnp.sum(matrices * np.eye(matrices.shape[-1], dtype=matrices.dtype), -1)


def cholesky_of_root(root: Any, xp: Any = jnp) -> Any:
    """The Cholesky factor of ``root rootᵀ``, by QR so that the condition number is not squared."""
    lower = xp.linalg.qr(root.T, mode="r").T
    return xp.where(lower.diagonal() < 0, -lower, lower)


def independent(parts: list[Gaussian]) -> Gaussian:
    """The product of Gaussians, in order."""
    if len(parts) == 1:
        return parts[0]
    loc = jnp.concatenate([part.loc for part in parts])
    if all(isinstance(part, Diagonal) for part in parts):
        return Diagonal(loc, jnp.concatenate([part.sd for part in parts]))
    return Triangular(loc, block_diag(*(part.tril for part in parts))[None])


def whiten(gaussian: Gaussian, columns: Array) -> Array:
    """``L⁻¹ columns``, for the Cholesky factor L of ``gaussian``."""
    if isinstance(gaussian, Diagonal):
        return columns / gaussian.scale.reshape(-1, *(1,) * (columns.ndim - 1))
    return solve_triangular(gaussian.tril, columns, lower=True)


def conditional_sd(gaussian: Gaussian) -> Array:
    """Each coordinate's sd given all the others."""
    if isinstance(gaussian, Diagonal):
        return gaussian.scale
    return 1 / jnp.linalg.norm(whiten(gaussian, jnp.eye(gaussian.size)), axis=0)


def gaussian_of(loc: Any, root: Any) -> Gaussian:
    return Diagonal(loc, root) if root.ndim == 1 else Triangular(loc, root[None])
