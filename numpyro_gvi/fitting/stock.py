"""SVI's own steps, in compiled chunks."""

import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.infer.svi import SVIState

from numpyro_gvi.fitting.loop import Progress
from numpyro_gvi.pytree import is_traced

_CHUNK = 1024


def run_stock(
    step: Callable[[SVIState], tuple[SVIState, Any]], state: SVIState, steps: int, progress_bar: bool
) -> tuple[SVIState, Any]:
    """Repeat ``step``. The numbers are SVI's; the progress bar costs no dispatch for each step."""
    if not progress_bar or is_traced(state):
        return jax.lax.scan(lambda state, _: step(state), state, length=steps)
    step = jax.jit(step)

    @jax.jit
    def chunk(state: SVIState, asked: int) -> tuple[SVIState, Any]:
        def body(index: Any, carry: tuple[SVIState, Any]) -> tuple[SVIState, Any]:
            state, loss = step(carry[0])
            return state, jax.tree.map(lambda past, new: past.at[index].set(new), carry[1], loss)

        shapes = step.eval_shape(state)[1]
        empty = jax.tree.map(lambda leaf: jnp.zeros((_CHUNK, *leaf.shape), leaf.dtype), shapes)
        return jax.lax.fori_loop(0, asked, body, (state, empty))

    history = []
    with Progress(steps, True) as progress:
        while steps > 0:
            asked, began = min(steps, progress.steps), time.perf_counter()
            state, losses = chunk(state, asked)
            history.append(np.asarray(losses)[:asked])
            progress.record(history[-1], time.perf_counter() - began)
            steps -= asked
    return state, jnp.asarray(np.concatenate(history))
