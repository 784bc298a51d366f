"""How time and memory grow with the rows and with the latents. Each size runs in a process of its own.

Usage: python examples/benchmarks/scale.py
"""

import gc
import json
import resource
import subprocess
import sys
import warnings
from functools import partial
from pathlib import Path

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
from jobs import KEY, network, regression, row, seconds, simulated, table
from numpyro.infer.autoguide import AutoNormal
from numpyro.optim import Adam

from numpyro_gvi import GVI, BetaLoss, GVIWarning, LogLoss, Renyi


def megabytes():
    """What the process holds now. Linux only."""
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize() / 2**20


def peak():
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 2**10


def rows(size):
    """The time of each stage, with any compilation that the fit has not done."""
    x, y = jax.block_until_ready(simulated(size, 10))
    # Let go of the simulation's own copy of the data, and forget the peak that it made.
    gc.collect()
    Path("/proc/self/clear_refs").write_text("5")
    gvi, held = GVI(regression, loss=BetaLoss(0.3)), megabytes()
    posterior = gvi.fit(KEY, x, y, 256, max_steps=2048, progress_bar=False)
    stages = partial(gvi.init, KEY, x, y, 256), partial(posterior.observation_weights, x, y, 256)
    times, kept = [*map(seconds, (*stages, partial(posterior.adversary, KEY)))], {}
    before_export = peak() - held
    times.append(seconds(lambda: kept.update(posterior.to_inference_data(KEY, 4).items())))
    result = sum(group.nbytes for group in kept.values()) / 2**20
    return [*times, before_export, result, peak() - held - result]


def robustness(latents):
    """Held-out RMSE, where the noise is 1, over five data sets with 10% gross outliers."""
    model, size, columns = (regression, 8000, 1000) if latents == 1001 else (network, 2000, 8)
    errors = []
    for seed in range(5):
        x, y = map(np.asarray, simulated(size + 500, columns, seed))
        dirty = y[:size] + 100 * (np.arange(size) % 10 == 0)
        for loss in (LogLoss(), BetaLoss(0.3)):
            fitted = GVI(model, loss=loss).fit(KEY, x[:size], dirty, max_steps=1024, progress_bar=False)
            predicted = fitted.predict(KEY, x[size:], y[size:], num_samples=200)["y"].mean(0)
            errors.append(
                float(np.std(predicted - y[size:]) ** 2 + np.mean(predicted - y[size:]) ** 2) ** 0.5
            )
    return [min(errors[::2]), max(errors[1::2])]


def latents(size):
    model, held = partial(network, hidden=size // 10), megabytes()
    GVI(model, AutoNormal(model), Adam(0.01), None, Renyi(0.5)).run(KEY, 64, *simulated(1000, 8), 32)
    return [peak() - held]


def by_group(y):
    mu, (tau, sigma) = (
        numpyro.sample("mu", dist.Normal(0, 10)),
        (numpyro.sample(name, dist.HalfNormal(5)) for name in ("tau", "sigma")),
    )
    with numpyro.plate("groups", len(y), subsample_size=256, dim=-2) as chosen:
        effect = numpyro.sample("effect", dist.Normal(mu, tau))
        with numpyro.plate("rows", y.shape[1], dim=-1):
            numpyro.sample("y", dist.Normal(effect, sigma), obs=y[chosen])


def groups(size):
    """Ten rows each. The centre is compared with the mean of the groups' means, and its standard error."""
    random, kept = np.random.default_rng(0), []
    y = random.normal(random.normal(3, 2, (size, 1)), 1, (size, 10)).astype(np.float32)
    held = megabytes()
    took = seconds(lambda: kept.append(GVI(by_group).fit(KEY, y, progress_bar=False)))
    assert kept[0].status == "converged"
    mu, means = kept[0].summary(["mu"]).iloc[0], y.mean(1, dtype=float)
    sd = means.std() / size**0.5
    return [took, peak() - held, abs(mu["mean"] - means.mean()) / sd, mu["sd"] / sd]


def robust_fit(count, each):
    """A whole first fit of so many groups, with gross errors in 5% of the rows."""

    def model(group, y):
        tau, sigma = (numpyro.sample(name, dist.HalfNormal(5)) for name in ("tau", "sigma"))
        effect = numpyro.sample(
            "effect", dist.Normal(numpyro.sample("mu", dist.Normal(0, 10)), tau).expand([count])
        )
        numpyro.sample("y", dist.Normal(effect[group], sigma), obs=y)

    random, group, held = np.random.default_rng(0), np.arange(count * each) % count, megabytes()
    y = random.normal(random.normal(3, 2, count)[group]) + 30 * (random.random(len(group)) < 0.05)
    gvi, kept = GVI(model, loss=BetaLoss("auto")), []
    took = seconds(lambda: kept.append(gvi.fit(KEY, group, y, progress_bar=False)))
    assert not kept[0].notes, kept[0].notes
    return [took, peak() - held, *kept[0].summary(["tau", "sigma"])["mean"]]


def robust_groups(size):
    return robust_fit(size, 10)


def robust_rows(size):
    return robust_fit(100, size // 100)


def repeated(count):
    (x, y), held = simulated(500, 5), []
    for shift in range(count):
        GVI(regression, loss=BetaLoss(0.3)).fit(KEY, x, np.asarray(y) + shift / count, progress_bar=False)
        held.append(megabytes())
    return [held[9], held[-1]]


def measured(job, size):
    printed = subprocess.run(
        [sys.executable, __file__, job.__name__, str(size)], capture_output=True, check=True
    )
    row(f"{size:,}", *(f"{value:.3g}" for value in json.loads(printed.stdout)))


if __name__ == "__main__":
    if sys.argv[1:]:
        warnings.simplefilter("ignore", GVIWarning)
        print(json.dumps(globals()[sys.argv[1]](int(sys.argv[2]))))
    else:
        table(
            "Rows",
            "Start, s",
            "Weights, s",
            "Adversary, s",
            "Export of 4 draws, s",
            "Peak before the export, MB",
            "The export, MB",
            "Peak beyond it, MB",
        )
        for size in (10**5, 10**6, 10**7):
            measured(rows, size)
        table("Groups", "Fit, s", "Peak, MB", "Centre's error, in sds", "Its sd, of 1")
        for size in (10**4, 10**5):
            measured(groups, size)
        for title, job, sizes in (
            ("Groups", robust_groups, (10**3, 10**4)),
            ("Rows", robust_rows, (10**4, 10**5, 10**6)),
        ):
            table(title, '"auto", s', "Peak, MB", "Spread, of 2", "Noise, of 1")
            for size in sizes:
                measured(job, size)
        table("Latents, under Rényi", "Peak, MB")
        for size in (50_000, 500_000, 5_000_000):
            measured(latents, size)
        table("Latents", "Log-loss, best of 5", "β = 0.3, worst of 5")
        for size in (501, 1001):
            measured(robustness, size)
        table("Fits", "After 10, MB", "After all, MB")
        measured(repeated, 200)
