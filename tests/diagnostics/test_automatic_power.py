"""A power of "auto" is near 0 on clean data, larger on dirty data, and free of units."""

import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import sample

from numpyro_gvi import GVI, Batches, BetaLoss, GammaLoss, GVIError
from tests.diagnostics.cases import CLEAN, DIRTY, ROWS, estimate, location
from tests.models import KEY, NEWCOMB, STARS, fit, regression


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


@pytest.mark.slow
def test_a_plain_fit_that_is_no_minimum_casts_no_doubt():
    """The four giant stars turn the plain line round, and score nearly as well there at any power."""
    (x, y), dwarfs = STARS, STARS[0][:, 1] > 3.6
    posterior, slope = (
        fit(regression, x, y, loss=BetaLoss("auto")),
        np.linalg.lstsq(x[dwarfs], y[dwarfs])[0][1],
    )
    found = posterior.summary().loc["b[1]"]
    assert not posterior.notes and found["mean"] == pytest.approx(slope, abs=found["sd"])


@pytest.mark.slow
def test_wrong_labels_that_lose_their_weight_cast_no_doubt():
    def model(x, y):
        sample("y", dist.Bernoulli(logits=sample("b", dist.Normal(0, 5)) * x), obs=y)

    random = np.random.default_rng(0)
    x = random.normal(size=300)
    y = random.random(300) < 1 / (1 + np.exp(-1.5 * x))
    x[:20], y[:20] = 4 + x[:20] / 2, False
    posterior = fit(model, x, y, loss=BetaLoss("auto"))
    found = posterior.summary().loc["b"]
    assert not posterior.notes and found["mean"] == pytest.approx(1.5, abs=2 * found["sd"])


def test_the_choice_is_recorded(dirty):
    curve = dirty.power_curve
    assert dirty.loss.beta == curve.chosen == curve.powers[np.argmin(curve.squared_bias + curve.variance)]
    assert f"The power {curve.chosen:g} was chosen from 0, 0.1," in dirty.provenance["power"]
    assert "power chosen" in str(dirty)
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


def test_bad_requests_are_refused():
    with pytest.raises(GVIError, match='one finite number or "auto"'):
        GammaLoss("automatic")
    with pytest.raises(GVIError, match=r"only GVI\.fit and GVI\.sweep"):
        GVI(location, loss=BetaLoss("auto")).run(KEY, 10, CLEAN, progress_bar=False)


def test_a_few_rows_are_enough():
    assert fit(location, CLEAN[28:32], loss=BetaLoss("auto")).loss.beta == 0
    assert abs(estimate(fit(location, np.r_[CLEAN[28:32], 50], loss=BetaLoss("auto")))[0]) < 0.3


def test_batches_get_the_default_and_say_so():
    batches = Batches([(part,) for part in np.split(np.random.default_rng(0).permutation(DIRTY), 2)], ROWS)
    posterior = fit(location, batches, loss=BetaLoss("auto"))
    assert "The power 0.3 is the default" in posterior.provenance["power"]
    assert "default power" in str(posterior) and not posterior.notes
    with pytest.raises(GVIError, match="took the default power"):
        posterior.plot_power()
    assert abs(estimate(posterior)[0]) < 0.1


def groups(group, y, centred):
    mu, tau = sample("mu", dist.Normal(0, 5)), sample("tau", dist.HalfNormal(2))
    with numpyro.plate("groups", 250):
        effect = sample("effect", dist.Normal(mu, tau)) if centred else mu + tau * sample("z", dist.Normal())
    sample("y", dist.Normal(effect[group], sample("sigma", dist.HalfNormal(2))), obs=y)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_a_large_hierarchy_gets_one_choice_in_both_forms_and_the_clean_answer(seed):
    random, group = np.random.default_rng(seed), np.repeat(np.arange(250), 4)
    y, wrong = random.normal(size=250)[group] + 0.5 * random.normal(size=1000), random.random(1000) < 0.04
    names = ["mu", "tau", "sigma"]
    clean = fit(groups, group[~wrong], y[~wrong], True).summary().loc[names]
    fits = [fit(groups, group, y + 15 * wrong, form, loss=BetaLoss("auto")) for form in (True, False)]
    assert fits[0].loss.beta == fits[1].loss.beta > 0
    for posterior in fits:
        found = posterior.summary().loc[names]
        np.testing.assert_array_less(abs(found["mean"] - clean["mean"]), clean["sd"])
        np.testing.assert_allclose(found["sd"], clean["sd"], rtol=0.3)
    assert fit(groups, group, y, False, loss=BetaLoss("auto")).loss.beta == 0


@pytest.mark.parametrize("loss", [BetaLoss, GammaLoss])
def test_a_far_better_fit_at_a_larger_power_is_the_one_returned(loss):
    for seed in range(3):
        random = np.random.default_rng(seed)
        x = np.c_[np.ones(200), random.normal(size=200)]
        y = x @ [1, 2] + 0.5 * random.normal(size=200) + 10 * (np.arange(200) < 80)
        posterior = fit(regression, x, y, loss=loss("auto"))
        np.testing.assert_allclose(posterior.summary()["mean"], [1, 2, 0.5], atol=0.15)
        assert not posterior.notes
