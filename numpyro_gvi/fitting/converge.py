"""Running the loop until the fit has settled."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import numpy as np
from numpyro.infer.svi import SVIState

from numpyro_gvi.divergences.schedule import settling_step
from numpyro_gvi.fitting.default_optimiser import EXPLORING_RATE
from numpyro_gvi.fitting.loop import BLOCK, Progress, chunks
from numpyro_gvi.fitting.monitor import Reading
from numpyro_gvi.fitting.stepper import RESERVED, Stepper
from numpyro_gvi.fitting.stopping import CALM, UNBIASED, Verdict, has_no_width, is_falling, judge, tolerance
from numpyro_gvi.objective import Objective
from numpyro_gvi.tracing.arguments import Data
from numpyro_gvi.tracing.program import Params

_ROUND = 8 * BLOCK
_SHORTEST_AVERAGE = 3 * _ROUND
# After this many steps at one rate, a flat objective is enough: parameters that no data pin down drift on.
_PATIENCE = 8 * _ROUND


class Outcome(NamedTuple):
    state: SVIState
    losses: np.ndarray
    #: ``"converged"``, ``"max_steps"``, ``"collapsed"``, ``"diverged"`` or ``"interrupted"``.
    status: str
    #: The Monte Carlo error of the averaged iterates, where it is known.
    error: float | None = None


@dataclass
class _Round:
    """Consecutive steps at one rate."""

    first_step: int
    #: The sum of the iterates.
    total: Any = None
    losses: list[np.ndarray] = field(default_factory=list)
    readings: list[Reading] = field(default_factory=list)

    @property
    def steps(self) -> int:
        return sum(map(len, self.losses))


def converge(
    stepper: Stepper, state: SVIState, objective: Objective, data: Data, max_steps: int, progress_bar: bool
) -> Outcome:
    """Explore, lower the step until the iterates are calm, and average them until the average is precise."""
    done_before = int(state.mutable_state[RESERVED].step)
    scheduled = settling_step(objective) - done_before
    rate = EXPLORING_RATE if stepper.is_default else 1.0
    history: list[np.ndarray] = []
    window: list[_Round] = []
    earlier: tuple[Verdict, float] | None = None
    taken = phase_began = 0
    status, verdict = "max_steps", None
    with Progress(None, progress_bar) as progress:
        while taken < max_steps and status == "max_steps":
            asked = min(_ROUND * max(1, (taken - phase_began) // (4 * _ROUND)), max_steps - taken)
            current = _Round(taken)
            try:
                for chunk in chunks(
                    stepper, state, objective, data, asked, progress, rate=rate, watched=True
                ):
                    current.total = _added(
                        current.total, stepper.raw_params(state), chunk.travel, chunk.steps
                    )
                    state = chunk.state
                    current.losses.append(chunk.losses)
                    current.readings.append(chunk.readings)
            except KeyboardInterrupt:
                status = "interrupted"
            taken += current.steps
            history += current.losses
            if current.steps < asked:
                return Outcome(
                    state,
                    np.concatenate([np.zeros(0), *history]),
                    "diverged" if status == "max_steps" else status,
                )
            if not stepper.is_stock and has_no_width(current.readings[-1]):
                return Outcome(state, np.concatenate(history), "collapsed")
            burnt = max(phase_began + (taken - phase_began) // 5, min(scheduled, taken - current.steps))
            window = [*(past for past in window if past.first_step >= burnt), current]
            if taken <= scheduled or current.steps < _ROUND:
                continue
            verdict, losses = _verdict(window)
            settled = verdict.stationary or (taken - phase_began >= _PATIENCE and not is_falling(losses))
            long_enough = verdict.stationary and len(losses) >= _SHORTEST_AVERAGE
            biased = long_enough and (
                earlier is None or verdict.bias(earlier[0], earlier[1] / rate) > UNBIASED
            )
            if settled and taken < max_steps and (rate > 1 or verdict.scatter > CALM or biased):
                earlier = verdict, rate
                rate = (
                    1.0
                    if rate > 1
                    else rate * float(np.clip((CALM / max(verdict.scatter, CALM)) ** 2, 0.1, 0.3))
                )
                phase_began, window = taken, []
            elif long_enough and not biased and verdict.error <= tolerance(taken):
                status = "converged"
    if (
        verdict is None
        or not window
        or is_falling(np.concatenate([part for past in window for part in past.losses]))
    ):
        return Outcome(state, np.concatenate(history), status)
    steps = sum(past.steps for past in window)
    average = jax.tree.map(lambda *totals: sum(totals) / steps, *(past.total for past in window))
    return Outcome(_with_params(stepper, state, average), np.concatenate(history), status, verdict.error)


def _verdict(window: list[_Round]) -> tuple[Verdict, np.ndarray]:
    readings = Reading(
        *map(np.concatenate, zip(*(part for past in window for part in past.readings), strict=True))
    )
    losses = np.concatenate([part for past in window for part in past.losses])
    return judge(readings, losses), losses


def _added(total: Any, origin: Params, travel: Params, steps: int) -> Params:
    part = jax.tree.map(
        lambda start, moved: steps * np.asarray(start, float) + np.asarray(moved), origin, travel
    )
    return part if total is None else jax.tree.map(np.add, total, part)


def _with_params(stepper: Stepper, state: SVIState, raw: Params) -> SVIState:
    raw = jax.tree.map(
        lambda new, old: jax.device_put(np.asarray(new, old.dtype)), raw, stepper.raw_params(state)
    )
    return state._replace(optim_state=stepper.with_raw_params(state.optim_state, raw))
