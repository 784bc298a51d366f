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
from numpyro_gvi.fitting.course import ROUND, Course
from numpyro_gvi.foundation.archive import VERSION, Leaves, read_archive, write_archive
from numpyro_gvi.foundation.sharding import local_parts
from numpyro_gvi.problem.binding import Problem
from numpyro_gvi.problem.stepper import update
from numpyro_gvi.tracing.fingerprint import digest

# Writing takes at most about this share of the fit's time.
_WRITING_SHARE = 0.02


def holds_steps(problem: Problem) -> bool:
    """Whether the request's checkpoint is one of a fit by gradient steps."""
    path = problem.request.checkpoint
    return path is not None and Path(path).exists() and "state" in read_archive(path, "checkpoint")


def _identity(problem: Problem) -> dict[str, Any]:
    objective, key = problem.request.named_by or problem.objective, problem.request.rng_key
    arrays = [*local_parts(problem.data), *jax.tree.leaves(objective)]
    return {
        "loss or divergence": f"{objective.loss_text}, {objective.divergence!r}",
        "key": np.asarray(jax.random.key_data(key)).tolist(),
        # A longer hash would confirm a guess at the data.
        "data set": bytes(digest("", arrays)).hex()[:4],  # type: ignore[call-overload]
    }


def _refuse_another_fit(problem: Problem, saved: dict[str, Any], began_alike: bool) -> None:
    # Version 1 wrote a calibrated loss in another way, and versions 1 and 2 a longer hash.
    theirs = saved["identity"] | {"data set": saved["identity"]["data set"][:4]}
    theirs["loss or divergence"] = re.sub(
        r"=([^=]+) \* 'auto'\)", r"='auto') times \1", theirs["loss or divergence"]
    )
    ours = _identity(problem)
    # Their hash also covered the rules that they found for the rows, which are others now.
    if saved.get("version", 1) < 3 and jax.tree.leaves(problem.objective.rules) and began_alike:
        theirs["data set"] = ours["data set"]
    changed = [what for what, value in ours.items() if theirs[what] != value]
    if changed or not began_alike:
        raise GVIError(
            f"The checkpoint {os.fspath(problem.request.checkpoint or '')!r} is of a fit with another "
            f"{[*changed, 'model, guide, optimiser or start'][0]}. Repeat that fit's call, or give this one "
            f"a new path."
        )


def _are_alike(saved: dict[str, Any], first_losses: Any) -> bool:
    return np.allclose(saved["first_losses"], first_losses, 1e-4, 1e-4, equal_nan=True)


def claim(problem: Problem, energies: np.ndarray) -> None:
    """A fit by curvature is soon done again, so its file holds only what tells it from other fits."""
    path: Any = problem.request.checkpoint
    if Path(path).exists():
        saved = read_archive(path, "checkpoint")
        _refuse_another_fit(problem, saved, _are_alike(saved, energies))
    else:
        content = {"version": VERSION, "identity": _identity(problem), "first_losses": energies.tolist()}
        write_archive(path, "checkpoint", content)


class Checkpoint:
    """The request's file, for the fit by gradient steps that begins at the state ``first``."""

    def __init__(self, problem: Problem, first: SVIState) -> None:
        self.path: Any = problem.request.checkpoint
        self._problem, self._identity = problem, _identity(problem)
        self._first, self._due, self._has_warned = first, 0.0, False
        # No text identifies a function from one process to the next, but its first steps do.
        objective = problem.objective
        self._step = lambda state, own=objective: update(problem.stepper, state, own, problem.data, True)
        later, before = self._step(first)
        self._first_losses = [float(before), float(self._step(later)[1])]

    def resumed(self, course: Course) -> tuple[SVIState, Course]:
        """Where the file has got to. With no steps in it, the beginning, written to test the path."""
        saved: dict[str, Any] = read_archive(self.path, "checkpoint") if Path(self.path).exists() else {}
        if "state" not in saved:
            if saved:
                _refuse_another_fit(self._problem, saved, self._problem.request.takes_steps)
            self.write(self._first, course)
            return self._first, course
        # Versions 1 and 2 found their start in other ways, so only where they ended can tell their fit.
        began_alike = _are_alike(saved, self._first_losses) or (
            saved.get("version", 1) < 3 and self._goes_on(saved)
        )
        _refuse_another_fit(self._problem, saved, began_alike)
        state = saved["state"].like(self._first, "The checkpoint")
        theirs = Course.from_dict(saved["course"])
        # Versions 1 and 2 may have ended at another power, or under other rules.
        is_stale = saved.get("version", 1) < 3 and theirs.converged and self._problem.request.named_by
        return jax.device_put(state), course if is_stale else theirs

    def _goes_on(self, saved: dict[str, Any]) -> bool:
        """Whether the objective at the saved state is among the last that the file recorded."""
        state, recent = saved["state"].like(self._first, "The checkpoint"), saved["course"]["losses"][-ROUND:]
        objectives = self._problem.objective, self._problem.request.named_by
        values = np.array([self._step(state, own)[1] for own in objectives if own is not None])
        if not len(recent):
            return bool(np.isclose(values, saved["first_losses"][0], 1e-4, 1e-4).any())
        return bool(np.any(abs(values - np.median(recent)) <= np.ptp(recent)))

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
