"""The time and memory of each call on a posterior, against those of its fit.

Usage: python examples/benchmarks/after_fit.py [JOB [CALL...]]
"""

import subprocess
import sys
import tempfile
import warnings
from functools import partial
from pathlib import Path

import arviz  # noqa: F401  (no call is charged for an import)
import numpy as np
import numpyro
import numpyro.distributions as dist
from jobs import KEY, regression, row, seconds, simulated, table
from scale import megabytes, peak

from numpyro_gvi import GVI, BetaLoss, GVIError, GVIWarning


def grouped(x, group, y):
    spread, noise = (numpyro.sample(name, dist.HalfNormal(3)) for name in ("spread", "noise"))
    slopes = numpyro.sample("slopes", dist.Normal(0, 3).expand([x.shape[1]]).to_event(1))
    with numpyro.plate("groups", int(group.max()) + 1):
        effects = numpyro.sample("effects", dist.Normal(0, spread))
    numpyro.sample("y", dist.Normal(x @ slopes + effects[group], noise), obs=y)


def in_groups(rows, groups):
    (x, y), random = map(np.asarray, simulated(rows, 3)), np.random.default_rng(0)
    group = np.arange(rows) % groups
    return x, group, y + random.normal(size=groups)[group]


JOBS = {
    "small": (regression, partial(simulated, 200, 3)),
    "tall": (regression, partial(simulated, 500_000, 10)),
    "wide": (regression, partial(simulated, 5000, 500)),
    "groups": (grouped, partial(in_groups, 20_000, 2000)),
}
CALLS = {
    "print": lambda fit, data: str(fit),
    "sample": lambda fit, data: fit.sample(KEY),
    "predict": lambda fit, data: fit.predict(KEY, *data, num_samples=100),
    "observation_weights": lambda fit, data: fit.observation_weights(),
    "tail_probabilities": lambda fit, data: fit.tail_probabilities(*data),
    "check": lambda fit, data: fit.check(KEY),
    "refine": lambda fit, data: fit.refine(KEY, progress_bar=False),
    "adversary": lambda fit, data: str(fit.adversary(KEY)),
    "loo": lambda fit, data: fit.loo(KEY),
    "influence": lambda fit, data: fit.influence(),
    "to_inference_data": lambda fit, data: fit.to_inference_data(KEY, 100),
    "save": lambda fit, data: fit.save(Path(tempfile.mkdtemp()) / "fit.gvi"),
}


def measured(call):
    """Seconds, and the megabytes that it took at its peak."""
    Path("/proc/self/clear_refs").write_text("5")
    held = megabytes()
    return seconds(call), peak() - held


def run(job, names):
    (model, make), kept = JOBS[job], []
    data = make()
    gvi = GVI(model, loss=BetaLoss(0.3))
    fit_time, memory = measured(lambda: kept.append(gvi.fit(KEY, *data, progress_bar=False)))
    table(job, "Seconds", "Over the fit's", "Peak, MB")
    row("fit", f"{fit_time:.2f}", 1, round(memory))
    for name in names or CALLS:
        try:
            took, memory = measured(partial(CALLS[name], kept[0], data))
            row(name, f"{took:.2f}", f"{took / fit_time:.2f}", round(memory))
        except GVIError as error:
            row(name, "refused", str(error)[:60], "")


if __name__ == "__main__":
    warnings.simplefilter("ignore", GVIWarning)
    if sys.argv[1:]:
        run(sys.argv[1], sys.argv[2:])
    else:
        for job in JOBS:
            subprocess.run([sys.executable, __file__, job], check=True)
