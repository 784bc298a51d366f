"""Telling whether a model is the one that was saved, by its densities on arguments that are made up.

Its jaxpr would differ from one JAX to the next, and its source with every harmless edit. A model may also
read data from outside its arguments, which its densities would give back. So a trial keeps one rounded sum.
"""

import ast
import hashlib
import inspect
import math
import textwrap
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from itertools import count
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from jax import Array

from numpyro_gvi.errors import GVIError, attempt, warn
from numpyro_gvi.findings import UncheckedModel
from numpyro_gvi.foundation.compiling import sized_jit
from numpyro_gvi.foundation.isolation import HANDLERS
from numpyro_gvi.foundation.keys import fixed_key
from numpyro_gvi.storage.outline import Outline, as_in_old_files, filled, structured
from numpyro_gvi.tracing.arguments import Data
from numpyro_gvi.tracing.model import BoundModel, bind_model
from numpyro_gvi.tracing.model_run import is_latent
from numpyro_gvi.tracing.program import Params

# For each trial, the range of its floats and the number of its integers. The first lies in nearly every
# support, and the second tells x from abs(x).
_TRIALS = (((0.05, 0.95), 2), ((-3.0, 9.0), 5))
_MOST_ROWS = 64
# Two sums agree to this. A site counts only if a tenth of it covers a nudge of ten float32 roundings.
_TOLERANCE, _NUDGE = 1e-3, 1e-6
_GOLDEN = (5**0.5 - 1) / 2


def _made_up(trial: int, place: int, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Values that differ within an array and between arrays, by arithmetic that no library will change."""
    (low, high), integers = _TRIALS[trial]
    steps = np.arange(1, np.prod(shape, dtype=int) + 1).reshape(shape)
    shares = (steps * (_GOLDEN + place * 2**0.5)) % 1
    if dtype.kind == "f":
        return (low + (high - low) * shares).astype(dtype)
    return np.floor(shares * (2 if dtype.kind == "b" else integers)).astype(dtype)


def _some_value(site: dict[str, Any]) -> Array | None:
    """For a discrete latent, which a later JAX might draw otherwise."""
    if not is_latent(site):
        return None
    fn, shape = site["fn"], site["fn"].shape(site["kwargs"]["sample_shape"])
    if not fn.has_enumerate_support:
        return fn.support.feasible_like(jnp.zeros(shape, int))
    values = fn.enumerate_support(expand=False).ravel()
    return values[(1 + np.arange(np.prod(shape, dtype=int)).reshape(shape)) % len(values)]


def _sorted_rows(value: Array, event_dim: int) -> Array:
    """So that nothing tells which row had which value."""
    if not value.size:
        return value
    rows = value.reshape(math.prod(value.shape[: value.ndim - event_dim]), -1)
    # The compiler would sort a constant itself, and very slowly.
    return rows[jnp.argsort(jax.lax.optimization_barrier(rows[:, 0]))].reshape(value.shape)


@sized_jit(0, 1)
def _densities(model: BoundModel, sorts: bool, data: Data, params: Params, nudge: Array) -> dict[str, Array]:
    layout, found = model.layout, {}
    data = tuple(x * (1 + nudge) if jnp.issubdtype(jnp.result_type(x), jnp.floating) else x for x in data)
    point = layout.unpack(0.5 * jnp.sin(1.0 + jnp.arange(layout.size)) + nudge)
    rows = {plate.name: jnp.arange(plate.batch_size) for plate in layout.plates}
    run = model.run(
        data, params, fixed_key(), unconstrained=point, rows=rows, others=_some_value, sum_discrete=False
    )
    for name in (*layout.latents, *layout.discrete, *layout.observed):
        site, value = run.sites[name], jnp.asarray(run.sites[name]["value"])
        if sorts and name in layout.observed:
            value = _sorted_rows(value, site["fn"].event_dim)
        try:
            values = jnp.ravel(site["fn"].log_prob(value) if sorts else as_in_old_files(site["fn"], value))
        except NotImplementedError:  # A simulator is known by its parameters.
            values = jnp.concatenate([jnp.zeros(0), *map(jnp.ravel, jax.tree.leaves(site["fn"]))])
        found[name] = values[
            np.unique(np.linspace(0, len(values) - 1, min(len(values), _MOST_ROWS)).astype(int))
        ]
    return found


def _on_trial(
    model: Callable[..., Any],
    outline: Outline,
    params: Params,
    trial: int,
    *nudges: float,
    sorts: bool = True,
) -> list[dict[str, np.ndarray]]:
    places = count()
    args, kwargs = filled(outline, lambda *array: _made_up(trial, next(places), *array))
    with HANDLERS, numpyro.validation_enabled(False), warnings.catch_warnings(action="ignore"):
        bound, data = bind_model(model, args, kwargs)
        params = structured(bound, data, params)
        return jax.device_get([_densities(bound, sorts, data, params, np.float64(nudge)) for nudge in nudges])


def _source_hash(model: Any) -> str | None:
    while inner := getattr(model, "func", None) or getattr(model, "fn", None):
        model = inner
    try:
        tree = ast.parse(
            textwrap.dedent(inspect.getsource(model if inspect.isroutine(model) else type(model)))
        )
    except (OSError, TypeError, SyntaxError):
        return None
    return hashlib.sha256(ast.unparse(tree).encode()).hexdigest()


def _total(densities: dict[str, np.ndarray], sites: list[str]) -> tuple[float, int]:
    """The sum of these sites' means, on a scale where no row swamps the rest; and how many were finite."""
    finite = [densities[name][np.isfinite(densities[name])].astype(float) for name in sites]
    return float(sum(np.arcsinh(own).mean() for own in finite if own.size)), sum(map(len, finite))


def likeness_of(model: Callable[..., Any], outline: Outline | None, params: Params) -> dict[str, Any]:
    """What a file keeps. A trial is None if the model fails on it, in any way of its own."""

    def summed(trial: int) -> dict[str, Any] | None:
        found = outline and attempt(partial(_on_trial, model, outline, params, trial, 0, _NUDGE))
        if not found or isinstance(found, Exception):
            return None
        first, nudged = found
        steady = [
            name
            for name, values in first.items()
            if (np.isfinite(values).any() or not values.size)
            and np.allclose(_total(first, [name]), _total(nudged, [name]), 0, _TOLERANCE / 10)
        ]
        total, finite = _total(first, steady)
        sizes = {name: len(values) for name, values in first.items()}
        return {"sizes": sizes, "sites": steady, "finite": finite, "sum": round(total, 3)}

    sums = [summed(trial) for trial in range(len(_TRIALS))]
    return {"outline": outline if any(sums) else None, "sums": sums, "source": _source_hash(model)}


def _by_sum(wanted: dict[str, Any], found: dict[str, np.ndarray], refusal: str) -> list[str]:
    """The sites that were compared."""
    for name, size in wanted["sizes"].items():
        if len(found[name]) != size:
            raise GVIError(f"{refusal} {name!r} has another shape.")
    total, finite = _total(found, wanted["sites"])
    # Floats of another width overflow elsewhere.
    if finite != wanted["finite"]:
        return []
    # Half of the tolerance is added for the rounding.
    if abs(total - wanted["sum"]) > 1.5 * _TOLERANCE:
        raise GVIError(f"{refusal} one of its distributions has other parameters, or it reads other data.")
    return wanted["sites"]


def _by_row(wanted: dict[str, np.ndarray], found: dict[str, np.ndarray], refusal: str) -> Iterator[str]:
    """The same, for a file of version 2."""
    for name, values in found.items():
        known = (
            np.isfinite(wanted[name]) & np.isfinite(values) if values.shape == wanted[name].shape else None
        )
        if known is None or not np.allclose(values[known], wanted[name][known], _TOLERANCE, _TOLERANCE):
            raise GVIError(f"{refusal} the distribution at {name!r} has other parameters.")
        if known.any() or not known.size:
            yield name


def check_likeness(saved: dict[str, Any], model: Callable[..., Any], params: Params, refusal: str) -> None:
    has_sums = "sums" in saved
    sites: list[str] = []
    compared: set[str] = set()
    for trial, wanted in enumerate(saved["sums" if has_sums else "trials"]):
        if wanted is None:
            continue
        found = attempt(partial(_on_trial, model, saved["outline"], params, trial, 0, sorts=has_sums))
        if isinstance(found, Exception):
            raise GVIError(
                f"{refusal} it fails on arguments like those of the fit, with {found!r}."
            ) from found
        sites = list(wanted["sizes"] if has_sums else wanted)
        if set(found[0]) != set(sites):
            raise GVIError(f"{refusal} its sites are {list(found[0])}, not {sites}.")
        compared.update((_by_sum if has_sums else _by_row)(wanted, found[0], refusal))
    if (not sites or set(sites) - compared) and _source_hash(model) != saved["source"]:
        warn(
            UncheckedModel(
                "The model's source is not what was saved, and without the data it cannot be compared with "
                "the one that was fitted. Make sure that it computes the same."
            )
        )
