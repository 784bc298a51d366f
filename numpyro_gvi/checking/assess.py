"""All the findings on an optimisation that has ended."""

from collections.abc import Iterator

import numpy as np
from numpyro.infer.svi import SVIState

from numpyro_gvi.checking.failure import failure
from numpyro_gvi.checking.forces import has_settled
from numpyro_gvi.checking.health import ailments, causes_of_failure
from numpyro_gvi.checking.improper import improper_posterior
from numpyro_gvi.checking.modes import mode_findings
from numpyro_gvi.checking.rivals import rival_minimum
from numpyro_gvi.findings import INTERRUPTED_RUN, BatchesRanOut, Finding, Interrupted, MaxSteps, NoWidth
from numpyro_gvi.foundation.pytree import is_traced
from numpyro_gvi.problem.binding import Problem
from numpyro_gvi.result.finished import Ending, Result

_GO_ON = "To go on, call fit with init_state=posterior.state."
_UNSETTLED = {
    Ending.INTERRUPTED: (Interrupted, "It was interrupted"),
    Ending.OUT_OF_BATCHES: (BatchesRanOut, "Its batches ran out"),
    Ending.OUT_OF_STEPS: (MaxSteps, "It reached max_steps"),
}


def assess(result: Result) -> list[Finding]:
    """The likeliest cause comes first."""
    request = result.problem.request
    if is_traced(result.reached):
        return []
    if result.ending is Ending.INTERRUPTED and not request.until_settled:
        return [Interrupted(INTERRUPTED_RUN)]
    has_failed = result.ending in (Ending.NOT_FINITE, Ending.NO_WIDTH)
    rival = list(rival_minimum(result)) if request.until_settled and not has_failed else []
    if request.until_settled and result.ending not in (Ending.SETTLED, Ending.INTERRUPTED):
        rival = list(improper_posterior(result)) or rival
    if result.ending is Ending.NOT_FINITE:
        return [failure(result), *causes_of_failure(result), *rival]
    return [*ailments(result), *mode_findings(result), *_of_ending(result), *rival]


def ending_of_run(problem: Problem, state: SVIState, losses: np.ndarray) -> Ending:
    """How a run ended, from its state and its losses alone."""
    if np.isnan(losses[-1]) and not np.isfinite(losses[np.argmax(np.isnan(losses)) :]).any():
        return Ending.NOT_FINITE
    settled = has_settled(
        problem.stepper, state, problem.objective, problem.data, losses[np.isfinite(losses)]
    )
    return Ending.SETTLED if settled else Ending.STILL_MOVING


def _of_ending(result: Result) -> Iterator[Finding]:
    if result.ending is Ending.NO_WIDTH:
        yield NoWidth(
            "The posterior has become narrower than its floats can resolve. If it is truly so narrow, centre "
            "the data or call numpyro.enable_x64(). If a prior is Uniform over a vast range, narrow that."
        )
    elif result.ending is Ending.STILL_MOVING:
        or_steps = ", or its step size is too large for it to settle" * (
            result.problem.request.optim is not None
        )
        yield MaxSteps(f"The run ended before it had settled{or_steps}. {_GO_ON}")
    elif result.ending in _UNSETTLED:
        kind, cause = _UNSETTLED[result.ending]
        error = result.error and f" The means have a Monte Carlo error of about {2 * result.error:.2g} sd."
        again = " Give Batches an iterable, such as a list, and not an iterator." * (kind is BatchesRanOut)
        yield kind(f"{cause} before it had settled.{error or ''}{again} {_GO_ON}")
