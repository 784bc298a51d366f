# ---
# jupyter:
#   jupytext:
#     text_representation:
#       extension: .py
#       format_name: percent
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Deep Gaussian processes with the γ-loss
#
# A deep Gaussian process feeds one GP's outputs to another. Knoblauch (2019) claims that a γ-loss with a
# small γ improves its predictions, even on data with no known outliers. The model here is the doubly
# stochastic one of Salimbeni and Deisenroth (2017), with two layers and RBF kernels.
#
# The first part uses a simulated step. For the full protocol, set `GVI_DATA` to a directory with the folder
# `uci` that the tutorial on neural networks describes. That run takes about 20 minutes.

# %%
import os
from pathlib import Path

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist
import optax
import pandas as pd
from jax.scipy.linalg import solve_triangular
from scipy import cluster, special, stats

from numpyro_gvi import GVI, GammaLoss, LogLoss

SMALL = bool(os.environ.get("GVI_SMALL"))
DATA = os.environ.get("GVI_DATA")
key, rng, positive = jax.random.key(0), np.random.default_rng(0), dist.constraints.positive

# %% [markdown]
# ## The model and the guide
#
# A layer's latents are its whitened values at some inducing inputs, so their prior is standard Normal. Given
# them, its output at a row is Normal. The guide keeps that conditional law of the prior's, so it cancels from
# the divergence and needs no site: the model draws it with a key of its own.


# %%
def layer(name, x, inducing, outputs):
    inducing = numpyro.param(f"{name}.inducing", inducing)
    length = numpyro.param(f"{name}.length", np.full(x.shape[1], x.shape[1] ** 0.5), constraint=positive)
    height = numpyro.param(f"{name}.height", 1.0, constraint=positive)

    def kernel(a, b):
        a, b = a / length, b / length
        return jnp.exp(a @ b.T - (a**2).sum(1)[:, None] / 2 - (b**2).sum(1) / 2)

    identity = jnp.eye(len(inducing))
    root = jnp.linalg.cholesky(kernel(inducing, inducing) + 1e-4 * identity)
    features = kernel(x, inducing) @ solve_triangular(root, identity, lower=True).T
    values = numpyro.sample(name, dist.Normal(0, 1).expand([outputs, len(inducing)]).to_event(2))
    rest = jnp.sqrt(jnp.maximum(1 - (features**2).sum(1, keepdims=True), 1e-6))
    return height * (features @ values.T + rest * jax.random.normal(numpyro.prng_key(), (len(x), outputs)))


def model(inducing, x, y=None):
    rows = numpyro.plate("rows", len(x), subsample_size=None if y is None else min(len(x), 256))
    with rows as batch:
        x, y = x[batch], None if y is None else y[batch]
    hidden = x + layer("hidden", x, inducing, x.shape[1])
    mean = numpyro.deterministic("mean", layer("output", hidden, inducing, 1)[:, 0])
    with rows:
        numpyro.sample("y", dist.Normal(mean, numpyro.param("noise", 0.3, constraint=positive)), obs=y)


def guide(inducing, x, y=None):
    size = len(inducing)
    for name, outputs in {"hidden": x.shape[1], "output": 1}.items():
        loc = numpyro.param(f"{name}.loc", np.zeros((outputs, size)))
        scale = numpyro.param(f"{name}.scale", np.full((outputs, size, 1), 0.01), constraint=positive)
        mixing = jnp.tril(numpyro.param(f"{name}.mixing", np.zeros((outputs, size, size))), -1)
        root = scale * (jnp.eye(size) + mixing)
        numpyro.sample(name, dist.MultivariateNormal(loc, scale_tril=root).to_event(1))


def fit(key, x, y, loss, points, steps):
    """The posterior, and the inducing inputs' start."""
    inducing = cluster.vq.kmeans2(x, points, minit="++", rng=0)[0]
    rate = optax.linear_schedule(0.01, 0, steps // 5, transition_begin=steps - steps // 5)
    gvi = GVI(model, guide, optax.adam(rate), loss, num_particles=2)
    return gvi.posterior(gvi.run(key, steps, inducing, x, y, progress_bar=False), inducing, x, y), inducing


# %% [markdown]
# ## A step, with outliers
#
# One RBF layer cannot make a sharp step; two can. A twentieth of the readings are far too high.

# %%
x = rng.uniform(-2, 2, (200, 1))
y = rng.normal(np.sign(x[:, 0]), 0.1) + (np.arange(200) < 10) * rng.uniform(2, 4, 200)
grid = np.linspace(-2.2, 2.2, 200)[:, None]
losses = {"log-loss": LogLoss(), "γ = 0.05": GammaLoss(0.05), "γ = 0.25": GammaLoss(0.25)}
if SMALL:
    losses = {"γ = 0.25": losses["γ = 0.25"]}

figure, axes = plt.subplots(1, len(losses), figsize=(10, 3), sharey=True, squeeze=False, layout="constrained")
for ax, (name, loss) in zip(axes[0], losses.items(), strict=True):
    posterior, inducing = fit(key, x, y, loss, points=20, steps=2000 if SMALL else 10_000)
    drawn = posterior.predict(key, inducing, grid)
    ax.fill_between(grid[:, 0], *np.quantile(drawn["y"], [0.05, 0.95], 0), alpha=0.3, label="90% predictive")
    ax.plot(grid, drawn["mean"].mean(0), label="mean")
    ax.plot(x, y, ".", color="black", markersize=3)
    ax.set(title=name, xlabel="x")
    print(f"{name}: the noise is {posterior.params['noise']:.2f}, where the truth is 0.10")
axes[0, 0].legend(frameon=False, loc="upper left")
plt.show()

# %% [markdown]
# ## Held-out scores
#
# Lower is better. Each figure is a mean over splits with its standard error, and the last column compares the
# NLL with the log-loss's on the same split. Without `GVI_DATA`, the set is the step with no outliers, on
# which the γ-loss should cost next to nothing.

# %%
if DATA:
    folder, points, steps = Path(DATA, "uci"), 100, 10_000
    sets = {
        name: (pd.read_csv(folder / f"{name}.csv"), np.loadtxt(folder / f"{name}_test_rows.txt", int)[:5])
        for name in ("boston", "concrete", "energy")
    }
else:
    points, steps = 20, 10_000
    table = pd.DataFrame({"x": rng.uniform(-2, 2, 300)}).assign(y=lambda t: rng.normal(np.sign(t.x), 0.1))
    sets = {} if SMALL else {"step": (table, np.arange(300).reshape(3, -1))}
losses = {"log-loss": LogLoss(), "γ = 0.01": GammaLoss(0.01), "γ = 0.05": GammaLoss(0.05)}


def score(key, train, test, loss):
    centre, unit = train.mean(), train.std()
    train, test = (train - centre) / unit, (test - centre) / unit
    posterior, inducing = fit(key, train.drop(columns="y"), train.y, loss, points, steps)
    means = np.asarray(posterior.predict(key, inducing, test.drop(columns="y"), num_samples=100)["mean"])
    log_densities = stats.norm.logpdf(test.y.to_numpy(), means, posterior.params["noise"])
    return {
        "RMSE": unit.y * np.sqrt(np.mean((means.mean(0) - test.y) ** 2)),
        "NLL": np.log(unit.y) - special.logsumexp(log_densities, 0, b=1 / len(means)).mean(),
    }


for name, (table, splits) in sets.items():
    found = {
        (method, split): score(jax.random.key(split), table.drop(index=rows), table.loc[rows], loss)
        for split, rows in enumerate(splits)
        for method, loss in losses.items()
    }
    frame = pd.DataFrame(found).T.rename_axis(["loss", "split"])
    frame["difference"] = frame.NLL - frame.NLL["log-loss"]
    summary = frame.groupby("loss", sort=False).agg(["mean", "sem"])
    print(f"\n{name}", summary.to_string(float_format="{:.4f}".format), sep="\n", flush=True)
