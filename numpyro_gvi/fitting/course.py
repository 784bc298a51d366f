"""The course of a fit: explore, lower the step until the iterates are calm, and average them."""

from dataclasses import asdict, dataclass, field, replace
from typing import Any, Self

import numpy as np

from numpyro_gvi.fitting.chunks import BLOCK
from numpyro_gvi.fitting.stationarity import (
    CALM,
    UNBIASED,
    Stationarity,
    assess_window,
    is_falling,
    tolerance,
)
from numpyro_gvi.problem.monitor import Reading

ROUND = 8 * BLOCK
_SHORTEST_AVERAGE = 3 * ROUND
# After this many steps at one rate, a flat objective is enough: parameters that no data pin down drift on.
_PATIENCE = 8 * ROUND
# At this rate the iterates' scatter biases an sd by a few percent at most.
_ROUGH_RATE = 0.5


@dataclass
class Round:
    """Consecutive steps at one rate."""

    first_step: int
    steps: int
    #: The sum of the iterates, leaf by leaf.
    total: list[np.ndarray]
    #: The fields of a `Reading`, each with a row for every block.
    readings: tuple[np.ndarray, ...]


@dataclass
class Course:
    """All that decides a fit's next step size and its end, so that a checkpoint can hold it."""

    rate: float
    #: The step at which the last schedule ends.
    scheduled: int
    losses: np.ndarray = field(default_factory=lambda: np.zeros(0))
    phase_began: int = 0
    #: The rounds that are averaged.
    window: list[Round] = field(default_factory=list)
    #: The fields of the last `Stationarity` at the rate before this one, and that rate.
    earlier: tuple[tuple[Any, ...], float] | None = None
    #: The Monte Carlo error of the window's average, once it has been judged.
    error: float | None = None
    converged: bool = False
    #: Whether a level objective is enough, as a check will judge the result.
    rough: bool = False

    def as_dict(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> Self:
        return replace(cls(**fields), window=[Round(**past) for past in fields["window"]])

    @property
    def taken(self) -> int:
        return len(self.losses)

    @property
    def next_round(self) -> int:
        """Rounds grow, so that the window holds few of them."""
        return ROUND * max(1, (self.taken - self.phase_began) // (4 * ROUND))

    @property
    def _window_losses(self) -> np.ndarray:
        return self.losses[self.window[0].first_step :]

    def record(self, current: Round, *, last: bool, shortest: float) -> None:
        """Take in a round, and then lower the rate, or end. An average needs ``shortest`` steps."""
        taken, in_phase = self.taken, self.taken - self.phase_began
        burnt = max(self.phase_began + in_phase // 5, min(self.scheduled, current.first_step))
        self.window = [*(past for past in self.window if past.first_step >= burnt), current]
        if taken <= self.scheduled or current.steps < ROUND:
            return
        losses = self._window_losses
        columns = zip(*(past.readings for past in self.window), strict=True)
        judged = assess_window(Reading(*map(np.concatenate, columns)), losses)
        self.error = judged.error
        # A window that grows keeps a long fall in view for long after it has ended.
        recent = losses[-max(len(losses) // 2, 2 * _PATIENCE) :] if self.rate > 1 else losses
        settled = judged.stationary or (in_phase >= _PATIENCE and not is_falling(recent))
        long_enough = judged.stationary and len(losses) >= _SHORTEST_AVERAGE
        # A bias below the error that will be accepted is not worth a lower rate.
        accepted = max(UNBIASED, tolerance(taken))
        biased = long_enough and (
            self.earlier is None
            or judged.bias(Stationarity(*self.earlier[0]), self.earlier[1] / self.rate) > accepted
        )
        if self.rough:
            is_level = len(losses) >= 2 * ROUND and not is_falling(losses)
            if (is_level or judged.stationary) and self.rate > 1 and not last:
                self.rate, self.phase_began, self.window = _ROUGH_RATE, taken, []
            self.converged = bool(self.window) and is_level
        elif settled and not last and (self.rate > 1 or judged.scatter > CALM or biased):
            self.earlier = tuple(judged), self.rate
            lowered = self.rate * float(np.clip((CALM / max(judged.scatter, CALM)) ** 2, 0.1, 0.3))
            self.rate, self.phase_began, self.window = 1.0 if self.rate > 1 else lowered, taken, []
        elif long_enough and not biased and len(losses) >= shortest:
            self.converged = judged.error <= tolerance(taken)

    def average(self) -> list[np.ndarray] | None:
        """The mean of the iterates, unless they are still on their way."""
        if self.error is None or not self.window or is_falling(self._window_losses):
            return None
        steps = sum(past.steps for past in self.window)
        return [
            np.sum(totals, 0) / steps for totals in zip(*(past.total for past in self.window), strict=True)
        ]
