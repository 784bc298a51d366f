"""A one-way layout in raw units, whose posterior under any priors is a sum over a grid."""

import numpy as np
import numpyro
import numpyro.distributions as dist
from scipy import special, stats

GROUPS, EACH = 20, 5
GROUP = np.repeat(np.arange(GROUPS), EACH)


def weights(seed=0):
    random = np.random.default_rng(seed)
    return random.normal(random.normal(240, 14, GROUPS)[GROUP], 6)


def one_way(y, mu_sd, tau_scale, centred=True):
    mu, tau = numpyro.sample("mu", dist.Normal(0, mu_sd)), numpyro.sample("tau", dist.HalfNormal(tau_scale))
    if centred:
        effects = numpyro.sample("effects", dist.Normal(mu, tau).expand([GROUPS]))
    else:
        effects = mu + tau * numpyro.sample("z", dist.Normal(0, 1).expand([GROUPS]))
    numpyro.sample("y", dist.Normal(effects[GROUP], numpyro.sample("sigma", dist.HalfNormal(50))), obs=y)


def floats(*values):
    """As arrays, so that other priors compile nothing."""
    return tuple(np.array(value, float) for value in values)


def doubted(law, twin):
    return lambda x: np.logaddexp(np.log(0.99) + law.logpdf(x), np.log(0.01) + twin.logpdf(x))


def quantiles(y, mu_prior, tau_prior):
    """The 5%, 50% and 95% points, with the effects summed out. The priors are log-densities."""
    axes = np.linspace(-60, 300, 721), np.geomspace(1e-3, 1e3, 300), np.geomspace(3, 30, 80)
    mu, tau, sigma = np.meshgrid(*axes, indexing="ij", sparse=True)
    means, variance = y.reshape(GROUPS, EACH).mean(1), tau**2 + sigma**2 / EACH
    between = GROUPS * (means.var() + (means.mean() - mu) ** 2) / variance + GROUPS * np.log(variance)
    within = np.sum((y - means[GROUP]) ** 2) / sigma**2 + 2 * GROUPS * (EACH - 1) * np.log(sigma)
    priors = mu_prior(mu) + tau_prior(tau) + stats.halfnorm(0, 50).logpdf(sigma) + np.log(tau * sigma)
    mass, found = special.softmax(priors - (between + within) / 2), {}
    for place, name in enumerate(("mu", "tau", "sigma")):
        own = mass.sum(tuple({0, 1, 2} - {place}))
        found[name] = np.interp([0.05, 0.5, 0.95], np.cumsum(own) - own / 2, axes[place])
    return found


def assert_right(posterior, wanted, key):
    """By the limits of the guide's own check."""
    draws = posterior.sample(key, 4000)
    for name, (low, median, high) in wanted.items():
        found = np.quantile(draws[name], [0.05, 0.5, 0.95])
        assert abs(found[1] - median) < 0.25 * (high - low) / 3.29, name
        assert 0.8 < (found[2] - found[0]) / (high - low) < 1.25, name
