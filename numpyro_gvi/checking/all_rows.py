"""Whether a fit that was given minibatches takes all its rows at once, keeps to them, or is refused."""

from typing import Any

from numpyro_gvi.checking.stages import may_need_chains, waits_to_be_asked
from numpyro_gvi.errors import GVIError
from numpyro_gvi.fitting.initial_state import goes_by_curvature
from numpyro_gvi.problem.binding import Problem, with_all_batches, with_all_rows


def with_enough_rows(problem: Problem, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Problem:
    """Minibatches give only the Gaussian, so they go where it may be wrong and nothing would tell."""
    is_blind = may_need_chains(problem) and (problem.stream is not None or waits_to_be_asked(problem))
    whole = with_all_batches(problem, args, kwargs) if problem.stream and is_blind else with_all_rows(problem)
    # A fit by curvature passes over the rows less often than the check of a fit to minibatches would.
    if whole and goes_by_curvature(whole):
        return whole
    if is_blind:
        latents = problem.stepper.layout.latents
        largest = max(latents, key=lambda name: latents[name].size)
        raise GVIError(
            f"With minibatches, the default guide's intervals can be far too narrow in a model with a site "
            f"like {largest!r}, and cannot be checked. Pass the rows, or as many as memory holds, as arrays "
            "with no subsample_size. If you need only predictions, give a guide such as AutoNormal."
        )
    return problem
