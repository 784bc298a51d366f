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
# # Robust online changepoints on a well log
#
# A probe in a drill hole reads one level for each layer of rock, and now and then it spikes. Bayesian online
# changepoint detection takes every spike for a new layer. With the β-loss it does not (Knoblauch, Jewson and
# Damoulas, 2018).
#
# This tutorial uses a simulated well log. To run it on the real one, set `GVI_DATA` to a directory with:
#
# - `well_log.txt`: 4,050 readings, one a line (Ó Ruanaidh and Fitzgerald, 1996), from the GitHub repository
#   `alan-turing-institute/rbocpdms`.
# - `well_log_annotations.json`: the `well_log` entry of `annotations.json` in `alan-turing-institute/TCPD`.
#   It maps each of five people to the changes that they marked on every sixth reading.

# %%
import json
import os
import time
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

from numpyro_gvi import GVIError
from numpyro_gvi.contrib.changepoints import ChangepointDetector, SegmentPrior, detect_changepoints

SMALL = bool(os.environ.get("GVI_SMALL"))
DATA = os.environ.get("GVI_DATA")
THINNING = 6
rng = np.random.default_rng(0)

if DATA:
    log = np.loadtxt(Path(DATA, "well_log.txt"))
    marks = json.loads(Path(DATA, "well_log_annotations.json").read_text())
else:
    lengths = rng.integers(120, 600, 3 if SMALL else 11)
    jumps = rng.uniform(7_000, 18_000, len(lengths)) * (-1) ** np.arange(len(lengths))
    log = rng.normal(np.repeat(110_000 + jumps.cumsum(), lengths), 2_500)
    for start in rng.integers(20, len(log), len(lengths)):
        log[start : start + rng.integers(2, 14)] -= rng.uniform(15_000, 50_000)
    marks = {"truth": np.ceil(lengths.cumsum()[:-1] / THINNING).astype(int).tolist()}
readings = log[::THINNING]

# %% [markdown]
# ## One prior, two detectors
#
# Each segment is Gaussian, with a mean and a variance of its own. Both detectors get the same prior for
# those, the same hazard of 1/100 and the same 50 run lengths. Only β differs. At 0 it gives the standard
# recursion.

# %%
prior = SegmentPrior.from_readings(readings)
standard = detect_changepoints(readings, prior, beta=0)
robust = detect_changepoints(readings, prior, beta=0.5)
print(prior, robust, sep="\n")

figure, axes = plt.subplots(2, 2, figsize=(11, 5), sharex=True, sharey="row", layout="constrained")
for column, name, result in zip(axes.T, ["Standard", "Robust"], [standard, robust], strict=True):
    result.plot(column)
    column[0].set_title(f"{name}: {len(result.changepoints)} changepoints")
axes[1, 0].set_ylim(0, 1.1 * np.diff([0, *robust.changepoints, len(readings)]).max())
plt.show()

# %% [markdown]
# The lower panels show what was believed at the time: how long ago the current segment began. At a spike the
# standard detector's run length falls to 0. Under the β-loss one reading can say only so much, so a change
# has to last for a few readings before it is believed.
#
# ## A stream
#
# `update` takes one reading, at a cost that does not grow. A missing reading is skipped. An infinite one is
# refused, and the detector goes on as if it had never come.

# %%
detector, announced = ChangepointDetector(prior), set()
for reading in readings:
    now = detector.update(reading)
    if now.start and now.start not in announced:
        announced.add(now.start)
        print(f"At reading {now.position}: a segment seems to have begun at {now.start}")
assert np.array_equal(detector.result().changepoints, robust.changepoints)

detector.update(np.nan)
try:
    detector.update(np.inf)
except GVIError as error:
    print(error)

# %% [markdown]
# Later readings can overturn an announcement. The final segmentation is the best one in hindsight.
#
# ## Scores
#
# The score is the F1 of van den Burg and Williams (2020). A changepoint is right if it lies within 5 readings
# of a mark, and it can serve only one mark. Precision is against everybody's marks together, recall is the
# mean over people, and position 0 counts as marked and found. A false discovery is one that serves no mark.


# %%
def matches(marked, found, margin=5):
    left = set(found)
    for mark in sorted(marked):
        distance, nearest = min(((abs(mark - each), each) for each in left), default=(np.inf, None))
        if distance <= margin:
            left.remove(nearest)
    return len(found) - len(left)


def score(changepoints):
    found, people = {0, *changepoints}, [{0, *own} for own in marks.values()]
    right = matches(set().union(*people), found)
    precision, recall = right / len(found), np.mean([matches(own, found) / len(own) for own in people])
    f1 = 2 * precision * recall / (precision + recall)
    return {
        "F1": f1,
        "precision": precision,
        "recall": recall,
        "found": len(found) - 1,
        "false": len(found) - right,
    }


print(
    pd.DataFrame([score(standard.changepoints), score(robust.changepoints)], ["standard", "robust"]).round(3)
)

# %% [markdown]
# The series can be thinned in six ways, which gives a standard error. It covers the choice of readings only,
# as all six see the same rock and the same marks.
#
# The authors' script gave its robust run a prior noise of √10⁷ and its baseline one of √10⁴, where the true
# noise is about 2,500. Here both detectors run under each of those priors too.

# %%
priors = {
    "from the readings": prior,
    "authors', b = 1e7": SegmentPrior(log.mean(), 1e7**0.5, mean_count=4),
    "authors', b = 1e4": SegmentPrior(log.mean(), 1e4**0.5, mean_count=4),
}
settings = [(name, beta) for name in priors for beta in (0, 0.5)]
thinned = pd.DataFrame(
    {"prior": name, "beta": beta}
    | score(detect_changepoints(log[offset::THINNING], priors[name], beta=beta).changepoints)
    for name, beta in settings
    for offset in range(THINNING)
)
print(thinned.groupby(["prior", "beta"], sort=False)[["F1", "found", "false"]].agg(["mean", "sem"]).round(3))

# %% [markdown]
# Without thinning the spikes are six times as long, and the longest look like thin layers to either detector.

# %%
whole = {
    (name, beta): score(detect_changepoints(log, priors[name], beta=beta).changepoints / THINNING)
    for name, beta in settings
}
print(pd.DataFrame(whole).T.round(3))

# %% [markdown]
# ## Speed

# %%
calls = {
    "whole series": lambda detector: detector.extend(log),
    "one by one": lambda detector: [detector.update(reading) for reading in log],
}
for name, call in calls.items():
    rates = []
    for _ in range(2 if SMALL else 5):
        began = time.process_time()
        call(ChangepointDetector(prior))
        rates.append(len(log) / (time.process_time() - began))
    print(
        f"{name}: {np.mean(rates):,.0f} ± {pd.Series(rates).sem():,.0f} readings a second of processor time"
    )

# %% [markdown]
# ## Several sensors
#
# Readings may be vectors. Each segment then has a full covariance, so a change can be one of correlation
# alone. Here two sensors move together until reading 200, and against each other after it.

# %%
first, noise = rng.normal(size=(2, 400))
pair = np.column_stack([first, np.repeat([0.9, -0.9], 200) * first + 0.44 * noise])
pair[[70, 310], 1] += 12
for beta in (0, 0.5):
    print(f"β = {beta}:", detect_changepoints(pair, beta=beta).changepoints)
