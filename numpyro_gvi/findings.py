"""What can be wrong with a fit, and the one place where that becomes a status and notes.

A class's name is the ``code`` of its notes, and the class is the category of its warnings.
"""

from collections.abc import Iterable
from typing import ClassVar, NamedTuple

from numpyro_gvi.errors import GVIWarning, warn

INTERRUPTED_RUN = (
    "The run was interrupted. The result holds what it had learned, and its other losses are NaN."
)
_MILDEST_FIRST = ("converged", "max_steps", "unreliable", "stalled", "diverged")


class Finding(GVIWarning):
    """Something that went wrong or deserves a look. Its message gives the cause and a remedy."""

    #: The best status that a result with this finding can have.
    status: ClassVar[str] = "converged"
    #: Whether it only describes the result, and casts no doubt on its numbers. All others warn.
    is_remark: ClassVar[bool] = False


class Unsettled(Finding):
    """The fit ended before it had settled."""

    status = "max_steps"


class Stalled(Finding):
    """The fit settled on something that is no answer."""

    status = "stalled"


class Unreliable(Finding):
    """A sampler's draws failed a check."""

    status = "unreliable"


class NotFinite(Finding):
    """A step was NaN or infinite."""

    status = "diverged"


class MaxSteps(Unsettled):
    """The steps ran out."""


class Interrupted(Unsettled):
    """Ctrl-C ended the fit."""


class BatchesRanOut(Unsettled):
    """The iterable of `Batches` could not be begun again."""


class NoWidth(Stalled):
    """The posterior is narrower than its floats can resolve."""


class WideEvents(Stalled):
    """Each row holds so many values that a few rows take all the weight."""


class TiedValues(Stalled):
    """A scale collapsed onto equal values in the data."""


class MostRowsDiscounted(Stalled):
    """The fit ignores over half of the rows."""


class VaguePrior(Stalled):
    """The fit left the data for a very wide prior."""


class Improper(Stalled):
    """Neither the prior nor the data confine a latent."""


class Collapsed(Stalled):
    """The divergence let the posterior shrink to a point."""


class HeldAtPrior(Stalled):
    """The divergence holds the posterior far from the data."""


class NoMode(Stalled):
    """A point guide is at no minimum."""


class NoCurvature(Stalled):
    """The Hessian of a Laplace approximation does not describe the objective."""


class ChainsDisagree(Unreliable):
    """The chains have not mixed."""


class FewEffectiveDraws(Unreliable):
    """The draws are worth too few independent ones."""


class RoughGeometry(Unreliable):
    """The sampler's paths diverged, or were cut short."""


class MissedMass(Unreliable):
    """SMC missed a part of the optimum."""


class UnboundedLoss(Unreliable):
    """The loss has no lower bound."""


class GuideMisfit(Finding):
    """The guide failed its check: an interval is too narrow or too wide, or a median is off."""


class Unconfirmed(Finding):
    """The check's chains could not cover the optimum, which may be improper or not identified."""


class Plateau(Finding):
    """The optimum also has mass far from the data, where a robust loss is flat."""


class RivalMinimum(Finding):
    """Another minimum is nearly as good."""


class PriorConflict(Finding):
    """The data contradict a prior, and that prior has changed the answer."""


class PriorInDoubt(Finding):
    """Under `TolerantKL`, a prior may be right or wrong, and each gives another answer."""


class OutlyingGroup(Finding):
    """A whole group is far from the others, at a level that ``outlying_groups`` did not name."""


class GroupInDoubt(Finding):
    """A group may be wild, or the groups' spread wider, and the data cannot say which."""


class OutliersFeedBack(Finding):
    """Outliers enter the predictions of other rows, and the fit cannot tell which rows they are."""


class Breakdown(Finding):
    """A larger power finds another fit, which explains most rows far better."""


class DecisiveRows(Finding):
    """An estimate rests on a few rows whose covariates may be miscoded."""


class ExactFit(Finding):
    """Most rows have no noise at all."""


class CensoredByHand(Finding):
    """A factor seems to hold a part of a robust site's likelihood."""


class PowerInDoubt(Finding):
    """Under "auto", no power tells the outliers from the other rows."""


class CalibrationInDoubt(Finding):
    """A "calibrated" weight may not give every interval its coverage."""


class BorrowedFromFit(Finding):
    """The sampler took its start, its loss or the model's parameters from a fit."""

    is_remark = True


class PointMass(Finding):
    """A part of the exact optimum is one point."""

    is_remark = True


class OutsideTheorem(Finding):
    """An assumption of the duality theorem fails."""


class LostDigits(Finding):
    """float32 rounds away an argument's variation."""


class CheckpointSkipped(Finding):
    """A checkpoint could not be updated, and the fit went on."""


class UncheckedModel(Finding):
    """A loaded model was edited, and cannot be compared with the saved one."""


class NotBayesRule(Finding):
    """ArviZ reweights draws by their likelihood, which is not how they came about."""


class ThinTail(Finding):
    """A leave-one-out score rests on very few draws."""


class NoRowWeights(Finding):
    """A loss gives its rows no weights that have a meaning."""


class FailedFits(Finding):
    """Some fits of a sweep were refused or did not converge."""


class Note(str):
    """A finding in words. ``code`` is the name of its class, or None if a file did not record that."""

    code: str | None = None

    @classmethod
    def of(cls, text: object, code: str | None) -> "Note":
        note = cls(text)
        note.code = code
        return note


class Verdict(NamedTuple):
    status: str
    notes: list[Note]
    #: The findings that doubt the numbers, the gravest first.
    doubts: list[Finding]

    def warn(self, subject: str = "The fit") -> None:
        """Warn of each doubt in its own category. The one that set the status also has all the notes."""
        for place, doubt in enumerate(self.doubts):
            if place or self.status == "converged":
                warn(type(doubt)(str(doubt)))
            else:
                warn(type(doubt)(f"{subject}'s status is {self.status!r}. {' '.join(self.notes)}"))


def judge(findings: Iterable[Finding]) -> Verdict:
    found = list(findings)
    doubts = sorted(
        (each for each in found if not each.is_remark), key=lambda each: -_MILDEST_FIRST.index(each.status)
    )
    notes = [Note.of(finding, type(finding).__name__) for finding in found]
    return Verdict(doubts[0].status if doubts else "converged", notes, doubts)
