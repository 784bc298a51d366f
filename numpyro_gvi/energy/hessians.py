"""The sparse Hessians of an energy's terms, from its products with vectors."""

from typing import Any

import numpy as np
import scipy.linalg
import scipy.sparse

from numpyro_gvi.energy.cholesky import SparseCholesky
from numpyro_gvi.energy.energy import Energy
from numpyro_gvi.energy.partition import Pattern
from numpyro_gvi.tracing.layout import SMALL_SITE

# Products are held so many at a time.
_BLOCK = 256
# The share of the whole precision that steadies a term while it is made convex, and the largest core that is.
_STEADYING, _LARGEST_CONVEX = 1e-3, 400
# So many weak directions are measured again, unless the energy's rounding is harmless.
_WEAK, _HARMLESS = 12, 1e-3
# A direction can stand in for a dense coordinate if this much of it lies among those.
_IN_THE_CORE = 0.1
# The curvature of a coordinate that no term bends.
_LEAST = 1e-9


def reach(energy: Energy, term: np.ndarray, rest: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Which of the rest a term may read, and which of those it links to no others but a few parents."""
    layout, sites = energy.layout, [name for name, weight in zip(energy.sites, term, strict=True) if weight]
    if not set(sites) <= set(layout.latents):
        return np.ones(len(rest), bool), np.zeros(len(rest), bool)
    latents = layout.latents
    parents = set().union(*(latents[name].parents for name in sites))
    is_small = all(latents[name].size <= SMALL_SITE for name in parents)
    apart = [name for name in sites if is_small and latents[name].is_elementwise and name not in parents]
    return np.isin(rest, layout.indices({*sites, *parents})), np.isin(rest, layout.indices(apart))


def _hessian(
    energy: Energy, pattern: Pattern, term: np.ndarray, points: np.ndarray, units: np.ndarray
) -> Any:
    """The mean at these points, from a product for each colour and for each dense coordinate."""
    rest, locals_, unit = pattern.rest, len(pattern.colours), units[pattern.rest]
    is_read, is_apart = reach(energy, term, rest)
    is_dense = is_read & ~is_apart & (np.arange(len(rest)) >= locals_)
    colours = np.where(is_apart, 0, np.append(1 + pattern.colours, np.zeros(len(rest) - locals_, int)))
    count = colours[is_read].max(initial=0) + 1
    probes, blocks = np.where(is_dense, count + np.cumsum(is_dense) - 1, np.where(is_read, colours, -1)), []
    for first in range(0, count + is_dense.sum(), _BLOCK):
        vectors = np.zeros((min(_BLOCK, count + is_dense.sum() - first), len(units)), energy.dtype)
        own = (probes >= first) & (probes < first + _BLOCK)
        vectors[probes[own] - first, rest[own]] = unit[own]
        products = sum(energy.expansion(point, vectors, term).products for point in points)
        blocks.append(products[:, rest] * (unit / len(points)).astype(energy.dtype))  # type: ignore[index]
    found = np.vstack(blocks)
    rows, columns = pattern.graph.nonzero()
    is_linked = (is_read & ~is_apart)[rows] & (is_read & ~is_apart)[columns]
    rows, columns = (np.append(own[is_linked], np.flatnonzero(is_apart)) for own in (rows, columns))
    probed, others = np.nonzero(found[count:])
    # A dense coordinate's links to the others are seen from one side only.
    halves = np.append(
        found[probes[columns], rows] / 2, found[count + probed, others] / (1 + is_dense[others])
    )
    rows, columns = np.append(rows, np.flatnonzero(is_dense)[probed]), np.append(columns, others)
    both = np.tile(halves.astype(float), 2), (np.append(rows, columns), np.append(columns, rows))
    return scipy.sparse.csr_array(both, (len(rest), len(rest)))


def _weakest(precision: Any, counts: list[int]) -> tuple[np.ndarray, np.ndarray]:
    """The least curvatures and their directions, by inverse iteration."""
    factor = SparseCholesky(precision + scipy.sparse.eye_array(precision.shape[0]) * _LEAST, counts)
    directions = np.random.default_rng(0).standard_normal((precision.shape[0], _WEAK))
    for _ in range(3):
        directions, sizes, _ = np.linalg.svd(factor.colour(factor.whiten(directions)), full_matrices=False)
    return 1 / sizes, directions


def hessians(
    energy: Energy, pattern: Pattern, terms: list[np.ndarray], points: np.ndarray, units: np.ndarray
) -> list[Any] | None:
    """Each term's mean Hessian at these points, in the units; None if one is not finite.

    Where an intercept rises and its groups' effects fall, no row changes. The curvature there is a difference
    of long sums, which their rounding swamps. A product along that very direction cancels row by row, so it
    takes the place of one dense coordinate's.
    """
    found = [_hessian(energy, pattern, term, points, units) for term in terms]
    if not all(np.isfinite(hessian.data).all() for hessian in found):
        return None
    rest, first, rounding = pattern.rest, len(pattern.colours), energy.rounding
    if first == len(rest) or rounding < _HARMLESS:
        return found
    curvatures, directions = _weakest(sum(found[1:], found[0]), pattern.counts)
    directions = directions[:, curvatures < rounding]
    _, shares, axes = np.linalg.svd(directions[first:], full_matrices=False)
    if not (directions := directions @ axes[shares > _IN_THE_CORE].T).size:
        return found
    pivots = first + scipy.linalg.qr(directions[first:].T, pivoting=True, mode="r")[1][: directions.shape[1]]
    vectors, length = np.zeros((len(pivots), len(units))), max(curvatures[0], _HARMLESS**2) ** -0.5
    vectors[:, rest] = directions.T * units[rest] * length
    duals = scipy.sparse.eye_array(len(rest), format="csc")[:, pivots] @ scipy.sparse.csr_array(
        np.linalg.inv(directions[pivots]).T
    )
    for place, term in enumerate(terms):
        if not {name for name, own in zip(energy.sites, term, strict=True) if own} <= set(
            energy.layout.latents
        ):
            products = np.mean(
                [energy.expansion(point, vectors, term).products for point in points], 0, float
            )
            errors = np.nan_to_num((products * units / length)[:, rest].T - found[place] @ directions)
            half = scipy.sparse.csr_array(errors - duals @ (directions.T @ errors) / 2) @ duals.T
            found[place] = (found[place] + half + half.T).tocsr()
    return found


def _lifts(own: Any) -> np.ndarray:
    """What each local's diagonal needs, for its group's negative curvature to become as much the other way.

    Along a curved valley, a group's rows could otherwise cancel its prior, and leave it no curvature at all.
    """
    from scipy.sparse.csgraph import connected_components

    groups, diagonal = connected_components(own, directed=False)[1], own.diagonal()
    sizes, order, lifts = (
        np.bincount(groups)[groups],
        np.argsort(groups, kind="stable"),
        np.zeros(len(groups)),
    )
    for size in np.unique(sizes[(sizes > 1) & (sizes <= SMALL_SITE)]):
        members = order[sizes[order] == size].reshape(-1, size)
        blocks = own[np.repeat(members, size), np.tile(members, size).ravel()].reshape(-1, size, size)
        roots = np.sqrt(np.maximum(diagonal[members], _STEADYING))
        least = np.linalg.eigvalsh(blocks / roots[:, None] / roots[..., None])[:, :1]
        lifts[members] = 2 * np.maximum(-least, 0) * roots**2
    return lifts


def convex(hessian: Any, counts: list[int]) -> Any:
    """The Hessian less the locals that it pushes away, and with no negative curvature in groups or the core.

    Any sum of such terms is a precision. The units make the whole Hessian's diagonal about 1.
    """
    size, locals_ = hessian.shape[0], sum(counts)
    if (is_pushed := (hessian.diagonal() < 0) & (np.arange(size) < locals_)).any():
        kept = scipy.sparse.diags_array(1.0 - is_pushed)
        hessian = (kept @ hessian @ kept).tocsr()
    if len(counts) > 1:
        lifts = np.pad(_lifts(hessian[:locals_, :locals_]), (0, size - locals_))
        hessian = (hessian + scipy.sparse.diags_array(lifts)).tocsr()
    if not 0 < size - locals_ <= _LARGEST_CONVEX:
        return hessian
    columns = hessian[:, locals_:].toarray()
    left = columns[locals_:]
    if columns[:locals_].any():
        own = hessian[:locals_, :locals_] + scipy.sparse.eye_array(locals_) * _STEADYING
        border = SparseCholesky(own.tocsr(), counts).whiten(columns[:locals_])
        left = left - border.T @ border
    values, vectors = np.linalg.eigh(left)
    if values[0] > -1e-6 * np.abs(values).max() - 1e-30:
        return hessian
    raised = (vectors * (np.abs(values) - values)) @ vectors.T
    return (hessian + scipy.sparse.block_diag([scipy.sparse.csr_array((locals_, locals_)), raised])).tocsr()
