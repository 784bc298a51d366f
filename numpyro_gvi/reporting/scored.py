"""An ``ELPDData`` that ``az.compare`` will not rank against another score. Importing this imports ArviZ.

ArviZ itself refuses results that differ in ``scale`` on 0.x, or in ``kind`` on 1.x. So those carry the score.
"""

from typing import Any, NoReturn

import arviz as az

from numpyro_gvi.errors import GVIError

IS_FIRST_GENERATION = hasattr(az, "psislw")
if IS_FIRST_GENERATION:
    _Elpd: Any = az.ELPDData
else:
    from arviz_stats import utils

    _Elpd = getattr(utils, "ELPDDataLOO", utils.ELPDData)


def _refuse(*scores: str) -> NoReturn:
    raise GVIError(f"Results under different scores cannot be ranked: {scores}. Give each loo one score.")


class _ScoredScale(str):
    """It reads ``"log"``, as ArviZ 0.x takes no scale of our own."""

    score: str

    def __ne__(self, other: object) -> bool:
        theirs = getattr(other, "score", "log")
        return False if theirs == self.score else _refuse(self.score, theirs)

    def lower(self) -> NoReturn:
        # ArviZ asks this before it gives an export the log score, on our scale.
        _refuse(self.score, "log")


class _ScoredKind(str):
    def __eq__(self, other: object) -> bool:
        # ArviZ asks this before it gives an export the log score.
        return _refuse(self, "log") if str(other) == "lfo_cv" else super().__eq__(other)

    __hash__ = str.__hash__


def scale_for(score: str) -> str:
    if score == "log" or not IS_FIRST_GENERATION:
        return "log"
    scale = _ScoredScale("log")
    scale.score = score
    return scale


def kind_for(score: str) -> str:
    return "loo" if score == "log" else _ScoredKind(f"loo by the score {score}")


class ScoredElpd(_Elpd):
    """It prints its score."""

    _display_kind = "loo"

    def __str__(self) -> str:
        note = "" if self.score == "log" else " The figures above are that score, and no log density."
        return f"{super().__str__().rstrip()}\n\nScore: {self.score}.{note}"

    __repr__ = __str__
