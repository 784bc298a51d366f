"""The answer of `fit` is right on every key, and Ctrl-C does not lose it."""

from itertools import count

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from jax.experimental.ode import odeint
from scipy import special, stats

from numpyro_gvi import BetaLoss, path
from numpyro_gvi.energy.energy import Energy
from numpyro_gvi.findings import Interrupted
from tests.models import KEY, fit

KEYS = [jax.random.key(seed) for seed in range(5)]
DIRTY = np.random.default_rng(0).normal(size=40) + 8 * (np.arange(40) < 6)


def location(y):
    mu, sigma = numpyro.sample("mu", dist.Normal(0, 10)), numpyro.sample("sigma", dist.LogNormal(0, 1))
    numpyro.sample("y", dist.Normal(mu, sigma), obs=y)


def assert_right(draws, wanted):
    """By the limits of the check itself. ``wanted`` has the 5%, 50% and 95% points."""
    found, width = np.quantile(draws, [0.05, 0.5, 0.95], axis=0), wanted[2] - wanted[0]
    np.testing.assert_array_less(np.abs(found[1] - wanted[1]), 0.2 * width / 3.29)
    np.testing.assert_array_less(np.abs(np.log((found[2] - found[0]) / width)), np.log(1.2))


def grid_quantiles(grid, mass):
    return np.interp([0.05, 0.5, 0.95], np.cumsum(mass) - mass / 2, grid)


def test_a_scale_among_outliers_has_its_whole_width():
    mu, sigma = np.linspace(-2, 2, 201)[:, None], np.geomspace(0.3, 4, 200)
    powers = stats.norm.pdf(DIRTY[:, None, None], mu, sigma) ** 0.3
    loss = 1.5 * np.sum((2 * np.pi * sigma**2) ** -0.15 / 1.3**1.5 - powers / 0.3, 0)
    mass = special.softmax(stats.norm.logpdf(mu, 0, 10) + stats.norm.logpdf(np.log(sigma)) - loss)
    for key in KEYS:
        posterior = fit(location, DIRTY, key=key, loss=BetaLoss(0.3, 1.5))
        assert_right(posterior.sample(key, 8000)["sigma"], grid_quantiles(sigma, mass.sum(0)))


def test_a_few_cells_with_no_counts_are_not_let_off():
    def cells(y):
        numpyro.sample("y", dist.Poisson(numpyro.sample("rate", dist.Gamma(0.5, 0.01).expand([100]))), obs=y)

    y = np.random.default_rng(0).poisson(60, 100) * (np.arange(100) >= 4)
    wanted = stats.gamma(0.5, scale=1 / 1.01).ppf([0.05, 0.5, 0.95])
    for key in KEYS[:3]:
        assert_right(fit(cells, y, key=key).sample(key, 4000)["rate"][:, :4].ravel(), wanted)


def test_a_model_with_no_forward_mode():
    times = np.linspace(0, 3, 20)

    def decay(y):
        rate = numpyro.sample("rate", dist.LogNormal())
        amount = odeint(lambda left, _, rate: -rate * left, jnp.ones(()), times, rate, rtol=1e-5, atol=1e-6)
        numpyro.sample("y", dist.Normal(amount, 0.05), obs=y)

    y, rate = np.random.default_rng(0).normal(np.exp(-0.8 * times), 0.05), np.geomspace(0.4, 1.6, 1000)
    fits = stats.norm.logpdf(y[:, None], np.exp(-rate * times[:, None]), 0.05).sum(0)
    wanted = grid_quantiles(rate, special.softmax(fits + stats.norm.logpdf(np.log(rate))))
    assert_right(fit(decay, y).sample(KEY, 4000)["rate"], wanted)


def test_ctrl_c_at_any_moment_after_the_first_estimate_keeps_it(monkeypatch):
    at, solve, state = Energy.at, path.solve, {}

    def solved(problem):
        result = solve(problem)
        state.setdefault("calls", count(1))
        return result

    def evaluated(*args, **kwargs):
        state["made"] = next(state.get("calls", count()))
        if state["made"] == state["last"]:
            raise KeyboardInterrupt
        return at(*args, **kwargs)

    def interrupted_at(last):
        state.clear()
        state["last"] = last
        return fit(location, DIRTY, loss=BetaLoss("auto"))

    monkeypatch.setattr(path, "solve", solved)
    monkeypatch.setattr(Energy, "at", evaluated)
    whole = interrupted_at(None).summary()
    for last in np.unique(np.geomspace(1, state["made"], 6).round()):
        with pytest.warns(Interrupted):
            kept = interrupted_at(last)
        assert kept.status == "max_steps"
        assert np.all(np.abs(kept.summary()["mean"] - whole["mean"]) < 0.5 * whole["sd"])


@pytest.mark.slow
def test_chains_enter_a_tail_that_needs_shorter_steps():
    def model(y):
        x, z = numpyro.sample("x", dist.Normal()), numpyro.sample("z", dist.Normal(0, 100).expand([4]))
        numpyro.sample("y", dist.Normal(z, 1 / (1 + 12 * jax.nn.sigmoid(6 * (x - 1.4)))), obs=y)

    for key in KEYS:
        posterior = fit(model, np.zeros(4), key=key).refine(key, progress_bar=False)
        moves = posterior.to_inference_data(key, 8192, groups="sample_stats")["sample_stats"]
        # The rows say nothing of x, as z takes up any noise.
        assert np.quantile(posterior.sample(key, 8192)["x"], 0.95) == pytest.approx(1.645, abs=0.25)
        assert np.mean(moves["acceptance_rate"].values < np.exp(-20)) < 0.015
