"""A Gaussian given by a sparse precision, factorised in time linear in its local coordinates.

The coordinates are *locals*, each linked to few others, and then a dense *core*. Locals are eliminated in
*levels*, whose members share no link and so go at once. Groups take a level for each of their latents, and
a chain is halved at each level.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.linalg import solve_triangular

from numpyro_gvi.foundation.gaussians import diagonal

#: ``neighbours``: each member's links, as places among the later locals. ``fills``: for each two of those,
#: the place of their own link among the later links. Padding points past the end.
Level = dict[str, Any]

# In units of a float's precision: what is added to each pivot, so that rounding leaves it positive.
_JITTER = 16


class Precision(NamedTuple):
    """The energy ``x Q x / 2 + slope · x``."""

    own: Array
    #: Q at the levels' neighbours, flat.
    links: Array
    #: Q between the locals and the core, and within the core.
    border: Array
    core: Array
    slope: Array


class _Columns(NamedTuple):
    """One level's part of the Cholesky factor. The border's last column is the whitened slope."""

    root: Array
    links: Array
    border: Array


def link_ends(levels: list[Level], xp: Any = jnp) -> tuple[Array, Array]:
    """The two locals that each link joins."""
    rows, columns, done = [xp.zeros(0, int)], [xp.zeros(0, int)], 0
    for level in levels:
        count, width = level["neighbours"].shape
        rows.append(xp.asarray(np.repeat(done + np.arange(count), width)))
        done += count
        columns.append(done + level["neighbours"].ravel())
    return xp.concatenate(rows), xp.concatenate(columns)


class Factor:
    """The Cholesky factor of a `Precision`, as a map between standard Normal noise and draws."""

    def __init__(self, levels: list[Level], precision: Precision) -> None:
        own, links, border, core, slope = precision
        jitter, locals_ = _JITTER * jnp.finfo(slope.dtype).eps, len(own)
        floor, border = jitter * own, jnp.column_stack([border, slope[:locals_]])
        core = jnp.column_stack([core + jitter * core * np.eye(len(core), dtype=core.dtype), slope[locals_:]])
        self.levels, self.columns = levels, []
        for level in levels:
            (count, width), near = level["neighbours"].shape, level["neighbours"]
            # A robust loss can leave a group with a negative curvature.
            root = jnp.sqrt(jnp.abs(own[:count]) + floor[:count])
            scaled = (
                part / root[:, None]
                for part in (links[: count * width].reshape(count, width), border[:count])
            )
            done = _Columns(root, *scaled)
            own, floor, links, border = own[count:], floor[count:], links[count * width :], border[count:]
            core -= done.border[:, :-1].T @ done.border
            if width and len(own):
                own = own.at[near].add(-(done.links**2), mode="drop")
                border = border.at[near].add(-done.links[..., None] * done.border[:, None], mode="drop")
            if width > 1 and len(links):
                first, second = np.triu_indices(width, 1)
                links = links.at[level["fills"]].add(
                    -done.links[:, first] * done.links[:, second], mode="drop"
                )
            self.columns.append(done)
        self.tril = jnp.linalg.cholesky(core[:, :-1])
        self.core_slope = solve_triangular(self.tril, core[:, -1], lower=True)

    @property
    def log_volume(self) -> Array:
        """The log-determinant of `push`."""
        return -jnp.log(jnp.concatenate([*(done.root for done in self.columns), diagonal(self.tril)])).sum()

    @staticmethod
    def _pull(level: Level, done: _Columns, later: Array, core: Array) -> Array:
        pull = done.border @ jnp.append(core, 1)
        if done.links.size and len(later):
            pull += jnp.sum(done.links * later.at[level["neighbours"]].get(mode="fill", fill_value=0), 1)
        return pull

    def push(self, noise: Array) -> Array:
        end = len(noise) - len(self.tril)
        core = solve_triangular(self.tril, noise[end:] - self.core_slope, lower=True, trans=1)
        later = noise[:0]
        for level, done in zip(self.levels[::-1], self.columns[::-1], strict=True):
            own, end = noise[end - len(done.root) : end], end - len(done.root)
            later = jnp.concatenate([(own - self._pull(level, done, later, core)) / done.root, later])
        return jnp.concatenate([later, core])

    def whiten(self, draw: Array) -> Array:
        later, core = jnp.split(draw, [len(draw) - len(self.tril)])
        parts = []
        for level, done in zip(self.levels, self.columns, strict=True):
            own, later = jnp.split(later, [len(done.root)])
            parts.append(done.root * own + self._pull(level, done, later, core))
        return jnp.concatenate([*parts, core @ self.tril + self.core_slope])
