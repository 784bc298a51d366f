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
# # ABC as a generalised posterior
#
# Approximate Bayesian computation accepts a parameter if its simulation lands near the data. That rule is an
# error model, and its negative log is a loss (Schmon, Cannon and Knoblauch, 2021). So it can be swapped for a
# smooth one, a robust one or another loss altogether. This tutorial compares them by accuracy per simulation,
# with and without outliers.
#
# The data are simulated from the g-and-k distribution, which is easy to sample and has no density in closed
# form. Its parameters are a location a, a scale b, a skew g and a tail weight k.

# %%
import os

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist
import optax
import pandas as pd
from scipy import special

from numpyro_gvi import GVI, IMQ, ABCLoss, MMDLoss, Simulator

SMALL = bool(os.environ.get("GVI_SMALL"))
ROWS, REPEATS, STEPS = 100, 2 if SMALL else 10, 30 if SMALL else 1000
key, rng = jax.random.key(0), np.random.default_rng(0)


def quantile(z, a, log_b, g, log_k):
    return a + jnp.exp(log_b) * (1 + 0.8 * jnp.tanh(g * z / 2)) * z * (1 + z**2) ** jnp.exp(log_k)


def g_and_k(rng_key, *theta):
    return quantile(jax.random.normal(rng_key), *theta)


truth = np.array([3.0, 0.0, 1.0, np.log(0.3)])
prior_mean, prior_sd = np.array([2.0, 0.5, 0.0, -1.5]), np.array([2.0, 1.0, 1.0, 0.5])


def model(y):
    theta = numpyro.sample("theta", dist.Normal(prior_mean, prior_sd).to_event(1))
    numpyro.sample("y", Simulator(g_and_k, *theta), obs=y)


clean = np.array(quantile(rng.normal(size=(REPEATS, ROWS)), *truth))
contaminated = np.where(np.arange(ROWS) < ROWS // 10, rng.normal(-15, 1, clean.shape), clean)
data = np.concatenate([clean, contaminated])

# %% [markdown]
# The accuracy of an estimate is the distance between its distribution and the true one: the mean absolute
# difference of their quantiles, which is the Wasserstein distance.

# %%
levels = special.ndtri((np.arange(200) + 0.5) / 200)


@jax.jit
def error(theta):
    return abs(quantile(levels, *jnp.moveaxis(theta, -1, 0)[..., None]) - quantile(levels, *truth)).mean(-1)


# %% [markdown]
# ## Classical ABC
#
# Draw parameters from the prior, simulate a data set for each, and compare its seven octiles with the data's.
# The indicator accepts the 20 nearest. The Normal error model weights them all, and has the same variance as
# the indicator's ball. Every simulated row counts as one simulation.

# %%
draws = rng.normal(prior_mean, prior_sd, (1000 if SMALL else 100_000, 4))
octiles = np.arange(1, 8) / 8
simulated = np.quantile(quantile(rng.normal(size=(len(draws), ROWS)), *draws.T[..., None]), octiles, 1).T
distances = np.array([np.linalg.norm(simulated - np.quantile(y, octiles), axis=1) for y in data])

budgets, estimates = np.geomspace(100, len(draws), 10).round().astype(int), {"indicator": [], "Normal": []}
for budget in budgets:
    own = distances[:, :budget]
    scaled = own / np.partition(own, 19)[:, 19:20]
    # In 7 dimensions, each coordinate of a unit ball has the variance 1/9.
    for name, weights in {"indicator": scaled <= 1, "Normal": np.exp(-9 * scaled**2 / 2)}.items():
        estimates[name].append(weights @ draws[:budget] / weights.sum(1, keepdims=True))
curves = {f"classical, {name}": (budgets * ROWS, error(np.array(each))) for name, each in estimates.items()}

# %% [markdown]
# ## The same error models as losses
#
# `ABCLoss` applies an error model to each row, so it needs no summaries, and gradients steer the simulations
# to where they matter. Its indicator has a slightly soft edge, since a sharp one has no gradient. A Student t
# error has heavy tails, and `MMDLoss` is bounded.

# %%
losses = {
    "indicator": ABCLoss(0.3 * 3**0.5, "indicator", num_simulations=128),
    "Normal": ABCLoss(0.3, num_simulations=128),
    "Student t": ABCLoss(error_model=lambda x: dist.StudentT(2, x, 0.2), num_simulations=128),
    "MMD": MMDLoss(IMQ(1.0), weight=5.0, num_simulations=4),
}

# %% [markdown]
# In practice, call `GVI(model, loss=loss).fit(key, y)`. Here we want to count every simulation, so we start
# each guide at the prior's mean and take the steps ourselves, for all the data sets at once under `vmap`.


# %%
def guide(y):
    mean = numpyro.param("mean", prior_mean)
    sd = numpyro.param("sd", np.full(4, 0.1), constraint=dist.constraints.positive)
    numpyro.sample("theta", dist.Normal(mean, sd).to_event(1))


def path_of_means(loss):
    gvi = GVI(model, guide, optax.adam(lambda step: 0.1 / (1 + step / 50)), loss, num_particles=2)

    def path(rng_key, y):
        def step(state, _):
            state, _ = gvi.update(state, y)
            return state, gvi.get_params(state)["mean"]

        return jax.lax.scan(step, gvi.init(rng_key, y), length=STEPS)[1]

    return jax.jit(jax.vmap(path, out_axes=1))(jax.random.split(key, len(data)), data)


for name, loss in losses.items():
    # The rows share ABC's simulations, while MMD simulates afresh for each.
    each_step = 2 * loss.num_simulations * (ROWS if name == "MMD" else 1)
    curves[f"GVI, {name}"] = each_step * np.arange(1, STEPS + 1), error(path_of_means(loss))

# %% [markdown]
# ## Accuracy per simulation

# %%
figure, axes = plt.subplots(1, 2, figsize=(10, 4), sharey=True, layout="constrained")
table = {}
for name, (simulations, errors) in curves.items():
    table[name] = {"simulations": f"{simulations[-1]:,}"}
    for ax, case, own in zip(
        axes, ["clean", "10% outliers"], np.split(np.asarray(errors), 2, 1), strict=True
    ):
        mean, se = own.mean(1), own.std(1, ddof=1) / np.sqrt(REPEATS)
        ax.loglog(simulations, mean, "--" if name.startswith("classical") else "-", label=name)
        ax.fill_between(simulations, mean - se, mean + se, alpha=0.2)
        ax.set(title=case, xlabel="simulations")
        table[name][case] = f"{mean[-1]:.2f} ± {se[-1]:.2f}"
axes[0].set_ylabel("distance from the true distribution")
figure.legend(*ax.get_legend_handles_labels(), loc="outside right center", frameon=False)
plt.show()
print(f"At the end, with standard errors over {REPEATS} data sets:", pd.DataFrame(table).T, sep="\n")

# %% [markdown]
# - **Smooth against sharp.** At the same variance, the Normal error model is only slightly ahead of the
#   indicator, in classical ABC and as a loss. On clean data the difference is small beside the spread over
#   data sets, so these runs show no clear saving from smoothness alone.
# - **The tails matter more.** The Student t error gets there with the fewest simulations, and the outliers
#   barely move it. MMD is as robust, but simulates for each row and so needs several times as many.
# - **Row-wise indicator and Normal errors fail under outliers.** They must explain every row, and stretch the
#   distribution to do so. Classical ABC is partly protected by its octiles.
