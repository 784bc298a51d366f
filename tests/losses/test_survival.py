"""Robust losses for a time and a flag."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import integrate, special, stats

from numpyro_gvi import BetaLoss, Censored, GammaLoss, GVIError, LogLoss, Observation, findings
from numpyro_gvi.losses.integrals import log_power_integral
from numpyro_gvi.losses.integrals.weibull_window import log_lower_gamma
from numpyro_gvi.losses.survival import with_limits
from tests.models import KEY, fit

slow = pytest.mark.slow


def test_the_incomplete_gamma_function_and_its_gradient(precision):
    shape, x = np.meshgrid([0.1, 0.8, 1.5, 3.0], [1e-6, 0.3, 2, 4.99, 5.01, 12, 1e4])

    def wanted(shape, log_x):
        return np.log(special.gammainc(shape, np.exp(log_x))) + special.gammaln(shape)

    found = jax.jit(jax.vmap(jax.value_and_grad(log_lower_gamma, (0, 1))))(shape.ravel(), np.log(x).ravel())
    shape, log_x = shape.ravel(), np.log(x).ravel()
    np.testing.assert_allclose(found[0], wanted(shape, log_x), atol=5e-6, rtol=1e-6)
    for slope, step in zip(found[1], 1e-6 * np.eye(2), strict=True):
        difference = wanted(shape + step[0], log_x + step[1]) - wanted(shape - step[0], log_x - step[1])
        np.testing.assert_allclose(slope, difference / 2e-6, atol=3e-4, rtol=3e-4)


LAWS = {
    "Weibull": (dist.Weibull(300.0, 1.5), stats.weibull_min(1.5, scale=300)),
    "Exponential": (dist.Exponential(1 / 300), stats.expon(scale=300)),
    "LogNormal": (dist.LogNormal(5.0, 0.7), stats.lognorm(0.7, scale=np.exp(5))),
    "Gamma": (dist.Gamma(3.0, 0.01), stats.gamma(3, scale=100)),
}


@pytest.mark.parametrize("name", [*list(LAWS)[:3], pytest.param("Gamma", marks=slow)])
def test_the_integral_for_a_time_and_for_its_log(name):
    law, twin = LAWS[name]
    site = Observation.of("t", Censored(law, high=400.0), 10.0)
    for in_logs in (False, True)[name == "LogNormal" :]:
        found = log_power_integral(with_limits(site, in_logs)[0].distribution, 0.5, KEY)
        between = integrate.quad(lambda t, m=in_logs: twin.pdf(t) ** 1.5 * t ** (0.5 * m), 0, 400)[0]
        assert found == pytest.approx(np.log(between + twin.sf(400) ** 1.5), abs=1e-4)


def observed(rows, end=np.inf, seed=0):
    random = np.random.default_rng(seed)
    x = random.normal(size=rows)
    times, limits = (
        300 * np.exp(x / 2) * random.weibull(1.5, rows),
        np.minimum(random.exponential(400, rows), end),
    )
    return x, np.minimum(times, limits), times <= limits


def test_the_limits_have_the_law_of_the_censoring_and_are_independent_of_the_times():
    _, times, event = observed(20_000, end=500)
    site = Observation.of("t", dist.RightCensoredDistribution(dist.Weibull(1.0, 1.0), ~event), times)
    limits, times = np.asarray(with_limits(site, True)[0].distribution.high), np.float32(times)
    np.testing.assert_array_equal(limits > times, event)
    # Exponential limits have no memory, so beyond an early event they are as from 0.
    for own in (limits, (limits - times)[event & (times < 30)]):
        np.testing.assert_allclose(np.quantile(own, [0.3, 0.6]), -400 * np.log([0.7, 0.4]), atol=30)
    assert limits.max() == 500


def weibull(x):
    b = numpyro.sample("b", dist.Normal(0, 10).expand([2]))
    return dist.Weibull(jnp.exp(b[0] + b[1] * x), numpyro.sample("shape", dist.LogNormal(0, 1)))


def survival(x, times, event):
    numpyro.sample("t", dist.RightCensoredDistribution(weibull(x), ~event), obs=times)


@pytest.mark.parametrize("loss", [BetaLoss(0.5), GammaLoss(0.5)], ids=str)
@pytest.mark.parametrize("side", ["Right", "Left"])
def test_the_expected_gradient_is_zero_at_the_truth(loss, side):
    """Follow-up ends early here, which weights of one over the chance of being seen would get wrong."""
    random, sign = np.random.default_rng(0), 1 if side == "Right" else -1
    times = 300 * random.weibull(1.5, 40_000)
    limits = np.minimum(random.exponential(400, 40_000), 350)
    seen, censored = sign * np.minimum(sign * times, sign * limits), sign * times > sign * limits

    def rows(point, seen, censored):
        law = getattr(dist, f"{side}CensoredDistribution")(dist.Weibull(*jnp.exp(point)), censored)
        return loss.pointwise(Observation.of("t", law, seen), KEY)

    slopes = jax.jit(jax.jacfwd(rows))(np.log([300, 1.5]), seen, censored)
    np.testing.assert_array_less(np.abs(slopes.mean(0)), 3 * slopes.std(0) / 200)


@slow
@pytest.mark.parametrize("wrong", [0, 100])
def test_a_survival_regression_is_right_with_and_without_outliers(wrong):
    x, times, event = observed(2000)
    plain = fit(survival, x, times, event).summary()
    times[:wrong] *= 100
    posterior = fit(survival, x, times, event, loss=GammaLoss(0.5) if wrong else BetaLoss(0.5))
    summary = posterior.summary()
    assert not posterior.notes and "Kaplan-Meier" in posterior.estimators["t"]
    np.testing.assert_array_less(np.abs(summary["mean"] - [np.log(300), 0.5, 1.5]), 2.5 * summary["sd"])
    assert np.all(summary["sd"] > plain["sd"]) and np.all(summary["sd"] < 1.6 * plain["sd"])


@slow
def test_left_censored_normal_data_in_any_units():
    random = np.random.default_rng(0)
    values, limits = random.normal(2, 1, 500), random.normal(1.5, 1, 500)

    def model(y, censored, unit):
        loc, scale = numpyro.sample("loc", dist.Normal(0, 10)), numpyro.sample("scale", dist.HalfNormal(5))
        numpyro.sample(
            "y", dist.LeftCensoredDistribution(dist.Normal(loc * unit, scale * unit), censored), obs=y
        )

    first, second = (
        fit(
            model, unit * np.maximum(values, limits), values < limits, np.array(unit), loss=BetaLoss(0.5)
        ).summary()
        for unit in (1.0, 1000.0)
    )
    np.testing.assert_array_less(np.abs(first["mean"] - [2, 1]), 2.5 * first["sd"])
    np.testing.assert_allclose(first[["mean", "sd"]], second[["mean", "sd"]], rtol=0.02)


@slow
def test_censoring_by_a_mask_and_a_factor_gets_the_form_to_use():
    def model(x, times, event):
        law = weibull(x)
        numpyro.sample("t", law.mask(event), obs=times)
        numpyro.factor("alive", jnp.where(event, 0, -((times / law.scale) ** law.concentration)).sum())

    with pytest.warns(findings.CensoredByHand, match="'alive'.*RightCensoredDistribution"):
        fit(model, *observed(300), loss=BetaLoss(0.5))
    assert not fit(model, *observed(300), loss={"t": BetaLoss(0.5), "alive": LogLoss()}).notes


def test_interval_censoring_is_refused_with_the_reason():
    def model(y):
        law = dist.Normal(numpyro.sample("mu", dist.Normal()), 1)
        numpyro.sample(
            "y", dist.IntervalCensoredDistribution(law, np.zeros(3, bool), np.zeros(3, bool)), obs=y
        )

    with pytest.raises(GVIError, match=r"'y'.*every interval in which a row might have been found"):
        fit(model, np.array([[0.0, 1], [1, 2], [0, 2]]), loss=BetaLoss(0.5))
