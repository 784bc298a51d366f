"""The user's labels for a fit's rows and elements."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from numpyro_gvi.errors import GVIError
from numpyro_gvi.result.row_weights import SiteRows
from numpyro_gvi.tracing.row_names import Columns, index_for, label_text

#: In place of ``chain``, in a log-likelihood by which the draws must not be reweighted.
OTHER_CHAIN = "generalized_chain"


class ExportNames:
    """A name of its own for each site and axis. xarray has one set of names, and reads a slash as a path."""

    def __init__(self, sites: Iterable[str]) -> None:
        self._taken = {"chain", "draw", OTHER_CHAIN}
        self._sites: dict[str, str] = {}
        self.axes: dict[str, str] = {}
        # Names that need no change come first, and so keep theirs.
        for name in sorted(sites, key=lambda name: "/" in name or name in self._taken):
            self.site(name)

    def _name(self, known: dict[str, str], wanted: str, suffix: str) -> str:
        if wanted not in known:
            name = wanted.replace("/", ".")
            while name in self._taken:
                name += suffix
            known[wanted] = name
            self._taken.add(name)
        return known[wanted]

    def site(self, name: str) -> str:
        return self._name(self._sites, name, "_")

    def axis(self, name: str) -> str:
        return self._name(self.axes, name, "_dim")


def row_index(rows: SiteRows, columns: Columns) -> np.ndarray | None:
    return index_for(~np.isnan(rows.log_density), rows.values, columns)


def relabelled(
    labels: list[str], axes: dict[str, list[str]], coords: dict[str, np.ndarray], unconstrained: bool
) -> list[str]:
    """``theta[0]`` as ``theta[Choate]``. An ``unconstrained`` axis of another size keeps its numbers."""
    places: dict[str, list[list[str]]] = {}
    for label in labels:
        name, _, index = (label, "", "") if label in axes else label[:-1].rpartition("[")
        places.setdefault(name, []).append(index.split(", ") if index else [])
    found = []
    for name, own in places.items():
        for axis, dimension in enumerate(axes[name] if len(own[-1]) == len(axes[name]) else ()):
            size, given = int(own[-1][axis]) + 1, coords.get(dimension)
            if given is not None and len(given) == size:
                for place in own:
                    place[axis] = label_text(given[int(place[axis])])
            elif given is not None and not unconstrained:
                raise GVIError(f"coords gives {dimension!r} {len(given)} labels, but it has size {size}.")
        found += [f"{name}[{', '.join(place)}]" if place else name for place in own]
    return found


def storable(labels: np.ndarray) -> tuple[np.ndarray, dict[str, Any]]:
    """Labels that netCDF can hold, and their attributes. Zoned times are in UTC; other objects, text."""
    if labels.dtype != object:
        return labels, {}
    import pandas as pd

    index = pd.Index(list(labels), tupleize_cols=False)
    if isinstance(index, pd.DatetimeIndex) and index.tz is not None:
        return index.tz_convert(None).to_numpy(), {"time_zone": str(index.tz), "stored_as": "UTC"}
    values = index.to_numpy()
    return np.array(list(map(str, labels)), object) if values.dtype == object else values, {}
