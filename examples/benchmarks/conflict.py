"""How often a wrong prior is named and survived, and how often a sound one is blamed.

Each truth is drawn from the priors, and the data from the model. The data are then fitted with those priors,
and with a fault: a location's prior moved by 8 to 200 sds, or a scale's made thirty times too tight.

Usage: python examples/benchmarks/conflict.py [data sets] [study ...]
"""

import sys
import warnings
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jobs import row, table

from numpyro_gvi import GVI, BetaLoss, GVIWarning, TolerantKL

GROUP, TIME = np.repeat(np.arange(15), 8), np.linspace(0.2, 8, 60)
X = np.random.default_rng(0).normal(size=(120, 6))


def location(faults, name, sd, size=()):
    return numpyro.sample(name, dist.Normal(sd * faults[name], sd).expand(size))


def scale(faults, name, mean):
    return numpyro.sample(name, dist.Gamma(6.0, 6.0 / mean * faults[name]))


def regression(faults, y=None):
    mean = location(faults, "a", 10.0) + X @ location(faults, "b", 2.0, (6,))
    numpyro.sample("y", dist.Normal(mean, scale(faults, "sigma", 2.0)), obs=y)


def hierarchy(faults, y=None, centred=True):
    a, tau = location(faults, "a", 10.0), scale(faults, "tau", 3.0)
    if centred:
        u = numpyro.sample("u", dist.Normal(a, tau).expand([15]))
    else:
        u = a + tau * numpyro.sample("z", dist.Normal(0, 1).expand([15]))
    mean = u[GROUP] + X[:, :2] @ location(faults, "b", 2.0, (2,))
    numpyro.sample("y", dist.Normal(mean, numpyro.sample("sigma", dist.LogNormal(0.5, 0.7))), obs=y)


def counts(faults, y=None):
    a, tau = location(faults, "a", 1.0), numpyro.sample("tau", dist.HalfNormal(0.7))
    u = numpyro.sample("u", dist.Normal(a, tau).expand([15]))
    numpyro.sample("y", dist.Binomial(20, logits=u[GROUP]), obs=y)


def drifting_level(faults, y=None):
    walk = numpyro.sample("walk", dist.GaussianRandomWalk(scale(faults, "drift", 0.5), 60))
    noise = numpyro.sample("sigma", dist.LogNormal(0, 0.5))
    numpyro.sample("y", dist.Normal(location(faults, "a", 10.0) + walk, noise), obs=y)


def autoregression(faults, y=None):
    a, memory = location(faults, "a", 10.0), numpyro.sample("memory", dist.Beta(2, 3))
    sigma = numpyro.sample("sigma", dist.LogNormal(0, 1))
    if y is None:
        lags = np.abs(np.subtract.outer(np.arange(60), np.arange(60)))
        numpyro.sample("y", dist.MultivariateNormal(jnp.full(60, a), sigma**2 * memory**lags))
        return
    # A wrong prior's excuse is a memory near 1, where float32 cannot factorise that covariance.
    mean = a + memory * jnp.append(0, y[:-1] - a)
    numpyro.sample("y", dist.Normal(mean, sigma * jnp.sqrt(1 - memory**2 * (np.arange(60) > 0))), obs=y)


def growth(faults, y=None):
    a, gain = location(faults, "a", 10.0), numpyro.sample("gain", dist.Normal(20, 5))
    mean = a - gain * jnp.exp(-scale(faults, "rate", 0.8) * TIME)
    numpyro.sample("y", dist.Normal(mean, numpyro.sample("sigma", dist.LogNormal(0, 0.7))), obs=y)


SCALES = ("sigma", "tau", "drift", "rate")
non_centred = partial(hierarchy, centred=False)
# The model, the loss, and the elements whose priors are wrong in each kind of fault.
STUDIES = {
    "regression": (regression, None, [["a"], ["b[2]"], ["sigma"], ["a", "b[2]"]]),
    "regression, 5% outliers": (regression, BetaLoss(0.3), [["a"], ["b[2]"], ["sigma"], ["a", "b[2]"]]),
    "hierarchy, centred": (hierarchy, None, [["a"], ["b[1]"], ["tau"], ["a", "b[1]"]]),
    "hierarchy, non-centred": (non_centred, None, [["a"], ["b[1]"], ["tau"], ["a", "b[1]"]]),
    "hierarchy, 5% outliers": (hierarchy, BetaLoss(0.3), [["a"], ["b[1]"], ["tau"], ["a", "b[1]"]]),
    "binomial hierarchy": (counts, None, [["a"]]),
    "drifting level": (drifting_level, None, [["a"], ["drift"]]),
    "autoregression": (autoregression, None, [["a"]]),
    "growth curve": (growth, None, [["a"], ["rate"], ["a", "rate"]]),
}


def with_faults(model, wrong, random):
    faults = dict.fromkeys(SCALES, np.ones(())) | {"a": np.zeros(())}
    faults["b"] = np.zeros(6 if model is regression else 2)
    for label in wrong:
        name, _, place = label.rstrip("]").partition("[")
        size = 30.0 if name in SCALES else random.choice([-1, 1]) * 8 * 25 ** random.random()
        faults[name] = (
            np.where(np.arange(faults[name].size) == int(place), size, 0) if place else np.array(size)
        )
    return faults


def agrees(posterior, standard, shift, ratio):
    """Whether the medians are within so many of the standard's sds, and the 90% widths within this ratio."""
    key = jax.random.key(1)
    draws = [
        np.hstack([np.reshape(v, (4000, -1)) for v in own.sample(key, 4000).values()])
        for own in (posterior, standard)
    ]
    (low, median, high), (start, centre, end) = (np.quantile(own, [0.05, 0.5, 0.95], 0) for own in draws)
    widths = np.abs(np.log((high - low) / (end - start)))
    return np.max(np.abs(median - centre) / (end - start) * 3.29) < shift and widths.max() < np.log(ratio)


def trial(model, loss, kinds, seed):
    """For the sound priors: blamed, noted, harmless. For the wrong ones: named, recovered, wrecked, noted."""
    key, random, wrong = jax.random.key(seed), np.random.default_rng(seed), kinds[seed % len(kinds)]
    sound, faulty = with_faults(model, [], random), with_faults(model, wrong, random)
    y = np.array(numpyro.handlers.trace(numpyro.handlers.seed(model, key)).get_trace(sound)["y"]["value"])
    if loss is not None:
        y[random.permutation(len(y))[: len(y) // 20]] += 3 * np.ptp(y)
    plain, tolerant = (GVI(model, loss=loss, divergence=own) for own in (None, TolerantKL()))
    standard, harmed, harmless, recovered = (
        gvi.fit(key, faults, y, progress_bar=False) for gvi in (plain, tolerant) for faults in (sound, faulty)
    )
    blamed = [
        own.split()[0]
        for own in harmed.adversary(key).sentences
        if "Check that prior" in own or "conflicts with its" in own
    ]
    return (
        not standard.adversary(key).sentences[0].startswith("No prior"),
        "PriorConflict" in [note.code for note in standard.notes],
        agrees(harmless, standard, 0.25, 1.25),
        set(blamed[: len(wrong)]) == set(wrong),
        agrees(recovered, standard, 1.0, 1.5),
        is_wrecked := not agrees(harmed, standard, 3.0, np.inf),
        is_wrecked and "PriorConflict" in [note.code for note in harmed.notes],
    )


if __name__ == "__main__":
    warnings.simplefilter("ignore", GVIWarning)
    count = int(sys.argv[1]) if sys.argv[1:] else 40
    table(
        "Model", "False alarms", "False notes", "Harmless", "Named", "Recovered", "Wrecked", "Of those, noted"
    )
    for name in sys.argv[2:] or STUDIES:
        found = [trial(*STUDIES[name], seed) for seed in range(count)]
        row(name, *(f"{own}" for own in np.sum(found, 0)))
