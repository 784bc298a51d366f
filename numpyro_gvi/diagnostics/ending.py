"""How a fit ended, in words."""

from numpyro_gvi.diagnostics.health import Finding
from numpyro_gvi.errors import GVIError
from numpyro_gvi.fitting.batches import Stream
from numpyro_gvi.fitting.failure import failure_note
from numpyro_gvi.fitting.refit import Fit
from numpyro_gvi.tracing.data_checks import check_data

GO_ON = "To go on, call fit with init_state=posterior.state."
_NO_WIDTH = (
    "The posterior has become narrower than its floats can resolve. If it is truly so narrow, centre the "
    "data or call numpyro.enable_x64()."
)
_UNSETTLED = {
    "interrupted": "It was interrupted",
    "exhausted": "Its batches ran out",
    "max_steps": "It reached max_steps",
}


def status_of(fit: Fit, stream: Stream | None) -> tuple[str, list[Finding]]:
    """The public status, and why it is not ``"converged"``."""
    outcome = fit.outcome
    if outcome.status == "converged":
        return "converged", []
    if outcome.status == "collapsed":
        return "stalled", [Finding(_NO_WIDTH)]
    if outcome.status == "diverged":
        return "diverged", [Finding(_failure(fit, stream))]
    text = f"{_UNSETTLED[outcome.status]} before it had settled."
    if outcome.error is not None:
        text += f" The means have a Monte Carlo error of about {2 * outcome.error:.2g} sd."
    return "max_steps", [Finding(f"{text} {GO_ON}", stalls=False)]


def _failure(fit: Fit, stream: Stream | None) -> str:
    data = fit.data
    if stream is not None and stream.failed is not None:
        data = stream.failed
        try:
            check_data(fit.stepper.program.model, data)
        except GVIError as error:
            return f"The fit stopped at the batch of step {len(fit.outcome.losses) + 1}. {error}"
    return failure_note(fit.stepper, fit.outcome.state, fit.objective, data)
