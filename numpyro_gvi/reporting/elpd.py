"""Cross-validation as the ``ELPDData`` of either generation of ArviZ."""

from typing import Any

import numpy as np

from numpyro_gvi.losses.log import LogLoss
from numpyro_gvi.reporting.loo import HeldOut
from numpyro_gvi.tracing.row_names import flat_labels


def to_elpd(found: HeldOut, index: np.ndarray | None, score: Any) -> Any:
    import xarray as xr

    from numpyro_gvi.reporting.scored import IS_FIRST_GENERATION, ScoredElpd, kind_for, scale_for

    labels = np.flatnonzero(found.counted) if index is None else flat_labels(found.counted, index)

    def by_row(values: np.ndarray, name: str) -> Any:
        return xr.DataArray(values, {"row": labels}, "row", name)

    total, rows = float(found.scores.sum()), len(found.scores)
    variance = found.scores.var(ddof=0 if IS_FIRST_GENERATION else 1)
    se, p = float(np.sqrt(rows * variance)), float(found.in_sample.sum() - total)
    # As after ArviZ's own reloo, a row that was refitted has nothing left to warn of.
    pareto_k = by_row(np.where(found.refitted, 0.0, found.pareto_k), "pareto_k")
    sizes = {"n_samples": found.draws, "n_data_points": rows, "warning": found.unreliable}
    # A loss scores without its weight.
    name = score if isinstance(score, str) else repr(score.replace(weight=1.0, weighting="fixed"))
    name = "log" if isinstance(score, LogLoss) else name
    rest = {"pareto_k": pareto_k, "scale": scale_for(name), "good_k": found.good_k}
    ours = {"score": name, "method": found.method, "refitted": by_row(found.refitted, "refitted")}
    if IS_FIRST_GENERATION:
        fields = {"elpd_loo": total, "se": se, "p_loo": p, **sizes, "loo_i": by_row(found.scores, "loo_i")}
        fields |= rest | ours
        return ScoredElpd(list(fields.values()), list(fields))
    from arviz_stats import utils

    kind = {} if hasattr(utils, "ELPDDataLOO") else {"kind": kind_for(name)}
    result: Any = ScoredElpd(
        elpd=total, se=se, p=p, elpd_i=by_row(found.scores, "elpd_i"), **sizes, **rest, **kind
    )
    vars(result).update(ours, _kind=kind_for(name))
    return result
