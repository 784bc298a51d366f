"""How often the adversary's report names a prior that is wrong, and how often it blames a sound one.

The truth is drawn from the priors, but for the one coordinate that is moved.

Usage: python examples/benchmarks/conflict.py [fits]
"""

import sys
import warnings

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
from jobs import row, table

from numpyro_gvi import GVI, GVIWarning

GROUP = np.repeat(np.arange(10), 8)


def regression(prior):
    def model(x, y):
        first, rest = numpyro.sample("first", prior), numpyro.sample("rest", dist.Normal(0, 1).expand([4]))
        numpyro.sample(
            "y", dist.Normal(first + x @ rest, numpyro.sample("sigma", dist.LogNormal(0, 0.5))), obs=y
        )

    return model


def simulate_regression(random, first):
    x = random.normal(size=(50, 4))
    return x, random.normal(first + x @ random.normal(size=4), random.lognormal(0, 0.5))


def hierarchy(y):
    first, tau = numpyro.sample("first", dist.Normal(0, 1)), numpyro.sample("tau", dist.HalfNormal(1))
    effects = first + tau * numpyro.sample("z", dist.Normal(0, 1).expand([10]))
    numpyro.sample("y", dist.Normal(effects[GROUP], 1), obs=y)


def centred(y):
    first, tau = numpyro.sample("first", dist.Normal(0, 1)), numpyro.sample("tau", dist.HalfNormal(1))
    effects = numpyro.sample("effects", dist.Normal(first, tau).expand([10]))
    numpyro.sample("y", dist.Normal(effects[GROUP], 1), obs=y)


def simulate_hierarchy(random, first):
    return (random.normal(random.normal(first, abs(random.normal()), 10)[GROUP]),)


# The model, its data, a draw from the first coordinate's prior, and a wrong value: 5 sd out, or as rare.
STUDIES = {
    "flat": (regression(dist.Normal(0, 1)), simulate_regression, lambda random: random.normal(), 5),
    "hierarchical, centred": (centred, simulate_hierarchy, lambda random: random.normal(), 5),
    "hierarchical, non-centred": (hierarchy, simulate_hierarchy, lambda random: random.normal(), 5),
    "flat, Student's t(4)": (
        regression(dist.StudentT(4)),
        simulate_regression,
        lambda random: random.standard_t(4),
        57,
    ),
}


def alarms(model, data, seed):
    """Whether the report finds any conflict, and whether it finds one at ``first``."""
    key = jax.random.key(seed)
    sentences = GVI(model).fit(key, *data, max_steps=4096, progress_bar=False).adversary(key).sentences
    named = any(sentence.startswith(("first lies", "first conflicts")) for sentence in sentences)
    return not sentences[0].startswith("No prior conflicts"), named


if __name__ == "__main__":
    warnings.simplefilter("ignore", GVIWarning)
    fits = int(sys.argv[1]) if sys.argv[1:] else 200
    table("Priors", "False alarms", "Wrong prior named", "Any alarm when it is wrong")
    for name, (model, simulate, sound, wrong) in STUDIES.items():
        random = np.random.default_rng(0)
        false = [alarms(model, simulate(random, sound(random)), seed) for seed in range(fits)]
        true = [alarms(model, simulate(random, wrong * (-1) ** seed), seed) for seed in range(fits)]
        row(name, *(f"{rate:.1%}" for rate in (np.mean(false, 0)[0], *np.mean(true, 0)[::-1])))
