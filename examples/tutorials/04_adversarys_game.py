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
# # The adversary's game
#
# Minimising `E_q[loss] + D(q, prior)` is the same as playing a game (Husain and Knoblauch, *Adversarial
# interpretation of Bayesian inference*). An adversary adds a function to the loss, and pays a price that the
# prior sets. You then choose q with no penalty at all. This tutorial solves the game on a grid, then for
# mixtures and for all distributions, and ends with the guarantee that one divergence gives.
#
# The data are simulated.

# %%
import os

import jax
import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
from scipy import optimize, special, stats

from numpyro_gvi import (
    GVI,
    KL,
    AutoMixture,
    ChiSquared,
    GibbsLoss,
    Hellinger,
    McAllester,
    Renyi,
    ReverseKL,
    TotalVariation,
    Wasserstein,
    finite_game,
)

SMALL = bool(os.environ.get("GVI_SMALL"))
key, rng = jax.random.key(0), np.random.default_rng(0)

# %% [markdown]
# ## The game on a grid
#
# The paper's first example is least squares for a slope that takes one of the values 0, 1/20, …, 1, with a
# uniform prior and the χ² divergence. `finite_game` finds both players' best moves.

# %%
x = rng.normal(size=30)
y = 0.6 * x + 0.3 * rng.normal(size=30)
atoms, prior = np.linspace(0, 1, 21), np.ones(21) / 21
loss = np.sum((y - atoms[:, None] * x) ** 2, 1)

game = finite_game(loss, prior, ChiSquared())
perturbed = loss + game.adversary - game.price
print(f"The least objective is {game.primal:.6f}, and the adversary earns {game.dual:.6f}.")
assert np.allclose(perturbed[game.q > 0], game.primal)

figure, (left, middle, right) = plt.subplots(1, 3, figsize=(10, 3), layout="constrained")
left.bar(atoms, game.q, 0.04)
left.axhline(1 / 21, color="0.5", linestyle=":")
left.set(title="The best q, and the prior", xlabel="slope")
middle.plot(atoms, game.adversary, "o-", color="C3")
middle.set(title="The adversary's perturbation", xlabel="slope")
right.plot(atoms, loss, "o-", color="0.6", label="loss")
right.plot(atoms, perturbed, "o-", color="C1", label="perturbed, less the price")
right.set(title="The perturbed loss", xlabel="slope")
right.legend(frameon=False)
plt.show()

# %% [markdown]
# The adversary fills the loss's valley until it is level wherever q has mass. Nothing is then gained by
# moving q. Outside the valley, χ² gives no mass at all.
#
# ## The price is a conjugate
#
# The price of a perturbation l is the most that `E_q[l] − D(q, prior)` can be: the Fenchel conjugate of the
# divergence. Here it is by hand for two divergences. No other perturbation earns more than the best one.


# %%
def kl_price(perturbation):
    return special.logsumexp(perturbation, b=prior)


def chi_squared_price(perturbation):
    return optimize.minimize_scalar(
        lambda b: b + prior @ np.maximum(1 + (perturbation - b) / 2, 0) ** 2 - 1
    ).fun


for divergence, price in [(KL(), kl_price), (ChiSquared(), chi_squared_price)]:
    game = finite_game(loss, prior, divergence)
    rivals = game.adversary + 0.1 * rng.normal(size=(200, 21))
    earned = max(np.min(loss + rival) - price(rival) for rival in rivals)
    print(f"{divergence}: price {game.price:.4f}, by hand {price(game.adversary):.4f}.", end=" ")
    print(f"The best move earns {game.dual:.3f}, and the best of 200 near it {earned:.3f}.")
    assert np.isclose(game.price, price(game.adversary)) and earned < game.dual

# %% [markdown]
# Each divergence has its own prices, and so its own best q. Those that charge little for a point pile the
# mass on the least loss.

# %%
divergences = [KL(), ChiSquared(), ReverseKL(), Renyi(0.5), Hellinger(), TotalVariation(), Wasserstein(1)]
games = {type(each).__name__: finite_game(loss, prior, each, atoms=atoms) for each in divergences}
columns = ["primal", "dual", "price", "largest mass"]
print(pd.DataFrame([(g.primal, g.dual, g.price, g.q.max()) for g in games.values()], games, columns).round(4))

# %% [markdown]
# ## Mixtures close the gap
#
# Against an adversary, a family of guides is worth as much as its *mixtures*. So a single guide leaves a gap,
# which mixing closes. Take a loss with two valleys, and a grid so fine that it gives the game's true value.


# %%
def two_valleys():
    theta = numpyro.sample("theta", dist.Normal(0.3, 1.5))
    numpyro.factor("loss", -((theta**2 - 2) ** 2))


grid = np.linspace(-7, 7, 1401)
loss, prior, step = (grid**2 - 2) ** 2, special.softmax(stats.norm.logpdf(grid, 0.3, 1.5)), grid[1] - grid[0]
best, sizes = finite_game(loss, prior), [2] if SMALL else [1, 2, 4]

figure, axes = plt.subplots(
    2, len(sizes), figsize=(10, 4.6), sharex=True, sharey="row", squeeze=False, layout="constrained"
)
for (top, bottom), size in zip(axes.T, sizes, strict=True):
    posterior = GVI(two_valleys, AutoMixture(two_valleys, size)).fit(key, progress_bar=False)
    report = posterior.adversary(key)
    # Under KL, the best response to q is log(q / prior).
    response = report.perturbation({"theta": grid})
    q = special.softmax(np.log(prior) + response)
    gap = q @ (loss + response) - best.primal
    print(
        f"Mixture of {size}: the gap is {gap:.3f} on the grid. Reported: {report.gap.value:.3f} ± "
        f"{report.gap.se:.3f}"
    )
    top.fill_between(grid, best.q / step, color="0.8", label="best q")
    top.plot(grid, q / step, label="fit")
    top.set(title=f"Mixture of {size}: gap {gap:.3f}", xlim=(-2.2, 2.2))
    bottom.plot(grid, loss + response, color="C1", label="perturbed loss")
    bottom.axhline(best.primal, color="0.5", linestyle=":", label="the game's value")
    bottom.set(xlabel="θ", ylim=(-3, 5))
for ax in axes[:, 0]:
    ax.legend(frameon=False, loc="upper left")
plt.show()

# %% [markdown]
# The perturbed loss dips where the fit has too little mass, and levels out as the fit improves. The report's
# gap is an estimate from draws. It can miss a mode, so a small gap is never a certificate.
#
# ## Exact posteriors
#
# `exact` samples the best of all distributions with no grid, so it also works in more dimensions. Tempered
# sequential Monte Carlo weighs the two modes, and gives the game's value.

# %%
divergences = [ChiSquared()] if SMALL else [KL(), ChiSquared()]
figure, axes = plt.subplots(1, len(divergences), figsize=(9, 3), squeeze=False, layout="constrained")
for ax, divergence in zip(axes[0], divergences, strict=True):
    optimum = GVI(two_valleys, divergence=divergence).exact(key, method="smc", progress_bar=False)
    game = finite_game(loss, prior, divergence)
    print(
        f"{divergence}: value {optimum.value:.3f} ± {optimum.value_se:.3f}, and {game.primal:.3f} on the grid"
    )
    ax.hist(optimum.sample(key, 4000)["theta"], 50, density=True, color="0.8", label="exact")
    ax.plot(grid, game.q / step, label="finite_game")
    ax.set(title=repr(divergence), xlabel="θ", xlim=(-2.6, 2.6))
ax.legend(frameon=False, loc="upper left")
plt.show()

# %% [markdown]
# ## The PAC-Bayes bound
#
# For a loss between 0 and 1, McAllester's bound says that with probability 1 − δ, for every q at once,
#
#     risk ≤ empirical risk + √((KL(q, prior) + log(2√n / δ)) / 2n).
#
# Minimising the right side is GVI with the `McAllester` divergence. We fit a classifier by a smooth stand-in
# for the error rate. As the bound holds for every q, it then certifies the error rate itself, with no test
# set.


# %%
def classifier(features, label=None):
    normal = numpyro.sample("normal", dist.Normal(0, 3).expand([3]).to_event(1))
    with numpyro.plate("rows", len(features)):
        numpyro.sample("label", dist.Bernoulli(logits=features @ normal), obs=label)


def smooth_error(distribution, label):
    return jax.nn.sigmoid((1 - 2 * label) * distribution.logits)


def error(distribution, label):
    return (distribution.logits > 0) != label


features = rng.normal(size=(21_000, 3))
label = (features @ [2.0, -1.0, 0.5] + 0.5 * rng.normal(size=21_000) > 0).astype(int)

for n in [200] if SMALL else [200, 1000]:
    gvi = GVI(classifier, loss=GibbsLoss(smooth_error), divergence=McAllester(n))
    posterior = gvi.fit(key, features[:n], label=label[:n], progress_bar=False)
    bound = posterior.bound(key, error)
    normals = np.asarray(posterior.sample(key, 300)["normal"])
    risk = np.mean((normals @ features[1000:].T > 0) != label[1000:])
    print(bound, f"McAllester's form gives {bound.mcallester:.3f}. On 20,000 new rows it is {risk:.3f}.\n")
    assert risk < bound.value

# %% [markdown]
# The bound is for a classifier drawn from q. `bound.value` uses a tighter form than McAllester's, which
# inverts the KL divergence between two coins.
