"""Is `fit` right, and does it say so when it is not? Prints its score on simulated models.

Usage: python examples/benchmarks/guides.py [log | beta | gamma] [FAMILY...]

The reference is NumPyro's NUTS in float64, on the non-centred form where there is one. Under a robust loss it
samples the same optimum, written out here with the fit's weights for the rows, from the fit's median. A fit
is right if each median is within 0.25 sd and each 90% interval within 25% of the reference's width, but for
the worst 5% of a large site.
"""

import sys
import time
import warnings
from collections import Counter
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from families import FAMILIES, observed
from numpyro.infer import MCMC, NUTS, init_to_median, init_to_value

from numpyro_gvi import GVI, BetaLoss, GammaLoss, LogLoss

KEY, POWER = jax.random.key(0), 0.3
LOSSES = {"log": LogLoss(), "beta": BetaLoss(POWER), "gamma": GammaLoss(POWER)}


def robustly(kind, posterior, likelihood, y):
    if isinstance(likelihood, dist.Normal):
        integral = (2 * jnp.pi * likelihood.scale**2) ** (-POWER / 2) / np.sqrt(1 + POWER)
    else:
        values = jnp.arange(200 if isinstance(likelihood, dist.Poisson) else 2)[:, None]
        integral = jnp.exp((1 + POWER) * likelihood.log_prob(values)).sum(0)
    gain = jnp.exp(POWER * likelihood.log_prob(y)) / POWER
    gain = gain - integral / (1 + POWER) if kind == "beta" else gain / integral ** (POWER / (1 + POWER))
    rules = posterior._fitted.objective.rules
    weights = (
        posterior.loss_weights["y"] * jnp.exp(-rules.offsets.get("y", 0.0)) * rules.ordinary.get("y", 1.0)
    )
    share = rules.trusted.get("y", 0.0)
    numpyro.factor("y", jnp.sum(share * likelihood.log_prob(y) + (1 - share) * weights * gain))


def quantiles(draws):
    return {k: np.quantile(np.reshape(v, (len(v), -1)), [0.05, 0.5, 0.95], 0) for k, v in draws.items()}


def reference(name, kind, posterior):
    model, data = FAMILIES[name.replace("/centred", "/non-centred")](np.random.default_rng(0))
    observe = observed if kind == "log" else partial(robustly, kind, posterior)
    medians = {k: np.median(v, 0).astype(float) for k, v in posterior.sample(KEY).items() if k != "L"}
    with jax.enable_x64():
        start = init_to_median if kind == "log" else init_to_value(values=jax.tree.map(jnp.asarray, medians))
        kernel = NUTS(model, target_accept_prob=0.95, init_strategy=start, dense_mass=name == "decay")
        mcmc = MCMC(kernel, num_warmup=600, num_samples=5000, progress_bar=False)
        mcmc.run(KEY, *data, observe=observe)
        return quantiles(mcmc.get_samples())


def verdict(posterior, wanted):
    found, shifts, widths = quantiles(posterior.sample(KEY, 4000)), [], []
    for site, (low, median, high) in wanted.items():
        if site in found:
            varies = high > low
            shift = (3.29 * abs(found[site][1] - median))[varies] / (high - low)[varies]
            width = (found[site][2] - found[site][0])[varies] / (high - low)[varies]
            rank = int(0.95 * len(shift)) if len(shift) > 20 else -1
            shifts.append(np.sort(shift)[rank])
            widths.append(width[np.argsort(abs(np.log(width)))[rank]])
    shift, width = max(shifts), max(widths, key=lambda width: abs(np.log(width)))
    is_right = bool(shift < 0.25 and 0.8 < width < 1.25)
    word = [["SILENT", "wrong, and says so"], ["right", "right, with a note"]][is_right][
        bool(posterior.notes)
    ]
    return word, f"{word} (shift {shift:.2f}, width {width:.2f})"


def main(kind="log", *names):
    warnings.simplefilter("ignore")
    counts = Counter()
    print("| Model | fit | Seconds |\n|---|---|---|")
    for name in names or FAMILIES:
        (model, data), began = FAMILIES[name](np.random.default_rng(0)), time.perf_counter()
        posterior = GVI(model, loss=LOSSES[kind]).fit(KEY, *data, progress_bar=False)
        seconds, wanted = time.perf_counter() - began, reference(name, kind, posterior)
        word, said = verdict(posterior, wanted)
        counts[word] += 1
        print(f"| {name} | {said} | {seconds:.0f} |", flush=True)
        print(*posterior.notes, file=sys.stderr, flush=True)
        jax.clear_caches()
    print(dict(counts))


if __name__ == "__main__":
    main(*sys.argv[1:])
