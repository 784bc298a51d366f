"""How much each group counts in a fit."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array

from numpyro_gvi.foundation.compiling import sized_jit
from numpyro_gvi.foundation.keys import fixed_key
from numpyro_gvi.result.finished import Result
from numpyro_gvi.result.fitted import Fitted
from numpyro_gvi.result.levels import Level, Members, group_labels, level_named, members_of
from numpyro_gvi.result.row_weights import SiteRows
from numpyro_gvi.tracing.contamination import Contaminated, outlying_names
from numpyro_gvi.tracing.program import Noise
from numpyro_gvi.tracing.wrappers import innermost

_DRAWS = 256
_BELL_SHAPED = (dist.Normal, dist.LogNormal, dist.MultivariateNormal)


class Effects(NamedTuple):
    """Draws of a level's latents, with axes for the draw, the group and the element."""

    #: In units of their prior, for the sites where that is bell-shaped or contaminated.
    standardised: np.ndarray
    #: The chance that the group is sound, for the draw and the group.
    soundness: np.ndarray


@sized_jit(1)
def _effects(fitted: Fitted, levels: tuple[Level, ...]) -> list[tuple[Array, Array]]:
    def at_draw(noise: Noise) -> list[tuple[Array, Array]]:
        sites, found = fitted.run(noise).model.sites, []
        for level in levels:
            columns, soundness = [jnp.zeros((level.size, 0))], jnp.ones(level.size)
            for name, axis in level.sites:
                law, value = innermost(sites[name]["fn"]), sites[name]["value"]
                if isinstance(law, Contaminated):
                    own = jnp.moveaxis(law.soundness(value), axis, 0).reshape(level.size, -1)
                    soundness *= own.prod(1)
                elif not isinstance(law, _BELL_SHAPED) or axis >= value.ndim - law.event_dim:
                    continue
                z = (law if isinstance(law, Contaminated) else Contaminated(law)).standardised(value)
                columns.append(jnp.moveaxis(z, axis, 0).reshape(level.size, -1))
            found.append((jnp.hstack(columns), soundness))
        return found

    count = _DRAWS if fitted.layout.size < 10**4 else 16
    return fitted.over_draws(at_draw, fixed_key(), count, paired=True)


def effects_of(fitted: Fitted, levels: list[Level]) -> list[Effects]:
    return [Effects(*parts) for parts in jax.device_get(_effects(fitted, tuple(levels)))]


def row_counts(
    level: Level, members: Members | None, rows: dict[str, SiteRows], least: float
) -> tuple[np.ndarray, np.ndarray]:
    """For each group, its rows and those of them whose weight is below ``least``."""
    counts = np.zeros((2, level.size), int)
    for name, groups in (members or {}).items():
        for place, flags in enumerate((groups >= 0, (groups >= 0) & (rows[name].weights < least))):
            counts[place] += np.bincount(groups[flags], minlength=level.size)
    return counts[0], counts[1]


def named_levels(result: Result) -> list[Level]:
    """Those of ``outlying_groups``."""
    found = (level_named(result.own.layout, name) for name in outlying_names(result.problem.request.model))
    return [level for level in found if level]


def labels_of(result: Result, level: Level, members: Members | None) -> np.ndarray:
    given = result.problem.request.group_labels.get(level.name)
    if given is not None:
        return given
    columns = result.problem.columns
    return group_labels(level.size, members, result.rows, columns) if columns else np.arange(level.size)


def weights_by_group(result: Result, least: float) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """For each named level, its groups' weights and labels. A row counts from the weight ``least``.

    A robust loss may discount a wild group's rows and leave its effect among the others, so both count.
    """
    levels, found = named_levels(result), {}
    for level, effects in zip(levels, effects_of(result.fitted, levels) if levels else (), strict=True):
        members = members_of(result.own, level)
        total, ignored = row_counts(level, members, result.rows, least)
        weights = effects.soundness.mean(0) * (1 - ignored / np.maximum(total, 1))
        found[level.name] = weights, labels_of(result, level, members)
    return found
