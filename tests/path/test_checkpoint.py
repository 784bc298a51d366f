"""A fit that is killed and resumed gives the numbers of an unbroken one."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

from numpyro_gvi import GVI, Batches, BetaLoss, GVIError, GVIWarning, findings
from numpyro_gvi.fitting import checkpoint, chunks
from tests.models import KEY, PHONES, Y, fit, normal_mean, regression

# With a start of its own, a fit takes gradient steps.
START, NEAR = {"auto_scale_tril": 0.05 * np.eye(3)}, {"init_params": {"auto_loc": np.zeros(1)}}


class Killed(BaseException):
    pass


def assert_identical(found, wanted):
    np.testing.assert_array_equal(found.losses, wanted.losses)
    jax.tree.map(np.testing.assert_array_equal, found.params, wanted.params)


def kill_at(monkeypatch, chunk, error=Killed):
    record, calls = chunks.Progress.record, iter(range(10**6))

    def or_die(*args):
        if next(calls) == chunk:
            raise error
        record(*args)

    monkeypatch.setattr(chunks.Progress, "record", or_die)


@pytest.mark.parametrize("streamed", [pytest.param(False, marks=pytest.mark.slow), True])
def test_a_kill_at_any_chunk_changes_nothing(streamed, tmp_path, monkeypatch):
    def call(**options):
        if streamed:
            return fit(normal_mean, Batches([Y[:2], Y[2:]], 4), **options)
        return fit(regression, *PHONES, loss=BetaLoss(0.5), init_params=START, **options)

    wanted = call()
    monkeypatch.setattr(checkpoint, "_WRITING_SHARE", np.inf)
    # Chunks of another length than the unbroken fit's.
    monkeypatch.setattr(chunks, "_SECONDS_A_CHUNK", 0)
    with monkeypatch.context() as counting:
        stages, record = [], chunks.Progress.record
        counting.setattr(chunks.Progress, "record", lambda *args: stages.append(args[0]) or record(*args))
        call()
    total = len(stages)
    for chunk in (0, 9, 20, len(wanted.losses) // chunks.BLOCK - 3):
        path = tmp_path / f"{chunk}.gvi"
        with monkeypatch.context() as dying, pytest.raises(Killed):
            kill_at(dying, chunk)
            call(checkpoint=path)
        with monkeypatch.context() as counting:
            # A fit that began again would need more chunks than this.
            kill_at(counting, total - chunk // 32 * 16 - 8 * (chunk > 8))
            assert_identical(call(checkpoint=path), wanted)
    # Only a second stage is done again.
    kill_at(monkeypatch, total - stages.count(stages[0]))
    assert_identical(call(checkpoint=path), wanted)


@pytest.mark.slow
def test_a_fit_resumes_in_a_new_process_after_sigkill(tmp_path):
    script = (
        "import os, signal, sys; from numpyro_gvi.fitting import checkpoint; from tests.models import *\n"
        "checkpoint._WRITING_SHARE, calls = np.inf, iter(range(9))\n"
        "os.fsync = lambda file: next(calls) == 3 and os.kill(os.getpid(), signal.SIGKILL)\n"
        "fit(normal_mean, Y, checkpoint=sys.argv[1], init_params={'auto_loc': np.zeros(1)})"
    )
    ended = subprocess.run(
        [sys.executable, "-c", script, tmp_path / "fit.gvi"], cwd=Path(__file__).parents[2]
    )
    assert ended.returncode == -signal.SIGKILL
    assert len(checkpoint.read_archive(tmp_path / "fit.gvi", "checkpoint")["course"]["losses"]) == 512
    assert_identical(
        fit(normal_mean, Y, checkpoint=tmp_path / "fit.gvi", **NEAR), fit(normal_mean, Y, **NEAR)
    )


@pytest.mark.parametrize("start", [{}, NEAR], ids=["by curvature", "by steps"])
def test_the_checkpoint_of_another_fit_is_refused_and_kept(start, tmp_path):
    path = tmp_path / "fit.gvi"
    for _ in range(2):
        assert_identical(fit(normal_mean, Y, checkpoint=path, **start), fit(normal_mean, Y, **start))
    before = path.read_bytes()
    for model, y, options, changed in (
        (normal_mean, Y + 1, {}, "data set"),
        (normal_mean, Y, {"loss": BetaLoss(0.5)}, "loss"),
        (lambda y: normal_mean(2 * y), Y, {}, "model"),
    ):
        with pytest.raises(GVIError, match=f"a fit with another {changed}"):
            fit(model, y, checkpoint=path, **options, **start)
    assert path.read_bytes() == before
    with pytest.raises(FileNotFoundError):
        fit(normal_mean, Y, checkpoint=tmp_path / "missing" / "fit.gvi", **start)


def test_ctrl_c_keeps_what_a_run_has_learned(monkeypatch):
    gvi = GVI(normal_mean)
    kill_at(monkeypatch, 2, KeyboardInterrupt)
    with pytest.warns(GVIWarning, match="interrupted"):
        result = gvi.run(KEY, 1000, Y, progress_bar=False)
    wanted = gvi.run(KEY, int(np.isfinite(result.losses).sum()), Y, progress_bar=False)
    assert len(wanted.losses) == 96
    np.testing.assert_array_equal(result.params["auto_scale_tril"], wanted.params["auto_scale_tril"])


@pytest.mark.parametrize(
    ("owner", "step", "call"), [(Path, "replace", 0), (Path, "replace", 1), (os, "fsync", 1)]
)
def test_a_write_that_fails_once_warns_and_the_fit_goes_on(owner, step, call, tmp_path, monkeypatch):
    wanted, works, calls = fit(normal_mean, Y, **NEAR), getattr(owner, step), iter(range(10**6))

    def or_fail(*args):
        if next(calls) == call:
            raise PermissionError(13, "The file is in use")
        return works(*args)

    monkeypatch.setattr(checkpoint, "_WRITING_SHARE", np.inf)
    monkeypatch.setattr(owner, step, or_fail)
    with pytest.warns(findings.CheckpointSkipped, match=r"fit\.gvi.*in use"):
        assert_identical(fit(normal_mean, Y, checkpoint=tmp_path / "fit.gvi", **NEAR), wanted)
    assert [path.name for path in tmp_path.iterdir()] == ["fit.gvi"]
    kill_at(monkeypatch, 0)
    assert_identical(fit(normal_mean, Y, checkpoint=tmp_path / "fit.gvi", **NEAR), wanted)
