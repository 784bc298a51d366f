"""The package's errors, and the base of its warnings."""

import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from types import FrameType
from typing import TypeVar

T = TypeVar("T")
_PACKAGE = str(Path(__file__).parent)


class GVIError(ValueError):
    """The input is invalid, or the objective is undefined for this model and guide.

    Examples
    --------
    >>> from numpyro_gvi import BetaLoss
    >>> try:
    ...     BetaLoss(-1)
    ... except GVIError as error:
    ...     print(error)
    beta (0 is the log-loss) must be 0 or more, but it is -1.
    """


class Refusal(GVIError):
    """A divergence is undefined at some sites. The message is a clause: "at 'mu': ..."."""


class Unavailable(GVIError):
    """A part of the dual cannot be computed. The message is the reason, as a clause."""


class GVIWarning(UserWarning):
    """A result should not be used as it stands. `numpyro_gvi.findings` has a subclass for each cause.

    Examples
    --------
    >>> with warnings.catch_warnings():
    ...     warnings.simplefilter("error", GVIWarning)  # a fit that does not converge now raises
    """


def warn(warning: Warning) -> None:
    """Issue a warning that points at the user's line."""
    frame: FrameType | None = sys._getframe()
    level = 1
    while frame is not None and frame.f_code.co_filename.startswith(_PACKAGE):
        frame, level = frame.f_back, level + 1
    warnings.warn(warning, stacklevel=level)


def attempt(users_code: Callable[[], T]) -> T | Exception:
    """The result, or the error. This is the one broad catch: a user's code may raise any class."""
    try:
        return users_code()
    except (MemoryError, GVIWarning):
        raise
    except Exception as error:
        return error
