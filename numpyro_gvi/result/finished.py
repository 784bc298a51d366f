"""The one result of an optimisation."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpyro.infer.svi import SVIState

from numpyro_gvi.findings import Finding, Verdict, judge
from numpyro_gvi.guides.default import STAGE, staged_program
from numpyro_gvi.losses.loss import Loss
from numpyro_gvi.problem.binding import Problem
from numpyro_gvi.problem.placement import Reached, as_state
from numpyro_gvi.result.checked import Chains, Check
from numpyro_gvi.result.choices import Calibration, PowerCurve
from numpyro_gvi.result.fitted import Fitted
from numpyro_gvi.result.row_weights import SiteRows, site_rows
from numpyro_gvi.tracing.data_checks import rows_text
from numpyro_gvi.tracing.row_names import index_for


class Ending(Enum):
    """Why the loop stopped. That is a fact, which the assessment turns into findings."""

    SETTLED = auto()
    #: A run took all the steps that it was told to, and nobody asked if it had settled.
    COUNTED = auto()
    #: Somebody asked, and it had not.
    STILL_MOVING = auto()
    OUT_OF_STEPS = auto()
    OUT_OF_BATCHES = auto()
    INTERRUPTED = auto()
    NO_WIDTH = auto()
    NOT_FINITE = auto()


@dataclass(frozen=True)
class Result:
    """An optimisation that has ended, with all that another one needs."""

    problem: Problem
    reached: Reached
    losses: Any
    ending: Ending
    #: The Monte Carlo error of the averaged iterates, where it is known.
    error: float | None = None
    findings: tuple[Finding, ...] = ()
    power_curve: PowerCurve | None = None
    #: The sites whose rows a sound fit has judged.
    screened: tuple[str, ...] = ()
    calibration: Calibration | None = None
    check: Check | None = None
    #: What the curvature of a hierarchy showed, if the guide was placed by that.
    nest: Any = None
    #: The fit of the default guide's second stage, if that is the answer. All else is the first stage's.
    sequel: "Result | None" = None
    #: Draws from the exact optimum, if those are the answer.
    chains: Chains | None = None
    #: Whether the user asked for those, and so sees them by chain, with their diagnostics.
    is_refined: bool = False

    @cached_property
    def state(self) -> SVIState:
        return as_state(self.problem.stepper, self.reached, self.problem.request.rng_key)

    @cached_property
    def own(self) -> Fitted:
        """The guide that this optimisation fitted."""
        problem = self.problem
        return Fitted.of(problem.stepper, self.reached, problem.objective, problem.data)

    @cached_property
    def fitted(self) -> Fitted:
        """The answer."""
        guided = (self.sequel or self).own
        if self.chains is None:
            return guided
        points = self.chains.points.reshape(-1, guided.layout.size)
        program, stage = staged_program(guided.program.model, guided.data, {"draws": points})
        values = guided.setting.params | {STAGE: stage}
        params = {name: values[name] for name in program.param_shapes | program.mutable_shapes}
        return replace(guided, program=program, setting=guided.setting._replace(params=params))

    @cached_property
    def rows(self) -> dict[str, SiteRows]:
        return site_rows(self.fitted)

    def rows_text(self, name: str, flags: np.ndarray) -> str:
        """The flagged rows of a site, by the user's labels."""
        rows = self.rows[name]
        return rows_text(flags, index_for(~np.isnan(rows.weights), rows.values, self.problem.columns))

    @property
    def verdict(self) -> Verdict:
        return judge(self.findings)

    def adding(self, *findings: Finding, **choices: Any) -> Self:
        """A copy with more findings. It shares what this one has computed."""
        result = copy.copy(self)
        vars(result).update(choices, findings=self.findings + findings)
        return result

    def without(self, *kinds: type[Finding]) -> Self:
        result = copy.copy(self)
        vars(result).update(findings=tuple(each for each in self.findings if not isinstance(each, kinds)))
        return result

    def continued(self, losses: dict[str, Loss], state: Reached | None = None) -> Problem:
        """The problem of going on from here, or from ``state``, with these sites' losses changed."""
        objective = self.problem.objective.with_losses(self.problem.stepper.layout, losses)
        return self.problem.changed(objective=objective, init_state=state or self.reached, checkpoint=None)


#: `path.solve`, for the layers below it that refit.
Solve = Callable[[Problem], Result]
