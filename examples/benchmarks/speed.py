"""GVI against stock SVI and a hand-written loop, side by side. Prints the tables of docs/speed.md.

Usage: python examples/benchmarks/speed.py [PART...]

The parts are steps, runs, fresh, cached, sweep, calls, reports, counts, scale, after_fit and accuracy.
"""

import json
import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
from jobs import (
    JOBS,
    KEY,
    by_hand,
    in_turn,
    network,
    ratios,
    regression,
    row,
    seconds,
    simulated,
    spread,
    table,
)
from numpyro.infer import SVI, Trace_ELBO
from numpyro.infer.autoguide import AutoNormal
from numpyro.optim import Adam

from numpyro_gvi import GVI, KL, BetaLoss, Renyi

# The Belgian statistical survey, from Rousseeuw and Leroy (1987).
CALLS = np.array([
    4.4, 4.7, 4.7, 5.9, 6.6, 7.3, 8.1, 8.8, 10.6, 12, 13.5, 14.9,
    16.1, 21.2, 119, 124, 142, 159, 182, 212, 43, 24, 27, 29,
])  # fmt: skip


def gvi_steps(model, args, steps, particles, objective=(), **options):
    """A call of the public `run`, with all that it does besides the steps."""
    gvi = GVI(model, AutoNormal(model), Adam(0.01), *objective, num_particles=particles)
    return partial(
        gvi.run, KEY, steps, *args, init_state=gvi.init(KEY, *args), **{"progress_bar": False} | options
    )


def each_step(build, repeats=5):
    """Microseconds a step. A short call's time is taken from a long one's, to leave out what calls cost."""
    calls = {name: make(count) for name, (make, count) in build.items()}
    short = {(name,): make(256) for name, (make, _) in build.items()}
    times = in_turn(calls | short, repeats)
    return {k: 1e6 * (np.array(times[k]) - min(times[k,])) / (build[k][1] - 256) for k in build}


def steps():
    table("Job", "Stock, µs", "By hand, µs", "GVI, µs", "GVI / by hand", "Stock / GVI", "β and Rényi / stock")
    for name, job in JOBS.items():
        x, y = simulated(job.rows, job.columns)
        svi = SVI(job.model, AutoNormal(job.model), Adam(0.01), Trace_ELBO(job.particles))
        state, many = svi.init(KEY, x, y, job.batch), {"small": 2**17, "network": 2**13, "tall": 2**16}[name]

        @partial(jax.jit, static_argnums=0)
        def stock(count, state, x, y, svi=svi, job=job):
            return jax.lax.scan(lambda state, _: svi.update(state, x, y, job.batch), state, length=count)[1]

        ours = partial(gvi_steps, job.model, (x, y, job.batch), particles=job.particles)
        times = each_step(
            {
                "stock": (
                    lambda n, call=(state, x, y): partial(stock, n, *call),
                    768 if name == "tall" else many // 4,
                ),
                "hand": (lambda n, job=job, call=(KEY, x, y): partial(by_hand(job, n), *call), many),
                "plain": (ours, many),
                "robust": (partial(ours, objective=(BetaLoss(0.3), Renyi(0.5))), many),
            }
        )
        row(
            name,
            *(spread(times[k]) for k in ("stock", "hand", "plain")),
            *(
                ratios(times[a], times[b])
                for a, b in (("plain", "hand"), ("stock", "plain"), ("robust", "stock"))
            ),
        )


def runs():
    """A whole later call, from its start, with all that it checks."""
    table("Rows", "Batch", "Steps", "By hand, ms", "run, ms", "Of which the call, ms", "run / by hand")
    for job, count in (
        (JOBS["small"]._replace(rows=400), 19_968),
        (JOBS["tall"]._replace(rows=2 * 10**6, batch=128), 5120),
    ):
        data = simulated(job.rows, job.columns)
        gvi = GVI(job.model, AutoNormal(job.model), Adam(0.01), num_particles=1)
        calls = {n: partial(gvi.run, KEY, n, *data, job.batch, progress_bar=False) for n in (count, 1)}
        times = in_turn({"hand": partial(by_hand(job, count), KEY, *data)} | calls, 9)
        shown = (spread([1e3 * own for own in each]) for each in times.values())
        row(f"{job.rows:,}", job.batch or "all", f"{count:,}", *shown, ratios(times[count], times["hand"]))


def phones(x, y):
    b = numpyro.sample("b", dist.Normal(0, 100).expand([2]).to_event(1))
    sigma = numpyro.sample("sigma", dist.HalfNormal(50))
    with numpyro.plate("rows", len(x)):
        numpyro.sample("y", dist.Normal(b[0] + b[1] * x, sigma), obs=y)


def fit_phones(method):
    """Seconds, after the imports, for a first fit and for refits on new data.

    Each refit has its own key, as that decides whether the check needs its chains.
    """
    svi, gvi = SVI(phones, AutoNormal(phones), Adam(0.01), Trace_ELBO()), GVI(phones, loss=BetaLoss(0.25))
    call, steps = (svi.run, [5000]) if method == "SVI" else (gvi.fit, [])

    def timed(seed, **options):
        y = CALLS + np.random.default_rng(seed).normal(0, 0.1 * bool(seed), 24)
        key = jax.random.key(seed)
        return seconds(lambda: call(key, *steps, np.arange(50.0, 74.0), y, **options).params)

    first, again = timed(0), np.median([timed(seed) for seed in range(1, 10)])
    without = np.median([timed(seed, progress_bar=False) for seed in range(10, 19)])
    print(json.dumps({"First fit": first, "Refit": again, "Refit, no progress bars": without}))


def fresh():
    def run(method):
        return json.loads(subprocess.check_output([sys.executable, __file__, method]))

    runs = [(run("SVI"), run("GVI")) for _ in range(3)]
    table("Phone calls", "Stock, s", "GVI, s", "Stock / GVI")
    for job in runs[0][0]:
        stock, ours = ([pair[side][job] for pair in runs] for side in (0, 1))
        row(job, spread(stock), spread(ours), ratios(stock, ours))


def fit_once():
    data = simulated(500, 5)
    print(seconds(lambda: GVI(regression).fit(KEY, *data, progress_bar=False).params))


def cached():
    """Two processes in turn, the second of which finds the first's programs."""
    times = []
    for _ in range(3):
        with tempfile.TemporaryDirectory() as folder:
            settings = {
                "JAX_COMPILATION_CACHE_DIR": folder,
                "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
            }
            run = partial(
                subprocess.check_output, [sys.executable, __file__, "fit_once"], env=os.environ | settings
            )
            times.append([float(run()) for _ in range(2)])
    first, second = zip(*times, strict=True)
    table("First process, s", "Second process, s", "Second / first")
    row(spread(first), spread(second), ratios(second, first))


def sweep():
    (x, y), weights = simulated(500, 5), np.linspace(0.5, 2, 16)

    def stock(model):
        for weight in weights:
            tempered = numpyro.handlers.scale(model, float(weight))
            yield SVI(tempered, AutoNormal(model), Adam(0.01), Trace_ELBO()).run(
                KEY, 2000, x, y, progress_bar=False
            )

    def ours(model):
        return GVI(model).sweep(KEY, x, y, divergences=[KL() * (1 / w) for w in weights], progress_bar=False)

    times = []
    for _ in range(3):
        # A new function has no compiled program yet.
        model = partial(regression)
        times.append(
            [seconds(lambda m=model: list(stock(m))), *(seconds(partial(ours, model)) for _ in range(2))]
        )
    stock_times, *our_times = zip(*times, strict=True)
    table("16 settings", "Stock loop, s", "sweep, s", "Stock / GVI")
    for name, own in zip(("With compilation", "Again"), our_times, strict=True):
        row(name, spread(stock_times), spread(own), ratios(stock_times, own))


def calls():
    table("Job", "Ratio")
    small = partial(gvi_steps, regression, simulated(500, 5), 2**17, 1)
    times = in_turn({"bar": small(progress_bar=True), "none": small()}, 9)
    row("A run with its progress bar / without", ratios(times["bar"], times["none"]))
    wide = partial(gvi_steps, partial(network, hidden=5000), (*simulated(1000, 8), 32), particles=2)
    times = each_step({"KL": (wide, 768), "Rényi": (partial(wide, objective=(None, Renyi(0.5))), 768)})
    row("A Rényi step / a KL step, 50,000 weights", ratios(times["Rényi"], times["KL"]))
    build = {}
    for n in (10**4, 10**7):
        data, job = simulated(n, 10), JOBS["tall"]._replace(rows=n)
        build["GVI", n] = partial(gvi_steps, regression, (*data, 256), particles=1), 2**16
        build["by hand", n] = (
            (lambda count, job=job, data=data: partial(by_hand(job, count), KEY, *data)),
            2**16,
        )
    times = each_step(build)
    for name in ("GVI", "by hand"):
        row(
            f"A minibatch step at 10^7 rows / at 10^4, {name}", ratios(times[name, 10**7], times[name, 10**4])
        )


def reports():
    def means(y):
        mu = numpyro.sample("mu", dist.Normal(0, 1).expand([y.shape[1]]))
        numpyro.sample("y", dist.Normal(mu, 1), obs=y)

    table("Coordinates", "First fit, s", "First report, s", "Later fit, s", "Later report, s")
    for size in (10, 5000):
        y, kept, times = np.random.default_rng(0).normal(size=(10, size)), {}, []
        for _ in range(4):
            times.append(seconds(lambda y=y, kept=kept: kept.update(fit=GVI(means).fit(KEY, y))))
            times.append(seconds(lambda kept=kept: kept["fit"].adversary(KEY)))
        row(size, f"{times[0]:.3g}", f"{times[1]:.3g}", spread(times[2::2]), spread(times[3::2]))


def script(name):
    subprocess.run([sys.executable, Path(__file__).with_name(name)], check=True)


PARTS = {part.__name__: part for part in (steps, runs, fresh, cached, sweep, calls, reports)}
PARTS |= {name: partial(script, f"{name}.py") for name in ("counts", "scale", "after_fit", "accuracy")}

IN_A_FRESH_PROCESS = {"fit_once": fit_once} | {name: partial(fit_phones, name) for name in ("SVI", "GVI")}

if __name__ == "__main__":
    for name in sys.argv[1:] or PARTS:
        (PARTS | IN_A_FRESH_PROCESS)[name]()
