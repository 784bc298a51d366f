"""A fit says honestly how it ended."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import optax
import pytest

from numpyro_gvi import GVI, BetaLoss, GVIWarning
from numpyro_gvi.fitting import optimise
from tests.models import KEY, NEWCOMB, Y, design, fit, normal_mean, regression


def own_guide(y):
    scale = numpyro.param("scale", 1.0, constraint=dist.constraints.positive)
    numpyro.sample("mu", dist.Normal(numpyro.param("loc", 0.0), scale))


def vague_mean(y):
    numpyro.sample("y", dist.Normal(numpyro.sample("mu", dist.Normal(0, 1e4)), 1), obs=y)


def test_a_fit_stops_by_itself():
    posterior = fit(normal_mean, Y)
    assert posterior.status == "converged" and len(posterior.losses) < 3000 and not posterior.notes
    np.testing.assert_allclose(posterior.summary().loc["mu", ["mean", "sd"]], [0.04, 0.2**0.5], atol=0.01)


def test_too_few_steps_warn_and_can_be_resumed():
    gvi = GVI(vague_mean, own_guide)
    with pytest.warns(GVIWarning, match="max_steps"):
        early = gvi.fit(KEY, Y + 1000, max_steps=100, progress_bar=False)
    assert early.status == "max_steps" and len(early.losses) == 100
    later = gvi.fit(KEY, Y + 1000, init_state=early.state, progress_bar=False)
    assert later.status == "converged"
    np.testing.assert_allclose([later.params["loc"] - 1000, later.params["scale"]], [0.05, 0.5], atol=0.015)


def test_a_step_size_too_small_to_arrive_is_never_called_converged():
    with pytest.warns(GVIWarning, match="max_steps"):
        fit(vague_mean, Y + 1000, guide=own_guide, optim=optax.adam(1e-5), max_steps=8000)


def test_a_step_size_too_large_is_lowered():
    posterior = fit(vague_mean, Y, guide=own_guide, optim=optax.adam(0.3))
    np.testing.assert_allclose([posterior.params["loc"], posterior.params["scale"]], [0.05, 0.5], atol=0.015)


@pytest.mark.parametrize(
    ("steps", "size", "status"),
    [(3000, 0.01, "converged"), (3000, 1e-4, "max_steps"), (50, 0.01, "max_steps")],
)
@pytest.mark.filterwarnings("ignore::numpyro_gvi.findings.MaxSteps")
def test_the_status_of_a_run(steps, size, status):
    gvi = GVI(vague_mean, own_guide, optax.adam(size))
    assert gvi.posterior(gvi.run(KEY, steps, Y + 3, progress_bar=False), Y + 3).status == status


def test_a_step_that_is_not_finite_keeps_the_last_good_state_and_names_the_site():
    def model():
        mu = numpyro.sample("mu", dist.Normal(1, 1))
        numpyro.sample("y", dist.Normal(jnp.sqrt(mu), 1, validate_args=False), obs=0.0)

    def guide():
        scale = numpyro.param("scale", 0.1, constraint=dist.constraints.positive)
        numpyro.sample("mu", dist.Normal(numpyro.param("loc", 1.0), scale))

    gvi = GVI(model, guide, optax.adam(0.02))
    with pytest.warns(GVIWarning, match=r"at step \d+, where the loss at 'y' was nan"):
        posterior = gvi.fit(KEY, progress_bar=False)
    assert (
        posterior.status == "diverged"
        and 0 < posterior.params["loc"] < 1
        and np.isfinite(posterior.losses).all()
    )
    with pytest.warns(GVIWarning, match="the loss at 'y' was nan"):
        result = gvi.run(KEY, 500, progress_bar=False)
    with pytest.warns(GVIWarning, match="diverged"):
        assert gvi.posterior(result).status == "diverged"
    assert result.params["loc"] == posterior.params["loc"] and np.isnan(result.losses[-1])
    skipping = gvi.run(KEY, 500, progress_bar=False, stable_update=True)
    assert np.isfinite(skipping.losses).sum() > len(posterior.losses) and np.isfinite(skipping.params["loc"])


@pytest.mark.slow
def test_a_power_integral_that_diverges_is_named():
    def model(y):
        shape = numpyro.sample("shape", dist.LogNormal(0, 1))
        numpyro.sample("y", dist.Gamma(shape, 1.0), obs=y)

    with pytest.warns(GVIWarning, match="the loss at 'y' was inf.*lower β"):
        fit(model, np.random.default_rng(0).gamma(0.2, size=100) + 1e-20, loss=BetaLoss(0.5, weight=1.0))


def test_a_fit_that_ignores_most_rows_is_stalled():
    def guide(y):
        numpyro.sample("mu", dist.Normal(numpyro.param("loc", 0.0), 0.1))

    with pytest.warns(GVIWarning, match="ignores 4 of the 4 rows of 'y'"):
        assert fit(vague_mean, Y + 1000, guide=guide, loss=BetaLoss(0.5, 1.0)).status == "stalled"
    with pytest.warns(GVIWarning, match="ignores 4 of the 4 rows of 'y'"):
        GVI(vague_mean, guide, optax.adam(0.01), BetaLoss(0.5)).run(KEY, 100, Y + 1000, progress_bar=False)


@pytest.mark.slow
def test_a_fit_that_ends_at_a_vague_prior_is_stalled():
    rng = np.random.default_rng(0)
    x = design(*rng.normal(size=(5, 20)))
    y = x @ rng.normal(size=6) + rng.normal(size=20)
    with pytest.warns(GVIWarning, match="ended at the prior.*[Tt]ighten the priors"):
        assert (
            fit(regression, x, y, 100.0, loss=BetaLoss(0.5, weight=0.5), max_steps=10_000).status == "stalled"
        )
    assert fit(regression, x, y, 0.02, loss=BetaLoss(0.1)).status == "converged"


@pytest.mark.slow
def test_a_scale_that_collapses_onto_ties_is_caught():
    x, y = NEWCOMB
    with pytest.warns(GVIWarning, match="'y'.* collapse.? onto tied values"):
        posterior = fit(
            regression, x, np.where(np.arange(len(y)) < 45, 28.0, y), loss=BetaLoss(0.5), max_steps=5000
        )
    assert posterior.status != "converged"


@pytest.mark.slow
def test_an_event_so_wide_that_few_rows_count_is_caught():
    def model(y):
        mu = numpyro.sample("mu", dist.Normal(0, 1))
        with numpyro.plate("rows", len(y)):
            numpyro.sample("y", dist.Normal(mu, 1).expand([100]).to_event(1), obs=y)

    y = np.random.default_rng(0).normal(size=(200, 100))
    with pytest.warns(GVIWarning, match="event of 100 values"):
        assert fit(model, y, loss=BetaLoss(0.5), max_steps=2000).status == "stalled"
    assert fit(model, y, loss=BetaLoss(0.02)).status == "converged"


def test_ctrl_c_keeps_what_was_learned(monkeypatch):
    chunks, calls = optimise.chunks, iter(range(100))

    def interrupted(*args, **kwargs):
        if next(calls) == 2:
            raise KeyboardInterrupt
        return chunks(*args, **kwargs)

    monkeypatch.setattr(optimise, "chunks", interrupted)
    with pytest.warns(GVIWarning, match="interrupted"):
        posterior = fit(vague_mean, Y + 3, guide=own_guide, key=jax.random.key(1))
    assert len(posterior.losses) == 512 and posterior.params["loc"] == pytest.approx(3.05, abs=0.3)
