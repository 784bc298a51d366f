"""Models that several test files share, so that they share compiled programs too."""

import warnings

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist

from numpyro_gvi import GVI, GVIWarning
from tests import published

KEY = jax.random.key(0)
Y = np.array([0.1, -0.2, 0.3, 0.0])


def fit(model, *args, key=KEY, guide=None, optim=None, loss=None, divergence=None, **kwargs):
    return GVI(model, guide, optim, loss, divergence).fit(key, *args, progress_bar=False, **kwargs)


def quiet_fit(*args, **kwargs):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", GVIWarning)
        return fit(*args, **kwargs)


def normal_mean(y):
    mu = numpyro.sample("mu", dist.Normal(0, 1))
    with numpyro.plate("rows", len(y)):
        numpyro.sample("y", dist.Normal(mu, 1), obs=y)


def regression(x, y=None, unit=1.0):
    b = numpyro.sample("b", dist.Normal(0, 100 * unit).expand([x.shape[1]]).to_event(1))
    sigma = numpyro.sample("sigma", dist.HalfNormal(50 * unit))
    with numpyro.plate("rows", len(x)):
        numpyro.sample("y", dist.Normal(x @ b, sigma), obs=y)


def poisson_regression(x, y=None):
    b = numpyro.sample("b", dist.Normal(0, 10).expand([x.shape[1]]).to_event(1))
    with numpyro.plate("rows", len(x)):
        numpyro.sample("y", dist.Poisson(jax.numpy.exp(x @ b)), obs=y)


SCHOOL_EFFECTS = np.array([28.0, 8, -3, 7, -1, 1, 18, 12])
SCHOOL_ERRORS = np.array([15.0, 10, 16, 11, 9, 11, 10, 18])


def eight_schools(centred=True):
    """Rubin (1981)."""
    mu = numpyro.sample("mu", dist.Normal(0, 5))
    tau = numpyro.sample("tau", dist.HalfCauchy(5))
    with numpyro.plate("schools", 8):
        if centred:
            theta = numpyro.sample("theta", dist.Normal(mu, tau))
        else:
            theta = mu + tau * numpyro.sample("theta", dist.Normal(0, 1))
        numpyro.sample("y", dist.Normal(theta, SCHOOL_ERRORS), obs=SCHOOL_EFFECTS)


def design(*columns):
    return np.column_stack([np.ones(len(columns[0])), *columns])


PHONES = design(published.PHONE_YEAR), published.PHONE_CALLS
STARS = design(published.STAR_TEMPERATURE), published.STAR_LIGHT
NEWCOMB = np.ones((len(published.NEWCOMB), 1)), published.NEWCOMB
STACKLOSS = design(published.AIR_FLOW, published.WATER_TEMPERATURE, published.ACID), published.STACK_LOSS
EPILEPSY = design(published.BASELINE, published.AGE, published.TREATED), published.SEIZURES.astype(int)
