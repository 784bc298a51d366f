"""Files that release b2f4726 wrote, in format 2, read with public names only. Never edited to pass."""

import json
from pathlib import Path

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.infer import Predictive
from scipy import stats

import numpyro_gvi as gvi

HERE, KEY, QUIET = Path(__file__).parent, jax.random.key(0), {"progress_bar": False}
X = np.linspace(-1, 1, 40)
DIRTY = 1 + 2 * X + 0.5 * stats.norm.ppf((np.arange(40) * 17 % 40 + 0.5) / 40) + 30 * (np.arange(40) == 7)
# Rubin (1981).
EFFECTS, ERRORS = np.array([28.0, 8, -3, 7, -1, 1, 18, 12]), np.array([15.0, 10, 16, 11, 9, 11, 10, 18])
CALLS = {"robust": ((X, DIRTY), gvi.BetaLoss(0.5)), "nested": ((ERRORS, EFFECTS), gvi.LogLoss())}


def line(x, y=None):
    b = numpyro.sample("b", dist.Normal(0, 5).expand([2]).to_event(1))
    sigma = numpyro.sample("sigma", dist.HalfNormal(5))
    with numpyro.plate("rows", len(x)):
        numpyro.sample("y", dist.Normal(b[0] + b[1] * x, sigma), obs=y)


def schools(errors, y=None):
    mu, tau = numpyro.sample("mu", dist.Normal(0, 5)), numpyro.sample("tau", dist.HalfCauchy(5))
    with numpyro.plate("school", len(errors)):
        numpyro.sample("y", dist.Normal(numpyro.sample("effect", dist.Normal(mu, tau)), errors), obs=y)


def assert_as_released(draws, name):
    """`quantiles.json` has the 10%, 50% and 90% points of 40,000 draws that the release made."""
    for site, released in json.loads((HERE / "quantiles.json").read_text())[name].items():
        width = np.ptp(released, axis=0)
        np.testing.assert_allclose(
            np.quantile(draws[site], [0.1, 0.5, 0.9], 0) / width, released / width, atol=0.05
        )


@pytest.mark.parametrize(("name", "model", "inputs"), [("nested", schools, ERRORS), ("refined", line, X)])
def test_a_saved_posterior_draws_as_it_did(name, model, inputs, tmp_path):
    loaded = gvi.Posterior.load(HERE / f"{name}.gvi", model)
    assert (loaded.status, loaded.notes) == ("converged", []) and "auto_stage" in loaded.params
    assert_as_released(loaded.sample(KEY, 20_000), name)
    assert_as_released(Predictive(loaded.guide, params=loaded.params, num_samples=20_000)(KEY, inputs), name)
    assert loaded.predict(KEY, inputs, num_samples=5)["y"].shape == (5, len(inputs))
    loaded.save(tmp_path / "again")
    assert str(gvi.Posterior.load(tmp_path / "again", model)) == str(loaded)


def test_a_nested_fit_keeps_its_reports():
    loaded = gvi.Posterior.load(HERE / "nested.gvi", schools)
    assert loaded.check(KEY).status == "passed" and len(loaded.check(KEY).table()) == 10
    assert loaded.summary().loc["tau", "mean"] == pytest.approx(3.6, abs=0.3)
    assert loaded.to_inference_data(KEY, 10)["posterior"]["effect"].shape == (1, 10, 8)
    assert gvi.GVI(schools).fit(KEY, ERRORS, EFFECTS, init_state=loaded.state, **QUIET).status == "converged"


def test_a_refined_fit_keeps_its_reports():
    loaded = gvi.Posterior.load(HERE / "refined.gvi", line)
    assert loaded.summary()["r_hat"].max() < 1.04 and loaded.loss.beta == 0.5
    assert loaded.observation_weights()["y"][7] < 0.01
    assert loaded.observation_weights(np.zeros(2), np.array([1.0, 9.0]))["y"].round().tolist() == [1, 0]


@pytest.mark.parametrize(
    ("name", "model", "site", "mean"), [("robust", line, "b[1]", 2), ("nested", schools, "tau", 3.6)]
)
def test_a_checkpoint_goes_on(name, model, site, mean, tmp_path):
    """Each was killed after its first round of 256 steps."""
    path, source, (data, loss) = tmp_path / "progress", HERE / f"{name}_checkpoint.gvi", CALLS[name]
    path.write_bytes(source.read_bytes())
    posterior = gvi.GVI(model, loss=loss).fit(KEY, *data, checkpoint=path, **QUIET)
    with np.load(source) as stored:
        held = [stored[k] for k in stored.files if k != "index.json" and stored[k].shape == (256,)]
    assert posterior.status == "converged" and np.array_equal(posterior.losses[:256], held[0])
    assert posterior.summary().loc[site, "mean"] == pytest.approx(mean, rel=0.1)
