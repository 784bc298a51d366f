"""Peak memory and time of the KSD loss, gradient included.

    python examples/benchmarks/ksd_memory.py [rows ...]

The model is a pairwise exponential family with 66 parameters on 11 columns, the size of the protein network
of Matsubara et al. (2022). The data is simulated. Each job runs in a process of its own, so the peak is that
of the whole process: Python, JAX and compilation too. It needs Linux or macOS.
"""

import argparse
import resource
import subprocess
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

from numpyro_gvi import IMQ, KSDLoss, Taper, Unnormalized
from numpyro_gvi.contrib import ksd_bayes
from numpyro_gvi.tracing.observations import Observation

COLUMNS = 11
PARTICLES = 8
FIRST, SECOND = np.triu_indices(COLUMNS, 1)


def statistic(x):
    levels = jnp.exp(x)
    return -jnp.concatenate([levels, levels[FIRST] * levels[SECOND]])


def time_gradient(data):
    loss = KSDLoss(IMQ(3.0), taper=Taper())

    def total(theta, data):
        family = Unnormalized(lambda x: theta @ statistic(x) + x.sum(), event_shape=(COLUMNS,))
        return loss.pointwise(Observation.of("x", family, data), None).sum()

    thetas = jnp.full((PARTICLES, COLUMNS + len(FIRST)), 0.1)
    step = jax.jit(jax.vmap(jax.value_and_grad(total), (0, None))).lower(thetas, data).compile()
    start = time.perf_counter()
    jax.block_until_ready(step(thetas, data))
    return time.perf_counter() - start


def time_closed_form(data):
    start = time.perf_counter()
    ksd_bayes(data, statistic, dist.Normal(), log_base=jnp.sum, taper=Taper())
    return time.perf_counter() - start


JOBS = {"gradient": time_gradient, "closed-form": time_closed_form}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("rows", type=int, nargs="*", default=[1862, 3724, 7449])
    parser.add_argument("--job", choices=JOBS, help="run only this job, in this process")
    options = parser.parse_args()
    for rows in options.rows:
        if options.job is None:
            for job in JOBS:
                subprocess.run([sys.executable, __file__, str(rows), "--job", job], check=True)
            continue
        seconds = JOBS[options.job](np.log(np.random.default_rng(0).exponential(size=(rows, COLUMNS))))
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        print(f"{options.job:12} {rows:6} rows  {peak / 1e9:5.2f} GB  {seconds:6.1f} s", flush=True)


if __name__ == "__main__":
    main()
