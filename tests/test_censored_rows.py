"""Censored data as a user meets them: flags, far rows, replicates and tail probabilities."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpyro.contrib.control_flow import scan
from numpyro.infer import Trace_ELBO
from scipy import optimize, special, stats

from numpyro_gvi import BetaLoss, Censored, GVIError, LogLoss, Observation
from numpyro_gvi.result.censored_tails import censored_chances
from numpyro_gvi.tracing.data_checks import check_integers
from numpyro_gvi.tracing.model import bind_model
from numpyro_gvi.tracing.predictive import replicate
from tests.models import KEY, fit

slow = pytest.mark.slow


def weibull():
    return dist.Weibull(
        numpyro.sample("scale", dist.LogNormal(5, 2)), numpyro.sample("shape", dist.LogNormal())
    )


def survival(days, died):
    numpyro.sample("days", dist.RightCensoredDistribution(weibull(), ~died), obs=days)


def study(rows, seed=0, follow_up=400):
    random = np.random.default_rng(seed)
    lives, follow_ups = 300 * random.weibull(1.5, rows), random.exponential(follow_up, rows)
    return np.minimum(lives, follow_ups), lives <= follow_ups


DAYS, DIED = np.array([100.0, 200, 300, 400]), np.array([0, 1, 1, 0])
Right = dist.RightCensoredDistribution


def observing(likelihood):
    def model(died):
        law = likelihood(weibull(), died)
        numpyro.sample("days", law, obs=np.c_[DAYS, 2 * DAYS] if law.event_shape else DAYS)

    return model


def in_a_scan(died):
    law = weibull()

    def step(carry, row):
        return carry, numpyro.sample("days", Right(law, ~row[1]), obs=row[0])

    scan(step, 0.0, (jnp.asarray(DAYS), died))


def by_hand(died):
    law = weibull()
    numpyro.factor("days", jnp.where(~died, -((DAYS / law.scale) ** law.concentration), law.log_prob(DAYS)))


@pytest.mark.parametrize(
    ("model", "died"),
    [
        (observing(lambda law, died: Right(law, ~died)), DIED),
        (observing(lambda law, died: dist.LeftCensoredDistribution(law, censored=died)), ~DIED),
        (observing(lambda law, died: dist.IntervalCensoredDistribution(law, False, ~died)), DIED),
        (observing(lambda law, _: Right(law, ~DIED)), None),
        (observing(lambda law, died: law.mask(~died)), DIED),
        (by_hand, DIED),
        pytest.param(observing(lambda law, _: law.mask(~DIED.astype(np.uint8))), None, marks=slow),
        pytest.param(observing(lambda law, died: Right(law, (~died).astype(bool))), DIED, marks=slow),
        pytest.param(observing(lambda law, died: Right(law, ~died)), pd.Series(DIED), marks=slow),
        pytest.param(
            observing(lambda law, died: Right(law, ~died)), pd.Series(DIED > 0, dtype=object), marks=slow
        ),
        pytest.param(observing(Right), DIED + 1, marks=slow),
        pytest.param(observing(Right), np.array([0, np.nan, np.nan, 1]), marks=slow),
        pytest.param(in_a_scan, DIED, marks=slow),
    ],
)
def test_flags_that_are_neither_true_nor_false_are_refused(model, died):
    with pytest.raises(GVIError, match=r"'days' depends on a flag .* rows (1, 2|0, 1, 2, 3)\. .*`died == 0`"):
        fit(model, died)


@slow
@pytest.mark.parametrize("loss", [BetaLoss(0.3), Trace_ELBO()], ids=["beta", "stock"])
def test_under_any_loss(loss):
    with pytest.raises(GVIError, match="'days' depends on a flag"):
        fit(survival, DAYS, DIED, loss=loss)


@pytest.mark.parametrize("flags", [lambda died: 1 - died, lambda died: ~died & jnp.ones(4, int)])
def test_integers_that_are_read_rightly_pass(flags):
    model, data = bind_model(observing(lambda law, died: Right(law, flags(died))), (DIED,), {})
    check_integers(model, data, [])
    np.testing.assert_array_equal(model.run(data, {}, KEY).sites["days"]["fn"].censored, DIED == 0)


def test_flags_over_a_masked_base_are_refused_with_the_form_to_use():
    with pytest.raises(GVIError, match=r"'days' censors a masked .* to the censored distribution"):
        fit(observing(lambda law, died: Right(law.mask(DAYS > 100), died == 0)), DIED)


def test_the_open_end_of_an_interval_may_hold_anything():
    def model(ends, left, right):
        numpyro.sample("days", dist.IntervalCensoredDistribution(weibull(), left, right), obs=ends)

    left, right = np.array([True, False, False, False]), np.array([False, True, False, False])
    stand_ins = np.array([[1.0, 200], [300, 1], [100, 400], [500, 1]])
    ends = np.array([[-np.inf, 200], [300, np.nan], [100, 400], [500, np.inf]])
    found = fit(model, ends, left, right).summary()
    wanted = fit(model, stand_ins, left, right | np.isinf(ends[:, 1])).summary()
    np.testing.assert_allclose(found, wanted, rtol=0.01)
    with pytest.raises(GVIError, match=r"NaN or infinite in row 1\."):
        fit(model, ends, right, left)


def test_one_row_censored_far_out_and_what_is_predicted():
    days, died = 300 * np.random.default_rng(0).weibull(1.5, 500), np.arange(500) > 0
    days[0] = 30_000
    posterior = fit(survival, days, died)
    shape, _, scale = stats.weibull_min.fit(stats.CensoredData.right_censored(days, ~died), floc=0)
    summary = posterior.summary()
    np.testing.assert_array_less(np.abs(summary["mean"] - [scale, shape]), 0.3 * summary["sd"])
    # All follow-up ends on day 200 here.
    short = np.minimum(days, 200), days < 200
    law = stats.weibull_min(shape, scale=scale)
    assert np.mean(posterior.predict(KEY, *short)["days"] == 200) == pytest.approx(law.sf(200), abs=0.01)
    assert np.mean(posterior.predict(KEY, None, short[1])["days"] > 900) == pytest.approx(
        law.sf(900), abs=0.01
    )
    with pytest.raises(GVIError, match="'days' depends on a flag"):
        posterior.predict(KEY, days, died.astype(int))


def sound_rows(kind, seed, rows=20_000):
    """A true law, and data that it and some limits gave."""
    random, law = np.random.default_rng(seed), dist.Weibull(300.0, 1.5)
    lives, limits = 300 * random.weibull(1.5, rows), random.exponential(100 if kind == "heavy" else 400, rows)
    if kind.endswith("counts"):
        law, lives, limits = dist.Poisson(4.0), random.poisson(4, rows), random.poisson(4, rows)
    if kind == "known":
        return Censored(law, 20.0, 700.0), np.clip(lives, 20, 700)
    if kind.startswith("left"):
        return dist.LeftCensoredDistribution(law, lives <= limits), np.maximum(lives, limits)
    law = Right(law, lives > limits)
    if kind == "mixture":
        law = dist.MixtureGeneral(dist.Categorical(np.full((rows, 2), 0.5)), [law, law])
    return law, np.minimum(lives, limits)


@pytest.mark.parametrize("kind", ["right", "left", "counts", "left counts", "mixture"])
def test_replicates_have_the_law_of_the_data(kind):
    draw = jax.jit(lambda law, value, key: replicate(Observation.of("y", law, value), key))
    for seed in range(3):
        law, value = sound_rows(kind, seed)
        assert stats.ks_2samp(draw(law, value, jax.random.key(seed)), value).statistic < 0.02


@jax.jit
def chances(law, value):
    return censored_chances(lambda _: Observation.of("y", law, value), jax.random.split(KEY, 1))


@pytest.mark.parametrize(
    "kind", ["right", "left", "known", *(pytest.param(k, marks=slow) for k in ("heavy", "mixture"))]
)
def test_the_chances_of_sound_rows_are_uniform(kind):
    for seed in range(3):
        found = chances(*sound_rows(kind, seed))
        # Known limits put masses of 1.7% and 2.8% on single values, and these levels lie beside them.
        for level in (0.025, 0.08, 0.3) if kind == "known" else (0.01, 0.05, 0.3, 0.6):
            assert np.mean(found < level) == pytest.approx(level, abs=4 * np.sqrt(level / 20_000))


def test_an_interval_is_taken_at_its_least_surprising():
    value, flags = np.array([[2.0, 3], [-1, 1], [0, -2], [3, 3]]), np.arange(4) == 2
    found = chances(dist.IntervalCensoredDistribution(dist.Normal(), flags, False), value)
    np.testing.assert_allclose(found, 2 * stats.norm.sf([2, -1, 2, 3]), rtol=1e-5)


@slow
@pytest.mark.parametrize("loss", [LogLoss(), BetaLoss(0.3)], ids=str)
def test_a_true_model_passes_its_checks(loss):
    for seed in range(3):
        days, died = study(2000, seed)
        posterior = fit(survival, days, died, loss=loss, key=jax.random.key(seed))
        assert np.mean(posterior.tail_probabilities(*study(8000, 9))["days"] < 0.05) == pytest.approx(
            0.05, abs=0.015
        )
        means = posterior.to_inference_data(KEY).posterior_predictive["days"].values.mean(-1)
        assert abs(days.mean() - means.mean()) < 3 * means.std()
    days[np.flatnonzero(died)[0]] = days[np.flatnonzero(~died)[0]] = 3000
    assert np.all(posterior.tail_probabilities(days, died)["days"][days == 3000] < 1e-6)


@slow
def test_the_weights_of_a_new_group_count_replicates_as_censored_only_if_they_are():
    def model(days, died):
        numpyro.sample("idle", dist.Normal())
        survival(days, died)

    days, died = study(300)
    posterior = fit(model, days, died, loss=BetaLoss(0.3))
    found, wanted = (
        own.observation_weights(days, died)["days"] for own in (posterior.afresh("idle"), posterior)
    )
    assert np.mean(np.abs(found - wanted)) < 0.04


@slow
def test_intervals_are_fitted_predicted_and_left_out_of_the_predictive_check():
    def model(days, counts):
        law = dist.IntervalCensoredDistribution(weibull(), np.zeros(len(days), bool), False)
        numpyro.sample("days", law.mask(counts), obs=days)

    low = np.r_[30_000, 100 * np.floor(3 * np.random.default_rng(0).weibull(1.5, 300))]
    days, counts = np.c_[low, low + 100], np.arange(301) < 300
    days[-1] = np.nan
    posterior = fit(model, days, counts)

    def minus_log_likelihood(point):
        hazards = (days[:-1] / np.exp(point[0])) ** np.exp(point[1])
        return np.sum(hazards[:, 0] - np.log(-np.expm1(hazards[:, 0] - hazards[:, 1])))

    best, summary = (
        np.exp(optimize.minimize(minus_log_likelihood, [5, 0], method="Nelder-Mead").x),
        posterior.summary(),
    )
    np.testing.assert_array_less(np.abs(summary["mean"] - best), 0.3 * summary["sd"])
    assert posterior.predict(KEY, days, counts)["days"].shape == (1000, 301)
    assert "days" not in getattr(posterior.to_inference_data(KEY), "posterior_predictive", ())
    assert posterior.tail_probabilities(days, counts)["days"][0] < 1e-6


@slow
def test_a_far_row_where_a_discrete_latent_joins_the_rows():
    def model(days):
        scale = jnp.array([1.0, 2.0])[numpyro.sample("kind", dist.Bernoulli(0.5))]
        with numpyro.plate("rows", 2):
            numpyro.sample("days", Right(dist.Exponential(1 / scale), True), obs=days)

    bound, data = bind_model(model, (np.array([1.0, 99]),), {})
    (site,) = bound.run(data, {}, KEY).observations.values()
    assert site.log_prob() == pytest.approx(special.logsumexp([-100, -50], b=0.5))


@slow
def test_a_masked_base_under_a_robust_loss():
    def model(y, seen):
        numpyro.sample(
            "y", Censored(dist.Normal(numpyro.sample("mu", dist.Normal(0, 10))).mask(seen), 0.0), obs=y
        )

    y = np.maximum(np.random.default_rng(0).normal(size=100), 0)
    masked = fit(model, np.r_[y, np.full(100, 2.0)], np.arange(200) < 100, loss=BetaLoss(0.3))
    dropped = fit(model, y, np.ones(100, bool), loss=BetaLoss(0.3))
    np.testing.assert_allclose(masked.summary(), dropped.summary(), atol=0.02)
