"""SVI's own steps, in compiled chunks."""

import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.infer.svi import SVIState

from numpyro_gvi.errors import warn
from numpyro_gvi.findings import INTERRUPTED_RUN, Interrupted
from numpyro_gvi.fitting.chunks import Progress
from numpyro_gvi.foundation.pytree import is_traced

_CHUNK = 1024


def run_stock(
    step: Callable[[SVIState], tuple[SVIState, Any]], state: SVIState, steps: int, progress_bar: bool
) -> tuple[SVIState, Any]:
    """Repeat ``step``. The numbers are SVI's; the progress bar costs no dispatch for each step."""
    if not progress_bar or is_traced(state):
        return jax.lax.scan(lambda state, _: step(state), state, length=steps)
    step, history = jax.jit(step), []
    # An ELBO of several particles drops the mutable state at its first step, which a loop cannot.
    if (step.eval_shape(state)[0].mutable_state is None) != (state.mutable_state is None):
        state, loss = step(state)
        history.append(np.reshape(loss, 1))

    @jax.jit
    def chunk(state: SVIState, asked: int) -> tuple[SVIState, Any]:
        def body(index: Any, carry: tuple[SVIState, Any]) -> tuple[SVIState, Any]:
            state, loss = step(carry[0])
            return state, jax.tree.map(lambda past, new: past.at[index].set(new), carry[1], loss)

        shapes = step.eval_shape(state)[1]
        empty = jax.tree.map(lambda leaf: jnp.zeros((_CHUNK, *leaf.shape), leaf.dtype), shapes)
        return jax.lax.fori_loop(0, asked, body, (state, empty))

    taken = len(history)
    try:
        with Progress(steps - taken, True) as progress:
            while taken < steps:
                asked, began = min(steps - taken, progress.steps), time.perf_counter()
                later, losses = chunk(state, asked)
                losses = np.asarray(losses)[:asked]
                state, history, taken = later, [*history, losses], taken + asked
                progress.record(losses, time.perf_counter() - began)
    except KeyboardInterrupt:
        warn(Interrupted(INTERRUPTED_RUN))
        history.append(np.full(steps - taken, np.nan))
    return state, jnp.asarray(np.concatenate(history))
