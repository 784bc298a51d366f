"""A file from which a killed fit goes on as if unbroken."""

import os
import time
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro.infer.svi import SVIState

from numpyro_gvi.archive import Leaves, PathLike, read_archive, write_archive
from numpyro_gvi.errors import GVIError
from numpyro_gvi.fitting.course import Course
from numpyro_gvi.fitting.initial_state import initial_state
from numpyro_gvi.fitting.stepper import RESERVED, Stepper, update
from numpyro_gvi.keys import fixed_key
from numpyro_gvi.objective import Objective
from numpyro_gvi.sharding import local_parts
from numpyro_gvi.tracing.arguments import Data
from numpyro_gvi.tracing.fingerprint import digest

# Writing takes at most about this share of the fit's time.
_WRITING_SHARE = 0.02


class Checkpoint:
    """The file at ``path``, for the fit that begins at the state ``first``."""

    def __init__(
        self, path: PathLike, stepper: Stepper, first: SVIState, objective: Objective, data: Data, key: Array
    ) -> None:
        self.path, self._first, self._due = path, first, 0.0
        arrays = [*local_parts(data), *jax.tree.leaves(objective)]
        self._identity = {
            "loss or divergence": f"{objective.loss_text}, {objective.divergence!r}",
            "key": np.asarray(jax.random.key_data(key)).tolist(),
            "data set": bytes(digest("", arrays)).hex(),  # type: ignore[call-overload]
        }
        # No text identifies a function from one process to the next, but its first steps do.
        later, before = update(stepper, first, objective, data, True)
        self._first_losses = [float(before), float(update(stepper, later, objective, data, True)[1])]

    def resumed(self, course: Course) -> tuple[SVIState, Course]:
        """Where the file has got to. With no file, the beginning, which is written to test the path."""
        if not Path(self.path).exists():
            self.write(self._first, course)
            return self._first, course
        saved: dict[str, Any] = read_archive(self.path, "checkpoint")
        changed = [what for what, value in self._identity.items() if saved["identity"][what] != value]
        if not np.allclose(saved["first_losses"], self._first_losses, 1e-4, 1e-4, equal_nan=True):
            changed.append("model, guide, optimiser or start")
        if changed:
            raise GVIError(
                f"The checkpoint {os.fspath(self.path)!r} is of a fit with another {changed[0]}. Repeat "
                "that fit's call, or give this one a new path."
            )
        state = saved["state"].like(self._first, "The checkpoint")
        return jax.device_put(state), Course.from_dict(saved["course"])

    def write(self, state: SVIState, course: Course) -> None:
        began = time.perf_counter()
        content = {
            "identity": self._identity,
            "first_losses": self._first_losses,
            "state": Leaves(jax.tree.leaves(state)),
            "course": course.as_dict(),
        }
        write_archive(self.path, "checkpoint", content)
        self._due = began + (time.perf_counter() - began) / _WRITING_SHARE

    def write_if_due(self, state: SVIState, course: Course) -> None:
        if course.converged or time.perf_counter() >= self._due:
            self.write(state, course)


def restored_state(saved: Leaves, stepper: Stepper, objective: Objective, data: Data) -> SVIState:
    """The state of a loaded posterior, in the structure that this fit gives its own."""
    like = initial_state(stepper, objective, data, jnp.asarray(fixed_key()), None, search=False)[0]
    if len(saved.arrays) == len(jax.tree.leaves(like)):
        # A search's record and the key are the two leaves whose shapes a fresh state cannot tell.
        own = jax.tree.unflatten(jax.tree.structure(like), saved.arrays)
        tracker = like.mutable_state[RESERVED]._replace(start_log_sd=own.mutable_state[RESERVED].start_log_sd)
        like = SVIState(like.optim_state, like.mutable_state | {RESERVED: tracker}, own.rng_key)
    return jax.device_put(saved.like(like, "init_state"))
