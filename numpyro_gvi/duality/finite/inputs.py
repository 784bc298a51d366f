"""A finite game's arguments, checked and put in the form that its solvers take."""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
import scipy

from numpyro_gvi.divergences.base import Divergence, Sum, Weighted
from numpyro_gvi.divergences.f_divergence import TotalVariation
from numpyro_gvi.divergences.mmd import MMD
from numpyro_gvi.divergences.renyi import Renyi
from numpyro_gvi.divergences.schedule import at_step
from numpyro_gvi.divergences.wasserstein import Wasserstein
from numpyro_gvi.duality.conjugates import LAST_STEP, Vector, conjugate_of, generator_of, is_kl, order_of
from numpyro_gvi.duality.finite.smooth import Generated, KernelDistance, LogOfPower, Relative, Smooth
from numpyro_gvi.errors import GVIError
from numpyro_gvi.kernels import gram

_MOST_FOR_PAIRS = 2000


def numbers(values: Any, name: str) -> np.ndarray:
    try:
        return np.asarray(values, float)
    except (TypeError, ValueError):
        raise GVIError(
            f"{name} must be a concrete array of numbers, not a {type(values).__name__}."
        ) from None


def checked_losses(losses: Any) -> Vector:
    losses = numbers(losses, "losses")
    if losses.ndim != 1 or not losses.size:
        raise GVIError(f"losses must hold one number for each atom, but it has shape {losses.shape}.")
    if not np.isfinite(losses).all():
        atom = np.argmin(np.isfinite(losses))
        raise GVIError(
            f"The duality theorem needs a bounded loss, but that of atom {atom} is {losses[atom]}. Leave the "
            "atom out, or clip its loss."
        )
    return losses


def checked_probabilities(values: Any, name: str, size: int, ndim: int) -> np.ndarray:
    values = numbers(values, name)
    if values.ndim != ndim or values.shape[-1] != size or not values.size:
        wanted = f"({size},)" if ndim == 1 else f"(members, {size})"
        raise GVIError(f"There are {size} losses, so {name} must have shape {wanted}, not {values.shape}.")
    totals = values.sum(-1, keepdims=True)
    if not (np.all(values >= 0) and np.all(np.abs(totals - 1) < 1e-5)):
        raise GVIError(
            f"The duality theorem needs proper distributions, but {name} has a least weight of "
            f"{values.min():g} and a total of {totals.flat[np.argmax(np.abs(totals - 1))]:g}. Give weights "
            "of 0 or more that add up to 1."
        )
    return values / totals


def weighted_terms(divergence: Divergence, weight: float = 1.0) -> Iterator[tuple[float, Divergence]]:
    if isinstance(divergence, Weighted):
        own = float(at_step(divergence.weight, LAST_STEP))
        yield from weighted_terms(divergence.divergence, weight * own)
    elif isinstance(divergence, Sum):
        yield from weighted_terms(divergence.first, weight)
        yield from weighted_terms(divergence.second, weight)
    else:
        yield weight, divergence


def check_size(terms: list[Divergence], size: int, has_members: bool) -> None:
    """Refuse a large game whose solver holds a number for each pair of atoms."""
    dense = Wasserstein | MMD | TotalVariation | Renyi if has_members else Wasserstein | MMD
    by_pairs = any(isinstance(term, dense) for term in terms) or (len(terms) > 1 and not has_members)
    if by_pairs and size > _MOST_FOR_PAIRS:
        raise GVIError(
            f"This game under {' + '.join(map(repr, terms))} needs a number for each pair of atoms, so it "
            f"takes at most {_MOST_FOR_PAIRS:,} of them, not {size:,}. Use a coarser grid."
        )


def _locations(atoms: Any, size: int, term: Divergence) -> np.ndarray:
    if atoms is None:
        raise GVIError(f"{term!r} measures distances, so it needs the atoms' locations. Pass atoms=.")
    atoms = numbers(atoms, "atoms")
    if atoms.ndim not in (1, 2) or len(atoms) != size or not np.isfinite(atoms).all():
        raise GVIError(f"atoms must hold {size} finite numbers or vectors, but it has shape {atoms.shape}.")
    return atoms.reshape(size, -1)


def moving_costs(term: Divergence, atoms: Any, size: int) -> np.ndarray | None:
    """The cost of a move from each atom to each, if the divergence is the least cost of a transport."""
    if isinstance(term, TotalVariation):
        return 1 - np.eye(size)
    if not isinstance(term, Wasserstein):
        return None
    if term.order == 2 and not term.squared:
        raise GVIError(
            f"The duality theorem needs a divergence that is convex in q, and {term!r} is not. Use "
            "Wasserstein(2, squared=True) or Wasserstein(1)."
        )
    points = _locations(atoms, size, term)
    return scipy.spatial.distance.cdist(points, points) ** term.order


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


def smooth_form(term: Divergence, prior: Vector, atoms: Any) -> Smooth:
    if isinstance(term, MMD):
        return KernelDistance(prior, _gram_root(term, _locations(atoms, len(prior), term)), term.squared)
    conjugate, generator = conjugate_of(term, LAST_STEP), generator_of(term, LAST_STEP)
    alpha = order_of(term, LAST_STEP)
    if isinstance(term, Renyi) and conjugate is None:
        raise GVIError(
            f"The duality theorem needs a divergence that is convex in q, and {term!r} is not. Use an order "
            f"below 1, or PowerDivergence({alpha:g})."
        )
    if conjugate is None:
        raise GVIError(
            f"{term!r} has no form on a finite set. Use KL, Renyi, an f-divergence, McAllester, Wasserstein "
            "or MMD."
        )
    if not prior.all():
        raise GVIError(
            f"{term!r} divides by the prior, which gives atom {np.argmin(prior)} no weight. Leave the atom "
            "out, or give it a small weight."
        )
    if is_kl(term, LAST_STEP):
        return Relative(prior)
    if generator is not None:
        return Generated(prior, conjugate, generator)
    assert alpha is not None
    return LogOfPower(prior, conjugate, alpha)
