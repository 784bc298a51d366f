"""Finding a wrong value's copies in a model's arguments, and putting other values in their place."""

import math
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_gvi.energy.energy import Energy
from numpyro_gvi.errors import attempt
from numpyro_gvi.foundation.compiling import sized_jit
from numpyro_gvi.foundation.keys import fixed_key
from numpyro_gvi.foundation.sharding import gathered, on_device
from numpyro_gvi.result.levels import along
from numpyro_gvi.robust.screening import Screened
from numpyro_gvi.robust.surprise import Rows, most_by_chance, surprises_at
from numpyro_gvi.tracing.arguments import Data, as_array, is_foreign
from numpyro_gvi.tracing.data_checks import observed_values
from numpyro_gvi.tracing.in_turn import skipping
from numpyro_gvi.tracing.model import BoundModel, bind_model
from numpyro_gvi.tracing.opened import opened
from numpyro_gvi.tracing.program import Params
from numpyro_gvi.tracing.wrappers import over_event, typical_value

# In sds from the prediction: the stand-ins that are tried. The last entry stands for the reading itself.
_TRIED = np.array([0.0, -1, 1, -2, 2, 2.5])
# A copy of the data holds at least this share of the values. A large covariate holds a few by chance.
_COPIED, _LONGEST_RUN = 0.25, 12
# At most this share of a copy are initial values. More are another column of the same array.
_INITIAL = 0.05
# Whole numbers that lie closer than this are matched by chance.
_CROWDED = 10


@sized_jit(0, passes=1)
def _predicted(model: BoundModel, data: Data, params: Params, point: Array) -> dict[str, tuple[Array, Array]]:
    """Each row's typical value, and the sd of a Normal that is as dense there."""
    run, found = (
        model.run(data, params, jnp.asarray(fixed_key()), unconstrained=model.layout.unpack(point)),
        {},
    )
    for name, site in ((k, own) for k, own in run.observations.items() if not own.is_factor):
        typical, law = replace(site, value=typical_value(site.distribution)), site.distribution
        sd = jnp.exp(-typical.log_prob() / math.prod(law.event_shape)) / math.sqrt(2 * math.pi)
        found[name] = typical.value, over_event(sd, law.event_dim)
    return found


def _array(leaf: Any) -> np.ndarray | None:
    leaf = gathered(leaf)
    array = np.asarray(as_array(leaf)) if is_foreign(leaf) or isinstance(leaf, jax.Array) else leaf
    is_numeric = isinstance(array, np.ndarray) and array.ndim and array.size and array.dtype.kind in "iuf"
    return array.astype(jax.dtypes.canonicalize_dtype(array.dtype), copy=False) if is_numeric else None


def _beside(array: np.ndarray, shift: int) -> np.ndarray:
    """Each element with its neighbour along the longest axis, as one number."""
    return array + 1j * np.roll(array, shift, np.argmax(array.shape))


def _follows(array: np.ndarray, sources: np.ndarray) -> bool:
    """Whether the array repeats runs of the values that are too long for chance, where single ones recur."""
    distinct = np.unique(sources)
    # Small whole numbers recur in any column of counts, even if each is in this one only once.
    is_crowded = not np.any(distinct % 1) and len(distinct) > 1 and np.median(np.diff(distinct)) < _CROWDED
    if len(distinct) > sources.size / 2 and not is_crowded:
        return True
    random = np.random.default_rng(0)
    series = array, sources, random.permutation(sources.ravel()).reshape(sources.shape)
    runs = [own.astype(float) for own in series]
    for shift in range(1, _LONGEST_RUN):
        factor = random.random()
        runs = [
            run + factor * np.roll(own, shift, np.argmax(own.shape))
            for run, own in zip(runs, series, strict=True)
        ]
        shared, by_chance = np.isin(
            np.stack(runs[1:]).reshape(2, -1)[:, :: 1 + sources.size // 4096], runs[0]
        ).mean(1)
        if by_chance < _COPIED / 4:
            break
    return shared >= _COPIED


def _replaced(leaf: Any, sources: np.ndarray, wrong: np.ndarray, stand_ins: np.ndarray) -> Any:
    """Lagged copies hold the same values. One that a sound row has too is known by its neighbours."""
    if (array := _array(leaf)) is None or not (here := np.isin(array, sources[wrong])).any():
        return leaf
    is_tied = np.isin(array, sources[~wrong])
    for shift in (1, -1) if (here & is_tied).any() else ():
        here &= ~is_tied | np.isin(_beside(array, shift), _beside(sources, shift)[wrong])
    if np.isin(sources[wrong], array[here]).mean() < _COPIED or not _follows(array, sources):
        return leaf
    # A group's code may equal a wrong count, but it is far commoner than any copy of that is.
    if here.sum() > wrong.sum() * (array.size // max(array.shape)):
        return leaf
    keys, mended = _beside(sources, 1)[wrong], array.copy()
    order = np.argsort(keys)
    exact, first = (
        np.searchsorted(keys[order], own) for own in (_beside(array, 1)[here], array[here] - 1e30j)
    )
    mended[here] = stand_ins[wrong][order][np.where(np.isin(_beside(array, 1)[here], keys), exact, first)]
    # A series' first values are no row's, and have no prediction. They are wrong if they are as far out.
    low, high = np.min(sources[~wrong]), np.max(sources[~wrong])
    is_wild = (np.abs(mended - (low + high) / 2) > high - low) & ~np.isin(array, sources)
    mended = _held_over(mended, is_wild) if is_wild.mean() < _INITIAL else mended
    if np.array_equal(mended, array, equal_nan=True):
        return leaf
    return 0 * leaf + mended if is_foreign(leaf) else mended


def _held_over(array: np.ndarray, wrong: np.ndarray) -> np.ndarray:
    """Each wrong value gives way to the last sound one along the longest axis, or to the first."""
    axis = int(np.argmax(array.shape))
    places = along(np.arange(array.shape[axis]), axis, array.ndim)
    last = np.maximum.accumulate(np.where(wrong, -1, places), axis)
    return np.take_along_axis(array, np.where(last < 0, np.argmin(wrong, axis, keepdims=True), last), axis)


def _drawn(gains: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """For each row, the reading if that is likeliest, or else an offset with its chance given the next rows.

    The likeliest offset would suit those rows too well, and so shrink the noise.
    """
    merits = gains - along(offsets**2 / 2, 0, gains.ndim)
    luck = np.random.default_rng(0).gumbel(size=gains[:-1].shape)
    return np.where(merits.argmax(0) == len(offsets) - 1, len(offsets) - 1, (merits[:-1] + luck).argmax(0))


class Mending:
    def __init__(self, first: Screened) -> None:
        self.energy, self.sites = first.surprises.energy, first.surprises.sites
        self.model, self.data = self.energy.model, self.energy.inputs.data
        values = observed_values(self.model, self.data)
        self.names = [
            k
            for k, rows in first.outliers.items()
            if values[k].shape[: rows.ndim] == rows.shape and rows.any()
        ]
        arrays = [own for own in map(_array, (*self.data, *self.model.template.leaves)) if own is not None]
        if derived := [
            k for k in self.names if not any(np.isin(values[k].flat[:64], own).all() for own in arrays)
        ]:
            self.model, self.data = opened(self.model, self.data, derived, _COPIED)
            self.energy = Energy(
                self.model, self.energy.inputs._replace(data=on_device(self.data)), self.energy.steering
            )
            values = observed_values(self.model, self.data)
        self.readings = {name: values[name] for name in self.names}
        #: The rows whose stand-in has been the reading itself, and those whose stand-in may not be.
        self.followed, self.unfollowed = Rows(), Rows()

    def _by_value(self, name: str, rows: np.ndarray) -> np.ndarray:
        values = self.readings[name]
        return np.broadcast_to(over_event(rows, values.ndim - rows.ndim), values.shape)

    def roughly(self, wrong: Rows) -> Energy | None:
        held = {k: _held_over(own, self._by_value(k, wrong[k])) for k, own in self.readings.items()}
        return self.with_stand_ins(wrong, held)

    def again(self, energy: Energy, wrong: Rows, loc: np.ndarray) -> Energy | None:
        return self.with_stand_ins(wrong, self.best_stand_ins(energy, wrong, loc))

    def with_stand_ins(self, wrong: Rows, stand_ins: Rows) -> Energy | None:
        """The energy on mended arguments, whose rules put the readings back in their own rows."""
        leaves = given = (*self.data, *self.model.template.leaves)
        for name, own in self.readings.items():
            rows = self._by_value(name, wrong[name])
            leaves = tuple(_replaced(leaf, own, rows, stand_ins[name]) for leaf in leaves)
        data, static, model = leaves[: len(self.data)], leaves[len(self.data) :], self.model
        if all(new is old for new, old in zip(leaves, given, strict=True)):
            return None
        if any(new is not old for new, old in zip(static, model.template.leaves, strict=True)):
            bound = attempt(lambda: BoundModel(model.fn, replace(model.template, leaves=static), data))
            if isinstance(bound, Exception) or bound.layout.rows != model.layout.rows:
                return None
            model = bound
        now, inputs = observed_values(model, data), self.energy.inputs
        rules = inputs.objective.rules
        blur = {k: own - now[k].astype(float) + rules.blur.get(k, 0) for k, own in self.readings.items()}
        objective = inputs.objective.with_rules(blur=rules.blur | blur)
        return Energy(model, inputs._replace(objective=objective, data=on_device(data)), self.energy.steering)

    def best_stand_ins(self, energy: Energy, wrong: Rows, loc: np.ndarray) -> Rows:
        predicted = jax.device_get(_predicted(energy.model, *energy.inputs[1:3], loc.astype(energy.dtype)))
        # Where the model computes with NumPy, each trial is another program.
        offsets = _TRIED if energy.model is self.model else _TRIED[[0, -1]]
        trials, scores = list[Rows](), []
        for offset in offsets[:-1]:
            trials.append({})
            for name, own in self.readings.items():
                sound, (mean, sd) = own[~self._by_value(name, wrong[name])], predicted[name]
                values = np.clip(mean + offset * sd, sound.min(), sound.max())
                trials[-1][name] = np.broadcast_to(values, own.shape)
            scores.append(row_scores(self.with_stand_ins(wrong, trials[-1]) or self.energy, self.sites, loc))
        trials.append(self.readings)
        scores.append(row_scores(self.energy, self.sites, loc))
        found = {}
        for name, rows in wrong.items():
            gains = until_the_next(np.stack([own[name] - scores[0][name] for own in scores]), rows)
            gains[-1] -= np.where(self.unfollowed.get(name, False), np.inf, 0)
            best = _drawn(gains, offsets)
            self.followed[name] = self.followed.get(name, False) | rows & (best == len(offsets) - 1)
            found[name] = np.choose(self._by_value(name, best), [own[name] for own in trials])
        return found


class Omitting:
    """A multivariate Normal needs no stand-ins: its law without the wrong values is known."""

    def __init__(self, energy: Energy, names: list[str]) -> None:
        self.energy, self.names = energy, names
        self.followed, self.unfollowed = Rows(), Rows()

    def roughly(self, wrong: Rows) -> Energy:
        given, inputs = self.energy.model, self.energy.inputs
        skipped = {name: rows.astype(self.energy.dtype) for name, rows in wrong.items()}
        model, data = bind_model(skipping(given.fn), (skipped, *given.template.fill(inputs.data)), {})
        return Energy(model, inputs._replace(data=on_device(data)), self.energy.steering)

    def again(self, energy: Energy, wrong: Rows, loc: np.ndarray) -> Energy:
        return self.roughly(wrong)


def until_the_next(changes: np.ndarray, wrong: np.ndarray) -> np.ndarray:
    """For each wrong row, the sum of the later rows' changes, the next wrong one's included."""
    felt = np.abs(changes[-1])
    axis = int(np.argmax([np.sum(felt * np.roll(wrong, 1, axis)) for axis in range(wrong.ndim)]))
    places = np.arange(wrong.size).reshape(wrong.shape)
    owners = np.maximum.accumulate(np.where(wrong, places, -1), axis)
    owners = np.where(along(np.arange(wrong.shape[axis]), axis, wrong.ndim) > 0, np.roll(owners, 1, axis), -1)
    counts = owners >= 0
    sums = [np.bincount(owners[counts], own[counts], wrong.size) for own in changes]
    return np.array(sums, float).reshape(changes.shape)


def row_scores(energy: Energy, sites: list[str], loc: np.ndarray) -> Rows:
    """Each row's log-density, but no lower than that of a typical row which is just an outlier."""
    densities = energy.at(loc[None], lambda all_: {name: all_.rows[name].log_densities for name in sites})
    found = {}
    for name, surprises in surprises_at(energy, sites, loc[None]).items():
        limit, own = most_by_chance(energy, name), densities[name][0].astype(float)
        least = np.nanmedian(own + surprises[0]) - limit
        found[name] = np.nan_to_num(np.where(surprises[0] > limit, least, own))
    return found
