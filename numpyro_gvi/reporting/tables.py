"""Data frames of a posterior."""

import math
from typing import Any

import jax
import numpy as np

from numpyro_gvi.foundation.keys import fixed_key
from numpyro_gvi.result.finished import Result
from numpyro_gvi.result.fitted import Fitted, element_labels, repeated_terms
from numpyro_gvi.result.site_draws import draw_sites

_MOST_DRAWS = 20_000
_MOST_NUMBERS = 20_000_000


def summary_table(fitted: Fitted) -> Any:
    size = sum(math.prod(fitted.layout.shapes[name]) for name in fitted.layout.drawn)
    count = int(np.clip(_MOST_NUMBERS // max(size, 1) // 100 * 100, 100, _MOST_DRAWS))
    draws = jax.device_get(draw_sites(fitted, fixed_key(), count, True))
    names = [name for name in (*fitted.layout.latents, *fitted.layout.deterministic) if name in draws]
    return table_of_draws(draws, names, count)


def table_of_draws(draws: dict[str, np.ndarray], names: list[str], count: int) -> Any:
    import pandas as pd

    values = np.hstack([np.zeros((count, 0)), *(draws[name].reshape(count, -1) for name in names)])
    low, high = np.quantile(values, [0.05, 0.95], 0)
    index = [label for name in names for label in element_labels(name, draws[name].shape[1:])]
    return pd.DataFrame({"mean": values.mean(0), "sd": values.std(0), "5%": low, "95%": high}, index)


def rows_of_sites(summary: Any, sites: list[str]) -> Any:
    return summary.loc[[label in sites or label.rpartition("[")[0] in sites for label in summary.index]]


def shares_table(result: Result) -> Any:
    import pandas as pd

    first = result.own
    estimators = first.objective.plan(result.problem.stepper.program).estimators

    def row(term: str, values: np.ndarray, estimator: str) -> dict[str, Any]:
        error = float(values.std(ddof=1) / np.sqrt(len(values)))
        return {"term": term, "value": float(values.mean()), "se": error, "estimator": estimator}

    losses, divergences = jax.device_get(repeated_terms(first, fixed_key()))
    change = {}
    if result.sequel is not None:
        # The nested guide has no law for each site, so only its whole divergence is known.
        losses, joint = jax.device_get(repeated_terms(result.fitted, fixed_key()))
        values = np.sum([*joint.values()], 0) - np.sum([*divergences.values()], 0)
        change["(nested stage)"] = row("divergence", values, "its divergence, less the Gaussian stage's")
    rows = {name: row("loss", values, estimators[name]) for name, values in losses.items()}
    order = {name: place for place, name in enumerate(first.layout.latents)}
    for sites in sorted(divergences, key=lambda sites: order.get(sites[0], len(order))):
        estimator = "; ".join(dict.fromkeys(estimators[site] for site in sites))
        rows[", ".join(sites)] = row("divergence", divergences[sites], estimator)
    return pd.DataFrame.from_dict(rows | change, orient="index")
