"""A fit's words without the rows' labels and values, for a file."""

import copy
import re
from dataclasses import replace

import numpy as np

from numpyro_gvi.findings import Finding, TiedValues
from numpyro_gvi.reporting.live import Live
from numpyro_gvi.tracing.row_names import Columns, label_text

# Their messages quote a value of the data.
_QUOTING = (TiedValues,)


def _labels(columns: Columns) -> set[str]:
    """All but those that are only positions."""
    own = (index for _, index in columns if not np.array_equal(index, np.arange(len(index))))
    return {label_text(label) for index in own for label in index}


def _without_labels(finding: Finding, labels: set[str]) -> Finding:
    text = str(finding.__doc__ if isinstance(finding, _QUOTING) else finding)
    # The longest first, as one label may begin another.
    if found := sorted((label for label in labels if label and label in text), key=len, reverse=True):
        label = "|".join(map(re.escape, found))
        item = rf"(?:\((?:{label})(?:, \d+)+\)|{label})(?!\w)"
        text = re.sub(
            rf"\b(row|group)(s?) {item}(?:, {item})*(?: and [\d,]+ more)?", r"\1\2 (not saved)", text
        )
    return type(finding)(text)


def anonymous(live: Live) -> Live:
    """It names rows by their positions. Only the groups of ``outlying_groups`` keep their labels."""
    result = live.result
    labels = _labels(result.problem.columns) if result.findings else set()
    result = copy.copy(result)
    vars(result).update(
        problem=replace(result.problem, columns=[]),
        findings=tuple(_without_labels(finding, labels) for finding in result.findings),
    )
    found = Live(result)
    found.summary, found.group_weights = live.summary, live.group_weights
    return found
