"""Fits against exact optima."""

from functools import cache

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import optax
import pytest
from numpyro.infer.autoguide import AutoDiagonalNormal
from scipy import optimize

from numpyro_gvi import GVI, IPM, Renyi, Wasserstein, findings
from tests.divergences.reference import (
    CONFLICT_FITS,
    DIVERGENCES,
    EIGHT_SCHOOLS,
    FITS_IN_ONE_DIMENSION,
    OFFSETS,
)
from tests.divergences.test_values import PRIORS
from tests.models import KEY, eight_schools, fit, quiet_fit

slow = pytest.mark.slow


def located(mean):
    """As 25 rows of unit variance with this mean."""
    theta = numpyro.sample("theta", dist.Normal(0, 1).expand(mean.shape))
    numpyro.sample("mean", dist.Normal(theta, 0.2), obs=mean)


@cache
def mean_field(model, size):
    """The references are for independent coordinates. A full-rank guide would stretch along the conflict."""
    return AutoDiagonalNormal(model)


def moments(posterior):
    params = posterior.params
    sd = params["auto_scale"] if "auto_scale" in params else np.linalg.norm(params["auto_scale_tril"], axis=1)
    return np.asarray(params["auto_loc"]), np.asarray(sd)


QUICK = [("renyi_0.5", 10), ("chi2", 1), ("hellinger2", 1)]


@pytest.mark.parametrize(
    ("name", "size"), [pytest.param(*case, marks=() if case in QUICK else slow) for case in CONFLICT_FITS]
)
def test_fits_under_conflict(name, size):
    for offset, (mean, sd) in zip(OFFSETS, CONFLICT_FITS[name, size], strict=True):
        posterior = quiet_fit(
            located,
            np.full(size, offset),
            guide=mean_field(located, size),
            divergence=DIVERGENCES[name],
            max_steps=20_000,
        )
        found_mean, found_sd = moments(posterior)
        notes = " ".join(posterior.notes)
        if sd is None or sd < 0.04:
            assert posterior.status == "stalled" and "collapsed" in notes and "Renyi(0.5)" in notes
            continue
        sampled = "Monte Carlo" in posterior.estimators["theta"]
        np.testing.assert_allclose(found_sd, sd, rtol=0.1 if sampled else 0.02)
        np.testing.assert_allclose(found_mean, mean, atol=0.1 * sd)
        bayes = offset * 25 / 26
        assert ("ignored the data" in notes) == (
            bayes - mean > 3 * 0.196 and DIVERGENCES[name].needs_checks()
        )


@pytest.mark.parametrize(
    "prior",
    [pytest.param(name, marks=() if name == "HalfNormal" else slow) for name in FITS_IN_ONE_DIMENSION],
)
def test_fits_by_quadrature(prior):
    law = PRIORS[prior][0]

    def model(offset):
        theta = numpyro.sample("theta", law)
        numpyro.sample("mean", dist.Normal(dist.biject_to(law.support).inv(theta), 0.2), obs=offset)

    for offset, mean, sd in FITS_IN_ONE_DIMENSION[prior]:
        posterior = fit(model, float(offset), divergence=Renyi(0.5))
        assert posterior.estimators["theta"] == "Renyi: quadrature"
        np.testing.assert_allclose(moments(posterior), [[mean], [sd]], atol=0.02 * sd)


@slow
@pytest.mark.parametrize("centred", [True, False])
def test_eight_schools(centred):
    def model():
        eight_schools(centred)

    guide = AutoDiagonalNormal(model)
    for alpha in (0.25, 0.5, 0.9):
        mean, sd, objective = EIGHT_SCHOOLS[alpha, centred]
        posterior = fit(model, guide=guide, divergence=Renyi(alpha))
        assert ("proposal" in posterior.estimators["tau"]) == centred
        np.testing.assert_allclose(moments(posterior)[1], sd, rtol=0.1 if centred else 0.02)
        np.testing.assert_array_less(np.abs(moments(posterior)[0] - mean), 0.1 * np.array(sd))
        shares = posterior.shares()
        assert shares["value"].sum() == pytest.approx(objective, abs=0.02 + 4 * shares["se"].sum())


def test_renyi_does_not_turn_into_kl_in_500_dimensions():
    posterior = fit(located, np.full(500, 20.0), divergence=Renyi(0.5))
    np.testing.assert_allclose(moments(posterior)[1], 1.717, rtol=0.02)


@slow
@pytest.mark.parametrize("size", [20, 500])
def test_the_learned_proposal_does_not_either(size):
    class Opaque(dist.MultivariateNormal):
        """A subclass, to which no closed form applies."""

    def model(mean):
        theta = numpyro.sample("theta", Opaque(jnp.zeros((size // 2, 2)), scale_tril=jnp.eye(2)))
        numpyro.sample("mean", dist.Normal(theta.ravel(), 0.2), obs=mean)

    posterior = fit(model, np.full(size, 20.0), guide=mean_field(model, size), divergence=Renyi(0.5))
    assert "proposal" in posterior.estimators["theta"]
    np.testing.assert_allclose(moments(posterior)[1], 1.717, rtol=0.1)


@slow
@pytest.mark.parametrize("divergence", [IPM(), Wasserstein(1)], ids=str)
def test_the_critic_and_the_assignment_find_the_optimum_of_the_1_distance(divergence):
    # Between centred isotropic Gaussians in the plane, the distance is |1 - sd| E|z|.
    def objective(sd):
        return 25 * sd**2 + 10 * abs(1 - sd) * np.sqrt(np.pi / 2)

    posterior = fit(located, np.zeros(2), divergence=10 * divergence)
    np.testing.assert_allclose(
        moments(posterior)[1], optimize.minimize_scalar(objective, (0.1, 0.9)).x, rtol=0.1
    )
    assert set(posterior.params) == {"auto_loc", "auto_scale_tril"}
    draws = numpyro.infer.Predictive(
        located, guide=posterior._fitted.program.guide, params=posterior.params, num_samples=2
    )
    assert draws(KEY, np.zeros(2))["mean"].shape == (2, 2)


def test_a_run_that_is_short_of_its_optimum_does_not_blame_the_divergence():
    mean = np.full(10, 3.0)
    gvi = GVI(located, mean_field(located, 10), optax.sgd(1e-6), divergence=Renyi(2.0) / 100)
    start = {"auto_loc": np.full(10, 0.5), "auto_scale": np.full(10, 0.2)}
    with pytest.warns(findings.MaxSteps):
        posterior = gvi.posterior(gvi.run(KEY, 64, mean, init_params=start, progress_bar=False), mean)
    assert posterior.status == "max_steps" and "ignored" not in " ".join(posterior.notes)
