"""A robust `fit` against stock `SVI.run` on the phone calls, each in fresh processes.

Usage: python examples/benchmarks/first_fit.py [repeats]
"""

import json
import statistics
import subprocess
import sys
import time

CALLS = [4.4, 4.7, 4.7, 5.9, 6.6, 7.3, 8.1, 8.8, 10.6, 12, 13.5, 14.9, 16.1, 21.2, 119, 124, 142, 159, 182, 212, 43, 24, 27, 29]  # fmt: skip


def measure(method):
    """Seconds for the first fit and for refits on new data, after the imports."""
    import jax
    import numpy as np
    import numpyro
    import numpyro.distributions as dist
    from numpyro.infer import SVI, Trace_ELBO
    from numpyro.infer.autoguide import AutoNormal

    from numpyro_gvi import GVI, BetaLoss

    def model(x, y):
        b = numpyro.sample("b", dist.Normal(0, 100).expand([2]).to_event(1))
        sigma = numpyro.sample("sigma", dist.HalfNormal(50))
        with numpyro.plate("rows", len(x)):
            numpyro.sample("y", dist.Normal(b[0] + b[1] * x, sigma), obs=y)

    svi, gvi = (
        SVI(model, AutoNormal(model), numpyro.optim.Adam(0.01), Trace_ELBO()),
        GVI(model, loss=BetaLoss(0.25)),
    )
    x, key = np.arange(50.0, 74.0), jax.random.key(0)

    def seconds(seed, **options):
        y, began = CALLS + np.random.default_rng(seed).normal(0, 0.1 * bool(seed), 24), time.perf_counter()
        result = svi.run(key, 5000, x, y, **options) if method == "SVI" else gvi.fit(key, x, y, **options)
        jax.block_until_ready(result.params)
        return time.perf_counter() - began

    first = seconds(0)
    with_bar = statistics.median(seconds(seed) for seed in (1, 2, 3))
    without = statistics.median(seconds(seed, progress_bar=False) for seed in (4, 5, 6))
    return {"first fit": first, "refit": with_bar, "refit, no progress bar": without}


def in_a_fresh_process(method):
    return json.loads(
        subprocess.run([sys.executable, __file__, method], capture_output=True, check=True).stdout
    )


def spread(values):
    return f"{statistics.median(values):.3g} ({min(values):.3g} to {max(values):.3g})"


if __name__ == "__main__":
    argument = sys.argv[1] if sys.argv[1:] else "3"
    if argument in ("SVI", "GVI"):
        print(json.dumps(measure(argument)))
    else:
        runs = [(in_a_fresh_process("SVI"), in_a_fresh_process("GVI")) for _ in range(int(argument))]
        print("| Job | SVI, s | GVI, s | SVI / GVI |\n|---|---|---|---|")
        for job in runs[0][0]:
            svi, gvi = ([run[side][job] for run in runs] for side in (0, 1))
            print(
                f"| {job} | {spread(svi)} | {spread(gvi)} | {spread([a / b for a, b in zip(svi, gvi, strict=True)])} |"
            )
