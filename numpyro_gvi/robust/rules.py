"""What the sound fit changes in a robust loss: each row's share of the log-loss, and its weight."""

import math
from collections.abc import Container
from typing import Any

import numpy as np

from numpyro_gvi.objective import Objective
from numpyro_gvi.robust.screening import Screened
from numpyro_gvi.robust.surprise import Rows, width_of

# In nats: what the rows that inform a latent must gain together, for it to stay with them under any prior.
_HOLD = 16.0
# A robust loss favours rows that their own latents fit closely, and so moves the scales. In quarters of
# their sd, it does so by about this times the power times the leverages' sum, over the root of the rows.
_BIAS = 6.0
# A row whose weight in the sound fit is below this is not vouched for.
_SOUND = 0.5
# A row with less weight than this may be given none.
_IGNORED = 0.01


def _trusted(found: Screened, name: str, power: float, is_rounded: bool) -> np.ndarray:
    """A sound row's share of the log-loss rises with its leverage, and with that of all the others."""
    is_sound, leverages = found.weights[name] > _SOUND, found.surprises.leverages[name]
    # Any share of a robust loss would shrink the noise without end onto rows that can be fitted exactly.
    if is_rounded or found.fit.energy.layout.has_a_latent_for_each_value(name):
        return 1.0 * is_sound
    together = _BIAS * leverages[is_sound].sum() / math.sqrt(max(is_sound.sum(), 1))
    # A row gains about 1 / power, however many values it has. A latent rests on about 1 / leverage values.
    alone = _HOLD * leverages * width_of(found.fit.energy, name)
    return is_sound * (1 - 1 / np.maximum(power * np.maximum(alone, together), 1))


def rules_for(
    objective: Objective, found: Screened, ordinary: Rows, chosen: list[str], rounded: Container[str]
) -> dict[str, Rows]:
    """``ordinary`` has the weights of outliers with unusual covariates. ``chosen`` sites chose a power."""
    layout, trusted, kept = found.fit.energy.layout, {}, {}
    losses: dict[str, Any] = objective.losses(layout)
    for name in (name for name in objective.defended_sites(layout) if losses[name].power > 0):
        trusted[name] = _trusted(found, name, float(losses[name].power), name in rounded)
        kept[name] = np.where(found.outliers[name], ordinary.get(name, 1.0), 1.0)
        # Under the β-loss, even a row with no weight left widens the noise a little. And one with a latent
        # of its own digs a narrow well in that latent's tail, which has no mass but slows the chains.
        is_dropped = (name in chosen) | (found.surprises.leverages[name] >= 1)
        is_dropped &= ~found.doubtful.get(name, np.False_)
        log_weights = -float(losses[name].power) * found.surprises.at_centre[name]
        kept[name] *= ~found.barred.get(name, np.False_)
        kept[name] *= ~((found.weights[name] <= _SOUND) & is_dropped & (log_weights < np.log(_IGNORED)))
    # A rule that changes no row is left out, so that such a fit compiles nothing new.
    dtype = found.fit.energy.dtype
    return {
        "trusted": {name: own.astype(dtype) for name, own in trusted.items() if own.any()},
        "ordinary": {name: own.astype(dtype) for name, own in kept.items() if np.any(own < 1)},
    }
