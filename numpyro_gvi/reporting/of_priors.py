"""The part of the adversary's report that is about the priors, and the priors that a fit let go."""

from dataclasses import replace

import numpy as np
from tqdm import tqdm

from numpyro_gvi.adversary.conflict import conflict_threshold, prior_z
from numpyro_gvi.adversary.estimates import answer_points, changes_text
from numpyro_gvi.adversary.inquiry import Inquiry
from numpyro_gvi.result.finished import Result
from numpyro_gvi.result.fitted import Fitted
from numpyro_gvi.tracing.data_checks import listed
from numpyro_gvi.tracing.model import BoundModel
from numpyro_gvi.tracing.program import Program
from numpyro_gvi.tracing.top_level import top_level
from numpyro_gvi.tracing.wide_prior import Doubting, doubted_names

# The Bayes factor that convicts a prior; or the number of coordinates that are tried, if that is more.
_FACTOR = 10
# A fit follows the data if no estimate is further from them than this many standard errors.
_FOLLOWS = 1.0
_NAMED = 5


def _as_written(fitted: Fitted) -> Fitted:
    """With the priors that the model's author wrote."""
    model = fitted.program.model
    if not isinstance(model.fn, Doubting):
        return fitted
    written = BoundModel(model.fn.fn, model.template, fitted.data, model.plates)
    return replace(fitted, program=Program(written, fitted.program.guide, fitted.data))


class PriorsReport:
    """By coordinate: `prior_z`, `drag`, and whether it `is_conflict`."""

    def __init__(self, result: Result) -> None:
        self._fitted, inquiry, points = result.own, Inquiry(result), answer_points(result)
        beliefs, self._median = inquiry.beliefs, np.median(points, 0)
        self._is_top, self.threshold = beliefs.flags(beliefs.names), conflict_threshold(len(self._median))
        factor = max(_FACTOR, self._is_top.sum())
        is_quiet = not result.problem.request.progress_bar
        with tqdm(desc="Letting priors go", unit=" fits", disable=is_quiet, delay=2, leave=False) as bar:
            inquiry.on_refit = bar.update
            self._free, self._freed = best = inquiry.settled(factor).best
            held = inquiry.held(self._median)
            self.drag, self._rivals = inquiry.drags(best, held), inquiry.rivals(best, factor)
        self._harm = self._freed.distance(held) if self._free.any() else 0.0
        where = (self._freed.mean if self._free.any() else points.mean(0)).astype(self._fitted.energy.dtype)
        self.prior_z = np.asarray(prior_z(_as_written(self._fitted), where), float)
        self.is_conflict = np.abs(self.prior_z) > self.threshold
        # Of a joint law, the element that is furthest out stands for all.
        for unit in np.unique(beliefs.units[self._free]):
            own = np.flatnonzero(beliefs.units == unit)
            self.is_conflict[own[np.argmax(np.abs(self.prior_z[own]))]] = True
        twinless = [name for name in top_level(self._fitted.program.model) if name not in beliefs.names]
        self._unsearched = inquiry.lost + twinless

    def sentences(self, labels: list[str]) -> list[str]:
        order = np.lexsort((-np.abs(self.prior_z), ~self._is_top, ~self._free))
        conflicts = order[self.is_conflict[order]]
        said = [self._of_conflict(labels[place], place) for place in conflicts[:_NAMED]]
        said += [f"So do {listed([labels[i] for i in conflicts[_NAMED:]])}."] * (len(conflicts) > _NAMED)
        if self._harm >= _FOLLOWS:
            changes = changes_text(self._fitted, labels, self._free, self._median, self._freed)
            said.append(f"With a vague prior there, {changes}.")
        if others := [labels[i] for own in self._rivals for i in np.flatnonzero(own.free & ~self._free)]:
            names = listed(list(dict.fromkeys(others)), _NAMED)
            said.append(f"A wrong prior on {names} would explain the data about as well.")
        if self._unsearched:
            said.append(
                f"{'The' if said else 'The search found no conflict. But the'} fit could not be followed "
                f"without the prior of {listed(self._unsearched)}, so a conflict may hide there."
            )
        return said or ["No prior conflicts with the data."]

    def _of_conflict(self, label: str, place: int) -> str:
        z, drag = abs(self.prior_z[place]), abs(self.drag[place])
        lies = (
            f"{label} lies {z:.1f} prior sd from its prior's centre"
            if np.isfinite(z)
            else f"{label} lies far out in its prior"
        )
        if not self._is_top[place]:
            return f"{lies}. Check that prior. If it pools groups, and one can be wrong, see outlying_groups."
        if self._harm < _FOLLOWS and drag < _FOLLOWS and not self._unsearched:
            return (
                f"{label} conflicts with its prior ({z:.1f} sd), but the fit mostly follows the data: the "
                f"prior moves it by only {drag:.1f} standard errors."
            )
        holds = f", and the prior holds it {drag:.1f} standard errors from where the data point"
        return f"{lies}{holds * bool(np.isfinite(drag))}. Check that prior."


def let_go_text(result: Result) -> list[str]:
    """For the printed fit, under `TolerantKL`."""
    if not (names := doubted_names(result.own.program.model.fn)) or result.verdict.status == "diverged":
        return []
    doubt, labels = Inquiry(result, names).beliefs.doubt(answer_points(result, 256)), result.own.labels
    gone = [f"{labels[i]} ({doubt[i]:.2f})" for i in np.argsort(-doubt, kind="stable") if doubt[i] > 0.5]
    if not gone:
        return [f"Priors let go: none of {listed(list(names))}."]
    return [f"Priors let go, with the chance that each is wrong: {listed(gone, 20)}."]
