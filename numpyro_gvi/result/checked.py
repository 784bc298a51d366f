"""How a guide compares with the optimum that it approximates, and draws from that optimum."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from numpyro_gvi.findings import Finding


@dataclass(frozen=True)
class Check:
    """A guide against the objective's minimum over all distributions. `Posterior.check` makes one.

    Attributes
    ----------
    status
        ``"passed"``, ``"failed"`` or ``"not checked"``.
    method
        How it was checked, or why it was not.
    labels, shift, width
        For each element that was compared: how far the guide's median is from the optimum's, in the optimum's
        sds; and the width of the guide's 90% interval over the optimum's.
    """

    status: str
    method: str
    labels: tuple[str, ...] = ()
    shift: np.ndarray = field(default_factory=lambda: np.zeros(0))
    width: np.ndarray = field(default_factory=lambda: np.zeros(0))

    def table(self) -> Any:
        """A data frame of `shift` and `width`."""
        import pandas as pd

        return pd.DataFrame({"shift": self.shift, "width": self.width}, list(self.labels))

    def __repr__(self) -> str:
        if self.status == "not checked":
            return f"The guide was not checked: {self.method}."
        return f"The guide {self.status} its check against the exact optimum, by {self.method}."


class Atom(NamedTuple):
    """The part of an optimum that sits on the loss's minimiser: its mass, the mass's error, and where."""

    mass: float
    se: float
    location: dict[str, np.ndarray]


class Chains(NamedTuple):
    """What a sampler found."""

    method: str
    #: Of shape ``(chains, draws, coordinates)``.
    points: np.ndarray
    statistics: dict[str, np.ndarray]
    #: Reasons not to trust the draws.
    faults: list[Finding]
    value: float | None = None
    value_se: float | None = None
    atom: Atom | None = None

    def thinned(self, most: int) -> "Chains":
        """``most`` draws in all, rounded up to whole chains, or as many as there are."""
        count, length = self.points.shape[:2]
        kept = np.linspace(0, length, min(-(-most // count), length), endpoint=False).astype(int)
        statistics = {name: values[:, kept] for name, values in self.statistics.items()}
        statistics["diverging"] = np.logical_or.reduceat(self.statistics["diverging"], kept, 1)
        return self._replace(points=self.points[:, kept], statistics=statistics)
