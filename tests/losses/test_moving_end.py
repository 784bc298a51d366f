"""Quadrature's gradient in an end of the support, when the search for knots crowds them against that end."""

import jax
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import integrate, stats

from numpyro_gvi.losses.integrals import knots
from numpyro_gvi.losses.integrals.general import scalar_route
from tests.models import KEY


def exact(low):
    raised = integrate.quad(lambda x: stats.gamma.pdf(x, 0.2) ** 1.5, low, np.inf)[0]
    return np.log(raised) - 1.5 * stats.gamma.logsf(low, 0.2)


@pytest.mark.slow
def test_the_slope_in_the_end(monkeypatch):
    monkeypatch.setattr(knots, "TRUNCATIONS", ())  # As for a family whose knots are unknown.

    def log_integral(low):
        return scalar_route(dist.LeftTruncatedGamma(dist.Gamma(0.2, 1.0), low)).log_integral(0.5, KEY)

    with jax.enable_x64():
        slope = jax.jit(jax.grad(log_integral))
        for low in (0.1, 2.0):
            assert slope(low) == pytest.approx((exact(low + 1e-4) - exact(low - 1e-4)) / 2e-4, abs=1e-3)
