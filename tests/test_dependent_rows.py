"""A wrong value that enters later predictions does no harm."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
import scipy.signal
from numpyro.contrib.control_flow import scan

from numpyro_gvi import BetaLoss, GammaLoss, Posterior
from numpyro_gvi.robust.stand_ins import _replaced
from tests.models import KEY, fit, quiet_fit

LOSS, SPIKES = GammaLoss(0.3), np.arange(10, 300, 20)


def simulated(shocks=0.0):
    noise, y = np.random.default_rng(0).normal(size=300), np.zeros(300)
    noise[SPIKES] += shocks
    for t in range(1, 300):
        y[t] = 0.7 * y[t - 1] + noise[t]
    return y


def spiked(y, size=30):
    return y + size * np.isin(np.arange(len(y)), SPIKES)


def latents():
    return numpyro.sample("rho", dist.Normal(0, 1)), numpyro.sample("sigma", dist.HalfNormal(3))


def lagged(last, y):
    rho, sigma = latents()
    numpyro.sample("y", dist.Normal(rho * last, sigma), obs=y)


def sliced(y):
    lagged(y[:-1], y[1:])


def on_numpy(y):
    sliced(np.ascontiguousarray(y))


def in_logs(y):
    sliced(jnp.log(y))


def in_changes(y, xp):
    sliced(xp.diff(y))


def scanned(y):
    rho, sigma = latents()
    scan(
        lambda last, value: (numpyro.sample("y", dist.Normal(rho * last, sigma), obs=value), None),
        y[0],
        y[1:],
    )


def safe(y):
    rho, sigma = latents()

    def step(last, reading):
        mean = rho * last
        numpyro.sample("y", dist.Normal(mean, sigma), obs=reading)
        trust = jax.nn.sigmoid(4 * (4 - abs(reading - mean) / sigma))
        return mean + trust * (reading - mean), None

    scan(step, y[0], y[1:])


CLEAN = simulated()
LEAST_SQUARES = CLEAN[1:] @ CLEAN[:-1] / (CLEAN[:-1] @ CLEAN[:-1])
DIRTY = spiked(CLEAN)


@pytest.mark.parametrize(
    ("model", "args"),
    [
        (sliced, (DIRTY,)),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                (sliced, (spiked(CLEAN, 12),)),
                (lagged, (pd.Series(DIRTY[:-1]), pd.Series(DIRTY[1:]))),
                (on_numpy, (DIRTY,)),
                (in_logs, (np.exp(DIRTY),)),
                (scanned, (jnp.asarray(DIRTY),)),
                (in_changes, (np.cumsum(np.r_[0, DIRTY]), jnp)),
                (in_changes, (np.cumsum(np.r_[0, DIRTY]), np)),
                (lambda: sliced(DIRTY), ()),
            ]
        ),
    ],
)
def test_spikes_that_feed_the_next_row_do_no_harm(model, args):
    posterior = fit(model, *args, loss=LOSS)
    mean, sd = posterior.summary().loc["rho", ["mean", "sd"]]
    assert not posterior.notes and abs(mean - LEAST_SQUARES) < sd
    assert 1 < sd / np.sqrt((1 - LEAST_SQUARES**2) / 300) < 1.4
    np.testing.assert_array_equal(np.flatnonzero(posterior.observation_weights()["y"] < 0.1), SPIKES - 1)
    assert "its own prediction stands in" in str(posterior)


@pytest.mark.slow
def test_a_spike_in_the_last_row_beside_one_in_the_initial_value():
    posterior = fit(sliced, CLEAN + 100 * np.isin(np.arange(300), [0, 299]), loss=BetaLoss("auto"))
    mean, sd = posterior.summary().loc["rho", ["mean", "sd"]]
    assert abs(mean - LEAST_SQUARES) < sd and posterior.observation_weights()["y"][-1] < 0.1


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, 1, 2])
def test_many_stand_ins_bias_neither_the_lag_nor_the_noise(seed):
    random = np.random.default_rng(seed)
    y = scipy.signal.lfilter([1], [1, -0.8], random.normal(size=10_000))
    found = fit(sliced, y + 30 * (random.random(len(y)) < 0.08), loss=BetaLoss("auto")).summary()
    rho = y[1:] @ y[:-1] / (y[:-1] @ y[:-1])
    assert np.all(np.abs(found["mean"] - [rho, np.std(y[1:] - rho * y[:-1])]) < found["sd"])


def three_lags(y):
    a, sigma = numpyro.sample("a", dist.Normal().expand([3])), numpyro.sample("sigma", dist.HalfNormal(2))
    numpyro.sample("y", dist.Normal(a[0] * y[2:-1] + a[1] * y[1:-2] + a[2] * y[:-3], sigma), obs=y[3:])


def smooth_series(seed, share, size):
    """The clean series, and errors in random places: so some are neighbours, and some are first values."""
    random = np.random.default_rng(seed)
    clean = scipy.signal.lfilter([1], [1, -1.5, 0.9, -0.3], random.normal(size=200))
    return clean, size * random.choice([-1, 1], 200) * (random.random(200) < share)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(6))
def test_many_spikes_do_not_hold_later_lags_at_zero(seed):
    clean, errors = smooth_series(seed, 0.1, 20)
    lags = np.column_stack([clean[2:-1], clean[1:-2], clean[:-3]])
    posterior = fit(three_lags, clean + errors, loss=BetaLoss("auto"))
    draws, sd = posterior.sample(KEY, 2000)["a"], np.sqrt(np.linalg.inv(lags.T @ lags).diagonal())
    assert not posterior.notes and np.all(draws.std(0) > 0.8 * sd)
    assert np.all(np.abs(draws.mean(0) - np.linalg.lstsq(lags, clean[3:])[0]) < 2 * draws.std(0))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(2))
def test_spikes_that_most_rows_read_are_noted_and_correcting_some_is_enough(seed):
    clean, errors = smooth_series(seed, 0.35, 30)
    notes = quiet_fit(three_lags, clean + errors, loss=BetaLoss("auto")).notes
    assert any(note.code == "OutliersFeedBack" and "Correct the readings" in note for note in notes)
    posterior = fit(three_lags, clean + errors * (np.arange(200) % 4 == 0), loss=BetaLoss("auto"))
    draws = np.asarray(posterior.sample(KEY, 2000)["a"])
    assert not posterior.notes and np.all(np.abs(draws.mean(0) - [1.5, -0.9, 0.3]) < 3 * draws.std(0))


@pytest.mark.slow
def test_a_series_that_the_model_derives_is_reported_and_saved(tmp_path):
    def model(y):
        sliced(jnp.diff(y))

    posterior = fit(model, np.cumsum(np.r_[0, DIRTY]), loss=LOSS)
    np.testing.assert_allclose(posterior.rows()["value"], DIRTY[1:], atol=1e-3)
    posterior.save(tmp_path / "fit.gvi")
    pd.testing.assert_frame_equal(Posterior.load(tmp_path / "fit.gvi", model).summary(), posterior.summary())


@pytest.mark.slow
def test_reports_on_a_mended_series_show_the_readings_as_they_came(tmp_path):
    posterior = fit(sliced, DIRTY, loss=BetaLoss("auto"))
    np.testing.assert_allclose(posterior.to_inference_data(KEY)["observed_data"]["y"], DIRTY[1:], rtol=1e-6)
    assert posterior.tail_probabilities(DIRTY)["y"][SPIKES - 1].max() < 0.01
    posterior.save(tmp_path / "fit.gvi")
    assert str(posterior.summary()) == str(Posterior.load(tmp_path / "fit.gvi", sliced).summary())


def test_spikes_are_mended_and_shocks_followed_in_one_series():
    shocked = simulated(25.0 * (np.arange(len(SPIKES)) % 2))
    wrong = SPIKES[:-1:2] + 10
    posterior = fit(sliced, shocked + 30 * np.isin(np.arange(300), wrong), loss=LOSS)
    assert not posterior.notes and posterior.summary().loc["rho", "mean"] == pytest.approx(0.7, abs=0.04)
    discounted = np.flatnonzero(posterior.observation_weights()["y"] < 0.1) + 1
    np.testing.assert_array_equal(discounted, np.sort([*wrong, *SPIKES[1::2]]))


def test_real_shocks_are_followed():
    for y in (CLEAN, simulated(30.0)):
        posterior = fit(sliced, y, loss=LOSS)
        assert not posterior.notes and posterior.summary().loc["rho", "mean"] == pytest.approx(0.7, abs=0.08)


@pytest.mark.slow
def test_the_safe_form_is_unharmed():
    posterior = fit(safe, jnp.asarray(DIRTY), loss=LOSS)
    mean, sd = posterior.summary().loc["rho", ["mean", "sd"]]
    assert not posterior.notes and abs(mean - LEAST_SQUARES) < sd
    np.testing.assert_array_equal(np.flatnonzero(posterior.observation_weights()["y"] < 0.1), SPIKES - 1)


def test_a_code_that_equals_a_wrong_count_is_no_copy_of_it():
    codes, counts = np.repeat(np.arange(10), 3), np.array([1, 0, 9, 2])
    same, mended = (_replaced(own, counts, counts == 9, 0 * counts) for own in (codes, counts))
    assert same is codes and mended.tolist() == [1, 0, 0, 2]


def garch(y):
    floor, shock = numpyro.sample("floor", dist.HalfNormal(5)), numpyro.sample("shock", dist.Beta(1, 2))

    def step(variance, error):
        return floor + shock * error**2 + 0.3 * variance, variance

    numpyro.sample("y", dist.Normal(0, jnp.sqrt(jax.lax.scan(step, 3.0, y)[1])), obs=y)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("pairs", [0, 3])
def test_a_garch_model_is_unharmed(seed, pairs):
    y, variance = np.random.default_rng(seed).normal(size=300), 3.0
    for t in range(300):
        y[t] *= np.sqrt(variance)
        variance = 1 + 0.4 * y[t] ** 2 + 0.3 * variance
    seconds = 50 * np.isin(np.arange(300), SPIKES[:pairs] + 1)
    clean, dirty = (fit(garch, own, loss=LOSS) for own in (y, spiked(y, 50) + seconds))
    shifts = (dirty.summary()["mean"] - clean.summary()["mean"]) / clean.summary()["sd"]
    assert not dirty.notes and shifts.abs().max() < 1


def test_a_covariate_that_shares_whole_numbers_with_the_response_is_no_copy_of_it():
    def delays(x, arrival):
        slope, noise = (
            numpyro.sample("slope", dist.Normal(0, 5)),
            numpyro.sample("noise", dist.HalfNormal(50)),
        )
        numpyro.sample("arrival", dist.Normal(slope * x[:, 0], noise), obs=arrival)

    rng = np.random.default_rng(0)
    departure = np.round(rng.exponential(40, 3000))
    arrival = np.round(departure + rng.normal(0, 5, 3000) + 50 * (departure > 110))
    posterior = fit(
        delays, np.column_stack([departure, rng.normal(size=(3000, 2))]), arrival, loss=BetaLoss("auto")
    )
    assert "stands in" not in str(posterior) + str(posterior.provenance)
    np.testing.assert_allclose(posterior.summary()["mean"], [1, 5], rtol=0.04)
