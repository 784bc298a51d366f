"""The table of guides against divergences in docs/reference/divergences.md, from the code itself.

Usage: python examples/figures/guide_table.py
"""

import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from numpyro import handlers
from numpyro.infer import autoguide

import numpyro_gvi as gvi
from numpyro_gvi.problem.binding import bind_program


def prior():
    with numpyro.plate("pair", 2):
        return numpyro.sample("loc", dist.Normal(0, 1)), numpyro.sample("scale", dist.HalfCauchy(1))


def model():
    numpyro.sample("y", dist.Normal(*prior()), obs=jnp.array([[0.5, 1.0], [-0.3, 2.0], [1.1, 0.2]]))


def hand_written():
    def positive(name):
        return numpyro.param(name, jnp.full(2, 3.0), constraint=dist.constraints.positive)

    with numpyro.plate("pair", 2):
        numpyro.sample("loc", dist.Normal(numpyro.param("centre", jnp.zeros(2)), 1 / positive("sharpness")))
        numpyro.sample("scale", dist.Gamma(positive("shape"), positive("rate")))


def listed():
    guide = autoguide.AutoGuideList(model)
    guide.append(
        autoguide.AutoMultivariateNormal(handlers.block(handlers.seed(model, 0), expose=["loc", "pair"]))
    )
    guide.append(autoguide.AutoNormal(handlers.block(handlers.seed(model, 0), expose=["scale", "pair"])))
    return guide


def automatic(name):
    return lambda: getattr(autoguide, name)(model)


AUTOMATIC = """AutoNormal AutoDiagonalNormal AutoMultivariateNormal AutoLowRankMultivariateNormal
AutoBatchedMultivariateNormal AutoBatchedLowRankMultivariateNormal AutoIAFNormal AutoBNAFNormal AutoDelta
AutoLaplaceApproximation AutoDAIS"""
GUIDES = {
    "the default": lambda: None,
    **{name: automatic(name) for name in AUTOMATIC.split()},
    "AutoGuideList": listed,
    "hand-written": lambda: hand_written,
}
DIVERGENCES = {
    "KL": gvi.KL(),
    "Rényi < 1": gvi.Renyi(0.5),
    "Rényi > 1": gvi.Renyi(2),
    "ReverseKL": gvi.ReverseKL(),
    "other f": gvi.JensenShannon(),
    "Fisher": gvi.Fisher(),
    "W2": gvi.Wasserstein(2),
    "MMD": gvi.MMD(),
    "IPM": gvi.IPM(),
    "PerSite": gvi.PerSite({"scale": gvi.Renyi(0.5)}),
}
# From the least exact route to the most: a cell shows the least exact among the sites.
WORDS = {
    "at a point": "MAP",
    "learned": "learned",
    "bound": "bound",
    "Monte Carlo": "sampled",
    "U-stat": "sampled",
    "quant": "exact",
    "quadrature": "exact",
    "closed form": "exact",
}


def cell(program, divergence):
    try:
        estimators = gvi.GeneralizedELBO(None, divergence).objective.plan(program).estimators
    except gvi.GVIError:
        return "refused"
    return next(word for mark, word in WORDS.items() if mark in estimators["loc"] + estimators["scale"])


def table():
    rows = [["Guide", *DIVERGENCES], ["---"] * (len(DIVERGENCES) + 1)]
    alike = {}
    for name, build in GUIDES.items():
        program, _ = bind_program(model, build(), None, jax.random.key(0), (), {})
        alike.setdefault(tuple(cell(program, own) for own in DIVERGENCES.values()), []).append(name)
    rows += [[", ".join(names), *cells] for cells, names in alike.items()]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


if __name__ == "__main__":
    print(table())
