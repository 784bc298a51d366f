"""A sparse precision's Cholesky factor on the host, by the levels of `sparsity.elimination_order`."""

from typing import Any

import numpy as np
import scipy.linalg

from numpyro_gvi.foundation.gaussians import cholesky_of_root

# Up to so many coordinates, one dense factor costs less than the calls for a sparse one.
_DENSE = 160
# As a share of the diagonal: the least curvature that a direction keeps.
_LEAST = 1e-9


def _convex_root(matrix: np.ndarray) -> np.ndarray:
    """The Cholesky factor, of the matrix with its eigenvalues made positive if need be."""
    root, failed = scipy.linalg.lapack.dpotrf(matrix, lower=True)
    if not failed:
        return root
    sizes = np.sqrt(np.abs(matrix.diagonal())) + 1e-150
    values, vectors = np.linalg.eigh(matrix / sizes / sizes[:, None])
    return sizes[:, None] * cholesky_of_root(vectors * np.sqrt(np.maximum(np.abs(values), _LEAST)), np)


class SparseCholesky:
    """``L`` with ``L Lᵀ = precision + narrow narrowᵀ``. Its methods take vectors as columns.

    ``counts`` are the sizes of the levels, which come first.
    """

    def __init__(self, precision: Any, counts: list[int], narrow: np.ndarray | None = None) -> None:
        self._levels, floor = [], _LEAST * np.abs(precision.diagonal()) + 1e-300
        for count in counts if precision.shape[0] > _DENSE else ():
            # A robust loss can leave a group with a negative curvature.
            roots, floor = np.sqrt(np.abs(precision.diagonal()[:count]) + floor[:count]), floor[count:]
            later = precision[count:]
            links = later[:, :count].multiply(1 / roots).tocsr()
            self._levels.append((roots[:, None], links, links.T.tocsr()))
            precision = later[:, count:] - links @ self._levels[-1][2]
        self._core = np.asfortranarray(
            _convex_root(precision.toarray()) if precision.shape[0] else np.zeros((0, 0))
        )
        self.log_pivots = np.log(
            np.concatenate([*(own[0][:, 0] for own in self._levels), self._core.diagonal()])
        )
        self._axes: np.ndarray | None = None
        if narrow is not None and narrow.size:
            self._axes, lengths, _ = np.linalg.svd(self.whiten(narrow), full_matrices=False)
            self._shrinkage = 1 - 1 / np.hypot(1, lengths[:, None])
            self.log_pivots += self._axes**2 @ np.log(np.hypot(1, lengths))

    def _narrowed(self, columns: np.ndarray) -> np.ndarray:
        axes = self._axes
        return columns if axes is None else columns - axes @ (self._shrinkage * (axes.T @ columns))

    def _by_core(self, columns: np.ndarray, transposed: bool) -> np.ndarray:
        # LAPACK's dtrtrs wakes all its threads for the smallest system, and they then hold up XLA's.
        solve = scipy.linalg.blas.dtrsm
        return solve(1.0, self._core, columns, lower=True, trans_a=transposed) if columns.size else columns

    def whiten(self, slopes: np.ndarray) -> np.ndarray:
        """``L⁻¹ slopes``."""
        parts = []
        for roots, links, _ in self._levels:
            parts.append(slopes[: len(roots)] / roots)
            slopes = slopes[len(roots) :] - links @ parts[-1]
        return self._narrowed(np.vstack([*parts, self._by_core(slopes, False)]))

    def colour(self, noise: np.ndarray) -> np.ndarray:
        """``L⁻ᵀ noise``, which has this precision if the noise is standard Normal."""
        end, drawn, noise = len(noise) - len(self._core), np.empty(noise.shape), self._narrowed(noise)
        drawn[end:] = self._by_core(noise[end:], True)
        for roots, _, links in self._levels[::-1]:
            drawn[end - len(roots) : end] = (noise[end - len(roots) : end] - links @ drawn[end:]) / roots
            end -= len(roots)
        return drawn
