"""A model's levels of groups: their latents, their rows and their labels."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_gvi.errors import GVIError
from numpyro_gvi.foundation.compiling import sized_jit
from numpyro_gvi.foundation.keys import fixed_key
from numpyro_gvi.result.fitted import Fitted
from numpyro_gvi.result.row_weights import SiteRows
from numpyro_gvi.tracing.layout import Layout
from numpyro_gvi.tracing.model_run import sum_to
from numpyro_gvi.tracing.predictive import replicate
from numpyro_gvi.tracing.row_names import Columns, index_for

#: For each observed site, each row's group, or -1 for a row of none.
Members = dict[str, np.ndarray]


class Level(NamedTuple):
    """A plate of latents, or a latent vector that is in no plate."""

    name: str
    size: int
    #: Its latents, each with its axis of groups.
    sites: tuple[tuple[str, int], ...]


def level_named(layout: Layout, name: str) -> Level | None:
    sites = tuple((k, layout.axes[k].index(name)) for k in layout.latents if name in layout.axes[k])
    if not sites and name in layout.latents and layout.latents[name].shape:
        sites = ((name, 0),)
    return Level(name, layout.latents[sites[0][0]].shape[sites[0][1]], sites) if sites else None


def all_levels(layout: Layout) -> list[Level]:
    names = (name for site in layout.latents for name in [*filter(None, layout.axes[site])] or [site])
    levels = (level_named(layout, name) for name in dict.fromkeys(names))
    return [level for level in levels if level and level.size > 1]


def along(values: Any, axis: int, ndim: int) -> Any:
    """A value for each group, shaped to broadcast against a site."""
    return values.reshape([-1 if place == axis else 1 for place in range(ndim)])


@sized_jit(1)
def _moved_rows(fitted: Fitted, level: Level, chosen: Array) -> dict[str, Array]:
    """For each set of groups, the rows whose law moves with their latents."""
    layout = fitted.layout
    # Off the centre, where symmetry cancels no slope.
    wobble = np.random.default_rng(0).uniform(0.5, 1.5, layout.size).astype(np.float32)
    point = fitted.point_of(fitted.run(fitted.program.centre()).model) + 1e-3 * wobble

    def of_rows(point: Array) -> dict[str, Array]:
        found = {}
        for name, site in fitted.model_at(point).observations.items():
            try:
                values = site.log_prob()
            except NotImplementedError:
                values = sum_to(1.0 * replicate(site, fixed_key()), len(site.shape))
            found[name] = jnp.where(site.mask, values, 0.0)
        return {name: values for name, values in found.items() if not layout.observed[name].is_factor}

    def moved(flags: Array) -> dict[str, Array]:
        ways = layout.unpack(jnp.asarray(wobble, point.dtype))
        own = {k: ways[k] * along(flags, axis, ways[k].ndim) for k, axis in level.sites}
        way = layout.pack({name: own.get(name, 0 * ways[name]) for name in ways})
        return jax.tree.map(lambda slope: slope != 0, jax.jvp(of_rows, (point,), (way,))[1])

    return jax.lax.map(moved, chosen)


def members_of(fitted: Fitted, level: Level) -> Members | None:
    """None if a row depends on several groups, as on a vector of coefficients or on a random walk."""
    latents = fitted.layout.latents
    if fitted.layout.joins_rows or any(
        latents[name].unconstrained_shape[axis : axis + 1] != (level.size,) for name, axis in level.sites
    ):
        return None
    # A row's group is read off bit by bit: it moves with the groups that have a bit, or with the others.
    bits = np.arange(max(level.size - 1, 1).bit_length())
    has_bit = (np.arange(level.size) >> bits[:, None] & 1).astype(bool)
    members = {}
    for name, moved in jax.device_get(_moved_rows(fitted, level, np.vstack([has_bit, ~has_bit]))).items():
        ones, zeros = np.split(moved, 2)
        if (ones & zeros).any():
            return None
        members[name] = np.where((ones | zeros).all(0), np.tensordot(1 << bits, ones, 1), -1)
    return members


def group_labels(
    size: int, members: Members | None, rows: dict[str, SiteRows], columns: Columns
) -> np.ndarray:
    """The index of the rows if that names their groups, or that of a column with a value for each group."""
    for name, groups in (members or {}).items():
        index = index_for(~np.isnan(rows[name].log_density), rows[name].values, columns)
        if index is None:
            continue
        own, groups = (
            np.broadcast_to(along(index, 0, groups.ndim), groups.shape)[groups >= 0],
            groups[groups >= 0],
        )
        seen, first = np.unique(groups, return_index=True)
        if len(seen) == size and np.array_equal(own[first][groups], own) and len(set(own[first])) == size:
            return own[first]
    index = index_for(np.ones(size, bool), None, columns)
    return np.arange(size) if index is None else index


class Units(NamedTuple):
    """The groups that stand in for rows as the independent units of the data."""

    members: Members
    labels: np.ndarray
    #: The latents of which each element serves one unit alone.
    local: tuple[str, ...]


def units_of(fitted: Fitted, by: Any, sites: list[str], rows: dict[str, SiteRows], columns: Columns) -> Units:
    """``by`` names a plate or a latent vector, or has a label for each row of the ``sites``."""
    if isinstance(by, str):
        members, size = _named_members(fitted, by, sites)
        labels = group_labels(size, members, rows, columns)
    else:
        members, labels = _labelled_members(fitted.layout, by, sites)
    local: list[str] = []
    for level in all_levels(fitted.layout):
        own = members_of(fitted, level)
        if own is not None:
            pairs = np.hstack([np.stack([own[k], members[k]])[:, own[k] >= 0] for k in sites])
            groups = np.unique(pairs, axis=1)[0]
            local += [name for name, _ in level.sites] * (0 < len(groups) == len(set(groups)))
    return Units({name: members[name] for name in sites}, labels, tuple(dict.fromkeys(local)))


def _named_members(fitted: Fitted, name: str, sites: list[str]) -> tuple[Members, int]:
    layout = fitted.layout
    if all(name in layout.axes[site] for site in sites):
        members = {k: np.indices(layout.observed[k].shape)[layout.axes[k].index(name)] for k in sites}
        return members, int(members[sites[0]].max()) + 1
    level = level_named(layout, name)
    if level is None:
        raise GVIError(
            f"The groups can be those of {[level.name for level in all_levels(layout)]}, but not of "
            f"{name!r}. Or pass a label for each row."
        )
    found = members_of(fitted, level)
    if found is None or any((found[site] < 0).all() for site in sites):
        raise GVIError(
            f"The rows of {sites} do not each depend on one group of {name!r}. Pass a label for each row."
        )
    return found, level.size


def _labelled_members(layout: Layout, by: Any, sites: list[str]) -> tuple[Members, np.ndarray]:
    import pandas as pd

    given = np.asarray(by)
    codes, labels = pd.factorize(given.ravel(), sort=True)
    members = {}
    for name in sites:
        shape = layout.observed[name].shape
        if not given.ndim or given.shape != shape[: given.ndim] or (codes < 0).any():
            raise GVIError(
                f"The groups are a plate's name or a label for each row, none of them missing. Site {name!r} "
                f"has rows of shape {shape}, and the labels have shape {given.shape}."
            )
        members[name] = np.broadcast_to(codes.reshape(given.shape + (1,) * (len(shape) - given.ndim)), shape)
    return members, np.asarray(labels)
