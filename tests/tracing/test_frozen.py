"""What a model computed when it was fitted stays so, whatever becomes of its globals."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.contrib.control_flow import scan

from numpyro_gvi import GVIError
from tests.models import KEY, Y, fit

FACTOR, READINGS = 2.0, np.zeros(4)


def scaled(y):
    mu = numpyro.sample("mu", dist.Normal(0, FACTOR))
    numpyro.deterministic("times", FACTOR * mu)
    numpyro.sample("y", dist.Normal(mu, 1), obs=y)


def with_a_parameter(y):
    numpyro.param("unused", 1.0)
    scaled(y)


def test_a_global_that_is_rebound_changes_no_draw_and_no_later_fit(monkeypatch):
    posterior = fit(scaled, Y)
    monkeypatch.setitem(globals(), "FACTOR", 50.0)
    draws, data = posterior.sample(KEY, 300), posterior.to_inference_data(KEY, 1000, groups="prior")
    np.testing.assert_allclose(draws["times"], 2 * draws["mu"], rtol=1e-6)
    assert float(data["prior"]["mu"].std()) == pytest.approx(2, rel=0.1)
    with pytest.raises(GVIError, match="computes something else than when it was fitted"):
        posterior.predict(KEY, Y)
    for factor in (50.0, 2.0):
        monkeypatch.setitem(globals(), "FACTOR", factor)
        draws = fit(scaled, Y).sample(KEY, 7)
        np.testing.assert_allclose(draws["times"], factor * draws["mu"], rtol=1e-6)


def test_a_model_that_cannot_be_frozen_is_refused_once_it_has_changed(monkeypatch):
    posterior = fit(with_a_parameter, Y)
    with monkeypatch.context() as changed, pytest.raises(GVIError, match="computes something else"):
        changed.setitem(globals(), "FACTOR", 50.0)
        posterior.to_inference_data(KEY, 5, groups="prior")
    assert posterior.to_inference_data(KEY, 5, groups="prior")["prior"]["mu"].shape == (1, 5)


def inner():
    mu = numpyro.sample("mu", dist.Normal(0, 10))
    (lambda: numpyro.sample("y", dist.Normal(mu, 1), obs=READINGS))()


def in_a_scan():
    mu = numpyro.sample("mu", dist.Normal(0, 10))

    def step(_, place):
        numpyro.sample("y", dist.Normal(mu, 1), obs=jnp.asarray(READINGS)[place])
        return None, None

    scan(step, None, jnp.arange(4))


@pytest.mark.parametrize("model", [inner, in_a_scan])
def test_an_array_changed_in_place_is_read_anew(model):
    for value in (1.0, 5.0):
        READINGS[:] = value
        assert fit(model).summary().loc["mu", "mean"] == pytest.approx(value, abs=0.05)


def test_the_function_runs_only_while_it_is_bound():
    runs = []

    def model(y):
        runs.append(None)
        tau = numpyro.sample("tau", dist.HalfNormal(1))
        with numpyro.plate("rows", 4):
            numpyro.sample("y", dist.Normal(numpyro.sample("effect", dist.Normal(0, tau)), 1), obs=y)

    posterior = fit(model, Y)
    assert len(runs) <= 4
    runs.clear()
    jax.block_until_ready((posterior.sample(KEY, 5), posterior.summary(), posterior.observation_weights()))
    posterior.to_inference_data(KEY, 5, groups=["posterior", "prior", "log_likelihood"])
    assert not runs
