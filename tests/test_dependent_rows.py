"""A wrong value that enters later predictions either does no harm or gets a note."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpyro.contrib.control_flow import scan

from numpyro_gvi import GammaLoss, findings
from numpyro_gvi.tuning.feedback import _without_values
from tests.models import fit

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
            ]
        ),
    ],
)
def test_spikes_that_feed_the_next_row_get_a_note_that_names_them(model, args):
    with pytest.warns(findings.OutliersFeedBack):
        posterior = fit(model, *args, loss=LOSS)
    (note,) = (note for note in posterior.notes if note.code == "OutliersFeedBack")
    assert "'y' in rows 9, 29, 49" in note
    mean, sd = posterior.summary().loc["rho", ["mean", "sd"]]
    if abs(mean - LEAST_SQUARES) > 3 * sd:
        assert float(re.search(r"rho is ([\d.]+)", note)[1]) == pytest.approx(LEAST_SQUARES, abs=0.05)
    else:
        assert "rows 10, 30, 50" in note


def test_real_shocks_and_clean_data_get_none():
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
    same, mended = _without_values((codes, counts), np.array([9]))
    assert same is codes and mended.tolist() == [1, 0, 0, 2]


def garch(y, is_safe):
    floor, shock = numpyro.sample("floor", dist.HalfNormal(5)), numpyro.sample("shock", dist.Beta(1, 2))

    def step(variance, error):
        trust = jax.nn.sigmoid(4 * (4 - abs(error) / jnp.sqrt(variance))) if is_safe else 1
        return floor + shock * (trust * error**2 + (1 - trust) * variance) + 0.3 * variance, variance

    numpyro.sample("y", dist.Normal(0, jnp.sqrt(jax.lax.scan(step, 3.0, y)[1])), obs=y)


@pytest.mark.slow
def test_a_garch_model_gets_a_note_unless_it_has_the_safe_form():
    y, variance = np.random.default_rng(0).normal(size=300), 3.0
    for t in range(300):
        y[t] *= np.sqrt(variance)
        variance = 1 + 0.4 * y[t] ** 2 + 0.3 * variance
    assert "OutliersFeedBack" in [note.code for note in fit(garch, spiked(y, 50), False, loss=LOSS).notes]
    clean, dirty = (fit(garch, own, True, loss=LOSS) for own in (y, spiked(y, 50)))
    shifts = (dirty.summary()["mean"] - clean.summary()["mean"]) / clean.summary()["sd"]
    assert not dirty.notes and shifts.abs().max() < 1
