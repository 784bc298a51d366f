"""Groups that lie far from the others: freeing a fit that they hold, or else naming them.

A wild group widens the spread until it looks sound, so the contaminated prior has a minimum there too. The
median and the median absolute deviation of the effects are not fooled by that.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import jax
import numpy as np
import scipy

from numpyro_gvi.errors import GVIError
from numpyro_gvi.findings import Finding, GroupInDoubt, OutlyingGroup
from numpyro_gvi.foundation.keys import fixed_key
from numpyro_gvi.losses.row_rules import DISCOUNTED
from numpyro_gvi.problem.binding import Problem, bind
from numpyro_gvi.result.finished import Ending, Result, Solve
from numpyro_gvi.result.fitted import Fitted, repeated_terms
from numpyro_gvi.result.group_weights import effects_of, labels_of, named_levels, row_counts
from numpyro_gvi.result.levels import Level, all_levels, along, level_named, members_of
from numpyro_gvi.robust.rescaling import rescaled
from numpyro_gvi.tracing.contamination import Tolerant, outlying_names, sound
from numpyro_gvi.tracing.data_checks import listed
from numpyro_gvi.tracing.layout import Layout
from numpyro_gvi.tracing.row_names import label_text

# Fewer groups have no majority by which to judge one of them.
_FEWEST_GROUPS = 5
# In robust sds, Iglewicz and Hoaglin's limit for an outlier.
_SUSPECT = 3.5
# Groups matter if they widen the spread by this factor.
_WIDENING = 1.2
# The level of each suspect's test. Choosing the suspects raises the chance of a note on Normal effects, to
# at most 0.4% where there are about eight groups.
_FALSE_ALARMS = 0.0003
# So many rows are not all discounted by chance, even if a tenth of all rows are.
_WHOLE_GROUP = 4
# In nats: within this, the worse of two minima holds over a twentieth of the posterior.
_CLOSE = 3.0
# Effects that fill less than this share of their prior's spread belong further along their ridge.
_NARROW = 0.5


class Suspects(NamedTuple):
    """For each group: its distance from the others in their sds, or 0 if it is no suspect."""

    distances: np.ndarray
    #: Whether Normal effects would hardly ever lie so far out.
    certain: np.ndarray
    #: The spread of all groups over that of the others.
    widening: float


def suspects_among(standardised: np.ndarray) -> Suspects:
    """Each draw is judged alone: under a true prior its effects are standard Normal, whatever their data."""
    size = standardised.shape[1]
    distances, certain, most = np.zeros(size), np.zeros(size, bool), 1.0
    for z in np.moveaxis(standardised.astype(float), 2, 0) if size >= _FEWEST_GROUPS else ():
        offsets = np.abs(z - np.median(z, 1, keepdims=True))
        spread = np.median(offsets, 1, keepdims=True) / scipy.special.ndtri(0.75)
        far = np.mean(offsets > _SUSPECT * spread, 0) > 0.5
        if not 0 < far.sum() < size / 2:
            continue
        others, count = z[:, ~far], size - far.sum()
        sd = others.std(1, ddof=1, keepdims=True)
        widening = float(np.median(z.std(1, ddof=1, keepdims=True) / sd))
        if widening > _WIDENING:
            own = far * np.median(np.abs(z - others.mean(1, keepdims=True)) / sd, 0)
            limit = -scipy.special.stdtrit(count - 1, _FALSE_ALARMS / 2 / size) * np.sqrt(1 + 1 / count)
            distances, certain, most = (
                np.maximum(distances, own),
                certain | (own > limit),
                max(most, widening),
            )
    return Suspects(distances, certain, most)


def check_groups(problem: Problem) -> None:
    """Refuse, before the first step, what the reports on groups would fail on after the last."""
    request = problem.request
    if problem.is_unordered and outlying_names(request.model):
        raise GVIError(
            "outlying_groups compares all groups at once, which Batches do not allow. Pass all the data, and "
            "cut it with numpyro.subsample."
        )
    for name, labels in request.group_labels.items():
        level = level_named(problem.stepper.program.model.whole.layout, name)
        if level is not None and labels.shape != (level.size,):
            raise GVIError(
                f"outlying_groups gives {name!r} {labels.size} labels, but it has {level.size} groups."
            )


def _can_judge(result: Result) -> bool:
    return result.ending in (Ending.SETTLED, Ending.OUT_OF_STEPS) and result.problem.stream is None


def _names(result: Result, level: Level, flags: np.ndarray) -> str:
    labels = labels_of(result, level, members_of(result.own, level))
    return (
        f"group{'s' * bool(flags.sum() > 1)} {listed(list(map(label_text, labels[flags])))} of {level.name!r}"
    )


def _objective(fitted: Fitted, like: Fitted) -> float:
    """In the other fit's units of the loss."""
    same = replace(fitted, setting=fitted.setting._replace(log_units=like.setting.log_units))
    return float(sum(np.mean(term) for term in jax.tree.leaves(repeated_terms(same, fixed_key()))))


def _narrow_sites(result: Result, suspects: dict[Level, np.ndarray]) -> dict[str, float]:
    """The sites whose other groups fill only a small part of their prior, with that share."""
    latents, found = result.own.layout.latents, {}
    for level, flags in suspects.items():
        for name, axis in level.sites:
            if latents[name].is_linear and not latents[name].parents:
                (effects,) = effects_of(result.own, [level._replace(sites=((name, axis),))])
                found[name] = float(np.sqrt(effects.standardised[:, ~flags].var(1).mean()))
    return {name: spread for name, spread in found.items() if 0 < spread < _NARROW}


def _freed(result: Result, suspects: dict[Level, np.ndarray]) -> Problem:
    """The problem in which the suspects are wild for certain, which has no minimum that covers them."""
    problem, latents = result.problem, result.own.layout.latents
    freed = {
        name: along(flags, axis, len(latents[name].shape))
        for level, flags in suspects.items()
        for name, axis in level.sites
    }
    request = result.continued({}).request
    model = Tolerant(sound(request.model), outlying_names(request.model), freed)
    return bind(
        request.changed(model=model, rough=True), *problem.stepper.program.model.template.fill(problem.data)
    )


def unmasked(result: Result, solve: Solve) -> tuple[Result, list[Finding]]:
    """The better of this fit and one that began by taking its suspects for wild."""
    latents = result.problem.stepper.layout.latents
    levels = [own for own in named_levels(result) if not any(latents[k].subsampled for k, _ in own.sites)]
    if not levels or not _can_judge(result):
        return result, []
    suspects, hidden, is_glaring = {}, {}, False
    for level, effects in zip(levels, effects_of(result.own, levels), strict=True):
        found = suspects_among(effects.standardised)
        if found.distances.any():
            suspects[level] = found.distances > 0
            hidden[level] = suspects[level] & (effects.soundness.mean(0) > 0.5)
            is_glaring |= bool(found.certain[hidden[level]].any())
    if not suspects:
        return result, []
    other = result
    if any(flags.any() for flags in hidden.values()):
        other = solve(_freed(result, suspects))
    if _can_judge(other):
        state = rescaled(other, _narrow_sites(other, suspects))
        if state is None and other is result:
            return result, []
        other = solve(result.continued({}, state or other.reached))
    if other.ending is Ending.INTERRUPTED:
        raise KeyboardInterrupt
    if not _can_judge(other):
        return result, []
    after = dict(zip(levels, effects_of(other.own, levels), strict=True))
    changed = {level: flags & (after[level].soundness.mean(0) < 0.5) for level, flags in hidden.items()}
    said = [_names(result, level, flags) for level, flags in changed.items() if flags.any()]
    gain = _objective(result.own, result.own) - _objective(other.own, result.own)
    if not said:
        return other if gain > 0 else result, []
    doubt = GroupInDoubt(
        f"The posterior has two modes: {' and '.join(said)} may be wild, or the groups' spread wider. This "
        f"fit is at {'the first' if gain > 0 else 'the second'}, so the spread's interval may be too narrow. "
        "Compare a fit without those rows, or give the spread a prior that says what you know."
    )
    # The first stage's guide may suit one minimum far worse, so it cannot clear a glaring group alone.
    return other if gain > 0 else result, [doubt] * (gain < _CLOSE and (is_glaring or gain > -_CLOSE))


def _has_fitted_spread(layout: Layout, level: Level) -> bool:
    """In the centred form, or as a factor in the likelihood."""
    own = {name for name, _ in level.sites}
    shared = (parents for site in layout.observed.values() for parents in site.parameter_parents)
    scales = set(layout.bounded) - own
    return any(layout.latents[name].spread_parents - own for name in own) or any(
        parents & own and parents & scales for parents in shared
    )


def outlying_groups(result: Result) -> Iterator[Finding]:
    """The groups that spoil a level which the user did not name."""
    layout = result.problem.stepper.layout
    if not layout.is_hierarchical or not _can_judge(result) or result.problem.request.stock_loss:
        return
    named = {name for level in named_levels(result) for name, _ in level.sites}
    levels = [
        level
        for level in all_levels(result.own.layout)
        if level.size >= _FEWEST_GROUPS
        and not named & set(dict(level.sites))
        and _has_fitted_spread(layout, level)
    ]
    if not levels:
        return
    rows = result.rows if result.problem.objective.redescends(layout) else {}
    discounted = sum(np.sum(site.weights < DISCOUNTED) for site in rows.values())
    for level, effects in zip(levels, effects_of(result.fitted, levels), strict=True):
        suspects = suspects_among(effects.standardised)
        if not suspects.certain.any() and discounted < _WHOLE_GROUP:
            continue
        if (members := members_of(result.own, level)) is None:
            continue
        remedy = f"If groups can be wrong as a whole, pass outlying_groups={level.name!r} to GVI."
        if suspects.certain.any():
            yield OutlyingGroup(
                f"The effect of {_names(result, level, suspects.certain)} lies up to "
                f"{suspects.distances.max():.0f} sds from the other groups'. That makes their spread "
                f"{suspects.widening:.1f} times as wide, and moves their mean. {remedy}"
            )
        total, ignored = row_counts(level, members if rows else None, rows, DISCOUNTED)
        if (whole := (ignored == total) & (total >= _WHOLE_GROUP)).any():
            yield OutlyingGroup(
                f"Every row of {_names(result, level, whole)} is discounted, so its effect is only what the "
                f"prior says. {remedy}"
            )
