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
# # A dirty hierarchy, from a data frame to a decision
#
# Sixteen clinics tried a drug against a placebo, and recorded the fall in each patient's blood pressure. The
# drug is worth adopting if it lowers the pressure by at least 3 mmHg more than the placebo does, and we want
# to be 90% sure of that at a clinic that was not in the trial.
#
# The data are simulated, so we know the answer: the benefit is 6 mmHg, and varies between clinics with an sd
# of 1. They have two kinds of dirt. Eight readings have lost their decimal point, and Newport's pharmacy gave
# out the wrong drug, which raises the pressure.

# %%
import jax
import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd

from numpyro_gvi import GVI, BetaLoss

key, rng = jax.random.key(0), np.random.default_rng(0)
towns = np.array(
    [
        "Ayr",
        "Bath",
        "Cork",
        "Derby",
        "Ely",
        "Frome",
        "Goole",
        "Hull",
        "Ilkley",
        "Jarrow",
        "Kendal",
        "Leeds",
        "Mold",
        "Newport",
        "Oban",
        "Perth",
    ]
)
true_benefit = pd.Series(rng.normal(6, 1, len(towns)), towns)
true_benefit["Newport"] = -15

frame = pd.DataFrame({"clinic": np.repeat(towns, 40), "treated": np.tile([0.0, 1.0], 20 * len(towns))})
frame["fall"] = rng.normal(8 + frame.treated * frame.clinic.map(true_benefit), 3)
typos = np.sort(rng.choice(len(frame), 8, replace=False))
frame.loc[typos, "fall"] *= 10
frame.index = [f"P{number:03}" for number in frame.index]
print(frame.head())

# %% [markdown]
# ## The model, under Bayes' rule
#
# Each clinic has its own benefit, drawn around a common mean. The model knows nothing of the dirt.


# %%
def model(clinic, treated, fall=None, clinics=16):
    placebo = numpyro.sample("placebo", dist.Normal(0, 20))
    mean = numpyro.sample("mean", dist.Normal(0, 10))
    spread = numpyro.sample("spread", dist.HalfNormal(5))
    noise = numpyro.sample("noise", dist.HalfNormal(10))
    with numpyro.plate("clinic", clinics):
        benefit = numpyro.sample("benefit", dist.Normal(mean, spread))
    with numpyro.plate("patient", len(clinic)):
        numpyro.sample("fall", dist.Normal(placebo + benefit[clinic] * treated, noise), obs=fall)


data = pd.Categorical(frame.clinic, towns).codes, frame.treated, frame.fall
shared = ["mean", "spread", "noise"]
bayes = GVI(model).fit(key, *data, progress_bar=False)
print(bayes.summary(shared).round(2))

# %% [markdown]
# The typos have multiplied the noise, and the spread is far above 1.
#
# ## A robust loss, for the rows
#
# The β-loss discounts a row that the model finds improbable.

# %%
rows_only = GVI(model, loss=BetaLoss("auto")).fit(key, *data, progress_bar=False)
print(rows_only.summary(shared).round(2))
print(*rows_only.notes, sep="\n")

# %% [markdown]
# The noise is now right, but the spread is not. Newport's rows agree with each other, so none is improbable
# once Newport has a benefit of its own. The note names the group by its code, and the remedy.
#
# ## A level at which outliers occur
#
# `outlying_groups` lets a whole clinic be wrong. We give it the clinics' names too.

# %%
engine = GVI(model, loss=BetaLoss("auto"), outlying_groups={"clinic": towns})
robust = engine.fit(key, *data, progress_bar=False)
print(robust.summary(shared).round(2))
print(robust.group_weights()["clinic"].round(2).to_string())

weights = robust.rows()["weight"]
print("Discounted:", *weights.index[weights < 0.1])
print("Typos:     ", *frame.index[typos])

# %% [markdown]
# Newport has no weight, and the discounted rows are the typos. Both deserve a phone call: a fit can say that
# a clinic is unlike the others, but not why.
#
# ## The decision
#
# `afresh` draws a clinic that the fit has not seen.

# %%
fits = {"Bayes": bayes, "β-loss": rows_only, "β-loss and outlying groups": robust}
ax = plt.subplots(figsize=(7, 3.2), layout="constrained")[1]
for name, posterior in fits.items():
    new = posterior.afresh("clinic").predict(key, np.zeros(1, int), np.ones(1), clinics=1, num_samples=4000)
    benefit = np.asarray(new["benefit"])[:, 0]
    chance = np.mean(benefit > 3)
    print(f"{name}: a benefit above 3 has the chance {chance:.2f}. {'Adopt' if chance > 0.9 else 'Wait'}.")
    ax.hist(benefit, np.linspace(-12, 20, 65), density=True, histtype="step", label=name)
ax.axvline(3, color="0.6", linestyle="--")
ax.set(xlabel="benefit at a new clinic (mmHg)", ylabel="density")
ax.legend(frameon=False, fontsize="small")
plt.show()

# %% [markdown]
# One clinic's mistake would have held the drug back. Only the last fit gives the answer that the simulation's
# truth does.
#
# ## Screening new readings
#
# `rows` judges new readings too. A tail probability is the chance that a sound reading would be as
# surprising. Querying those below 0.001 troubles a clinic about one sound reading in a thousand.

# %%
arrivals = pd.DataFrame({"treated": [1.0, 0.0, 1.0], "fall": [12.5, 91.0, 1.0]})
bath = np.full(3, list(towns).index("Bath"))
print(robust.rows(bath, arrivals.treated, arrivals.fall).round(3))
