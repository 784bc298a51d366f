"""What a user asks for, apart from the data."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Self

from numpyro.infer import ELBO

from numpyro_gvi.foundation.archive import PathLike
from numpyro_gvi.objective import GeneralizedELBO, Objective
from numpyro_gvi.problem.default_optimiser import EXPLORING_RATE
from numpyro_gvi.tracing.program import Params

MAX_STEPS = 50_000


@dataclass(frozen=True)
class Request:
    """Every other fit, as in a sweep or a calibration, is a `changed` one."""

    model: Callable[..., Any]
    #: None stands for the default, here and in `optim` and `particles`.
    guide: Callable[..., Any] | None
    optim: Any
    particles: int | None
    #: It says how the particles are evaluated. A stock one also takes the place of `objective`.
    elbo: ELBO
    objective: Objective
    static_kwargs: dict[str, Any]
    rng_key: Any
    steps: int = MAX_STEPS
    #: Whether to stop once the fit has settled, as `fit` does, or to take all the `steps`, as `run` does.
    until_settled: bool = True
    #: The default optimiser's first rate, and whether to stop as soon as the objective is level.
    first_rate: float = EXPLORING_RATE
    rough: bool = False
    #: Whether `path.fit` checks the guide, and whether chains follow a default guide that fails.
    checks: bool = True
    refines: bool = True
    #: Whether to take gradient steps even where curvature would place the guide.
    takes_steps: bool = False
    init_params: Params | None = None
    init_state: Any = None
    #: What the search found that led to `init_state`, in a refit.
    start: Any = None
    checkpoint: PathLike | None = None
    #: The objective by which the checkpoint knows this fit, if that has since chosen a power or rules.
    named_by: Objective | None = None
    progress_bar: bool = False
    #: Whether to skip a step that is not finite, and go on.
    persist: bool = False
    forward_mode: bool = False
    #: The user's labels for the groups of a plate.
    group_labels: dict[str, Any] = field(default_factory=dict)
    #: The groups that a calibration takes for independent, in place of the rows.
    calibrate_by: Any = None

    @property
    def stock_loss(self) -> str | None:
        return None if isinstance(self.elbo, GeneralizedELBO) else type(self.elbo).__name__

    def changed(self, **changes: Any) -> Self:
        return replace(self, **changes)
