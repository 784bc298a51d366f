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
# # A wrong prior
#
# The loss decides what bad data can do, and the divergence decides what a bad prior can do. Here a
# regression's prior moves away from the truth, under KL, a down-weighted KL, Rényi's divergence and
# `TolerantKL`. The claim of Knoblauch, Jewson and Damoulas is that Rényi acts like KL under a good prior and
# discounts a bad one, while a down-weighted KL only makes the posterior narrower.
#
# The data are simulated.

# %%
import os
import warnings

import jax
import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
from numpyro.infer.autoguide import AutoNormal
from scipy import stats

from numpyro_gvi import GVI, KL, Renyi, TolerantKL
from numpyro_gvi.findings import PriorConflict

SMALL = bool(os.environ.get("GVI_SMALL"))
key, rng = jax.random.key(0), np.random.default_rng(0)

truth = np.array([2.0, -1.0])
x = rng.normal(size=(25, 2))
y = x @ truth + rng.normal(size=25)
least_squares = np.linalg.lstsq(x, y)[0]


def model(x, prior_mean, y=None):
    """The normal-inverse-gamma prior with v = 4I, a = 3 and b = 5."""
    variance = numpyro.sample("variance", dist.InverseGamma(3, 5))
    b = numpyro.sample("b", dist.Normal(prior_mean, 2 * variance**0.5).to_event(1))
    with numpyro.plate("rows", len(x)):
        numpyro.sample("y", dist.Normal(x @ b, variance**0.5), obs=y)


# %% [markdown]
# ## Move the prior
#
# The prior mean of the first coefficient is off by up to 80, where its sd is about 3. A product weights a
# divergence. The prior mean is an argument of the model, so moving it compiles nothing. A fit that a
# prior has wrecked warns of that, which is silenced here.

# %%
warnings.simplefilter("ignore", PriorConflict)
divergences = {"KL": 1.0 * KL(), "0.5 KL": 0.5 * KL(), "Rényi 0.5": Renyi(0.5), "Tolerant": TolerantKL()}
engines = {name: GVI(model, AutoNormal(model), divergence=each) for name, each in divergences.items()}
errors = [0, 40] if SMALL else [0, 5, 10, 20, 40, 80]
fits = {
    (name, error): engine.fit(key, x, truth + np.array([error, 0]), y=y, progress_bar=False)
    for name, engine in engines.items()
    for error in errors
}

table = pd.DataFrame({setting: fit.summary().loc["b[0]", ["mean", "sd"]] for setting, fit in fits.items()}).T
table["noise variance"] = [fit.summary().loc["variance", "mean"] for fit in fits.values()]
print(f"Least squares gives {least_squares[0]:.2f}.")
print(table.rename_axis(["divergence", "prior's error"]).unstack(0).round(2).to_string())

# %%
shown = [error for error in errors if error in (0, 10, 40)]
figure, axes = plt.subplots(1, len(shown), figsize=(10, 3), sharey=True, layout="constrained")
grid = np.linspace(0, 5, 400)
for ax, error in zip(axes, shown, strict=True):
    for name in divergences:
        ax.plot(grid, stats.norm.pdf(grid, *table.loc[(name, error), ["mean", "sd"]]), label=name)
    ax.axvline(least_squares[0], color="0.5", linestyle=":", label="least squares")
    ax.set(title=f"The prior is off by {error}", xlabel="b[0]")
axes[-1].legend(frameon=False)
plt.show()

# %% [markdown]
# With a good prior, Rényi's curve hides KL's. As the prior moves, KL follows it, and also explains the
# conflict away as noise: the variance, which is truly 1, grows past 10 at an error of 40. Rényi's coefficient
# stays put, though its noise variance grows too, by less. `TolerantKL` lets the wrong prior go, so both
# stay put.
#
# So the claim about Rényi holds. The other holds in part: halving KL does halve the bias, but the bias still
# grows in step with the error, and the posterior is too narrow even when the prior is right.
#
# Under KL the exact posterior mean is known, which checks the fits.

# %%
for error in errors:
    exact = np.linalg.solve(x.T @ x + np.eye(2) / 4, x.T @ y + (truth + np.array([error, 0])) / 4)
    assert abs(table.loc[("KL", error), "mean"] - exact[0]) < 0.1 * table.loc[("KL", error), "sd"]

# %% [markdown]
# ## The adversary's report
#
# With real data you do not know that the prior is wrong. The adversary's report asks two things of each
# coordinate. `prior_z` says how far out in its prior the data put it: is there a conflict? `drag` says by
# how many standard errors the fit would move if the prior let go: does the conflict matter?

# %%
figure, axes = plt.subplots(3, figsize=(7, 6), layout="constrained")
for ax, (name, error) in zip(axes, [("KL", 0), ("KL", 40), ("Rényi 0.5", 40)], strict=True):
    report = fits[name, error].adversary(key)
    print(f"{name}, with the prior off by {error}", report, sep="\n", end="\n\n")
    report.plot(ax)
    ax.set_ylabel(f"{name}, off by {error}")
plt.show()

# %% [markdown]
# Both fits under the wrong prior flag `b[0]`, and rightly leave `b[1]` alone. The variance has a long bar
# and a dot inside the band. This prior ties it to the coefficients, so it absorbed the conflict, though its
# own prior is sound.
