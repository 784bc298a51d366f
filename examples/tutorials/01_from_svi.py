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
# # From SVI to GVI
#
# Four stars out of 47 are enough to turn a regression line the wrong way. This tutorial changes one name in a
# NumPyro program to fix that, finds the stars that were to blame, and hands the result to ArviZ.
#
# The data are a typed-in public table: the star cluster CYG OB1, by C. Doom, from Rousseeuw and Leroy (1987).

# %%
import os
import warnings

import arviz as az
import jax
import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist
import optax
import pandas as pd
from numpyro.infer import SVI, Trace_ELBO
from numpyro.infer.autoguide import AutoMultivariateNormal

from numpyro_gvi import GVI, BetaLoss, GVIWarning

SMALL = bool(os.environ.get("GVI_SMALL"))
key = jax.random.key(0)

temperature = """
    4.37 4.56 4.26 4.56 4.3 4.46 3.84 4.57 4.26 4.37 3.49 4.43 4.48 4.01 4.29 4.42 4.23 4.42 4.23
    3.49 4.29 4.29 4.42 4.49 4.38 4.42 4.29 4.38 4.22 3.48 4.38 4.56 4.45 3.49 4.23 4.62 4.53 4.45
    4.53 4.43 4.38 4.45 4.5 4.45 4.55 4.45 4.42
"""
light = """
    5.23 5.74 4.93 5.74 5.19 5.46 4.65 5.27 5.57 5.12 5.73 5.45 5.42 4.05 4.26 4.58 3.94 4.18 4.18
    5.89 4.38 4.22 4.42 4.85 5.02 4.66 4.66 4.9 4.39 6.05 4.42 5.1 5.22 6.29 4.34 5.62 5.1 5.22 5.18
    5.57 4.62 5.06 5.34 5.34 5.54 4.98 4.5
"""
stars = pd.DataFrame({"x": temperature.split(), "y": light.split()}).astype(float)
stars.index = pd.RangeIndex(1, 48, name="star")
x, y = stars["x"].to_numpy(), stars["y"].to_numpy()


def model(x, y=None):
    level = numpyro.sample("level", dist.Normal(0, 10))
    slope = numpyro.sample("slope", dist.Normal(0, 10))
    sigma = numpyro.sample("sigma", dist.HalfNormal(5))
    with numpyro.plate("star", len(x)):
        numpyro.sample("y", dist.Normal(level + slope * (x - 4.4), sigma), obs=y)


# %% [markdown]
# ## Change one name
#
# SVI minimises the expected log-loss plus the KL divergence to the prior. The log-loss grows without bound as
# a row moves away, so the farthest rows have the most say. The β-loss levels off instead. The model, the
# guide, the optimiser and the code after `run` stay as they are.

# %%
guide = AutoMultivariateNormal(model)
optimiser = optax.adam(optax.cosine_decay_schedule(0.05, 5000))
engines = {
    "SVI": SVI(model, guide, optimiser, Trace_ELBO()),
    "GVI": GVI(model, guide, optimiser, BetaLoss(0.5)),
}

figure, ax = plt.subplots(figsize=(7, 4), layout="constrained")
grid = np.linspace(3.4, 4.7, 50)
for name, engine in engines.items():
    result = engine.run(key, 5000, x, y=y, progress_bar=False)
    draws = guide.sample_posterior(key, result.params, sample_shape=(2000,))
    lines = draws["level"][:, None] + draws["slope"][:, None] * (grid - 4.4)
    ax.plot(
        grid, lines.mean(0), label=f"{name}: slope {draws['slope'].mean():.2f} ± {draws['slope'].std():.2f}"
    )
    ax.fill_between(grid, *np.quantile(lines, [0.05, 0.95], 0), alpha=0.2)
ax.plot(x, y, "o", color="black", markersize=4)
ax.set(xlabel="log temperature", ylabel="log light", ylim=(3.5, 6.6), title="Lines with their 90% bands")
ax.legend(frameon=False, loc="upper center")
plt.show()

# %% [markdown]
# Hotter stars are brighter, yet SVI's line falls. It is pulled up by the four stars on the left, which are
# red giants and follow another law.
#
# ## Or choose nothing
#
# `fit` needs no guide, optimiser or step count, and `"auto"` chooses β. It also looks for the right start,
# which matters because a robust loss has several minima. Given pandas columns, its reports use their index.

# %%
gvi = GVI(model, loss=BetaLoss("auto"))
robust = gvi.fit(key, stars["x"], y=stars["y"], progress_bar=False)
print(robust)

# %% [markdown]
# Check `status` before you use a fit. One that has not converged warns, and says what to do.

# %%
with warnings.catch_warnings(record=True) as heard:
    warnings.simplefilter("always", GVIWarning)
    GVI(model).fit(key, stars["x"], y=stars["y"], max_steps=20, progress_bar=False)
print(*(each.message for each in heard if issubclass(each.category, GVIWarning)))

# %% [markdown]
# ## The discounted rows
#
# `rows` has a line for each star. Its weight is its pull on the fit against that of a typical row. The giants
# are stars 11, 20, 30 and 34.
#
# A low weight does not show that a row is wrong, only that this model cannot explain it: go and look.

# %%
rows = robust.rows()
print(rows[rows["weight"] < 0.1].round(2))
assert (rows.loc[[11, 20, 30, 34], "weight"] < 0.01).all()

robust.plot_weights()
plt.show()

# %% [markdown]
# ## Does the answer depend on β?
#
# β = 0 is the log-loss. A larger β gives up some precision on clean data, and ignores nearer outliers.
# `sweep` fits each setting with one compiled program.

# %%
betas = [0.0, 0.75] if SMALL else [0.0, 0.1, 0.2, 0.3, 0.4, 0.5, 0.75]
sweep = gvi.sweep(key, stars["x"], y=stars["y"], losses=[*map(BetaLoss, betas)], progress_bar=False)
print(sweep)
sweep.plot(var_names=["slope", "sigma"])
plt.show()

# %% [markdown]
# It does. Up to β = 0.3 the giants still win. At 0.4 and 0.5 both lines are plausible, so the slope's
# interval is wide, and at 0.75 only the rising one is left. Report both, and why you prefer one.
#
# ## On to ArviZ
#
# `to_inference_data` gives what ArviZ expects. The draws are independent, so R-hat and the effective sample
# size say nothing about this fit, and we ask for the statistics alone.

# %%
idata = robust.to_inference_data(key)
print(az.summary(idata, kind="stats"))
az.plot_forest(idata)
plt.gcf().set_size_inches(7, 3)
plt.show()

# %% [markdown]
# `az.loo` assumes Bayes' rule, so give `az.compare` the posterior's own `loo`. The log score would be decided
# by the giants, which the robust fit does not try to predict. A robust score asks who predicts the typical
# star better.

# %%
fits = {"log-loss": sweep[0], "β-loss": robust}
table = az.compare({name: fit.loo(key, score="robust") for name, fit in fits.items()})
print(table[["rank", "elpd_diff", "dse"]])

# %% [markdown]
# The robust fit ranks first, but by less than the difference's standard error, `dse`. With 47 stars,
# prediction alone does not decide: the case for the robust line is that the giants are another kind of star.
