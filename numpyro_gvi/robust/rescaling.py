"""A jump along the ridge of a non-centred level: its scale shrinks, and its effects grow to match.

A wild group's rows fix the product of the two to many digits, so an optimiser only crawls along that ridge.
The likelihood is the same all along it, which also tells which latent is the scale.
"""

import numpy as np
from numpyro.infer.svi import SVIState

from numpyro_gvi.energy.energy import total
from numpyro_gvi.fitting.initial_state import assembled
from numpyro_gvi.guides.default import DefaultGuide
from numpyro_gvi.result.finished import Result

# In nats, and as a share of the loss: a change this small is rounding.
_SAME, _SAME_SHARE = 0.01, 1e-4


def rescaled(result: Result, spreads: dict[str, float]) -> SVIState | None:
    """The state with each site divided by its spread; None if no scale can make up for any of them."""
    fitted, stepper, layout = result.own, result.problem.stepper, result.own.layout
    scales = layout.indices(layout.bounded)
    if type(stepper.program.guide) is not DefaultGuide or not len(scales):
        return None
    params = dict(fitted.setting.params)
    loc, factors = np.array(params["auto_loc"]), np.ones(layout.size, params["auto_loc"].dtype)
    for name, spread in spreads.items():
        own, trials = layout.indices([name]), np.tile(loc, (1 + len(scales), 1))
        trials[1:, own] /= spread
        trials[1 + np.arange(len(scales)), scales] += np.log(spread)
        here, *moved = total(fitted.energy.at(trials, lambda found: found.parts[:, :-1]))
        changes = np.nan_to_num(np.abs(moved - here), nan=np.inf)
        if changes.min() < _SAME + _SAME_SHARE * abs(here):
            loc, factors[own] = trials[1 + changes.argmin()], 1 / spread
    if np.all(factors == 1):
        return None
    params["auto_loc"] = loc
    if "auto_scale" in params:
        params["auto_scale"] = factors * params["auto_scale"]
    else:
        params["auto_scale_tril"] = factors[:, None] * params["auto_scale_tril"]
    values, mutable = (
        {k: params[k] for k in own} for own in (stepper.program.param_shapes, stepper.program.mutable_shapes)
    )
    return assembled(
        stepper,
        result.problem.objective,
        result.problem.data,
        values,
        mutable,
        {},
        None,
        result.state.rng_key,
    )
