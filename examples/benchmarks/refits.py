"""Do influence and loo agree with real refits, and does the bound hold on new rows?

python examples/benchmarks/refits.py
"""

import argparse
import warnings

import arviz as az
import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
from scipy import stats
from scipy.special import expit

from numpyro_gvi import GVI, BetaLoss, GammaLoss, LogLoss

KEY, ROWS = jax.random.key(0), 100
LOSSES = {
    "log": LogLoss,
    "β = 0.3": lambda weight: BetaLoss(0.3, weight),
    "γ = 0.3": lambda weight: GammaLoss(0.3, weight),
}


def regression(x, y):
    b = numpyro.sample("b", dist.Normal(0, 5).expand([2]).to_event(1))
    numpyro.sample("y", dist.Normal(x @ b, numpyro.sample("sigma", dist.HalfNormal(5))), obs=y)


def classifier(x, y):
    b = numpyro.sample("b", dist.Normal(0, 3).expand([3]).to_event(1))
    numpyro.sample("y", dist.Bernoulli(logits=x @ b), obs=y)


def fit(model, loss, *data):
    return GVI(model, loss=loss).fit(KEY, *data, progress_bar=False)


def design(rng, rows, columns):
    return np.column_stack([np.ones(rows), rng.normal(size=(rows, columns))])


def against_refits(make, x, y):
    whole = fit(regression, make(np.full(ROWS, 1.0)), x, y)
    summary, effects, elpd = whole.summary(), [], 0.0
    for row in range(ROWS):
        without = fit(regression, make(np.arange(ROWS) != row), x, y)
        effects.append((summary["mean"] - without.summary()["mean"]) / summary["sd"])
        draws = without.sample(KEY, 20_000)
        elpd += np.log(stats.norm.pdf(y[row], draws["b"] @ x[row], draws["sigma"]).mean())
    found, effects = whole.influence().standardized.to_numpy(), np.array(effects)
    far = whole.influence(np.tile([1.0, 0.0], (3, 1)), 1 + np.array([2.0, 20.0, 2000.0])).function["b[0]"]
    with warnings.catch_warnings(action="ignore"):
        data = whole.to_inference_data(KEY, 4000)
        # The export keeps az.loo from a robust fit. This undoes that, to show why.
        by_row = data["log_likelihood"]["y"]
        by_row = by_row.rename({by_row.dims[0]: "chain"})
        data["log_likelihood"] = by_row.to_dataset()
        ours, plain = whole.loo(KEY), az.loo(data)
    ours, plain = (each.elpd if hasattr(each, "elpd") else each.elpd_loo for each in (ours, plain))
    return {
        "largest effect": np.abs(effects).max(),
        "largest error": np.abs(found - effects).max(),
        "correlation": np.corrcoef(found.ravel(), effects.ravel())[0, 1],
        **dict(zip(("at +2", "at +20", "at +2000"), far, strict=True)),
        "elpd by refits": elpd,
        "loo": ours,
        "az.loo": plain,
    }


def misclassified(distribution, y):
    return (distribution.mean > 0.5) != y


def against_new_rows(rng, replicates):
    def labelled(rows):
        x = design(rng, rows, 2)
        return x, (rng.random(rows) < expit(x @ [0.3, 3.0, -2.0])).astype(int)

    (x, y), found = labelled(20_000), []
    for key in jax.random.split(KEY, replicates):
        posterior = fit(classifier, BetaLoss(0.3), *labelled(500))
        bound = posterior.bound(key, misclassified)
        risk = np.mean((np.asarray(posterior.sample(key, 100)["b"]) @ x.T > 0) != y)
        found.append({"bound": bound.value, "McAllester": bound.mcallester, "on new rows": risk})
    return pd.DataFrame(found)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--replicates", type=int, default=100, help="data sets for the bound")
    options, rng = parser.parse_args(), np.random.default_rng(0)
    x = design(rng, ROWS, 1)
    y = x @ [1.0, 2.0] + rng.normal(size=ROWS) + 5 * (np.arange(ROWS) < 5)
    print(pd.DataFrame({name: against_refits(make, x, y) for name, make in LOSSES.items()}).round(3))
    table = against_new_rows(rng, options.replicates)
    print(table.mean().round(3).to_string())
    print(f"The bound held in {(table['on new rows'] <= table['bound']).sum()} of {len(table)}.")


if __name__ == "__main__":
    main()
