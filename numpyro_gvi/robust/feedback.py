"""Outliers whose values enter other rows' predictions, as in an autoregression.

A robust loss drops such a row's own term, but not what its value does as a covariate. So wherever else the
model reads that value, a *stand-in* takes its place: a value that is likely given the rows before and
after. That is the reading itself if they follow it, as after a real shock. Compare Muler, Peña and Yohai
(2009), Robust estimation for ARMA models.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from numpyro_gvi.energy.energy import Energy
from numpyro_gvi.findings import Finding, OutliersFeedBack
from numpyro_gvi.fitting.gaussian_fit import Settled, from_its_mode
from numpyro_gvi.problem.binding import Problem
from numpyro_gvi.robust.screening import Screened, outliers_at, screened
from numpyro_gvi.robust.stand_ins import Mending, Omitting, row_scores, until_the_next
from numpyro_gvi.robust.surprise import Rows, Surprises, surprises_at
from numpyro_gvi.tracing.contamination import sound as as_written
from numpyro_gvi.tracing.data_checks import rows_text
from numpyro_gvi.tracing.in_turn import names_in_turn
from numpyro_gvi.tracing.mended import MendedModel
from numpyro_gvi.tracing.program import Program

_MOST_ROUNDS, _PASSES = 4, 6
# The first fit keeps at least this share of the rows. Outliers cannot be told apart beyond the second.
_UNTOUCHED, _MOST_WRONG = 1 / 3, 1 / 3
# A row with more leverage than this is left out of that fit.
_DECISIVE = 0.2
# In nats: a surprise that changes by less has only been rounded.
_ROUNDING = 1e-3
# In nats: the stand-ins explain the rows this much worse only if the values did drive them.
_WORSE = 3.0
# In nats: what the later rows must gain from a reading, for it to be a real shock.
_OF_A_SHOCK = 3.0


def _total(found: Screened) -> float:
    return sum(map(np.sum, row_scores(found.surprises.energy, found.surprises.sites, found.fit.loc).values()))


def _felt(first: Screened, mended: Energy) -> Rows:
    """How far the stand-ins change each row's surprise, near the fit."""
    surprises = first.surprises
    points = surprises.frame(surprises.noise[: surprises.energy.lanes]).points
    before, after = (surprises_at(own, surprises.sites, points) for own in (surprises.energy, mended))
    return {
        k: np.nan_to_num(np.max(np.abs(before[k] - after[k]) / (1 + np.abs(after[k])), 0)) for k in before
    }


def _without_their_readers(first: Screened, mended: Energy, felt: Rows) -> Settled:
    """The fit to the rows that feel the outliers least, and of which none decides much.

    One wrong value that is still read can hold a lag's coefficient at 0, and then looks sound.
    """
    weights = {
        name: own * (felt[name] <= max(_ROUNDING, np.quantile(felt[name], _UNTOUCHED)))
        for name, own in first.weights.items()
    }
    fit = first.fit
    for _ in range(_MOST_ROUNDS):
        fit = from_its_mode(mended.log_loss(weights), fit.loc, fit.root) or fit
        leverages = Surprises(mended, list(weights), fit).leverages
        decisive = {
            name: (own > 0) & (leverages[name] > max(_DECISIVE, 4 * np.median(leverages[name])))
            for name, own in weights.items()
        }
        if not any(rows.any() for rows in decisive.values()):
            break
        weights = {name: own * ~decisive[name] for name, own in weights.items()}
    return fit


def _filtered(
    mending: Mending | Omitting, energy: Energy, wrong: Rows, loc: np.ndarray
) -> tuple[Energy | None, Rows]:
    """Stand-ins under one fit, and the rows that keep changing sides, as in a thick run of outliers."""
    seen = [wrong]
    for _ in range(_PASSES):
        if (later := mending.again(energy, seen[-1], loc)) is None:
            return None, {}
        energy = later
        seen.append(outliers_at(energy, list(wrong), loc))
        if _are_same(*seen[-2:]):
            return energy, {}
    return energy, {name: np.ptp([1 * own[name] for own in seen[_PASSES // 2 :]], 0) > 0 for name in wrong}


def _with_real_shocks(
    mending: Mending | Omitting, energy: Energy, wrong: Rows, loc: np.ndarray
) -> tuple[Energy | None, Rows]:
    """As `_filtered`. A second wrong value makes the first look like a shock, so shocks are doubted."""
    mending.followed, mending.unfollowed = {}, {}
    following, wavering = _filtered(mending, energy, wrong, loc)
    if following is None or not any(rows.any() for rows in mending.followed.values()):
        return following, wavering
    shocks, mending.unfollowed = dict(mending.followed), dict.fromkeys(wrong, np.array(True))
    if (ignoring := _filtered(mending, energy, wrong, loc)[0]) is None:
        return following, wavering
    before, after = (row_scores(own, list(wrong), loc) for own in (following, ignoring))
    mending.unfollowed = {
        name: rows & (until_the_next((after[name] - before[name])[None], rows)[0] > -_OF_A_SHOCK)
        for name, rows in shocks.items()
    }
    if not any(rows.any() for rows in mending.unfollowed.values()):
        return following, wavering
    return _filtered(mending, energy, wrong, loc)


def _are_same(first: Rows, second: Rows) -> bool:
    return all(np.array_equal(own, second[name]) for name, own in first.items())


def without_feedback(first: Screened) -> Screened:
    """The sound fit with stand-ins, or ``first`` itself if its outliers feed no other row."""
    sites, given = first.surprises.sites, first.surprises.energy
    if not first.has_outliers or given.layout.discrete:
        return first
    joint = [
        name
        for name in names_in_turn(as_written(given.model.fn))
        if first.outliers.get(name, np.False_).any()
    ]
    mending = Omitting(given, joint) if joint else Mending(first)
    wrong = {name: first.outliers[name] for name in mending.names}
    energy = mending.roughly(wrong) if wrong else None
    if energy is None or max(map(np.max, (felt := _felt(first, energy)).values())) < _ROUNDING:
        return first
    fit = first.fit if joint else _without_their_readers(first, energy, felt)
    rounds, barred = list[Screened](), {name: np.zeros_like(own) for name, own in wrong.items()}
    while len(rounds) < _MOST_ROUNDS:
        energy, wavering = _with_real_shocks(mending, energy, wrong, fit.loc)
        if energy is None:
            return first
        barred = {name: own | wavering.get(name, False) for name, own in barred.items()}
        if (later := screened(energy, sites, fit.loc, fit.root, barred)) is None:
            break
        fit, last, wrong = later.fit, wrong, {name: later.outliers[name] for name in wrong}
        rounds.append(later._replace(barred=barred, findings=() if joint else tuple(_too_many(wrong))))
        if (len(rounds) > 1 or joint) and _are_same(wrong, last):
            break
    # Neighbouring stand-ins are chosen at once, so a round can also lose.
    best = max(rounds, key=_total, default=first)
    return best if _total(best) > _total(first) - _WORSE else first


def _too_many(wrong: Rows) -> Iterator[Finding]:
    for name, rows in wrong.items():
        if rows.mean() > _MOST_WRONG:
            yield OutliersFeedBack(
                f"Outliers of {name!r} enter the predictions of later rows, and are too many to tell "
                f"which of {rows_text(rows, None)} are such outliers and which follow one. Correct the "
                "readings that you know to be wrong, and fit again."
            )


def mended_problem(problem: Problem, first: Screened, later: Screened) -> Problem:
    """The problem whose model has the stand-ins of the ``later`` fit."""
    energy, program = later.surprises.energy, problem.stepper.program
    sites = [name for name in later.outliers if later.outliers[name].any() or first.outliers[name].any()]
    model = MendedModel(program.model, energy.model, energy.inputs.data, sites)
    return replace(problem, stepper=problem.stepper.of(Program(model, program.guide, problem.data)))
