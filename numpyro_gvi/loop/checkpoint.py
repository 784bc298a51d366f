"""A file from which a killed fit goes on as if unbroken."""

import os
import re
import time
from pathlib import Path
from typing import Any

import jax
import numpy as np
from numpyro.infer.svi import SVIState

from numpyro_gvi.errors import GVIError, warn
from numpyro_gvi.findings import CheckpointSkipped
from numpyro_gvi.foundation.archive import VERSION, Leaves, read_archive, write_archive
from numpyro_gvi.foundation.sharding import local_parts
from numpyro_gvi.loop.course import ROUND, Course
from numpyro_gvi.problem.binding import Problem
from numpyro_gvi.step.stepper import update
from numpyro_gvi.tracing.fingerprint import digest

# Writing takes at most about this share of the fit's time.
_WRITING_SHARE = 0.02


class Checkpoint:
    """The request's file, for the fit that begins at the state ``first``."""

    def __init__(self, problem: Problem, first: SVIState) -> None:
        stepper, objective, data, key = (
            problem.stepper,
            problem.objective,
            problem.data,
            problem.request.rng_key,
        )
        self.path: Any = problem.request.checkpoint
        self._first, self._due, self._has_warned = first, 0.0, False
        arrays = [*local_parts(data), *jax.tree.leaves(objective)]
        self._identity = {
            "loss or divergence": f"{objective.loss_text}, {objective.divergence!r}",
            "key": np.asarray(jax.random.key_data(key)).tolist(),
            # A longer hash would confirm a guess at the data.
            "data set": bytes(digest("", arrays)).hex()[:4],  # type: ignore[call-overload]
        }
        # No text identifies a function from one process to the next, but its first steps do.
        self._step = lambda state: update(stepper, state, objective, data, True)
        later, before = self._step(first)
        self._first_losses = [float(before), float(self._step(later)[1])]

    def resumed(self, course: Course) -> tuple[SVIState, Course]:
        """Where the file has got to. With no file, the beginning, which is written to test the path."""
        if not Path(self.path).exists():
            self.write(self._first, course)
            return self._first, course
        saved: dict[str, Any] = read_archive(self.path, "checkpoint")
        # Version 1 wrote a calibrated loss in another way.
        own = saved["identity"]["loss or divergence"]
        saved["identity"]["loss or divergence"] = re.sub(r"=([^=]+) \* 'auto'\)", r"='auto') times \1", own)
        saved["identity"]["data set"] = saved["identity"]["data set"][:4]
        changed = [what for what, value in self._identity.items() if saved["identity"][what] != value]
        began_alike = np.allclose(saved["first_losses"], self._first_losses, 1e-4, 1e-4, equal_nan=True)
        # Version 1 searched for its start in another way, so only where it ended can tell its fit.
        if not began_alike and (saved.get("version", 1) > 1 or not self._goes_on(saved)):
            changed.append("model, guide, optimiser or start")
        if changed:
            raise GVIError(
                f"The checkpoint {os.fspath(self.path)!r} is of a fit with another {changed[0]}. Repeat "
                "that fit's call, or give this one a new path."
            )
        state = saved["state"].like(self._first, "The checkpoint")
        return jax.device_put(state), Course.from_dict(saved["course"])

    def _goes_on(self, saved: dict[str, Any]) -> bool:
        """Whether the objective at the saved state is among the last that the file recorded."""
        state, recent = saved["state"].like(self._first, "The checkpoint"), saved["course"]["losses"][-ROUND:]
        if not len(recent):
            return bool(np.isclose(self._step(state)[1], saved["first_losses"][0], 1e-4, 1e-4))
        return bool(abs(self._step(state)[1] - np.median(recent)) <= np.ptp(recent))

    def write(self, state: SVIState, course: Course) -> None:
        began = time.perf_counter()
        content = {
            "version": VERSION,
            "identity": self._identity,
            "first_losses": self._first_losses,
            "state": Leaves(jax.tree.leaves(state)),
            "course": course.as_dict(),
        }
        write_archive(self.path, "checkpoint", content, self._skipped)
        self._due = began + (time.perf_counter() - began) / _WRITING_SHARE

    def write_if_due(self, state: SVIState, course: Course) -> None:
        if course.converged or time.perf_counter() >= self._due:
            try:
                self.write(state, course)
            except OSError as error:
                self._skipped(error)

    def _skipped(self, error: OSError) -> None:
        """The fit is worth more than its checkpoint."""
        if not self._has_warned:
            self._has_warned = True
            warn(
                CheckpointSkipped(
                    f"The checkpoint {os.fspath(self.path)!r} could not be updated: {error}. The fit goes on "
                    "and will try again. Close what holds the file, or free some space."
                )
            )
