"""Estimates with and without a prior, in the model's own units and in words."""

import numpy as np

from numpyro_gvi.checking.check import guide_draws
from numpyro_gvi.priors.basin import Basin
from numpyro_gvi.priors.inquiry import LARGE_DRAG
from numpyro_gvi.result.finished import Result
from numpyro_gvi.result.fitted import Fitted
from numpyro_gvi.result.site_draws import sites_at

_SHOWN = 3


def answer_points(result: Result, most: int = 1024) -> np.ndarray:
    """Draws of the fit's answer in unconstrained space."""
    chains = result.chains
    points = (
        guide_draws((result.sequel or result).own)[0] if chains is None else np.concatenate(chains.points)
    )
    return points[:: -(-len(points) // most)].astype(float)


def in_own_units(fitted: Fitted, points: np.ndarray) -> np.ndarray:
    """Each coordinate's value. Those of a simplex or a matrix, which has more values, stay as they are."""
    latents, values = fitted.layout.latents, fitted.layout.unpack(points)
    sites = sites_at(fitted, points, names=tuple(latents))
    values |= {name: sites[name] for name, own in latents.items() if own.shape == own.unconstrained_shape}
    return np.hstack([np.reshape(own, (len(points), -1)) for own in values.values()]).astype(float)


def changes_text(fitted: Fitted, labels: list[str], free: np.ndarray, held: np.ndarray, freed: Basin) -> str:
    """Where the ``free`` coordinates go, and the other sites that move furthest, the small ones first."""
    drag, (before, after) = (
        np.abs(freed.mean - held) / freed.sd,
        in_own_units(fitted, np.stack([held, freed.mean])),
    )
    sites = sorted((fitted.layout.indices([name]) for name in fitted.layout.latents), key=len)
    furthest = [own[np.argmax(np.where(free[own], 0, drag[own]))] for own in sites if not free[own].all()]
    others = [place for place in furthest if not free[place] and drag[place] > LARGE_DRAG]
    own = [place for place in np.argsort(-drag) if free[place]]
    return "; ".join(
        f"{labels[i]} is {after[i]:.4g}, not {before[i]:.4g}" for i in (*own[:_SHOWN], *others[:_SHOWN])
    )
