"""A power of "auto" is near 0 on clean data, larger on dirty data, and free of units."""

import numpy as np
import pytest

from numpyro_gvi import GVI, BetaLoss, GammaLoss, GVIError
from tests.diagnostics.cases import CLEAN, DIRTY, ROWS, estimate, location
from tests.models import KEY, NEWCOMB, fit, regression


@pytest.fixture(scope="module")
def dirty():
    return fit(location, DIRTY, loss=BetaLoss("auto"))


def test_clean_data_gets_the_log_loss_and_the_curve_is_the_known_variance():
    curve = fit(location, CLEAN, loss=BetaLoss("auto")).power_curve
    assert curve.chosen == 0
    np.testing.assert_allclose(curve.variance, (1 + curve.powers**2 / (1 + 2 * curve.powers)) ** 1.5, 0.05)
    np.testing.assert_allclose(curve.squared_bias, 0, atol=0.01)


def test_dirty_data_gets_a_power_that_ignores_the_outliers(dirty):
    mean, sd = estimate(dirty)
    assert dirty.status == "converged" and dirty.power_curve.chosen >= 0.2
    assert abs(mean) < 0.2 * sd and DIRTY.mean() > 4 * sd


def test_the_choice_is_recorded(dirty):
    curve = dirty.power_curve
    assert dirty.loss.beta == curve.chosen == curve.powers[np.argmin(curve.squared_bias + curve.variance)]
    assert f"The power {curve.chosen:g} was chosen from 0, 0.1," in str(dirty)
    lines = dirty.plot_power().lines
    np.testing.assert_array_equal(lines[0].get_ydata(), curve.squared_bias + curve.variance)


def test_the_fit_is_that_of_the_chosen_power(dirty):
    plain = fit(location, DIRTY, loss=BetaLoss(dirty.power_curve.chosen))
    np.testing.assert_allclose(estimate(dirty), estimate(plain), atol=0.003)
    with pytest.raises(GVIError, match="chose no power"):
        plain.plot_power()


def test_a_power_and_a_weight_are_chosen_together(dirty):
    both = fit(location, DIRTY, loss=BetaLoss("auto", "calibrated"))
    beta = both.loss.beta
    assert beta == dirty.loss.beta
    variance = (1 + beta**2 / (1 + 2 * beta)) ** 1.5 / (ROWS - 6)
    assert estimate(both)[1] == pytest.approx(variance**0.5, rel=0.04)


@pytest.mark.slow
@pytest.mark.parametrize("loss", [BetaLoss, GammaLoss])
def test_the_choice_is_free_of_units(loss):
    x, y = NEWCOMB
    fits = {unit: fit(regression, x, unit * y, unit, loss=loss("auto")) for unit in (1e-3, 1.0, 1e3)}
    # Warwick and Jones's criterion gives 0.25 for these data.
    assert fits[1.0].power_curve.chosen in (0.2, 0.3)
    for unit, posterior in fits.items():
        assert posterior.power_curve.chosen == fits[1.0].power_curve.chosen
        np.testing.assert_allclose(posterior.summary() / unit, fits[1.0].summary(), rtol=0.02)


@pytest.mark.slow
def test_too_few_rows_are_refused():
    with pytest.raises(GVIError, match="'y' has too few rows"):
        fit(location, CLEAN[28:32], loss=BetaLoss("auto"))


def test_bad_requests_are_refused():
    with pytest.raises(GVIError, match='one finite number or "auto"'):
        GammaLoss("automatic")
    with pytest.raises(GVIError, match=r"only GVI\.fit and GVI\.sweep"):
        GVI(location, loss=BetaLoss("auto")).run(KEY, 10, CLEAN, progress_bar=False)
    with pytest.raises(GVIError, match="at most 200 latent coordinates"):
        fit(regression, np.ones((5, 300)), np.ones(5), loss=BetaLoss("auto"))
