"""The end of a hierarchy's fit under a divergence that widens, and has no optimum for chains to follow."""

from collections.abc import Callable, Iterator

import numpy as np

from numpyro_gvi.checking import check
from numpyro_gvi.checking.drawing import Drawn
from numpyro_gvi.findings import GuideMisfit
from numpyro_gvi.fitting.second_stage import head_of
from numpyro_gvi.result.finished import Result
from numpyro_gvi.result.row_terms import kl_weight

# Beyond this many coordinates, the sampled estimate of Rényi's divergence under the nested guide is biased.
_MOST_FOR_A_PROPOSAL = 40


def widening_stages(
    result: Result, nested: Callable[[], Result], under_kl: Callable[[], Drawn]
) -> Iterator[Result]:
    """The ``nested`` guide, if that is better. Rényi below 1 only widens, so KL's optimum is a floor."""
    problem, divergence = result.problem, result.problem.request.objective.divergence
    layout = problem.stepper.layout
    if divergence.needs_checks() or kl_weight(result.own) is not None or not layout.is_hierarchical:
        return
    if layout.size <= _MOST_FOR_A_PROPOSAL or head_of(result.own):
        later = nested()
        is_better = np.mean((later.sequel or result).losses[-512:]) < np.mean(result.losses[-512:])
        yield (result := later if is_better else result)
    if not problem.is_whole or not all(loss.needs_density for loss in result.own.losses.values()):
        return
    guide = (result.sequel or result).own
    misfits = check.by_chains(guide, check.guide_draws(guide)[0], under_kl().chains.points)
    if said := check.misfits_text(guide.layout, {name: own.if_narrow() for name, own in misfits.items()}):
        yield result.adding(
            GuideMisfit(
                f"Under {divergence!r} the guide cannot follow this hierarchy. Even by the standard of KL, "
                f"{said} To doubt the priors of a hierarchy, use divergence=TolerantKL()."
            )
        )
