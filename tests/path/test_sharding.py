"""Rows that are spread over devices, or over processes, give the posterior of one device."""

import json
import os
import socket
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest

from numpyro_gvi import BetaLoss
from numpyro_gvi.findings import GuideMisfit
from tests.models import KEY, PHONES, fit, regression

SCRIPT = """
import json, sys
import jax, numpy as np
from jax.sharding import NamedSharding, PartitionSpec

if sys.argv[1:]:
    address, rank = sys.argv[1], int(sys.argv[2])
    jax.distributed.initialize(address, 2, rank, coordinator_bind_address=address)
from tests.path.test_sharding import findings
from tests.models import PHONES

rows = NamedSharding(jax.make_mesh((jax.device_count(),), ("rows",)), PartitionSpec("rows"))
own = (np.split(array, jax.process_count())[jax.process_index()] for array in PHONES)
x, y = (jax.make_array_from_process_local_data(rows, part) for part in own)
print(json.dumps([len(y.sharding.device_set), findings(x, y)]))
"""


def findings(x, y):
    """Of the guide. The check runs chains too, but a last digit can send those another way."""
    with warnings.catch_warnings(action="ignore", category=GuideMisfit):
        posterior = fit(regression, x, y, loss=BetaLoss(0.5), refine=False)
    return {
        "summary": posterior.summary().to_numpy().tolist(),
        "weights": posterior.observation_weights()["y"].tolist(),
        "prior_z": posterior.to_inference_data(KEY, 500)["adversary"]["prior_z"].values.tolist(),
    }


def assert_equal_one_device(devices, *ranks):
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices // len(ranks))}
    options = {"cwd": Path(__file__).parents[2], "env": environment, "stdout": subprocess.PIPE}
    processes = [subprocess.Popen([sys.executable, "-c", SCRIPT, *rank], **options) for rank in ranks]
    try:
        wanted = findings(*PHONES)
        for process in processes:
            printed = process.communicate(timeout=900)[0]
            assert process.returncode == 0
            used, found = json.loads(printed.splitlines()[-1])
            assert used == devices
            for name in wanted:
                np.testing.assert_allclose(found[name], wanted[name], rtol=5e-3, atol=1e-3)
    finally:
        for process in processes:
            process.kill()


@pytest.mark.slow
def test_several_devices():
    assert_equal_one_device(4, [])


@pytest.mark.slow
def test_two_processes():
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    assert_equal_one_device(2, [address, "0"], [address, "1"])
