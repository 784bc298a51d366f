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
# # Autoencoders
#
# An autoencoder is GVI with a latent code for each row: the decoder gives the loss, and the encoder is the
# guide. The well-known kinds differ only in the likelihood and the divergence. The Wasserstein autoencoder
# also has a dual form, a game against a learned adversary (Husain and Knoblauch, Example 7).
#
# The data are the 1,797 handwritten digits that scikit-learn ships, from Alpaydin and Kaynak (1998).

# %%
import os
from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist
import optax
import pandas as pd
from numpyro.contrib.module import flax_module
from scipy import optimize, spatial
from sklearn.datasets import load_digits

from numpyro_gvi import GVI, IPM, KL, MMD, Aggregate, Divergence, Wasserstein
from numpyro_gvi.contrib import ContinuousBernoulli

SMALL = bool(os.environ.get("GVI_SMALL"))
key, rng = jax.random.key(0), np.random.default_rng(0)
digits = load_digits()
images, n = digits.data / 16, len(digits.data)

# %% [markdown]
# ## The model and the guide
#
# Codes have two coordinates, so that they can be drawn. Each step takes 128 images.

# %%
encoder = nn.Sequential([nn.Dense(64), nn.tanh, nn.Dense(4)])
decoder = nn.Sequential([nn.Dense(64), nn.tanh, nn.Dense(64)])


def gaussian(logits):
    return dist.Normal(nn.sigmoid(logits), 0.2)


def continuous_bernoulli(logits):
    return ContinuousBernoulli(logits=logits)


def model(likelihood, images):
    decode = flax_module("decoder", decoder, input_shape=(2,))
    with numpyro.plate("rows", len(images), subsample_size=128) as rows:
        z = numpyro.sample("z", dist.Normal(0, 1).expand([2]).to_event(1))
        pixels = likelihood(decode(z))
        numpyro.deterministic("reconstruction", pixels.mean)
        numpyro.sample("x", pixels.to_event(1), obs=images[rows])


def guide(images):
    encode = flax_module("encoder", encoder, input_shape=(64,))
    with numpyro.plate("rows", len(images), subsample_size=128) as rows:
        loc, spread = jnp.split(encode(images[rows]), 2, 1)
        # Far from the prior a kernel is flat, and would not call a code back.
        numpyro.sample("z", dist.Normal(4 * nn.tanh(loc / 4), 0.03 + nn.softplus(spread)).to_event(1))


# %% [markdown]
# ## A divergence with an adversary
#
# A VAE pulls each image's code towards the prior. A Wasserstein autoencoder pulls only their *average* law,
# which is what `Aggregate` compares. Its penalty has a primal form and a dual one:
#
# | Penalty | Primal | Dual: the largest value over h |
# |---|---|---|
# | Wasserstein-1 | The cheapest matching of codes to prior draws | E_q h − E_prior h, with h 1-Lipschitz |
# | MMD² | A mean of kernels over pairs | 2 (E_q h − E_prior h) − ‖h‖², in the kernel's norm |
#
# `IPM` is the first dual, with a neural critic for h. Here is the second, with h a sum of random Fourier
# features of the same kernel.

# %%
frequencies = rng.normal(size=(2, 128))


class KernelCritic(Divergence):
    def between(self, pair):
        def features(z):
            return jnp.hstack([jnp.cos(z @ frequencies), jnp.sin(z @ frequencies)]).mean(0) / 128**0.5

        h = pair.auxiliary("h", lambda key: jnp.zeros(256))
        # The opposite gradient turns the optimiser's descent into ascent. The 4 lets h outrun the encoder.
        h = 4 * (2 * jax.lax.stop_gradient(h) - h)
        return 2 * h @ (features(pair.sample_q(128)) - features(pair.sample_prior(128))) - h @ h


# %% [markdown]
# ## Seven autoencoders
#
# The loss is a sum over images and `Aggregate` is not, so its weight has a factor of n.

# %%
weights = {"MMD²": 30.0, "W1": 10.0}
kinds = {
    "VAE": (gaussian, 1 * KL()),
    "β-VAE": (gaussian, 8 * KL()),
    "continuous Bernoulli": (continuous_bernoulli, KL()),
    "MMD², primal": (gaussian, n * weights["MMD²"] * Aggregate(MMD())),
    "MMD², dual": (gaussian, n * weights["MMD²"] * Aggregate(KernelCritic())),
    "W1, primal": (gaussian, n * weights["W1"] * Aggregate(Wasserstein(1))),
    "W1, dual": (gaussian, n * weights["W1"] * Aggregate(IPM())),
}
if SMALL:
    kinds = {name: kinds[name] for name in ("continuous Bernoulli", "MMD², dual")}

steps, drawn = 500 if SMALL else 8000, {}
for name, (likelihood, divergence) in kinds.items():
    adam = optax.adam(optax.cosine_decay_schedule(0.002, steps), b1=0.5)
    gvi = GVI(partial(model, likelihood), guide, adam, divergence=divergence, num_particles=1)
    posterior = gvi.posterior(gvi.run(key, steps, images, progress_bar=False), images)
    drawn[name] = {site: np.asarray(value[0], float) for site, value in posterior.sample(key, 1).items()}

figure, axes = plt.subplots(2, 4, figsize=(10, 5.4), sharex=True, sharey=True, layout="constrained")
prior = rng.normal(size=(n, 2))
axes[0, 0].scatter(*prior.T, color="0.5", s=2)
axes[0, 0].set(title="the prior", xlim=(-4, 4), ylim=(-4, 4))
for ax, (name, sites) in zip(axes.flat[1:], drawn.items(), strict=False):
    ax.scatter(*sites["z"].T, c=digits.target, cmap="tab10", s=2)
    ax.set(title=name)
figure.supxlabel("one draw of each image's code, coloured by its digit", fontsize="medium")
plt.show()

# %%
rows = {"data": images} | {name: sites["reconstruction"] for name, sites in drawn.items()}
tiles = [[np.pad(image.reshape(8, 8), 2) for image in row[:10]] for row in rows.values()]
figure, ax = plt.subplots(figsize=(7, 0.5 * len(rows) + 0.3), layout="constrained")
ax.imshow(np.block(tiles), cmap="gray_r")
ax.set(xticks=[], yticks=12 * np.arange(len(rows)) + 5.5, yticklabels=list(rows))
plt.show()

# %% [markdown]
# ## Do the primal and the dual agree?
#
# NumPy and SciPy score each fit on all the images, with no critic: the Gaussian decoder's cost for an image,
# both penalties, and the two objectives that those make.


# %%
def exact_scores(z, reconstruction):
    distances = spatial.distance.cdist(z, prior)
    within = np.exp(-spatial.distance.pdist(z, "sqeuclidean") / 2).mean()
    return {
        "cost": np.sum((reconstruction - images) ** 2) / (2 * 0.2**2 * n),
        "MMD²": within - np.exp(-(z**2).sum(1) / 4).mean() + 1 / 3,
        "W1": distances[optimize.linear_sum_assignment(distances)].mean(),
    }


scores = pd.DataFrame({name: exact_scores(**sites) for name, sites in drawn.items()}).T
for penalty, weight in weights.items():
    scores[f"cost + {weight:g} {penalty}"] = scores.cost + weight * scores[penalty]
print(scores.round(4).to_string())

# %% [markdown]
# The two forms of MMD² find nearly the same codes, and their objectives differ by about 2%. Those of W1
# differ by about 6%, and the picture shows why: a matching of 32 draws overstates the distance and holds the
# codes too tight, while a critic can only understate it and leaves them too loose.
#
# All four reconstruct better than the VAE, with an average law that is nearer the prior. The β-VAE comes
# nearer still, by blurring every code. The continuous Bernoulli is scored here by a cost that it did not
# minimise.
