"""Predictions and weights for groups that the fit has not seen, and along a scan."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpyro import handlers
from numpyro.contrib.control_flow import scan
from numpyro.infer.autoguide import AutoNormal
from numpyro.infer.reparam import LocScaleReparam
from scipy import stats

from numpyro_gvi import BetaLoss, GVIError, Posterior
from tests.models import KEY, fit

slow = pytest.mark.slow
RANDOM = np.random.default_rng(0)
SUBJECT, SPREAD, NOISE, DRAWS = np.repeat(np.arange(6), 5), 3.0, 0.5, 4000
SCORES = RANDOM.normal(10, SPREAD, 6)[SUBJECT] + RANDOM.normal(0, NOISE, 30)


def subjects(count, subject, y=None):
    mu = numpyro.sample("mu", dist.Normal(0, 20))
    with numpyro.plate("subjects", count):
        level = numpyro.sample("level", dist.Normal(mu, SPREAD))
    with numpyro.plate("rows", len(subject)):
        numpyro.sample("y", dist.Normal(level[subject], NOISE), obs=y)


def by_hand(count, subject, y=None):
    def normal(name, start):
        scale = numpyro.param(f"{name}_scale", jnp.ones_like(start), constraint=dist.constraints.positive)
        numpyro.sample(name, dist.Normal(numpyro.param(f"{name}_loc", start), scale))

    normal("mu", 10.0)
    with numpyro.plate("subjects", count):
        normal("level", jnp.full(count, 10.0))


@pytest.fixture(scope="module")
def robust():
    return fit(subjects, 6, SUBJECT, SCORES, loss=BetaLoss(0.3))


def predictive(posterior):
    """A new subject's row is Normal, given that mu is."""
    mean, sd = posterior.summary().loc["mu", ["mean", "sd"]]
    return mean, sd, np.sqrt(sd**2 + SPREAD**2 + NOISE**2)


def assert_new_subjects(posterior, count):
    mean, sd, total = predictive(posterior)
    y = posterior.afresh("subjects").predict(KEY, count, np.array([0, 0, count - 1]), num_samples=DRAWS)["y"]
    np.testing.assert_allclose(y.mean(0), mean, atol=4 * total / DRAWS**0.5)
    shared = sd**2 + SPREAD**2 * (count == 1)
    wanted = [total**2, total**2 - NOISE**2, shared]
    np.testing.assert_allclose(np.cov(y.T)[0], wanted, atol=4 * total**2 * (2 / DRAWS) ** 0.5)


@pytest.mark.parametrize("count", [pytest.param(6, marks=slow), 7])
def test_new_subjects_come_from_the_prior_given_the_fitted_parents(robust, count):
    assert_new_subjects(robust, count)


def test_a_new_subject_is_refused_with_the_remedy(robust):
    with pytest.raises(GVIError, match=r"'level' has shape \(7,\).*afresh\('subjects'\)"):
        robust.predict(KEY, 7, np.array([6]))
    for call in (
        lambda *args: robust.predict(KEY, *args),
        lambda *args: robust.observation_weights(*args, np.ones(2)),
    ):
        with pytest.raises(GVIError, match=r"'y' depends on an index past the end .* row Bo.*afresh"):
            call(6, pd.Series([5, 6], ["Al", "Bo"]))
    with pytest.raises(GVIError, match="different orders"):
        robust.predict(KEY, 6, pd.Series([0, 1]), pd.Series([9.0, 9.0])[::-1])
    with pytest.raises(GVIError, match=r"plates \['subjects', 'rows'\].*not 'subject'"):
        robust.afresh("subject").predict(KEY, 1, np.array([0]))


@slow
def test_a_new_subjects_rows_are_weighed_against_the_predictive(robust):
    mean, _, total = predictive(robust)
    z = np.array([0, 1, -2, 20])
    found = robust.afresh("level").observation_weights(2, np.array([0, 0, 1, 1]), mean + total * z)["y"]
    # p^β over its mean, for a Normal.
    np.testing.assert_allclose(found, 1.3**0.5 * np.exp(-0.3 * z**2 / 2), atol=0.08)


@slow
@pytest.mark.parametrize("loaded", [False, True])
@pytest.mark.parametrize(
    ("model", "guide"),
    [
        (subjects, lambda: None),
        (subjects, lambda: by_hand),
        (subjects, lambda: AutoNormal(subjects)),
        (handlers.reparam(subjects, {"level": LocScaleReparam(0)}), lambda: None),
    ],
    ids=["default", "by hand", "AutoNormal", "non-centred"],
)
def test_any_guide_serves_new_subjects_live_or_loaded(model, guide, loaded, tmp_path):
    posterior = fit(model, 6, SUBJECT, SCORES, guide=guide())
    if loaded:
        posterior.save(tmp_path / "fit.gvi")
        posterior = Posterior.load(tmp_path / "fit.gvi", model, guide())
    for count in (1, 9):
        assert_new_subjects(posterior, count)
    assert posterior.afresh("subjects").observation_weights(9, SUBJECT + 3, SCORES)["y"] == pytest.approx(1)


@slow
@pytest.mark.filterwarnings("ignore::numpyro_gvi.findings.PriorConflict")
def test_a_latent_that_depends_on_a_fresh_one_is_fresh_too():
    def model(y=None):
        with numpyro.plate("schools", 1):
            school = numpyro.sample("school", dist.Normal(0, 3))
        numpyro.sample("y", dist.Normal(numpyro.sample("pupil", dist.Normal(school, 4)), 0.1), obs=y)

    draws = fit(model, np.array([20.0])).afresh("schools").predict(KEY, num_samples=DRAWS)
    assert (
        set(draws) == {"school", "pupil", "y"}
        and stats.kstest(draws["y"][:, 0], "norm", (0, 5)).pvalue > 1e-3
    )


SERIES = np.array([0.0, 2.0, 1.5, -1.0, -2.5, -1.0, 1.0, 3.0])


def autoregression(y, length=8, reads_data=False):
    rho = numpyro.sample("rho", dist.Normal(0.8, 0.001))

    def step(last, value):
        drawn = numpyro.sample("y", dist.Normal(rho * last, 1), obs=value)
        return value if reads_data else drawn, None

    scan(step, 5.0, None if y is None else jnp.asarray(y), length)


@slow
def test_a_scan_is_predicted_one_step_ahead_or_along_a_fresh_path():
    posterior, steps = fit(autoregression, SERIES), np.arange(1, 9)
    ahead = posterior.predict(KEY, SERIES, num_samples=DRAWS)
    assert ahead.paths == {"y": "one step ahead"} and "one step ahead" in repr(ahead)
    np.testing.assert_allclose(ahead["y"].mean(0), 0.8 * np.append(5, SERIES[:-1]), atol=0.07)
    assert jax.tree.map(jnp.std, ahead)["y"] > 1
    for fresh in (
        posterior.afresh("y").predict(KEY, SERIES, num_samples=DRAWS),
        posterior.predict(KEY, None, num_samples=DRAWS),
    ):
        assert fresh.paths == {"y": "fresh path"}
        np.testing.assert_allclose(fresh["y"].mean(0), 5 * 0.8**steps, atol=0.11)
        np.testing.assert_allclose(fresh["y"].var(0), (1 - 0.64**steps) / 0.36, rtol=0.09)
    with pytest.raises(GVIError, match=r"No step of the scan depends on .*\['y'\]"):
        posterior.afresh("y").predict(KEY, SERIES, reads_data=True)


@slow
def test_a_scans_states_are_the_fitted_ones_or_a_fresh_path():
    def model(y):
        def step(level, value):
            level = numpyro.sample("level", dist.Normal(level, 1))
            numpyro.sample("y", dist.Normal(level, 0.1), obs=value)
            return level, None

        scan(step, 0.0, jnp.asarray(y))

    posterior = fit(model, SERIES)
    smoothed, fresh = (
        posterior.predict(KEY, SERIES),
        posterior.afresh("level").predict(KEY, np.zeros(12), num_samples=DRAWS),
    )
    assert smoothed.paths["y"].startswith("given the fitted states") and fresh.paths["y"] == "fresh path"
    np.testing.assert_allclose(smoothed["y"].mean(0), SERIES, atol=0.1)
    np.testing.assert_allclose(fresh["y"].var(0), np.arange(1, 13) + 0.01, rtol=0.09)
    with pytest.raises(GVIError, match=r"afresh\('level'\)"):
        posterior.afresh("y").predict(KEY, SERIES)
