"""Rows with unusual covariates: when they lose their weight, and when they decide an estimate."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np
from jax import Array

from numpyro_gvi.findings import DecisiveRows, Finding
from numpyro_gvi.fitting.landscape import robust_sites
from numpyro_gvi.fitting.leverage import FOREIGN, UNUSUAL, remoteness
from numpyro_gvi.fitting.search import Survey
from numpyro_gvi.foundation.compiling import sized_jit
from numpyro_gvi.result.finished import Result
from numpyro_gvi.result.fitted import Fitted
from numpyro_gvi.robust.probing import Spread, rows_at
from numpyro_gvi.robust.surprise import Rows

# In robust sds: no skewed covariate reaches so far, and a code for a missing value does.
_WILD = 100.0
# Rows stand apart if they are so many times as far out as all others, and are under this share of the rows.
_GAP, _FEW = 2.0, 0.2
# Rows decide an estimate if they give this share of its precision. With `_ALONE`, it is ten times as narrow.
_DECISIVE, _ALONE = 0.6, 0.99
# Coordinates times rows, up to which every coordinate is tried.
_BUDGET = 2 * 10**7


@sized_jit(passes=lambda fitted: fitted.layout.size)
def _remoteness(fitted: Fitted) -> dict[str, Array]:
    model = fitted.program.model
    return remoteness(model, fitted.data, fitted.setting.params, robust_sites(model, fitted.objective))


def remote_rows(fitted: Fitted) -> dict[str, np.ndarray]:
    return jax.device_get(_remoteness(fitted))


def rows_disagree(survey: Survey) -> bool:
    """Whether the rows with ordinary covariates reject the fit to all rows.

    If the model is true, the strain is a sum of squared Normals whose mean is about the freedom.
    """
    freedom = float(survey.freedom)
    return bool(survey.strain > freedom + 2 * math.sqrt(freedom) + 1)


def _beyond_a_gap(remote: np.ndarray) -> np.ndarray:
    ranked = np.sort(remote, None)[math.ceil((1 - _FEW) * remote.size) :]
    gaps = np.flatnonzero(ranked[1:] > _GAP * np.maximum(ranked[:-1], FOREIGN))
    return remote > (ranked[gaps[0]] if len(gaps) else np.inf)


def by_covariates(fitted: Fitted, survey: Survey, sites: list[str]) -> tuple[Rows, Rows]:
    """The weight that each row keeps if it is an outlier, and the rows that the others alone must judge.

    Those may have pulled the fit onto themselves. A label is never very improbable, so a slightly unusual one
    can. Of other rows only those beyond a gap are doubted: real covariates are skewed, and real lines bend.
    """
    observed, remote, disagree = fitted.layout.observed, survey.remote, rows_disagree(survey)
    # The search may have seen only a sample of the rows.
    if any(remote[name].shape != observed[name].shape for name in sites):
        if not disagree and not any(_beyond_a_gap(remote[name]).any() for name in sites):
            return {}, {}
        remote = remote_rows(fitted)
    apart = {name: _beyond_a_gap(remote[name]) for name in sites}
    unusual = {k: remote[k] > UNUSUAL if observed[k].is_discrete else own for k, own in apart.items()}
    return (
        {name: 1.0 - rows for name, rows in unusual.items() if rows.any()},
        {name: rows for name, rows in (unusual if disagree else apart).items() if rows.any()},
    )


class Decisive(NamedTuple):
    """Rows with unusual covariates that give most of an estimate's precision."""

    site: str
    rows: np.ndarray
    label: str
    share: float


def decisive_rows(fitted: Fitted, remote: dict[str, np.ndarray], beyond: float) -> Decisive | None:
    """The estimate that rests most on rows whose remoteness is ``beyond``."""
    spread, layout, found = Spread.of_guide(fitted), fitted.layout, None
    is_few = any(0 < np.mean(own > beyond) < 0.25 for own in remote.values())
    if spread is None or not is_few or layout.size * layout.rows > _BUDGET:
        return None
    here = rows_at(fitted, spread.loc[None]).losses
    # A group's effect rests on its own rows, however few.
    shared = layout.indices(name for name, latent in layout.latents.items() if not latent.parents)
    for chosen in np.array_split(shared, -(-len(shared) // 8)):
        moves = np.vstack(
            [spread.moves(chosen), (np.arange(layout.size) == chosen[:, None]) * spread.sd_alone]
        )
        ahead, behind = (rows_at(fitted, spread.loc + way * moves).losses for way in (1, -1))
        for name, own in remote.items():
            # Along a move of one sd, the rows' curvatures and the prior's add up to 1.
            for place, parts in zip([*chosen] * 2, ahead[name] + behind[name] - 2 * here[name], strict=True):
                unusual = np.where(own > beyond, parts, 0.0)
                share = float(unusual.sum() / max(parts.sum(), 0.5))
                if share > (found.share if found else _DECISIVE):
                    found = Decisive(
                        name, unusual > 0.02 * unusual.max(), fitted.labels[place], min(share, 1)
                    )
    return found


def wild_rows(result: Result) -> Iterator[Finding]:
    """A miscoded covariate can pin a coefficient near 0, where its rows look like any other."""
    start = result.problem.request.start
    if start is None or start.survey is None or not start.survey.furthest > _WILD:
        return
    found = decisive_rows(result.own, remote_rows(result.own), _WILD)
    if found is not None and found.share > _ALONE:
        yield DecisiveRows(
            f"{found.label} rests almost wholly on {result.rows_text(found.site, found.rows)} of "
            f"{found.site!r}, whose covariates are far from all the others'. Look for a code such as -9999 "
            "there. If those rows are right, so is the fit."
        )
