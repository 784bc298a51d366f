"""Estimates with and without a prior, in the model's own units and in words."""

import numpy as np

from numpyro_gvi.adversary.basin import Basin
from numpyro_gvi.adversary.inquiry import LARGE_DRAG
from numpyro_gvi.checking.check import guide_draws
from numpyro_gvi.result.finished import Result
from numpyro_gvi.result.fitted import Fitted
from numpyro_gvi.result.site_draws import sites_at
from numpyro_gvi.tracing.top_level import top_level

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
    """Where the ``free`` coordinates go, and what had absorbed the conflict."""
    layout, drag = fitted.layout, np.abs(freed.mean - held) / freed.sd
    moved = {}
    for name in layout.latents:
        own = layout.indices([name])
        if (own := own[~free[own] & (drag[own] > LARGE_DRAG)]).size:
            moved[name] = own[np.argmax(drag[own])]
    # Groups' effects only follow their scale.
    shared = [
        place
        for name, place in moved.items()
        if name not in layout.effects or name in top_level(fitted.program.model)
    ]
    shown = (
        sorted(places, key=lambda place: -drag[place])[:_SHOWN]
        for places in (np.flatnonzero(free), shared or moved.values())
    )
    before, after = in_own_units(fitted, np.stack([held, freed.mean]))
    return "; ".join(
        f"{labels[i]} is {after[i]:.4g}, not {before[i]:.4g}" for places in shown for i in places
    )
