"""Finding bad data before the first step."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from numpyro.distributions import constraints

from numpyro_gvi.errors import GVIError, warn
from numpyro_gvi.findings import LostDigits
from numpyro_gvi.foundation.compiling import options_for_one_run, remembered
from numpyro_gvi.foundation.keys import fixed_key
from numpyro_gvi.foundation.pytree import is_traced
from numpyro_gvi.foundation.sharding import local_parts, replication
from numpyro_gvi.tracing.arguments import Data, arrays_in, as_array, is_foreign
from numpyro_gvi.tracing.flags import MisreadFlags, misread
from numpyro_gvi.tracing.integers import (
    Detector,
    dropped,
    joins_a_group,
    may_flag,
    negative,
    overflows,
    past_the_end,
    reached,
)
from numpyro_gvi.tracing.model import BoundModel
from numpyro_gvi.tracing.model_run import is_latent, sum_to, to_support
from numpyro_gvi.tracing.observations import Observation
from numpyro_gvi.tracing.private import validates
from numpyro_gvi.tracing.row_names import Columns, index_for, row_names
from numpyro_gvi.tracing.wrappers import element_mask, innermost, interval_of, over_event, typical_value

_MESSAGES = {
    "missing": "is NaN or infinite in {rows}. Drop those rows, hide them with numpyro.handlers.mask, or "
    "impute them with obs_mask.",
    "outside": "is outside the support of its likelihood in {rows}. Correct or drop those rows, or choose a "
    "likelihood that allows them.",
    "covariate": "has a likelihood whose parameters are NaN in {rows}, as when a covariate is missing. Fill "
    "in or drop those rows: a mask does not keep a NaN out of the gradient.",
    "totals": "does not sum to its total_count in {rows}, so this loss would compare those rows with "
    "others of another size. Give each row's own sum as total_count.",
}
_TOO_LARGE = (
    "Observed site {name!r} gets a value that float32 cannot hold in {rows}: an argument has {value:.3g}, "
    "and the limit is 3.4e+38. If that codes a missing value, drop those rows. Otherwise rescale the "
    "argument, or call numpyro.enable_x64() first."
)
_NEGATIVE = (
    "depends on an index below 0 in {rows}, which counts from the end or is dropped. pandas gives a missing "
    "category the code -1: drop those rows, hide them with numpyro.handlers.mask, or give them a code of "
    "their own. If counting from the end is meant, write index % size."
)
_INTEGER_MESSAGES: dict[Detector, str] = {
    negative: _NEGATIVE,
    joins_a_group: _NEGATIVE,
    dropped: "depends on a code that one_hot, segment_sum or .at[...] drops as out of range, in {rows}. "
    "Group codes must run from 0 to one less than the number of groups. For a baseline group, use "
    "one_hot(codes, groups)[:, 1:]; to leave rows out of a sum, set their values to 0.",
    past_the_end: "depends on an index past the end of an array in {rows}, where JAX reads the last element "
    "instead. Group codes must run from 0 to one less than the number of groups. To predict for new groups, "
    "use posterior.afresh(plate); if clamping is meant, use jnp.clip on the index.",
    overflows: "depends on a product of integers that overflows int32 in {rows}. Pass them as floats, or "
    "call numpyro.enable_x64().",
}
# In unconstrained space: small enough to stay in the bulk of most priors.
_OFFSET = 0.1
# Rounding matters from this share of an argument's spread. A spread below `_CONSTANT` is float64's own.
_FELT, _CONSTANT = 0.01, 1e-12


def listed(items: list[Any], most: int = 10) -> str:
    shown = ", ".join(map(str, items[:most]))
    return shown if len(items) <= most else f"{shown} and {len(items) - most:,} more"


def rows_text(flags: np.ndarray, index: np.ndarray | None) -> str:
    names = row_names(flags, index)
    return "its only row" if flags.ndim == 0 else f"row{'s' * (len(names) > 1)} {listed(names)}"


def _by_row(flags: Array, observation: Observation, within_event: int) -> Array:
    """Whether any element of each row is flagged, leaving out masked ones."""
    flags = jnp.any(flags, tuple(range(-within_event, 0)))
    return jnp.broadcast_to(flags & observation.mask, observation.shape)


def _faults(model: BoundModel, covariates: bool, data: Data) -> dict[str, dict[str, Array]]:
    faults: dict[str, dict[str, Array]] = {}
    run = model.run(data, {}, fixed_key(), sum_discrete=False)
    for name, observation in run.observed_sites.items():
        if observation.is_factor:
            continue
        distribution, bare = observation.distribution, innermost(observation.distribution)
        value = jnp.broadcast_to(observation.value, observation.shape + distribution.event_shape)
        if isinstance(bare, dist.IntervalCensoredDistribution):
            # An open end is no value, whether its flag or an infinity says so.
            is_open = jnp.stack(interval_of(bare, value), -1) == np.array([-np.inf, np.inf])
            value = jnp.where(is_open, typical_value(distribution), value)
        counted = element_mask(distribution)
        missing = ~jnp.isfinite(value) & over_event(counted, bare.event_dim)
        faults[name] = {"missing": _by_row(missing, observation, distribution.event_dim)}
        known = bare.support is not None and not constraints.is_dependent(bare.support)
        if known and validates(bare) and not model.layout.observed[name].support_parents:
            outside = ~bare.support(value) & counted
            faults[name]["outside"] = _by_row(
                outside, observation, distribution.event_dim - bare.support.event_dim
            )
        elif isinstance(bare, dist.DirichletMultinomial):
            faults[name]["totals"] = _by_row(
                ~bare.support(value) & counted, observation, distribution.event_dim - 1
            )
        if covariates:
            try:
                density = distribution.log_prob(typical_value(distribution))
            except NotImplementedError:
                continue
            faults[name]["covariate"] = jnp.broadcast_to(jnp.isnan(density), observation.shape)
            faults[name]["infinite"] = jnp.broadcast_to(jnp.isinf(density), observation.shape)
    return faults


def _is_concrete(model: BoundModel, data: Data) -> bool:
    return not is_traced([*data, *model.template.leaves]) and isinstance(model.key[1], bytes)


def _now(fn: Callable[..., Any], model: BoundModel, data: Data, *options: Any) -> Any:
    """``fn(model, *options, data)``, compiled ahead of time: concrete even in a stock SVI step's trace."""
    shapes = str(([*map(jax.typeof, data)], [getattr(leaf, "sharding", None) for leaf in data]))

    def compile_it() -> Any:
        # No process sees all of a sharded array, and all must run the same check.
        results = replication(data)
        lowered = jax.jit(partial(fn, model, *options), out_shardings=results).lower(data)
        return lowered.compile(options_for_one_run(model.layout) if results is None else None)

    return jax.device_get(remembered((fn, model.key, shapes, options), compile_it)(data))


def _observed_values(model: BoundModel, data: Data) -> dict[str, Array]:
    sites = model.run(data, {}, fixed_key(), sum_discrete=False).sites
    return {k: jnp.asarray(site["value"]) for k, site in sites.items() if k in model.layout.observed}


def observed_values(model: BoundModel, data: Data) -> dict[str, np.ndarray]:
    return _now(_observed_values, model, data)


def _rows(model: BoundModel, data: Data, name: str, flags: np.ndarray, columns: Columns) -> str:
    values = observed_values(model, data).get(name) if columns else None
    return rows_text(flags, index_for(np.ones(flags.shape, bool), values, columns))


def _by_site(model: BoundModel, data: Data) -> dict[str, list[Array]]:
    """Numbers by row that move with anything that the site's law or value depends on."""
    run = model.run(data, {}, fixed_key(), others=_anywhere, sum_discrete=False)
    found, is_masked = {}, False
    for name, site in run.sites.items():
        if site["type"] == "sample":
            rows = Observation.of(name, site["fn"], site["value"])
            is_masked |= element_mask(site["fn"]) is not True
            try:
                # A latent moves with its law's centre, which leaves its density as it was.
                place = 0.0 if site["is_observed"] else sum_to(rows.value, len(rows.shape))
                found[name] = [jnp.where(rows.mask, rows.log_prob() + place, 0.0)]
            except NotImplementedError:
                leaves = jax.tree.leaves(rows.distribution) if rows.mask is True else []
                found[name] = [jnp.asarray(leaf, float) for leaf in leaves]
    # A deterministic site does not say which of its rows are padding.
    for name in () if is_masked else model.layout.deterministic:
        found[name] = [jnp.asarray(run.sites[name]["value"], float)]
    return found


def _anywhere(site: dict[str, Any]) -> Array | None:
    """A latent near its typical value, but with unequal elements, none of which is 0."""
    if not is_latent(site) or site["fn"].support is None:
        return None
    value = jnp.broadcast_to(typical_value(site["fn"]), site["fn"].shape(site["kwargs"]["sample_shape"]))
    if site["fn"].support.is_discrete:
        return value.astype(int)
    point = to_support(site).inv(value)
    return to_support(site)(point + _OFFSET * np.sin(1.0 + np.arange(point.size)).reshape(point.shape))


def _reached(
    model: BoundModel, detectors: tuple[Detector, ...], grossly: bool, data: Data
) -> dict[str, list[Array]]:
    return reached(partial(_by_site, model), detectors, grossly, data)


def _may_flag(model: BoundModel, detectors: tuple[Detector, ...], data: Data) -> Any:
    return model.traced is not None and may_flag(model.traced, detectors, [*data, fixed_key()])


def _detectors(model: BoundModel, data: Data) -> tuple[Detector, ...]:
    """Those that these arguments could set off."""
    if not model.detectors or not _is_concrete(model, data):
        return ()
    integers = [own for own in arrays_in(model.template, data) if own.dtype.kind == "i"]
    applies: dict[Detector, bool] = {
        overflows: any(getattr(array, "dtype", None) == np.int64 for array in data),
        negative: any((np.asarray(part) < 0).any() for part in local_parts(integers)),
    }
    return tuple(detector for detector in model.detectors if applies.get(detector, True))


def _spoilt(model: BoundModel, detectors: tuple[Detector, ...], data: Data) -> tuple[str, np.ndarray] | None:
    """The first site that depends on what these detectors flag, and its rows that do."""
    gross = _now(_reached, model, data, detectors, True)
    if not any(flags.any() for flags in jax.tree.leaves(gross)):
        return None
    # An overflow needs no second test: a false alarm only makes the model take NumPy's 64-bit array.
    slight = gross if detectors == (overflows,) else _now(_reached, model, data, detectors, False)
    for name in sorted(gross, key=lambda k: (k in model.layout.deterministic, [*model.layout.axes].index(k))):
        for flags in map(np.logical_and, gross[name], slight[name]):
            if flags.any():
                return name, np.asarray(flags)
    return None


def _misread(model: BoundModel, data: Data) -> dict[str, list[Array]]:
    return misread(partial(_by_site, model), data)


def _check_flags(model: BoundModel, data: Data, columns: Columns) -> None:
    found = (
        _now(_misread, model.whole, data) if model.has_doubtful_flags and _is_concrete(model, data) else {}
    )
    for name in sorted(found, key=lambda name: name in model.layout.deterministic):
        for flags in filter(np.any, found[name]):
            raise MisreadFlags.at(name, _rows(model.whole, data, name, np.asarray(flags), columns))


def check_integers(model: BoundModel, data: Data, columns: Columns) -> None:
    """Refuse a code out of range, and a product that NumPy's 64 bits would hold and JAX's 32 do not."""
    _check_flags(model, data, columns)
    detectors = _detectors(model, data)
    if not detectors or not _now(_may_flag, model.whole, data, detectors):
        return
    if not any(map(np.any, jax.tree.leaves(_now(_reached, model.whole, data, detectors, True)))):
        return
    for place, detector in enumerate(detectors, 1):
        # An index that is spoilt shows only through the detectors of what it indexes.
        if found := _spoilt(model.whole, (detector,) if detector is overflows else detectors[:place], data):
            rows = _rows(model.whole, data, *found, columns)
            raise GVIError(f"Site {found[0]!r} " + _INTEGER_MESSAGES[detector].format(rows=rows))


def _suspect_batches(
    model: BoundModel, detectors: tuple[Detector, ...], places: tuple[int, ...], data: Data
) -> Array:
    def is_suspect(batch: list[Array]) -> Array:
        own = dict(zip(places, batch, strict=True))
        found = _reached(model, detectors, True, tuple(own.get(at, array) for at, array in enumerate(data)))
        return jnp.any(jnp.array([flags.any() for flags in jax.tree.leaves(found)]))

    return jax.lax.map(is_suspect, [data[place] for place in places])


def check_batches(model: BoundModel, first: Data, stacked: dict[int, np.ndarray]) -> None:
    """`check_integers` for later batches. Their arrays are ``stacked``, by their places in the ``first``."""
    data = tuple(stacked.get(place, array) for place, array in enumerate(first))
    if detectors := _detectors(model, data):
        for step in np.flatnonzero(_now(_suspect_batches, model, data, detectors, tuple(stacked))):
            batch = tuple(array[step] if place in stacked else array for place, array in enumerate(data))
            try:
                check_integers(model, batch, [])
            except GVIError as error:
                raise GVIError(f"A later batch is refused. {error}") from None


def check_data(model: BoundModel, data: Data, columns: Columns, integrated: tuple[str, ...] = ()) -> None:
    """Refuse missing and impossible values, and warn of digits that float32 drops.

    The loss of the ``integrated`` sites also looks at values that were not observed.
    """
    if not _is_concrete(model, data):
        return
    given = [as_array(leaf) if is_foreign(leaf) else leaf for leaf in (*data, *model.template.leaves)]
    arrays = [leaf for leaf in given if isinstance(leaf, np.ndarray | jax.Array) and _is_float(leaf)]
    has_gaps = replication(data) is not None or not all(
        np.isfinite(np.asarray(array)).all() for array in arrays
    )
    if replication(data) is None:
        _check_range(model.whole, data, columns, arrays)
    for name, kinds in _now(_faults, model.whole, data, has_gaps).items():
        for kind, message in _MESSAGES.items():
            if kind in kinds and kinds[kind].any() and (kind != "totals" or name in integrated):
                if kind == "covariate":  # jnp.take gives NaN past the end.
                    check_integers(model, data, columns)
                rows = _rows(model.whole, data, name, kinds[kind], columns)
                raise GVIError(f"Observed site {name!r} " + message.format(rows=rows))
    check_integers(model, data, columns)
    for array in arrays:
        _check_precision(array)


def _too_large(array: Any) -> Any:
    """Which finite values JAX would make infinite; False if none."""
    limit = float(jnp.finfo(jnp.result_type(float)).max)
    if not isinstance(array, float | np.ndarray) or np.result_type(array) != np.float64 or not np.size(array):
        return False
    if -limit <= np.min(array) and np.max(array) <= limit:
        return False
    return np.isfinite(array) & (np.abs(array) > limit)


def _check_range(model: BoundModel, data: Data, columns: Columns, arrays: list[Any]) -> None:
    """Refuse a value beyond float32 if it spoils a row. A bound or a masked value may well be one."""
    values = [np.asarray(array)[flags] for array in (*arrays, *data) if np.any(flags := _too_large(array))]
    if not values:
        return

    def tamed(leaves: tuple[Any, ...]) -> tuple[Any, ...]:
        flags = (_too_large(as_array(leaf) if is_foreign(leaf) else leaf) for leaf in leaves)
        return tuple(
            leaf * ~own + own if np.any(own) else leaf for leaf, own in zip(leaves, flags, strict=True)
        )

    twin = BoundModel(
        model.fn, replace(model.template, leaves=tamed(model.template.leaves)), data, model.plates
    )
    with np.errstate(over="ignore"):
        without = _now(_faults, twin, tamed(data), True)
        for name, kinds in _now(_faults, model, data, True).items():
            # A row that is at fault anyway has another cause.
            flags = np.any([kinds[kind] & ~without[name][kind] for kind in kinds], 0)
            if flags.any():
                rows = _rows(model, data, name, flags, columns)
                raise GVIError(_TOO_LARGE.format(name=name, rows=rows, value=values[0][0]))


def _is_float(array: Any) -> bool:
    return jnp.issubdtype(array.dtype, jnp.floating)


def _check_precision(array: Any) -> None:
    if array.dtype != np.float64 or jnp.result_type(float) == np.float64 or array.ndim == 0 or len(array) < 2:
        return
    sample = array[:: max(len(array) // 1000, 1)]
    sample = np.ma.masked_invalid(np.where(_too_large(sample), np.nan, sample))
    size, spread = np.ma.abs(sample).max(0), sample.std(0)
    if np.ma.filled(
        (spread > _CONSTANT * size) & (size * np.finfo(np.float32).eps > _FELT * spread), False
    ).any():
        warn(
            LostDigits(
                f"An argument of shape {array.shape} varies by less than a part in 100,000 of its size, and "
                "float32 rounds that away. Subtract its mean, or call numpyro.enable_x64() first."
            )
        )
