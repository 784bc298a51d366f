"""Starting the components of a mixture guide at the objective's distinct minima."""

from collections.abc import Callable
from contextlib import suppress

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_gvi.fitting.search import Start
from numpyro_gvi.foundation.compiling import sized_jit
from numpyro_gvi.foundation.keys import fixed_key, streams
from numpyro_gvi.guides.slots import slots_of
from numpyro_gvi.tracing.arguments import Data
from numpyro_gvi.tracing.program import Params, Program

_RESTARTS = 16
# A minimum gets a component if it is this many sds from the better ones, and at most this much worse.
_APART, _WORSE = 3.0, 20.0


def component_count(program: Program) -> int:
    """The number of components of the guide's largest mixture; 0 if it has none."""
    return max((piece.components for piece in program.pieces.pieces), default=0)


def search_widely(
    search_from: Callable[[Array], Start], program: Program, data: Data, params: Params, centre: Array
) -> Start:
    """Search from the guide's centre and from draws of the prior."""
    return _merged(program, [search_from(origin) for origin in _origins(program, data, params, centre)])


def without_covered_minima(program: Program, start: Start) -> Start:
    """The minima that got a component are no rivals of the fit."""
    return start._replace(scores=start.scores.at[1 : component_count(program)].set(jnp.inf))


def overall_sd(program: Program, start: Start) -> Array:
    """Each coordinate's sd, with the distances between the components."""
    count = component_count(program)
    between = start.minima[:count].std(0, where=jnp.isfinite(start.scores[:count, None]))
    return jnp.hypot(start.gaussian.sd, jnp.nan_to_num(between))


@sized_jit(0)
def _origins(program: Program, data: Data, params: Params, centre: Array) -> list[Array]:
    def draw(key: Array) -> Array:
        return program.layout.point_of(program.model.run(data, params, key, others=None, sum_discrete=False))

    keys = streams(fixed_key(), _RESTARTS)
    if all(latent.proper for latent in program.layout.latents.values()):
        with suppress(NotImplementedError):
            return [centre, *jax.vmap(draw)(keys)]
    return [centre, *jax.random.uniform(keys[0], (_RESTARTS, len(centre)), minval=-2, maxval=2)]


@sized_jit(0)
def _merged(program: Program, starts: list[Start]) -> Start:
    """The best start, with the distinct minima of all, the best first."""
    every = jax.tree.map(lambda *leaves: jnp.stack(leaves), *starts)
    scores = jnp.where(jnp.isfinite(every.minima).all(-1) & jnp.isfinite(every.scores), every.scores, jnp.inf)
    best = jax.tree.map(lambda leaf: leaf[jnp.argmin(scores.min(1))], every)
    minima, scores = every.minima.reshape(scores.size, -1), scores.ravel()

    def pick(left: Array, _: None) -> tuple[Array, tuple[Array, Array]]:
        index = jnp.argmin(left)
        distances = jax.vmap(best.gaussian.mahalanobis)(minima - minima[index] + best.loc)
        return jnp.where(distances > _APART**2, left, jnp.inf), (minima[index], left[index])

    near = jnp.where(scores < scores.min() + _WORSE, scores, jnp.inf)
    return Start(best.loc, best.root, *jax.lax.scan(pick, near, length=component_count(program) + 1)[1])


def dispersed(program: Program, params: Params, start: Start) -> Params:
    """Make mixtures of the Gaussians that `placed` gave, with components at the minima, the best first.

    A minimum that does not count has an infinite score. Components beyond the last one that counts begin
    again at the best, and those that share a minimum stand apart.
    """
    minima, scores = start.minima, start.scores
    params, usable = dict(params), jnp.maximum(jnp.isfinite(scores).sum(), 1)
    for slot in slots_of(program):
        if slot.logits is None:
            continue
        components, size = program.param_shapes[slot.loc].shape
        root = params[slot.scale]
        turn, home = jnp.divmod(jnp.arange(components), usable)
        sharing = jnp.sum(home[:, None] == home, 1)
        offsets = np.random.default_rng(0).standard_normal((components, size)) / np.sqrt(size)
        offsets = (sharing > 1)[:, None] * (2 * (turn % 2) - 1)[:, None] * 0.5 * np.abs(offsets)
        params[slot.loc] = minima[home][:, program.layout.indices(slot.latents)] + offsets @ root.T
        params[slot.scale] = jnp.broadcast_to(root, (components, size, size))
        # A score ignores the well's width, so no component starts too light to recover.
        params[slot.logits] = -jnp.clip(jnp.nan_to_num(scores[home] - scores[0]), 0, 3) - jnp.log(sharing)
    return params
