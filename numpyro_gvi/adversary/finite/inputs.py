"""A finite game's arguments, checked and put in the form that its solvers take."""

from functools import partial
from typing import Any

import numpy as np

from numpyro_gvi.divergences.conjugates import Vector
from numpyro_gvi.divergences.divergence import Divergence
from numpyro_gvi.divergences.smooth_forms import Smooth
from numpyro_gvi.errors import GVIError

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


def check_size(terms: list[Divergence], size: int) -> None:
    """Refuse a large game whose solver holds a number for each pair of atoms."""
    if size > _MOST_FOR_PAIRS:
        raise GVIError(
            f"This game under {' + '.join(map(repr, terms))} needs a number for each pair of atoms, so it "
            f"takes at most {_MOST_FOR_PAIRS:,} of them, not {size:,}. Use a coarser grid."
        )


def locations(atoms: Any, size: int, term: Divergence) -> np.ndarray:
    check_size([term], size)
    if atoms is None:
        raise GVIError(f"{term!r} measures distances, so it needs the atoms' locations. Pass atoms=.")
    atoms = numbers(atoms, "atoms")
    if atoms.ndim not in (1, 2) or len(atoms) != size or not np.isfinite(atoms).all():
        raise GVIError(f"atoms must hold {size} finite numbers or vectors, but it has shape {atoms.shape}.")
    return atoms.reshape(size, -1)


def smooth_form(term: Divergence, prior: Vector, atoms: Any) -> Smooth:
    form = term.smooth_form(prior, partial(locations, atoms, len(prior), term))
    if form is None:
        raise GVIError(
            f"{term!r} has no form on a finite set. Use KL, Renyi, an f-divergence, McAllester, Wasserstein "
            "or MMD."
        )
    if term.has_conjugate and not prior.all():
        raise GVIError(
            f"{term!r} divides by the prior, which gives atom {np.argmin(prior)} no weight. Leave the atom "
            "out, or give it a small weight."
        )
    return form
