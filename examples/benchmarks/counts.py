"""A first fit of a count regression, under the β-loss and under the log-loss. Each has a process of its own.

Usage: python examples/benchmarks/counts.py [LIKELIHOOD...]
"""

import json
import subprocess
import sys
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jobs import KEY, row, seconds, standard, table

from numpyro_gvi import GVI, BetaLoss, LogLoss

LOSSES = {"log": LogLoss(), "beta": BetaLoss(0.3)}


def dispersion():
    return numpyro.sample("dispersion", dist.LogNormal(1, 1))


def gate():
    return numpyro.sample("gate", dist.Beta(1, 1))


def beta_binomial(predictor, trials):
    size = dispersion()
    return dist.BetaBinomial(size * jax.nn.sigmoid(predictor), size * jax.nn.sigmoid(-predictor), trials)


# Each takes the linear predictor, and a number of trials for each row.
LIKELIHOODS = {
    "Poisson": lambda predictor, _: dist.Poisson(jnp.exp(2 + predictor)),
    "NegativeBinomial2": lambda predictor, _: dist.NegativeBinomial2(jnp.exp(2 + predictor), dispersion()),
    "Binomial": lambda predictor, trials: dist.Binomial(trials, logits=predictor),
    "BetaBinomial": beta_binomial,
    "ZeroInflatedPoisson": lambda predictor, _: dist.ZeroInflatedPoisson(gate(), jnp.exp(2 + predictor)),
    "ZeroInflatedNegativeBinomial2": lambda predictor, _: dist.ZeroInflatedNegativeBinomial2(
        jnp.exp(2 + predictor), dispersion(), gate=gate()
    ),
    "Multinomial": lambda predictor, trials: dist.Multinomial(
        trials, logits=predictor[:, None] * np.arange(4) / 2, total_count_max=100
    ),
}


def model(name, x, trials, y=None):
    likelihood = LIKELIHOODS[name](x @ standard("w", x.shape[1]), trials)
    with numpyro.plate("rows", len(x)):
        return numpyro.sample("y", likelihood, obs=y)


def timed(name, rows, loss):
    random, kept = np.random.default_rng(0), []
    args = random.normal(size=(rows, 4)), random.integers(5, 100, rows)
    truth = {"w": np.array([0.5, -0.3, 0.2, 0.0]), "dispersion": 3.0, "gate": 0.3}
    simulate = numpyro.handlers.seed(numpyro.handlers.substitute(partial(model, name), truth), 1)
    y, gvi = np.asarray(jax.jit(simulate)(*args)), GVI(partial(model, name), loss=LOSSES[loss])
    fitting = seconds(lambda: kept.append(gvi.fit(KEY, *args, y, progress_bar=False)))
    import arviz  # noqa: F401  Its import is no part of the export's time.

    return fitting, seconds(lambda: kept.append(kept[0].to_inference_data(KEY)))


def measured(*job):
    return json.loads(subprocess.check_output([sys.executable, __file__, "--one", *map(str, job)]))


if __name__ == "__main__":
    if sys.argv[1:2] == ["--one"]:
        print(json.dumps(timed(sys.argv[2], int(sys.argv[3]), sys.argv[4])))
    else:
        table("Likelihood", "Rows", "Fit: log, s", "β, s", "Ratio", "Export: log, s", "β, s", "Ratio")
        for name in sys.argv[1:] or LIKELIHOODS:
            for rows in (146, 4000):
                pairs = zip(*(measured(name, rows, loss) for loss in LOSSES), strict=True)
                row(
                    name,
                    f"{rows:,}",
                    *(f"{own:.1f}" for log, beta in pairs for own in (log, beta, beta / log)),
                )
