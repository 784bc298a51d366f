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
# # One objective, many methods
#
# Choose a loss, a divergence and a family for q, and minimise `E_q[loss] + D(q, prior)`. Each method in this
# table, from Knoblauch's talk *Optimization-centric Generalizations of Bayesian Inference* (2021), is one
# such choice. `exact` finds the optimum over all distributions, and `fit` the optimum over a guide.
#
# | Method | Loss | Divergence | Family |
# |---|---|---|---|
# | Bayes | −log p | KL | all |
# | Power likelihood, cold posterior | −log p | KL / w | all |
# | Composite likelihood | −wⱼ log pⱼ | KL | all |
# | Divergence-based Bayes | β, γ, KSD, MMD | KL | all |
# | PAC-Bayes, Gibbs | any | any | all |
# | Standard VI, power VI | −log p | KL, KL / w | guide |
# | Utility VI | −log p − log utility | KL | guide |
# | Regularised Bayes | −log p + φ | KL | guide |
# | Gibbs VI | any | KL | guide |
# | Generalized VI | any | any | guide |
# | VAE, β-VAE | −log p of a decoder | KL, β KL | amortised guide |
# | Continuous-Bernoulli VAE | −log of that density | KL | amortised guide |
#
# Each is checked against an answer that NumPy and SciPy find without this library, so running the tutorial
# tests them all. The data are simulated.

# %%
import os

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
from numpyro.infer import RenyiELBO
from numpyro.infer.autoguide import AutoNormal
from scipy import optimize, special, stats

from numpyro_gvi import GVI, KL, BetaLoss, ChiSquared, GibbsLoss, LogLoss, Renyi
from numpyro_gvi.contrib import ContinuousBernoulli

SMALL = bool(os.environ.get("GVI_SMALL"))
key, rng, quiet = jax.random.key(0), np.random.default_rng(0), {"progress_bar": False}

# A line through 20 points, the last of them an outlier.
x = np.column_stack([np.ones(20), np.linspace(-1, 2, 20)])
y = x @ [0.5, 1.5] + rng.normal(size=20) + 10 * (np.arange(20) == 19)


def line(x, y):
    b = numpyro.sample("b", dist.Normal(0, 1).expand([2]).to_event(1))
    with numpyro.plate("rows", len(y)):
        numpyro.sample("y", dist.Normal(x @ b, 1), obs=y)
    return b


def check(name, posterior, mean, covariance):
    """Draws may be off by 4 Monte Carlo errors; a guide by a tenth of an sd in the mean and 5% in the sd."""
    found, sd = posterior.summary().loc[["b[0]", "b[1]"]], np.sqrt(np.diag(covariance))
    slope = found.loc["b[1]"]
    print(
        f"{name}: slope {slope['mean']:.3f} ± {slope['sd']:.3f}, and independently {mean[1]:.3f} ± "
        f"{sd[1]:.3f}"
    )
    mean_error, sd_error = (4 * found["mcse"],) * 2 if "mcse" in found else (0.1 * sd, 0.05 * sd)
    assert np.all(abs(found["mean"] - mean) < mean_error) and np.all(abs(found["sd"] - sd) < sd_error)


def conjugate(weights=1.0, extra_precision=0.0):
    covariance = np.linalg.inv(np.eye(2) + (weights * x.T) @ x + extra_precision)
    return covariance @ (weights * x.T) @ y, covariance


# %% [markdown]
# ## Over all distributions
#
# **Bayes** is the log-loss with KL. Dividing KL by w gives the **power likelihood** for w below 1, and the
# **cold posterior** above it. A weight for each term gives a **composite likelihood**. All are conjugate
# here.

# %%
for name, w in {"Bayes": 1, "Power likelihood": 0.25, "Cold posterior": 4}.items():
    check(name, GVI(line, divergence=(1 / w) * KL()).exact(key, x, y, **quiet), *conjugate(w))

weights = np.linspace(1, 0.1, 20)
check("Composite likelihood", GVI(line, loss=LogLoss(weights)).exact(key, x, y, **quiet), *conjugate(weights))

# %% [markdown]
# **Divergence-based Bayes** keeps KL and changes the loss. The optimum is the prior times exp(−loss), which
# we sum on a grid. With the noise known, the β-loss is −pᵝ / β plus a constant.

# %%
points = np.stack(np.meshgrid(*[np.linspace(-5, 5, 301)] * 2), -1).reshape(-1, 2)
prior, residuals = special.softmax(-0.5 * np.sum(points**2, 1)), y - points @ x.T


def moments(masses):
    return np.average(points, 0, masses), np.cov(points.T, aweights=masses, ddof=0)


posterior = GVI(line, loss=BetaLoss(0.5, weight=1.0)).exact(key, x, y, **quiet)
check(
    "Divergence-based Bayes",
    posterior,
    *moments(prior * np.exp(2 * np.sqrt(stats.norm.pdf(residuals)).sum(1))),
)

# %% [markdown]
# **PAC-Bayes and Gibbs posteriors** take any loss and any divergence. Under χ², the optimum is the prior
# times max(c − loss, 0) / 2, for the c that makes its mass 1.

# %%
absolute = GibbsLoss(lambda distribution, y: abs(y - distribution.loc))
posterior = GVI(line, loss=absolute, divergence=ChiSquared()).exact(key, x, y, **quiet)

losses = abs(residuals).sum(1)
c = optimize.brentq(lambda c: prior @ np.maximum(c - losses, 0) / 2 - 1, 0, 1000)
check("PAC-Bayes", posterior, *moments(prior * np.maximum(c - losses, 0)))

# %% [markdown]
# ## Over a guide
#
# **Standard VI** and **power VI** restrict q. A mean-field guide gets a Gaussian posterior's mean right, and
# takes its variances from the diagonal of the precision.

# %%
mean_field = AutoNormal(line)
for name, w in {"Standard VI": 1, "Power VI": 0.25}.items():
    posterior = GVI(line, mean_field, divergence=(1 / w) * KL()).fit(key, x, y, **quiet)
    mean, covariance = conjugate(w)
    check(name, posterior, mean, np.diag(1 / np.diag(np.linalg.inv(covariance))))

# %% [markdown]
# **Utility VI** (Kuśmierczyk, Sakaya and Klami, 2019) fits q together with a decision h, by subtracting the
# log of a utility from the loss. A `factor` does that. Here h forecasts the line at 3, and too low a forecast
# costs exponentially. The best h is then the forecast's mean plus half its variance, and q narrows in that
# direction.

# %%
ahead = np.array([1.0, 3.0])


def with_utility(x, y):
    shortfall = line(x, y) @ ahead - numpyro.param("h", 5.0)
    numpyro.factor("log_utility", 1 + shortfall - jnp.exp(shortfall))


posterior = GVI(with_utility).fit(key, x, y, **quiet)
mean, covariance = conjugate()[0], conjugate(extra_precision=np.outer(ahead, ahead))[1]
check("Utility VI", posterior, mean, covariance)
assert abs(posterior.params["h"] - (mean @ ahead + ahead @ covariance @ ahead / 2)) < 0.05

# %% [markdown]
# **Regularised Bayes** adds a penalty φ, here on the gap between the two coefficients.


# %%
def with_penalty(x, y):
    b = line(x, y)
    numpyro.factor("penalty", -5 * (b[0] - b[1]) ** 2)


posterior = GVI(with_penalty).fit(key, x, y, **quiet)
check("Regularised Bayes", posterior, *conjugate(extra_precision=10 * np.array([[1, -1], [-1, 1]])))

# %% [markdown]
# **Gibbs VI** takes any loss, and **generalized VI** any divergence as well. Under a Gaussian q each residual
# is Gaussian, so both objectives below have closed forms, which SciPy minimises.


# %%
def best_gaussian(expected_loss, divergence):
    def unpack(v):
        root = np.array([[np.exp(v[2]), 0], [v[3], np.exp(v[4])]])
        return v[:2], root @ root.T

    def objective(v):
        mean, covariance = unpack(v)
        sd = np.sqrt(np.sum(x @ covariance * x, 1))
        return expected_loss(y - x @ mean, sd).sum() + divergence(mean, covariance)

    return unpack(optimize.minimize(objective, [0.5, 1.5, -1, 0, -1]).x)


def kl(mean, covariance):
    return (np.trace(covariance) + mean @ mean - 2 - np.log(np.linalg.det(covariance))) / 2


def renyi_half(mean, covariance):
    blend = (covariance + np.eye(2)) / 2
    return mean @ np.linalg.solve(blend, mean) / 4 + np.log(
        np.linalg.det(blend) / np.linalg.det(covariance) ** 0.5
    )


posterior = GVI(line, loss=absolute).fit(key, x, y, **quiet)
check("Gibbs VI", posterior, *best_gaussian(lambda r, sd: stats.foldnorm.mean(abs(r) / sd, scale=sd), kl))

posterior = GVI(line, loss=BetaLoss(0.5, weight=1.0), divergence=Renyi(0.5)).fit(key, x, y, **quiet)
independent = best_gaussian(
    lambda r, sd: -2 * (8 * np.pi) ** 0.25 * stats.norm.pdf(r, 0, np.sqrt(2 + sd**2)), renyi_half
)
check("Generalized VI", posterior, *independent)

# %% [markdown]
# ## Over an amortised guide
#
# A **VAE** has a latent for each row, and a guide that computes it from that row. A **β-VAE** weights the KL.
# With linear maps and unit noise the answer is probabilistic PCA: the decoder is the first principal axis,
# with a squared length of that axis's variance less β.


# %%
def decode(rows):
    with numpyro.plate("rows", len(rows)):
        return numpyro.sample("z", dist.Normal(0, 1))[:, None] * numpyro.param("decoder", np.ones(3))


def encoder(rows):
    sd = numpyro.param("sd", 0.5, constraint=dist.constraints.positive)
    with numpyro.plate("rows", len(rows)):
        numpyro.sample("z", dist.Normal((rows - rows.mean(0)) @ numpyro.param("encoder", np.ones(3) / 3), sd))


def gaussian_vae(rows):
    numpyro.sample("x", dist.Normal(decode(rows), 1), obs=rows)


z = rng.normal(size=(100, 1))
rows = rng.normal(z * [3, 2, -1])
rows -= rows.mean(0)
variances, directions = np.linalg.eigh(rows.T @ rows / 100)
for name, beta in {"VAE": 1.0, "β-VAE": 4.0}.items():
    decoder = GVI(gaussian_vae, encoder, divergence=beta * KL()).fit(key, rows, **quiet).params["decoder"]
    pca = directions[:, -1] * np.sign(directions[:, -1] @ decoder) * np.sqrt(variances[-1] - beta)
    print(f"{name}: decoder {np.round(decoder, 2)}, and independently {pca.round(2)}")
    assert np.allclose(decoder, pca, atol=0.05)

# %% [markdown]
# The **continuous-Bernoulli VAE** is for values between 0 and 1. With the logit η, its density is
# η exp(ηx) / (exp(η) − 1). SciPy minimises the same objective, with the expectation by quadrature.


# %%
def continuous_bernoulli_vae(rows):
    numpyro.sample("x", ContinuousBernoulli(logits=decode(rows)), obs=rows)


def objective(v):
    mean, sd = (pixels - pixels.mean(0)) @ v[3:6], np.exp(v[6])
    nodes, masses = special.roots_hermitenorm(20)
    logits = (mean + sd * nodes[:, None])[..., None] * v[:3]
    loss = masses @ (np.log(special.exprel(logits)) - logits * pixels).sum((1, 2)) / masses.sum()
    return loss + np.sum(mean**2 + sd**2 - 1 - 2 * v[6]) / 2


logits = z * [6, 4, -3]
pixels = np.log1p(rng.random((100, 3)) * np.expm1(logits)) / logits
decoder = GVI(continuous_bernoulli_vae, encoder).fit(key, pixels, **quiet).params["decoder"]
best = optimize.minimize(objective, [1, 1, 1, 0.3, 0.3, 0.3, -1]).x[:3]
best *= np.sign(best @ decoder)
print(f"Continuous-Bernoulli VAE: decoder {np.round(decoder, 2)}, and independently {best.round(2)}")
assert np.allclose(decoder, best, rtol=0.03)

# %% [markdown]
# ## Projection against optimisation
#
# There are two ways to bring in Rényi's divergence. *Projection* keeps the Bayes posterior as its target, and
# finds the q that is nearest to it by that measure: NumPyro's `RenyiELBO`. GVI measures the distance to the
# *prior*, and leaves the loss alone, so q is still charged for every bad parameter that it covers.
#
# Take a mixture of two Normals with unknown means. Swapping the means changes nothing, so the posterior has
# two modes, and the values between them fit the data badly. The claim is that projection puts mass there.


# %%
def mixture(y):
    means = numpyro.sample("means", dist.Normal(0, 2).expand([2]).to_event(1))
    components = dist.MixtureSameFamily(dist.Categorical(np.ones(2) / 2), dist.Normal(means, 1))
    with numpyro.plate("rows", len(y)):
        numpyro.sample("y", components, obs=y)


guide = AutoNormal(mixture)
methods = {
    "standard VI": GVI(mixture, guide, divergence=1.0 * KL()),
    "projection": GVI(mixture, guide, loss=RenyiELBO(0.25, num_particles=64)),
    "GVI": GVI(mixture, guide, divergence=Renyi(0.25)),
}
separations = [1.5] if SMALL else [1.0, 1.5, 2.0, 3.0]
noise, sides = stats.zscore(rng.normal(size=(2, 50)), 1).ravel(), np.repeat([-0.5, 0.5], 50)
axis, values, between = np.linspace(-3, 3, 241), np.linspace(-5, 5, 101), {}

figure, axes = plt.subplots(
    2, len(separations), figsize=(11, 5), sharey="row", squeeze=False, layout="constrained"
)
for (top, bottom), separation in zip(axes.T, separations, strict=True):
    data = noise + separation * sides
    each, log_prior = stats.norm.pdf(data, axis[:, None]), stats.norm.logpdf(axis, 0, 2)
    joints = {"exact": special.softmax(np.log(each + each[:, None]).sum(-1) + log_prior + log_prior[:, None])}
    for name, method in methods.items():
        found = method.fit(key, data, **quiet).summary().sort_values("mean")
        log_q = stats.norm.logpdf(axis[:, None], found["mean"], found["sd"])
        joints[name] = special.softmax(log_q[:, 0] + log_q[:, 1, None])
    for (name, joint), color in zip(joints.items(), ["0.6", "C0", "C3", "C2"], strict=True):
        between[separation, name] = joint[abs(axis - axis[:, None]) < separation / 2].sum()
        marginal = (joint.sum(0) + joint.sum(1)) / 2
        style = {"color": color, "label": name, "linewidth": 4 if name == "exact" else 1.2}
        style["linestyle"] = "--" if name == "GVI" else "-"
        top.plot(axis, marginal / (axis[1] - axis[0]), **style)
        bottom.plot(values, stats.norm.pdf(values[:, None], axis) @ marginal, **style)
    top.set(title=f"The means are {separation:g} apart", xlabel="a mean, either one")
    bottom.set(xlabel="a new row")
axes[0, 0].set_ylabel("posterior")
axes[1, 0].set_ylabel("predictive")
figure.legend(*top.get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)
plt.show()

print("The mass on means that are less than half as far apart as the true ones:")
print(pd.Series(between).unstack().round(3))

# %% [markdown]
# The claim holds where the modes are close. With the means 1 apart, projection merges the two modes into one,
# and puts about three times the exact posterior's mass between them. From 1.5 apart, all three methods settle
# on one mode, and the claim does not reproduce. GVI stays with standard VI throughout, and both put too
# little mass between the modes. The predictives barely differ. The upper row averages over the two labels,
# which is why one mode shows as two bumps.
