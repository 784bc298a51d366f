"""A calibrated posterior is as wide as its mean's error."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest

from numpyro_gvi import (
    GVI,
    KL,
    ABCLoss,
    BetaLoss,
    CRPSLoss,
    GammaLoss,
    GibbsLoss,
    GVIError,
    HyvarinenLoss,
    KSDLoss,
    LogLoss,
    MMDLoss,
)
from numpyro_gvi.foundation.jaxprs import equations
from numpyro_gvi.robust.sandwich import Sandwich, probe
from tests.diagnostics.cases import CLEAN, ROWS, estimate, location
from tests.models import KEY, design, fit, poisson_regression, regression


def absolute_error(distribution, y):
    return jnp.abs(y - distribution.loc)


@pytest.mark.parametrize("spread", [0.01, 1.0, 5.0])
def test_the_log_loss_gets_the_classical_standard_error_whatever_the_model_claims(spread):
    y = spread * CLEAN
    posterior = fit(location, y, loss=LogLoss("calibrated"))
    assert posterior.status == "converged"
    assert estimate(posterior)[1] == pytest.approx(y.std(ddof=1) / ROWS**0.5, rel=0.02)
    assert posterior.loss_weights["y"] == pytest.approx(1 / y.var(ddof=1), rel=0.03)
    assert posterior.calibration.error_ratios["mu"] == pytest.approx(1, abs=0.03)
    assert "Calibration multiplied the weight of y by" in posterior.provenance["weight"]


@pytest.mark.parametrize("beta", [0.25, 0.5, 1.0])
def test_the_beta_loss_gets_its_asymptotic_variance(beta):
    # Basu et al. (1998), for a Normal mean.
    variance = (1 + beta**2 / (1 + 2 * beta)) ** 1.5 / ROWS
    posterior = fit(location, CLEAN, loss=BetaLoss(beta, "calibrated"))
    assert estimate(posterior)[1] == pytest.approx(variance**0.5, rel=0.04)


def test_the_chosen_loss_can_be_used_again():
    posterior = fit(location, CLEAN, loss=BetaLoss(0.5, "calibrated"))
    again = fit(location, CLEAN, loss=posterior.loss)
    assert again.calibration is None
    assert estimate(again)[1] == pytest.approx(estimate(posterior)[1], rel=0.02)


@pytest.mark.parametrize("unit", [1e-3, 1.0, 1e3])
def test_a_loss_with_kinks_gets_the_error_of_the_median_in_any_units(unit):
    posterior = fit(location, unit * CLEAN, unit, loss=GibbsLoss(absolute_error, "calibrated"))
    assert estimate(posterior)[1] / unit == pytest.approx((np.pi / 2 / ROWS) ** 0.5, rel=0.05)


def test_too_few_rows_are_refused():
    with pytest.raises(GVIError, match="'y' has too few rows"):
        fit(location, CLEAN[:4], loss=LogLoss("calibrated"))


def test_rows_that_do_not_differ_are_refused():
    with pytest.raises(GVIError, match=r"weight of 'y' (did not settle|cannot be calibrated)"):
        fit(location, np.ones(ROWS), loss=LogLoss("calibrated"))


def test_only_fit_calibrates():
    with pytest.raises(GVIError, match=r"only GVI\.fit and GVI\.sweep"):
        GVI(location, loss=LogLoss("calibrated")).run(KEY, 10, CLEAN, progress_bar=False)


@pytest.mark.slow
def test_a_singular_hessian_is_refused():
    with pytest.raises(GVIError, match="Hessian is singular"):
        fit(location, CLEAN, loss=GibbsLoss(lambda d, y: y + 0 * d.loc, "calibrated"))


@pytest.mark.slow
def test_a_weighted_kl_is_calibrated_too():
    posterior = fit(location, CLEAN, loss=LogLoss("calibrated"), divergence=4.0 * KL())
    assert estimate(posterior)[1] == pytest.approx(CLEAN.std(ddof=1) / ROWS**0.5, rel=0.02)


@pytest.mark.slow
def test_overdispersed_counts_get_whites_standard_errors(precision):
    rng = np.random.default_rng(0)
    x = design(rng.normal(size=2000))
    y = rng.negative_binomial(np.exp(x @ [2, 0.3]) / 3, 1 / 4)
    posterior = fit(poisson_regression, x, y, loss=LogLoss("calibrated"))
    rate = np.exp(x @ posterior.summary()["mean"].to_numpy())
    bread = np.linalg.inv(x.T * rate @ x)
    white = bread @ (x.T * (y - rate) ** 2 @ x) @ bread
    assert posterior.loss_weights["y"] == pytest.approx(2 / np.trace(white @ np.linalg.inv(bread)), rel=0.03)
    np.testing.assert_allclose(Sandwich.of(posterior._fitted).covariance, white, rtol=0.05)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::numpyro_gvi.findings.CalibrationInDoubt")
def test_a_coordinate_that_one_weight_cannot_serve_is_named():
    rng = np.random.default_rng(0)
    x = design(*rng.normal(size=(3, 1000)), rng.random(1000) < 0.1)
    y = rng.normal(size=1000) * np.where(x[:, -1], 5, 1)

    def model(x, y):
        b = numpyro.sample("b", dist.Normal(0, 10).expand([5]).to_event(1))
        numpyro.sample("y", dist.Normal(x @ b, 1), obs=y)

    posterior = fit(model, x, y, loss=LogLoss("calibrated"))
    assert "the intervals of b[4] are up to" in posterior.notes[0]


@pytest.mark.slow
def test_collinear_covariates_leave_the_determined_direction_calibrated():
    x = np.ones((ROWS, 2))
    draws = fit(regression, x, CLEAN, loss=LogLoss("calibrated")).sample(KEY, 20_000)
    assert draws["b"].sum(1).std() == pytest.approx(ROWS**-0.5, rel=0.1)


@pytest.mark.slow
@pytest.mark.parametrize(
    "make", [partial(GammaLoss, 0.5), KSDLoss, HyvarinenLoss, CRPSLoss, MMDLoss, partial(ABCLoss, 1.0)]
)
def test_every_loss_is_as_wide_as_its_means_scatter_over_new_data(make):
    samples = np.random.default_rng(0).normal(size=(100, ROWS))
    posterior = fit(location, CLEAN, loss=make(weight="calibrated"))
    means = [estimate(fit(location, y, loss=posterior.loss))[0] for y in samples]
    # Against the sample mean's scatter, whose value is known, most of the Monte Carlo error cancels.
    scatter = np.std(means) / samples.mean(1).std() / ROWS**0.5
    assert estimate(posterior)[1] == pytest.approx(scatter, rel=0.12)


def test_the_sandwich_asks_for_products_at_full_precision():
    traced = jax.make_jaxpr(lambda fitted: probe(fitted, 128))(fit(location, CLEAN)._fitted)
    products = [each for each in equations(traced) if each.primitive.name == "dot_general"]
    assert {each.params["precision"] for each in products} == {(jax.lax.Precision.HIGHEST,) * 2}
