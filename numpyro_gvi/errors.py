"""The package's one error and one warning."""

import sys
import warnings
from pathlib import Path
from types import FrameType

_PACKAGE = str(Path(__file__).parent)


class GVIError(ValueError):
    """The input is invalid, or the objective is undefined for this model and guide."""


class GVIWarning(UserWarning):
    """A fit ended, but its result should not be used as it stands."""


def warn(message: str) -> None:
    """Issue a `GVIWarning` that points at the user's line."""
    frame: FrameType | None = sys._getframe()
    level = 1
    while frame is not None and frame.f_code.co_filename.startswith(_PACKAGE):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, GVIWarning, stacklevel=level)
