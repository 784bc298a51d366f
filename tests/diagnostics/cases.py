"""A location model, whose answers are known, with data of one shape so that tests share its programs."""

import numpy as np
import numpyro
import numpyro.distributions as dist
from scipy import stats

ROWS = 60
PRIOR_SD = 10.0
#: A Normal sample with no sampling error, so that asymptotic formulas apply to it.
CLEAN = stats.norm.ppf((np.arange(ROWS) + 0.5) / ROWS)
DIRTY = np.concatenate([stats.norm.ppf((np.arange(ROWS - 6) + 0.5) / (ROWS - 6)), np.linspace(6, 9, 6)])


def location(y, sd=1.0):
    mu = numpyro.sample("mu", dist.Normal(0, PRIOR_SD * sd))
    with numpyro.plate("rows", len(y)):
        numpyro.sample("y", dist.Normal(mu, sd), obs=y)


def conjugate(y, weight=1.0):
    """The mean and sd of `location`'s posterior under a weighted log-loss."""
    precision = weight * len(y) + PRIOR_SD**-2
    return weight * y.sum() / precision, precision**-0.5


def estimate(posterior, name="mu"):
    return tuple(posterior.summary().loc[name, ["mean", "sd"]])
