"""Fit the Belgian phone calls with SVI and with GVI, and plot both lines.

From 1964 to 1969 the survey recorded minutes in place of calls, and in 1963 and 1970 it did so in part.
"""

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

from numpyro_gvi import GVI, BetaLoss

# Millions of international calls: the Belgian statistical survey, from Rousseeuw and Leroy (1987).
calls = pd.Series(
    [4.4, 4.7, 4.7, 5.9, 6.6, 7.3, 8.1, 8.8, 10.6, 12, 13.5, 14.9,
     16.1, 21.2, 119, 124, 142, 159, 182, 212, 43, 24, 27, 29],
    index=range(1950, 1974),
)  # fmt: skip
years = calls.index.to_numpy()


def model(year, y=None):
    intercept = numpyro.sample("intercept", dist.Normal(0, 100))
    slope = numpyro.sample("slope", dist.Normal(0, 100))
    sigma = numpyro.sample("sigma", dist.HalfNormal(50))
    with numpyro.plate("year", len(year)):
        numpyro.sample("y", dist.Normal(intercept + slope * (year - 1950), sigma), obs=y)


key = jax.random.key(0)

guide = AutoMultivariateNormal(model)
svi = SVI(model, guide, optax.adam(optax.cosine_decay_schedule(0.1, 20_000)), Trace_ELBO(8))
result = svi.run(key, 20_000, years, y=calls.to_numpy(), progress_bar=False)
standard = guide.sample_posterior(key, result.params, sample_shape=(2000,))

posterior = GVI(model, loss=BetaLoss("auto")).fit(key, years, y=calls)
robust = posterior.sample(key, 2000)

for name, draws in (("SVI", standard), ("GVI", robust)):
    print(f"{name} slope: {draws['slope'].mean():.2f} ± {draws['slope'].std():.2f} million calls a year")
discounted = posterior.rows()["weight"] < 0.1
print("Discounted years:", *years[discounted])
print(posterior, posterior.adversary(key), sep="\n\n", end="\n\n")
print(az.summary(posterior.to_inference_data(key), kind="stats"))

figure, axes = plt.subplots(figsize=(7, 4), layout="constrained")
for name, draws, colour in (("SVI", standard, "C1"), ("GVI", robust, "C0")):
    lines = draws["intercept"][:, None] + draws["slope"][:, None] * (years - 1950)
    axes.plot(years, lines.mean(0), color=colour, label=f"{name}: slope {draws['slope'].mean():.2f}")
    axes.fill_between(years, *np.quantile(lines, [0.05, 0.95], 0), color=colour, alpha=0.2, linewidth=0)
axes.plot(calls[~discounted], "o", color="black", markersize=4, label="data")
axes.plot(calls[discounted], "o", color="black", markerfacecolor="none", label="discounted by GVI")
axes.set(xlabel="year", ylabel="millions of calls", title="Belgian phone calls, with 90% bands for the lines")
axes.legend(frameon=False)
figure.savefig("quickstart.png", dpi=110)
print("Saved quickstart.png")
