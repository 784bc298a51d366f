"""A likelihood of which a factor holds one part, as censoring is often written."""

import math
from collections.abc import Iterator

from numpyro_gvi.findings import CensoredByHand, Finding
from numpyro_gvi.problem.binding import Problem


def censored_by_hand(problem: Problem) -> Iterator[Finding]:
    """A robust loss takes a site's rows for a fair sample, and the rows that were not censored are none.

    A factor that the user gave a loss by name is taken to be meant as it is.
    """
    objective, layout = problem.objective, problem.stepper.layout
    losses = objective.losses(layout)
    unnamed = [name for name in losses if name in layout.observed and name not in objective.by_site]
    for factor in (layout.observed[name] for name in unnamed if layout.observed[name].is_factor):
        for site in (layout.observed[name] for name, loss in losses.items() if loss.redescends):
            latents = frozenset().union(*site.parameter_parents)
            has_rows = site.is_masked or site.is_positive or math.prod(factor.shape) > 1
            if has_rows and latents and latents <= frozenset().union(*factor.parameter_parents):
                yield CensoredByHand(
                    f"The factor {factor.name!r} depends on the same latents as {site.name!r}. If it holds "
                    "the censored rows, this fit is biased, as a robust loss must see all rows in one site. "
                    "Write dist.RightCensoredDistribution(law, censored=~event) there, or its Left twin. "
                    f'Otherwise name {factor.name!r} in the loss\'s dict, with LogLoss() or "prior".'
                )
