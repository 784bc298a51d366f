"""Under Rényi a large hierarchy keeps a Gaussian guide. The fit says so only if that is too narrow."""

import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest

from numpyro_gvi import PerSite, Renyi, TolerantKL
from numpyro_gvi.findings import GuideMisfit
from tests.models import fit

GROUPS = 50
DIVERGENCE = PerSite({"mu": Renyi(0.5)})


def model(y):
    mu, tau = numpyro.sample("mu", dist.Normal(0, 10)), numpyro.sample("tau", dist.HalfNormal(5))
    numpyro.sample(
        "y", dist.Normal(numpyro.sample("effects", dist.Normal(mu, tau).expand([GROUPS])), 1), obs=y
    )


def readings(spread):
    return np.random.default_rng(0).normal(0, np.hypot(1, spread), GROUPS)


@pytest.mark.slow
def test_a_funnel_is_told_and_the_remedy_has_the_right_width():
    y = readings(0.5)
    with pytest.warns(GuideMisfit, match="cannot follow this hierarchy.*interval of .* as wide.*TolerantKL"):
        narrow = fit(model, y, divergence=DIVERGENCE).summary().loc["tau", "sd"]
    tau = np.linspace(1e-3, 3, 3000)
    variance = 1 + tau**2
    log_mass = -(GROUPS - 1) * np.log(variance) / 2 - GROUPS * y.var() / variance / 2 - tau**2 / 50
    exact = np.sqrt(np.cov(tau, aweights=np.exp(log_mass - log_mass.max())))
    assert narrow < 0.8 * exact
    assert fit(model, y, divergence=TolerantKL()).summary().loc["tau", "sd"] == pytest.approx(exact, rel=0.15)


@pytest.mark.slow
def test_groups_that_their_own_rows_determine_get_no_note():
    assert fit(model, readings(6.0), divergence=DIVERGENCE).notes == []
