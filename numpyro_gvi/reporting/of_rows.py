"""Why a robust fit treats some rows apart, in words."""

from collections.abc import Iterator

import numpy as np

from numpyro_gvi.fitting.leverage import UNUSUAL
from numpyro_gvi.result.finished import Result
from numpyro_gvi.robust.covariates import decisive_rows, remote_rows, rows_disagree
from numpyro_gvi.robust.probing import can_probe

# In robust sds: where covariates are worth a word, and where their rows are a few that stand apart.
_NOTABLE, _APART = 3.0, 4.0
# Rows are few if they give so many times their share. A level of a design, such as a season's peaks, is not.
_FEW = 6
# A row is listed if the log-loss has this share of it.
_MOSTLY = 0.6


def _of_covariates(result: Result) -> Iterator[str]:
    start = result.problem.request.start
    survey = None if start is None else start.survey
    guarded = result.problem.objective.rules.ordinary if survey and rows_disagree(survey) else {}
    may_decide = survey is None or bool(survey.furthest > _APART)
    if not may_decide and not any(rows.discounted.any() for rows in result.rows.values()):
        return
    remote = remote_rows(result.own)
    for name, own in remote.items():
        discounted = result.rows[name].discounted
        unusual = discounted & (own > (UNUSUAL if name in guarded else _NOTABLE))
        if name in guarded:
            yield (
                f"The rows of {name} with unusual covariates disagree with the others, so the surprising "
                "ones among them lost their weight."
            )
        # In a series, an outlier is a covariate itself.
        if unusual.any() and name not in getattr(result.own.program.model, "mended_sites", ()):
            others = discounted & ~unusual
            yield f"Discounted, with unusual covariates: {result.rows_text(name, unusual)}." + (
                f" With a surprising response only: {result.rows_text(name, others)}." * bool(others.any())
            )
    found = decisive_rows(result.own, remote, _APART) if may_decide else None
    if found and found.share > _FEW * found.rows.mean():
        yield (
            f"Few rows decide {found.label}: {found.share:.0%} of what is known of it comes from "
            f"{result.rows_text(found.site, found.rows)} of {found.site}, with unusual covariates."
        )


def unchecked_rows(result: Result) -> Iterator[str]:
    for name, share in result.problem.objective.rules.trusted.items():
        if (rows := np.asarray(share) > _MOSTLY).any():
            yield (
                f"Unchecked rows of {name} ({rows.sum():,}): {result.rows_text(name, rows)}. Too few other "
                "rows could check them, so they keep nearly their full say."
            )


def rows_paragraphs(result: Result) -> Iterator[str]:
    problem = result.problem
    for name in getattr(problem.stepper.program.model, "mended_sites", ()):
        yield f"Where an outlier of {name} enters other rows, its own prediction stands in for it."
    has_ended_well = result.verdict.status not in ("stalled", "diverged")
    if has_ended_well and problem.objective.defended_sites(problem.stepper.layout) and can_probe(problem):
        yield from _of_covariates(result)
