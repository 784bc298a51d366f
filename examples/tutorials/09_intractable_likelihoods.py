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
# # Intractable likelihoods: KSD-Bayes
#
# The kernel Stein discrepancy needs only the gradient of the log-density in the data, so an unknown
# normalising constant drops out. For an exponential family with a Gaussian prior, the posterior is Gaussian
# and needs no fitting. These are the three examples of Matsubara, Knoblauch, Briol and Oates (2022).
#
# The galaxies are a typed-in public table, and the Gaussian and protein data are simulated. To use the real
# protein data, set `GVI_DATA` to a directory with `sachs.csv`: 7,466 cells, with a header and a column for
# each of 11 proteins (Sachs et al., 2005; the GitHub repository `takuomatsubara/KSD-Bayes` has them). A
# column `condition` is ignored. That run takes about a quarter of an hour.

# %%
import os
from pathlib import Path

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
from scipy import special, stats

from numpyro_gvi import GVI, Taper, Unnormalized
from numpyro_gvi.contrib import ksd_bayes

SMALL = bool(os.environ.get("GVI_SMALL"))
DATA = os.environ.get("GVI_DATA")
key, rng = jax.random.key(0), np.random.default_rng(0)


def contaminate(rows, share, outliers, rng):
    """Replace a share of the rows, chosen at random."""
    rows, chosen = rows.copy(), rng.permutation(len(rows))[: round(share * len(rows))]
    rows[chosen] = np.broadcast_to(outliers, rows.shape)[chosen]
    return rows


# %% [markdown]
# ## A Gaussian's location
#
# Write the model as log p(x) = θ T(x) + b(x) + const. For N(θ, 1), T(x) = x and b(x) = −x²/2. The true mean
# is 1, and the outliers come from N(10, 1).
#
# The KSD is not robust by itself. It takes a weighting of the rows, here the `Taper` (1 + x²)^−1/2.

# %%
shares = [0.2] if SMALL else [0, 0.1, 0.2]
tapers = {"KSD-Bayes": None, "KSD-Bayes, weighted": Taper()}
clean, grid = rng.normal(1, 1, 100), np.linspace(0.3, 3.3, 400)

figure, axes = plt.subplots(1, 3, figsize=(10, 2.8), sharey=True, layout="constrained")
for share in shares:
    x = contaminate(clean, share, rng.normal(10, 1, 100), rng)
    found = {"Bayes": (x.sum() / 101, 101**-0.5)}
    for name, taper in tapers.items():
        exact = ksd_bayes(x, lambda x: x, dist.Normal(0, 1), log_base=lambda x: -(x**2) / 2, taper=taper)
        found[name] = exact.mean.item(), exact.covariance.item() ** 0.5
    print(
        f"{share:4.0%} outliers.", "; ".join(f"{name}: {m:.2f} ± {s:.2f}" for name, (m, s) in found.items())
    )
    for ax, (name, moments) in zip(axes, found.items(), strict=True):
        ax.plot(grid, stats.norm.pdf(grid, *moments), label=f"{share:.0%} outliers")
        ax.axvline(1, color="0.6", linestyle=":")
        ax.set(title=name, xlabel="θ")
axes[2].legend(frameon=False)
plt.show()

# %% [markdown]
# The closed form is a shortcut. `GVI` takes the same loss with any prior and any model, and here it must
# agree.


# %%
def location(x):
    theta = numpyro.sample("theta", dist.Normal(0, 1))
    numpyro.sample("x", Unnormalized(lambda x: theta * x - x**2 / 2), obs=x)


fitted = GVI(location, loss=exact.loss).fit(key, x, progress_bar=False).summary()
print(fitted)
assert np.allclose(fitted.loc["theta", ["mean", "sd"]], found["KSD-Bayes, weighted"], atol=0.01)

# %% [markdown]
# ## The density of galaxies' velocities
#
# Now the normaliser is really unknown. The log-density is that of N(0, 3²) plus 25 basis functions xⁱ
# exp(−x²/2) / √i!, whose coefficients have prior variances 100 (i + 1)^−1.1. The data are standardised, and
# the outliers come from N(5, 0.1²).

# %%
# In km/s, from Roeder (1990).
velocities = np.fromstring(
    """
    9172 9350 9483 9558 9775 10227 10406 16084 16170 18419 18552 18600 18927 19052 19070 19330 19343 19349
    19440 19473 19529 19541 19547 19663 19846 19856 19863 19914 19918 19973 19989 20166 20175 20179 20196
    20215 20221 20415 20629 20795 20821 20846 20875 20986 21137 21492 21701 21814 21921 21960 22185 22209
    22242 22249 22314 22374 22495 22746 22747 22888 22914 23206 23241 23263 23484 23538 23542 23666 23706
    23711 24129 24285 24289 24366 24717 24990 25633 26960 26995 32065 32789 34279
    """,
    sep=" ",
)
galaxies, orders = stats.zscore(velocities, ddof=1), np.arange(25)


def basis(x):
    return x**orders * jnp.exp(-(x**2) / 2) / np.sqrt(special.factorial(orders))


def reference(x):
    return -(x**2) / 18


grid = np.linspace(-9, 9, 901)
features, prior = np.asarray(jax.vmap(basis)(grid)), dist.Normal(0, 10 * (orders + 1) ** -0.55)

figure, axes = plt.subplots(
    2, len(shares), figsize=(10, 4.6), sharex=True, sharey=True, squeeze=False, layout="constrained"
)
for column, share in zip(axes.T, shares, strict=True):
    x = contaminate(galaxies, share, rng.normal(5, 0.1, 82), rng)
    for ax, (name, taper) in zip(column, tapers.items(), strict=True):
        draws = ksd_bayes(x, basis, prior, log_base=reference, taper=taper).sample(key, 1000)["theta"]
        # Only the picture needs a normaliser.
        masses = special.softmax(draws @ features.T + reference(grid), 1)
        densities = masses / (grid[1] - grid[0])
        ax.hist(x, np.arange(-4, 7, 0.25), density=True, color="0.8")
        ax.plot(grid, densities[:30].T, color="C0", alpha=0.15, linewidth=0.7)
        ax.plot(grid, densities.mean(0), color="black")
        ax.set(title=f"{name}: {share:.0%} outliers", xlim=(-4, 7), ylim=(0, 1.3))
        print(f"{ax.get_title()}: the fit puts {masses[:, grid > 4].sum(1).mean():.1%} of its mass above 4")
figure.supxlabel(
    "standardised velocity: the data, 30 posterior draws and the posterior mean", fontsize="medium"
)
plt.show()

# %% [markdown]
# Here the weighting makes little difference: neither fit builds a mode at the outliers. A score says little
# about the weights of modes that lie apart, so the draws disagree on how much mass each cluster has.
#
# ## A protein network
#
# For positive levels w of 11 proteins, the model is p(w) ∝ exp(−Σ θᵢ wᵢ − Σ θᵢⱼ wᵢ wⱼ), with 66 parameters
# and a N(0, I) prior. It is written in x = log w. An edge joins two proteins if θᵢⱼ is many posterior sds
# above 0. Do the five strongest edges survive when some cells are replaced by a row of tens?

# %%
if DATA:
    cells = pd.read_csv(Path(DATA, "sachs.csv")).drop(columns="condition", errors="ignore") ** 0.5
    cells /= cells.std()
    cells = cells[(cells <= 10).all(axis=1)]
else:
    # Five true edges. Given the other proteins each is exponential, so Gibbs sampling is simple.
    coupling, levels = np.zeros((11, 11)), np.ones((200 if SMALL else 1000, 11))
    coupling[[0, 2, 4, 6, 8], [1, 3, 5, 7, 9]] = 4
    for protein in np.tile(np.arange(11), 100):
        levels[:, protein] = rng.exponential(1 / (1 + levels @ (coupling + coupling.T)[protein]))
    cells = pd.DataFrame(levels, columns=list("ABCDEFGHIJK"))
cells /= cells.std()
first, second = np.triu_indices(11, 1)
edges = cells.columns[first] + "–" + cells.columns[second]


def statistic(x):
    w = jnp.exp(x)
    return -jnp.concatenate([w, w[first] * w[second]])


def top_edges(x, taper):
    posterior = ksd_bayes(x, statistic, dist.Normal(0, 1), log_base=jnp.sum, taper=taper)
    strength = posterior.mean / np.sqrt(np.diag(posterior.covariance))
    return list(pd.Series(strength[11:], edges).nlargest(5).index)


# %% [markdown]
# The paper weights coordinate i by exp(−xᵢ). The model is in log coordinates, yet the authors' script feeds
# it the levels themselves. The full run tries both, and also outliers of 10 on the log scale.

# %%
weightings = {"none": None, "exp(-x)": lambda x: jnp.exp(-x)}
inputs = {"log levels": (np.log(cells.to_numpy()), [np.log(10)])}
contaminations = [0.05] if SMALL else [0.01, 0.02, 0.05]
if DATA:
    inputs = {"log levels": (np.log(cells.to_numpy()), [np.log(10), 10]), "levels": (cells.to_numpy(), [10])}
    contaminations += [0.05, 0.05]

rows = []
for given, (x, outliers) in inputs.items():
    for weighting, taper in weightings.items():
        before = top_edges(x, taper)
        print(f"{len(x):,} cells as {given}, weighting {weighting}:", ", ".join(before))
        for outlier in outliers:
            for seed, share in enumerate(contaminations):
                after = top_edges(contaminate(x, share, outlier, np.random.default_rng(seed)), taper)
                rows.append((given, round(outlier, 1), weighting, share, len({*before} & {*after})))

survivors = pd.DataFrame(rows, columns=["input", "outlier's x", "weighting", "share", "edges"])
grouped = survivors.groupby(["input", "outlier's x", "weighting", "share"])["edges"]
print(
    "\nOf the five edges, those that survive:",
    grouped.agg(["mean", "sem"] if DATA else "mean").unstack(),
    sep="\n",
)

# %% [markdown]
# The weighting has a cost. On the simulated cells it finds only three of the five true edges (A–B, C–D, E–F,
# G–H and I–J) even with no outliers, while the unweighted fit finds all five and keeps them. On the real
# cells it is the weighted fit that keeps more of its edges. An edge that survives is stable, which does not
# make it true.
