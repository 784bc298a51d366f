"""Which of ArviZ's groups a posterior has, and computing only those that are asked for."""

from typing import Any

import numpy as np
from jax import Array

from numpyro_gvi.errors import GVIError
from numpyro_gvi.reporting import groups
from numpyro_gvi.reporting.adversary import adversary_group
from numpyro_gvi.reporting.of_chains import chain_datasets

_OTHERS = ("observed_data", "observation_weights", "group_weights", "check", "adversary", "sample_stats")
# The adversary takes thousands of passes over the rows.
_MOST_ROWS_UNASKED = 10**6
# Above so many rows times draws the prior predictive is left out, so that the other groups still fit.
_MOST_NUMBERS_UNASKED = 10**8


def exported(source: Any, rng_key: Array, count: int, coords: Any, dims: Any, asked: Any) -> dict[str, Any]:
    """The datasets of a live or a loaded posterior. ``asked`` names some, or is None."""
    known = (*groups.DRAWN, *_OTHERS)
    wanted = known if asked is None else (asked,) if isinstance(asked, str) else tuple(asked)
    if not wanted or any(name not in known for name in wanted):
        raise GVIError(f"groups takes some of {list(known)}, not {asked!r}.")
    if source.has_data:
        if asked is None and source.result.own.layout.rows > _MOST_ROWS_UNASKED:
            wanted = tuple(name for name in wanted if name != "adversary")
        if asked is None and count * source.result.own.layout.rows > _MOST_NUMBERS_UNASKED:
            wanted = tuple(name for name in wanted if name != "prior_predictive")
        dimensions = groups.Dimensions(source.axes, coords, dims, source.indices)
        found = _of_the_data(source, rng_key, count, dimensions, wanted)
    else:
        draws = {name: np.asarray(value)[None] for name, value in source.sample(rng_key, count).items()}
        found = {
            "posterior": groups.Dimensions(source.axes, coords, dims, {}).dataset(draws, ("chain", "draw"))
        }
    found |= groups.check_group(source.check)
    if "group_weights" in wanted and source.group_weights:
        found["group_weights"] = groups.group_weights_dataset(source.group_weights)
    if asked is not None and (missing := [name for name in wanted if name not in found]):
        raise GVIError(f"This posterior has no {missing}. Leave groups out for all that it has.")
    return {name: dataset for name, dataset in found.items() if name in wanted}


def _of_the_data(
    live: Any, rng_key: Array, count: int, dimensions: groups.Dimensions, wanted: tuple[str, ...]
) -> dict[str, Any]:
    result, fitted = live.result, live.result.fitted
    rows = result.rows if "observation_weights" in wanted else {}
    drawn = tuple(name for name in groups.DRAWN if name in wanted)
    if result.is_refined:
        found = chain_datasets(fitted, result.chains.thinned(count), rng_key, rows, dimensions, drawn, count)
    else:
        arrays = groups.drawn_groups(fitted, rng_key, count, drawn)
        found = groups.datasets(fitted, arrays, rows, dimensions, "observed_data" in wanted)
    fitted = result.own
    has_game = (
        fitted.layout.size and not fitted.program.pieces.points and not result.problem.request.stock_loss
    )
    if "adversary" in wanted and has_game and live.status != "diverged":
        labels = dimensions.labelled(fitted.labels, unconstrained=True)
        found["adversary"] = adversary_group(live, rng_key, labels)
    return found
