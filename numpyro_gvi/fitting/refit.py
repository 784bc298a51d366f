"""Fitting again under other losses, from where an earlier fit ended."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from numpyro.infer.svi import SVIState

from numpyro_gvi.compiling import sized_jit
from numpyro_gvi.fitting.converge import Outcome, converge
from numpyro_gvi.fitting.fitted import Fitted
from numpyro_gvi.fitting.stepper import RESERVED, Stepper
from numpyro_gvi.losses.base import Loss
from numpyro_gvi.objective import Objective
from numpyro_gvi.tracing.arguments import Data


@dataclass(frozen=True)
class Fit:
    """An optimisation that has ended, with all that another one needs."""

    stepper: Stepper
    objective: Objective
    data: Data
    outcome: Outcome
    max_steps: int = 50_000
    progress_bar: bool = False

    @cached_property
    def fitted(self) -> Fitted:
        return Fitted.of(self.stepper, self.outcome.state, self.objective, self.data)

    def again(self, changed: dict[str, Loss], *, new_units: bool = False) -> "Fit":
        """Refit with these sites' losses changed. Another power needs ``new_units``."""
        objective, state = self.objective, self.outcome.state
        objective = with_losses(objective, objective.losses(self.stepper.layout), changed)
        if new_units:
            state = with_new_units(self.stepper, state, objective, self.data)
        outcome = converge(self.stepper, state, objective, self.data, self.max_steps, self.progress_bar)
        return Fit(self.stepper, objective, self.data, outcome, self.max_steps, self.progress_bar)


def with_losses(objective: Objective, losses: dict[str, Loss], changed: dict[str, Loss]) -> Objective:
    """The objective with some of its sites' ``losses`` changed; of the same structure where that can be."""
    sharing = [name for name, loss in losses.items() if loss is objective.default]
    if sharing and all(name in changed and changed[name] is changed[sharing[0]] for name in sharing):
        own = {name: loss for name, loss in changed.items() if name not in sharing}
        return objective.replace(default=changed[sharing[0]], by_site=objective.by_site | own)
    return objective.replace(by_site=objective.by_site | changed)


@sized_jit(0)
def with_new_units(stepper: Stepper, state: SVIState, objective: Objective, data: Data) -> SVIState:
    """The state with the units of these losses, which it will follow as at the start of a fit."""
    units = objective.centre_units(stepper.program, data, stepper.setting(state).params)
    tracker: Any = state.mutable_state[RESERVED]
    tracker = tracker._replace(step=0 * tracker.step, log_units=units, followed=units)
    return state._replace(mutable_state=state.mutable_state | {RESERVED: tracker})
