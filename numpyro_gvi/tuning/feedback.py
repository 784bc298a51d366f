"""Discounted rows whose values enter other rows' predictions, as in an autoregression.

A robust loss drops such a row's own term, but not what its value does as a covariate. So the fit is repeated
with those values replaced wherever the arguments hold them, and the two are compared.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_gvi.errors import attempt
from numpyro_gvi.findings import Finding, OutliersFeedBack
from numpyro_gvi.foundation.compiling import sized_jit
from numpyro_gvi.foundation.keys import fixed_key
from numpyro_gvi.foundation.sharding import replication
from numpyro_gvi.losses.row_rules import DISCOUNTED
from numpyro_gvi.problem.binding import Problem, bind
from numpyro_gvi.result.finished import Ending, Result, Solve
from numpyro_gvi.result.fitted import Fitted, element_labels
from numpyro_gvi.result.levels import along
from numpyro_gvi.result.row_weights import SiteRows, site_rows
from numpyro_gvi.result.site_draws import draw_sites
from numpyro_gvi.tracing.arguments import as_array, is_foreign
from numpyro_gvi.tracing.data_checks import rows_text
from numpyro_gvi.tracing.layout import SMALL_SITE
from numpyro_gvi.tracing.row_names import index_for

# The look costs a pass over all rows, and perhaps a refit.
_MOST_ROWS = 10**6
# A weight that changes by less than this has only been rounded.
_ROUNDING = 1e-3
# In sds, and as a ratio of sds. Standing in for the values moves a sound fit by up to about half of these.
_SHIFT, _RATIO = 1.0, 1.35
# In nats: the stand-ins explain the rows this much worse only if the values did drive them.
_WORSE = 3.0
# A discounted row whose weight then rises above this was sound all along.
_SOUND = 0.5
# A copy of the data holds at least this share of the values. A large covariate holds a few by chance.
_COPIED = 0.25
_DRAWS = 2000


def fed_back(result: Result, solve: Solve) -> Iterator[Finding]:
    problem, layout = result.problem, result.problem.stepper.layout
    is_whole = problem.stream is None and not layout.plates and layout.size and layout.rows <= _MOST_ROWS
    is_whole = is_whole and replication(problem.data) is None
    if not is_whole or result.ending is not Ending.SETTLED or not problem.objective.redescends(layout):
        return
    for name, rows in result.rows.items():
        flags = rows.weights < DISCOUNTED
        has_values = rows.values.shape[: flags.ndim] == flags.shape
        if flags.any() and has_values and (finding := _of_site(result, name, flags, solve)):
            yield finding


@sized_jit(1)
def _sources(fitted: Fitted, name: str, flags: Array) -> list[Array]:
    """Which elements of the float arguments the flagged rows' values are computed from."""
    places = [at for at, leaf in enumerate(fitted.data) if jnp.issubdtype(leaf.dtype, jnp.floating)]

    def total(floats: list[Array]) -> Array:
        data = tuple(
            dict(zip(places, floats, strict=True)).get(at, leaf) for at, leaf in enumerate(fitted.data)
        )
        value = replace(fitted, data=data).model_at(jnp.zeros(fitted.layout.size)).observations[name].value
        return jnp.sum(jnp.where(flags.reshape(flags.shape + (1,) * (value.ndim - flags.ndim)), value, 0.0))

    floats = [fitted.data[at] for at in places]
    return [
        jnp.where(slope != 0, x, jnp.nan) for x, slope in zip(floats, jax.grad(total)(floats), strict=True)
    ]


def _held_over(array: np.ndarray, wrong: np.ndarray) -> np.ndarray:
    """Each wrong value gives way to the last sound one along the longest axis, or to the first."""
    axis = int(np.argmax(array.shape))
    places = along(np.arange(array.shape[axis]), axis, array.ndim)
    last = np.maximum.accumulate(np.where(wrong, -1, places), axis)
    return np.take_along_axis(array, np.where(last < 0, np.argmin(wrong, axis, keepdims=True), last), axis)


def _without_values(leaves: tuple[Any, ...], values: np.ndarray) -> tuple[Any, ...] | None:
    """Lagged copies of a series hold the same values, so these are found by equality. None if nowhere."""
    changed, values = list(leaves), np.sort(values)
    for at, leaf in enumerate(leaves):
        array = as_array(leaf) if is_foreign(leaf) or isinstance(leaf, jax.Array) else leaf
        if isinstance(array, np.ndarray) and array.ndim and array.size and array.dtype.kind in "iuf":
            seen = array.astype(jax.dtypes.canonicalize_dtype(array.dtype), copy=False)
            wrong = np.isin(seen, values)
            # A group's code may equal a wrong count, but it is far commoner than any copy of that is.
            met, times = np.unique(seen[wrong], return_counts=True)
            own = np.searchsorted(values, met, "right") - np.searchsorted(values, met)
            wrong[wrong] = np.isin(seen[wrong], met[times <= own * (array.size // max(array.shape))])
            if wrong.any() and np.isin(values, seen[wrong]).mean() >= _COPIED:
                mended = _held_over(array, wrong)
                changed[at] = 0 * leaf + mended if is_foreign(leaf) else mended
    return None if all(new is old for new, old in zip(changed, leaves, strict=True)) else tuple(changed)


def _mended(result: Result, name: str, flags: np.ndarray) -> Problem | None:
    """The problem with stand-ins for the flagged rows' values."""
    problem, rows = result.problem, result.rows[name]
    template = problem.stepper.program.model.template
    # A value that a sound row has too, as a label does, cannot be told from that row's.
    values = rows.values[flags].ravel()
    values = values[~np.isin(values, rows.values[rows.weights >= DISCOUNTED])]
    if not values.size:
        return None
    if (data := _without_values(problem.data, values)) is not None:
        return replace(problem, data=jax.device_put(data))
    if (leaves := _without_values(template.leaves, values)) is not None:
        found = attempt(lambda: bind(problem.request, *replace(template, leaves=leaves).fill(problem.data)))
        return None if isinstance(found, Exception) else found
    # The model transforms the data itself, as by a logarithm.
    sources = attempt(lambda: np.concatenate([np.ravel(x) for x in _sources(result.own, name, flags)]))
    data = (
        None if isinstance(sources, Exception) else _without_values(problem.data, sources[~np.isnan(sources)])
    )
    return None if data is None else replace(problem, data=jax.device_put(data))


@sized_jit(1)
def _scored(fitted: Fitted, name: str, values: Array) -> tuple[Array, Array]:
    """At the guide's centre, the loss and the weight that each row would have with these values."""
    site = replace(fitted.run(fitted.program.centre()).model.observations[name], value=values)
    unit = fitted.setting.log_units.get(name, 0.0)
    rows = fitted.objective.rules.evaluate(name, fitted.losses[name], site, jnp.asarray(fixed_key()), unit)[1]
    return rows.values, jnp.exp(rows.log_relative_weights)


def _of_site(result: Result, name: str, flags: np.ndarray, solve: Solve) -> Finding | None:
    if (problem := _mended(result, name, flags)) is None:
        return None
    rows = result.rows[name]
    standing = Fitted.of(problem.stepper, result.reached, problem.objective, problem.data)
    mended, loss = site_rows(standing)[name], result.own.losses[name]
    same = np.all(mended.values == rows.values, tuple(range(flags.ndim, rows.values.ndim))) & ~flags
    same &= (counted := ~np.isnan(rows.weights))

    def cleared(fitted: Fitted) -> np.ndarray:
        return flags & (np.asarray(_scored(fitted, name, rows.values)[1]) > _SOUND) & loss.states_pull

    # If each spike takes the next row along, no row that still counts shows it.
    in_runs = any((flags & np.roll(flags, 1, axis)).any() for axis in range(flags.ndim))
    is_felt = (same & (np.abs(mended.weights - rows.weights) > _ROUNDING)).any()
    if not same.any() or not (is_felt or (in_runs and cleared(standing).any())):
        return None
    refit = solve(replace(result, problem=problem).continued({name: loss.replace(weight=same * loss.weight)}))
    if refit.ending is Ending.INTERRUPTED:
        raise KeyboardInterrupt
    if refit.verdict.status != "converged":
        return None
    setting = refit.own.setting._replace(log_units=result.own.setting.log_units)
    rescaled = replace(refit.own, objective=result.own.objective, setting=setting)
    before, after = (np.asarray(_scored(own, name, rows.values)[0]) for own in (result.own, rescaled))
    if np.sum((after - before)[counted]) > _WORSE:
        return None
    wronged = cleared(rescaled)
    harms = [harm for harm in (_moved(result.own, refit.own), _wronged(result, rows, wronged)) if harm]
    if not harms:
        return None
    return OutliersFeedBack(
        f"The values of {name!r} in {_rows(result, rows, flags & ~wronged)} are discounted, but they still "
        f"enter the predictions of other rows. Without them, {', and '.join(harms)}. Let the model carry a "
        "cleaned value forward in place of the reading: see 'My time series has outliers' in the manual."
    )


def _rows(result: Result, rows: SiteRows, flags: np.ndarray) -> str:
    return rows_text(flags, index_for(~np.isnan(rows.weights), rows.values, result.problem.columns))


def _wronged(result: Result, rows: SiteRows, flags: np.ndarray) -> str | None:
    return f"{_rows(result, rows, flags)} would not be discounted" if flags.any() else None


def _moved(fitted: Fitted, other: Fitted) -> str | None:
    """The coordinate that differs most between two fits, if that matters. Effects are too many to judge."""
    latents = fitted.layout.latents
    names = tuple(name for name in latents if latents[name].size <= SMALL_SITE) or tuple(latents)
    labels = [label for name in names for label in element_labels(name, latents[name].shape)]
    draws = (jax.device_get(draw_sites(own, fixed_key(), _DRAWS, True, names)) for own in (fitted, other))
    old, new = (np.hstack([own[name].reshape(_DRAWS, -1) for name in names]) for own in draws)
    with np.errstate(divide="ignore", invalid="ignore"):
        shifts = np.abs(old.mean(0) - new.mean(0)) / new.std(0) / _SHIFT
        scores = np.nan_to_num(np.maximum(shifts, np.abs(np.log(old.std(0) / new.std(0))) / np.log(_RATIO)))
    at = int(np.argmax(scores))
    told = [f"{own[:, at].mean():.3g} ± {own[:, at].std():.2g}" for own in (new, old)]
    return f"{labels[at]} is {told[0]}, not {told[1]}" if scores[at] > 1 else None
