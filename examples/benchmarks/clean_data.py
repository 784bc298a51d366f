"""Does a robust loss do harm where there are no outliers?

    python examples/benchmarks/clean_data.py results.jsonl [--each 16] [--alternate] [--families Normal]

Each model is a regression on a covariate and six groups, with one of the likelihoods below. Its number of
rows, its groups' sizes, its rows' exposures and its priors' widths are drawn at random, and its data from the
model itself. Each robust fit is compared with the log-loss's. Results are saved as they come, and a second
call goes on where the first ended.
"""

import argparse
import json
import warnings
import zlib
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
from jax.nn import sigmoid

from numpyro_gvi import GVI, BetaLoss, Censored, GammaLoss, LogLoss

MOST_ROWS, GROUPS, KEY = 160, 6, jax.random.key(0)
LOSSES = {
    "β = 0.25": BetaLoss(0.25),
    "β = 0.5": BetaLoss(0.5),
    "β = auto": BetaLoss("auto"),
    "γ = 0.25": GammaLoss(0.25),
    "γ = 0.5": GammaLoss(0.5),
    "γ = auto": GammaLoss("auto"),
}
# In sds of the log-loss fit, and as a share of its interval.
FURTHEST, NARROWEST = 1.5, 0.85


def three(eta):
    return jnp.stack([jnp.zeros_like(eta), eta, -eta / 2], -1)


def trials(size):
    return jnp.ceil(10 * size).astype(int)


# From the linear predictor, a positive latent near 1, and each row's known size. These move with the first.
LOCATED = {
    "Normal": lambda eta, s, size: dist.Normal(eta, s),
    "Normal, known errors": lambda eta, s, size: dist.Normal(eta, s * size),
    "StudentT": lambda eta, s, size: dist.StudentT(4.0, eta, s),
    "Cauchy": lambda eta, s, size: dist.Cauchy(eta, s),
    "Laplace": lambda eta, s, size: dist.Laplace(eta, s),
    "AsymmetricLaplace": lambda eta, s, size: dist.AsymmetricLaplace(eta, s, 0.7),
    "Logistic": lambda eta, s, size: dist.Logistic(eta, s),
    "Gumbel": lambda eta, s, size: dist.Gumbel(eta, s),
    "MultivariateNormal": lambda eta, s, size: dist.MultivariateNormal(
        three(eta)[:, 1:], scale_tril=s * jnp.array([[1.0, 0.0], [0.6, 0.8]])
    ),
}
LINKED = {
    "LogNormal": lambda eta, s, size: dist.LogNormal(eta, s),
    "Exponential": lambda eta, s, size: dist.Exponential(size * jnp.exp(eta)),
    "Gamma": lambda eta, s, size: dist.Gamma(1 + 3 * s, (1 + 3 * s) / jnp.exp(eta)),
    "InverseGamma": lambda eta, s, size: dist.InverseGamma(4 * s, 4 * s * jnp.exp(eta)),
    "Weibull": lambda eta, s, size: dist.Weibull(jnp.exp(eta), 1 + s),
    "HalfNormal": lambda eta, s, size: dist.HalfNormal(jnp.exp(eta)),
    "HalfCauchy": lambda eta, s, size: dist.HalfCauchy(jnp.exp(eta)),
    "Pareto": lambda eta, s, size: dist.Pareto(1.0, 4 * jnp.exp(eta / 2)),
    "Beta": lambda eta, s, size: dist.Beta(1 + 10 * s * sigmoid(eta), 1 + 10 * s * sigmoid(-eta)),
    "Dirichlet": lambda eta, s, size: dist.Dirichlet(1 + 15 * s * jax.nn.softmax(three(eta))),
    "VonMises": lambda eta, s, size: dist.VonMises(2 * jnp.arctan(eta / 2), 10 * s),
    "TruncatedNormal": lambda eta, s, size: dist.TruncatedNormal(3 + eta, s, low=0.0),
    "Censored": lambda eta, s, size: Censored(dist.Normal(eta, s), low=-1.5),
    "Poisson": lambda eta, s, size: dist.Poisson(10 * size * jnp.exp(eta)),
    "ZeroInflatedPoisson": lambda eta, s, size: dist.ZeroInflatedPoisson(
        0.1 * s / (1 + s), 20 * jnp.exp(eta)
    ),
    "NegativeBinomial2": lambda eta, s, size: dist.NegativeBinomial2(20 * size * jnp.exp(eta), 5 * s),
    "Geometric": lambda eta, s, size: dist.Geometric(logits=eta - 2),
    "Bernoulli": lambda eta, s, size: dist.Bernoulli(logits=eta),
    "Binomial": lambda eta, s, size: dist.Binomial(trials(size), logits=eta),
    "BetaBinomial": lambda eta, s, size: dist.BetaBinomial(20 * s * sigmoid(eta), 20 * s * sigmoid(-eta), 30),
    "Categorical": lambda eta, s, size: dist.Categorical(logits=three(eta)),
    "OrderedLogistic": lambda eta, s, size: dist.OrderedLogistic(eta, jnp.array([-2.0, -0.7, 0.7, 2.0])),
    "Multinomial": lambda eta, s, size: dist.Multinomial(8, logits=three(eta)),
}
FAMILIES = LOCATED | LINKED


def model(family, widths, group, x, size, counted, y):
    effects = numpyro.sample("effects", dist.Normal(0, widths[0]).expand([GROUPS]).to_event(1))
    slope, s = (
        numpyro.sample("slope", dist.Normal(0, widths[0])),
        numpyro.sample("s", dist.LogNormal(0, widths[1])),
    )
    numpyro.sample("y", FAMILIES[family](effects[group] + slope * x, s, size).mask(counted), obs=y)


def draw_model(family, index):
    """The arguments of one model. Masks vary its number of rows, so that a family compiles once."""
    random = np.random.default_rng([zlib.crc32(family.encode()), index])

    def between(low, high):
        return float(np.exp(random.uniform(np.log(low), np.log(high))))

    # Under a log or a logit, a prior sd of 10 is already flat.
    widths = np.array(
        [between(1, 1e4) if family in LOCATED else between(0.5, 10), between(0.3, 2)], np.float32
    )
    spread = min(widths[0], 30 if family in LOCATED else 0.7)
    shares = random.dirichlet(np.full(GROUPS, between(0.4, 30)))
    group = np.r_[np.arange(GROUPS), random.choice(GROUPS, MOST_ROWS - GROUPS, p=shares)].astype(np.int32)
    x = random.normal(size=MOST_ROWS).astype(np.float32)
    size = np.exp(between(0.1, 1.2) * random.normal(size=MOST_ROWS)).astype(np.float32)
    eta = (spread * random.normal(size=GROUPS))[group] + spread / 2 * random.normal() * x
    s = np.float32(np.exp(0.3 * random.normal()))
    y = _simulate(family, eta.astype(np.float32), s, size, jax.random.key(random.integers(2**31)))
    return widths, group, x, size, np.arange(MOST_ROWS) < between(50, MOST_ROWS), np.asarray(y)


@partial(jax.jit, static_argnums=0)
def _simulate(family, eta, s, size, key):
    return FAMILIES[family](eta, s, size).sample(key)


def quantiles(family, loss, arguments):
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        posterior = GVI(model, loss=loss).fit(KEY, family, *arguments, progress_bar=False)
    draws = np.column_stack(list(posterior.sample(KEY, 4000).values()))
    return np.quantile(draws, [0.05, 0.5, 0.95], 0), [note.code for note in posterior.notes]


def compare(family, index, losses=LOSSES):
    """A record for each robust loss."""
    arguments = draw_model(family, index)
    (low, median, high), plain_notes = quantiles(family, LogLoss(), arguments)
    for name, loss in losses.items():
        own, notes = quantiles(family, loss, arguments)
        yield {
            "family": family,
            "index": index,
            "loss": name,
            "shift": float(np.max(np.abs(own[1] - median) / (high - low) * 3.29)),
            "width": float(np.min((own[2] - own[0]) / (high - low))),
            "notes": notes,
            "plain notes": plain_notes,
        }


def report(records):
    table = pd.DataFrame(records)
    table["close"] = (table["shift"] <= FURTHEST) & (table["width"] >= NARROWEST)
    noted = table["notes"].map(bool)
    table = table.assign(harmless=table["close"] & ~noted, noted=noted, silent=~table["close"] & ~noted)
    columns = ["harmless", "noted", "silent"]
    for title, part in (
        ("All models", table),
        ("Those whose log-loss fit has no note", table[~table["plain notes"].map(bool)]),
    ):
        print(f"\n{title}: {part.groupby(['family', 'index']).ngroups}. In percent:")
        print((100 * part.groupby("loss")[columns].mean()).round(1))
    print((100 * table.groupby("family")[columns].mean()).round().to_string())
    print(table["notes"].explode().value_counts().to_string())


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("file", type=Path)
    parser.add_argument("--each", type=int, default=16, help="models for each family")
    parser.add_argument("--families", nargs="+", default=list(FAMILIES), choices=list(FAMILIES))
    parser.add_argument("--alternate", action="store_true", help="give each family β or γ, and not both")
    options = parser.parse_args()
    options.file.touch()
    records = [json.loads(line) for line in options.file.read_text().splitlines()]
    done = {(record["family"], record["index"]) for record in records}
    for family in options.families:
        own = "βγ"[list(FAMILIES).index(family) % 2] if options.alternate else "βγ"
        losses = {name: loss for name, loss in LOSSES.items() if name[0] in own}
        for index in (index for index in range(options.each) if (family, index) not in done):
            found = list(compare(family, index, losses))
            records += found
            with options.file.open("a") as file:
                file.writelines(json.dumps(record) + "\n" for record in found)
        # Thousands of compiled programs would exhaust the process's memory maps.
        jax.clear_caches()
    report(records)


if __name__ == "__main__":
    main()
