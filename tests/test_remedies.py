"""Each case earns a note. Each of that note's remedies then gives a fit with no note, near the truth.

The remedies for wrong priors, vague ones, wild groups, censoring and unfinished fits are tested with those.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.infer.autoguide import AutoDelta, AutoLaplaceApproximation, AutoNormal

from numpyro_gvi import (
    GVI,
    MMD,
    AutoMixture,
    Batches,
    BetaLoss,
    GammaLoss,
    LogLoss,
    Renyi,
    TotalVariation,
    findings,
)
from tests.models import KEY, design, fit, quiet_fit, regression

pytestmark = pytest.mark.slow
NOISE = np.random.default_rng(0).normal(size=200)
X = np.linspace(10, 14, 200)


def earns(kind, words, posterior):
    notes = [note for note in posterior.notes if note.code == kind.__name__]
    assert notes and all(word in notes[0] for word in words), posterior.notes
    return posterior


def is_sound(posterior, **truths):
    assert posterior.status == "converged" and posterior.notes == []
    for name, truth in truths.items():
        draws = np.asarray(posterior.sample(KEY, 2000)[name])
        assert np.all(np.abs(draws.mean(0) - truth) < 3 * draws.std(0)), name


def location(y, prior_sd=10.0):
    mu, sigma = numpyro.sample("mu", dist.Normal(0, prior_sd)), numpyro.sample("sigma", dist.HalfNormal(5))
    numpyro.sample("y", dist.Normal(mu, sigma), obs=y)


def test_a_guide_that_misfits():
    data = design(X), 1 + 2 * X + NOISE
    narrow = quiet_fit(regression, *data, guide=AutoNormal(regression))
    earns(findings.GuideMisfit, ["refine", "leave the guide out"], narrow)
    is_sound(narrow.refine(KEY, progress_bar=False), b=[1, 2])
    is_sound(fit(regression, *data), b=[1, 2])


def test_a_rival_minimum():
    def squared(y, prior=dist.Normal):
        numpyro.sample("y", dist.Normal(numpyro.sample("root", prior(scale=3.0)) ** 2, 1), obs=y)

    earns(findings.RivalMinimum, ["with the priors", "AutoMixture"], quiet_fit(squared, 4 + NOISE))
    is_sound(fit(squared, 4 + NOISE, dist.HalfNormal), root=2)
    both = fit(squared, 4 + NOISE, guide=AutoMixture(squared, 2))
    assert np.mean(both.sample(KEY, 4000)["root"] > 0) == pytest.approx(0.5, abs=0.05) and both.notes == []


def test_a_plateau():
    def model(y, prior_sd):
        numpyro.sample("y", dist.Normal(numpyro.sample("mu", dist.Normal(0, prior_sd)), 1), obs=y)

    y = np.array([0.1, -0.2])
    earns(
        findings.Plateau, ["tighten the priors", "lower"], quiet_fit(model, y, 3.0, loss=BetaLoss(0.7, 2.5))
    )
    is_sound(fit(model, y, 0.5, loss=BetaLoss(0.7, 2.5)), mu=0)
    is_sound(fit(model, y, 3.0, loss=BetaLoss(0.1, 1.2)), mu=0)


def test_tied_values():
    def floored(y):
        mu, sigma = numpyro.sample("mu", dist.Normal(0, 10)), numpyro.sample("sigma", dist.Uniform(0.3, 5))
        numpyro.sample("y", dist.Normal(mu, sigma), obs=y)

    y, loss = np.round(0.4 * NOISE), BetaLoss(0.5, weight=1.0)
    earns(findings.TiedValues, ["keeps away from 0", "LogLoss"], quiet_fit(location, y, loss=loss))
    is_sound(fit(floored, y, loss=loss), mu=0)
    is_sound(fit(location, y, loss=LogLoss()), mu=0)


def test_wide_events():
    def model(y, events):
        numpyro.sample(
            "y", dist.Normal(numpyro.sample("mu", dist.Normal()), 1).expand([100]).to_event(events), obs=y
        )

    y = np.random.default_rng(0).normal(size=(60, 100))
    earns(findings.WideEvents, ["about 0.02", "no to_event"], quiet_fit(model, y, 1, loss=GammaLoss(0.5)))
    is_sound(fit(model, y, 1, loss=GammaLoss(0.02)), mu=0)
    is_sound(fit(model, y, 0, loss=GammaLoss(0.5)), mu=0)


def test_most_rows_discounted():
    def guide(y, prior_sd):
        numpyro.sample("mu", dist.Normal(numpyro.param("loc", 0.0), 0.07))

    def model(y, prior_sd):
        numpyro.sample("y", dist.Normal(numpyro.sample("mu", dist.Normal(0, prior_sd)), 1), obs=y)

    data, loss = (1000 + NOISE, 1e4), BetaLoss(0.5, 2.0)
    lost = quiet_fit(model, *data, guide=guide, loss=loss)
    earns(findings.MostRowsDiscounted, ["leave the guide out", "init_params"], lost)
    is_sound(fit(model, *data, loss=loss), mu=1000)
    is_sound(fit(model, *data, guide=guide, loss=loss, init_params={"loc": 999.0}), mu=1000)


def test_chains_that_wander_over_a_vague_prior():
    def cells(cell, y, prior_sd):
        means = numpyro.sample("means", dist.Normal(0, prior_sd).expand([4]))
        numpyro.sample("y", dist.Normal(means[cell], 1), obs=y)

    data = np.repeat(np.arange(4), [40, 40, 40, 1]), NOISE[:121]
    (note,) = quiet_fit(cells, *data, 1000.0, loss=BetaLoss(0.5, 2.0)).notes
    # How often the chains find the lone row's well is chance, and decides which of the two it is.
    assert note.code in ("ChainsDisagree", "FewEffectiveDraws") and "priors determine them" in note
    is_sound(fit(cells, *data, 1.0, loss=BetaLoss(0.5, 2.0)), means=0)
    is_sound(fit(cells, *data, 1000.0, loss=BetaLoss(0.5)), means=0)


def test_an_improper_posterior():
    def model(y, prior):
        numpyro.sample(
            "y", dist.Normal(numpyro.sample("a", prior()) + numpyro.sample("b", prior()), 1), obs=y
        )

    def flat():
        return dist.ImproperUniform(dist.constraints.real, (), ())

    earns(findings.Improper, ["proper prior"], quiet_fit(model, NOISE, flat))
    is_sound(fit(model, NOISE, dist.Normal), a=0)


@pytest.mark.parametrize(
    ("kind", "divergence"), [(findings.Collapsed, MMD()), (findings.HeldAtPrior, 1e4 * TotalVariation())]
)
def test_a_divergence_that_gives_no_posterior(kind, divergence):
    def model(y):
        numpyro.sample("y", dist.Normal(numpyro.sample("mu", dist.Normal(0, 2)), 1), obs=y)

    earns(kind, ["KL() and Renyi(0.5)"], quiet_fit(model, 3 + NOISE, divergence=divergence, max_steps=4096))
    is_sound(fit(model, 3 + NOISE), mu=3)
    is_sound(fit(model, 3 + NOISE, divergence=Renyi(0.5)), mu=3)


@pytest.mark.parametrize("guide", [AutoDelta, AutoLaplaceApproximation])
def test_a_point_guide_in_a_funnel(guide):
    def model(y):
        tau = numpyro.sample("tau", dist.HalfNormal(2))
        numpyro.sample("y", dist.Normal(numpyro.sample("effects", dist.Normal(0, tau).expand([8])), 1), obs=y)

    failed = quiet_fit(model, NOISE[:8], guide=guide(model), max_steps=8192)
    earns(findings.NoMode, ["Leave the guide out"], failed)
    is_sound(fit(model, NOISE[:8]), effects=0)


def test_a_laplace_guide_on_a_kink():
    def model(y):
        numpyro.sample("y", dist.Laplace(numpyro.sample("mu", dist.Normal(0, 10)), 1), obs=y)

    failed = quiet_fit(model, NOISE[:51], guide=AutoLaplaceApproximation(model))
    earns(findings.NoCurvature, ["leave the guide out"], failed)
    is_sound(fit(model, NOISE[:51]), mu=0)


def test_a_power_integral_that_diverges():
    def model(y):
        numpyro.sample("y", dist.Gamma(numpyro.sample("shape", dist.LogNormal()), 1.0), obs=y)

    y = np.random.default_rng(0).gamma(0.2, size=100) + 1e-20
    failed = earns(findings.NotFinite, ["lower β", '"auto"'], quiet_fit(model, y, loss=BetaLoss(0.5, 1.0)))
    assert "step size" not in failed.notes[0]
    is_sound(fit(model, y, loss=BetaLoss(0.02, 1.0)), shape=0.2)
    is_sound(fit(model, y, loss=BetaLoss(0.5)), shape=0.2)


def test_a_breakdown():
    x, y = np.append(X[:70], X[:30] + 8), np.append(2 * X[:70] + 0.2 * NOISE[:70], 18 + 0.2 * NOISE[70:100])
    earns(findings.Breakdown, ["GammaLoss(0.5)"], quiet_fit(regression, design(x), y, loss=BetaLoss(0.05)))
    is_sound(fit(regression, design(x), y, loss=GammaLoss(0.5)), b=[0, 2])


def test_digits_that_float32_loses():
    def model(time, y):
        slope = numpyro.sample("slope", dist.Normal(0, 10))
        numpyro.sample("y", dist.Normal(slope * (time - jnp.mean(time)), 1), obs=y)

    time, y = 1.7e9 + X, 2 * (X - X.mean()) + NOISE
    with pytest.warns(findings.LostDigits, match="ubtract"):
        fit(model, time, y)
    is_sound(fit(model, time - time.mean(), y), slope=2)


def test_a_sound_model_that_float32_cannot_hold():
    def model(x, y):
        """A softplus, written so that it overflows."""
        numpyro.sample(
            "y", dist.Normal(jnp.log1p(jnp.exp(numpyro.sample("b", dist.Normal(10, 1)) * x)), 1), obs=y
        )

    earns(findings.NotFinite, ["enable_x64"], quiet_fit(model, X, 10 * X + NOISE))
    with jax.enable_x64(True):
        is_sound(fit(model, X, 10 * X + NOISE), b=10)


def test_a_range_too_vast_for_float32():
    def model(y, high):
        numpyro.sample("y", dist.Normal(numpyro.sample("mu", dist.Uniform(-high / 3, high)), 0.05), obs=y)

    y = 3 + 0.05 * NOISE
    earns(findings.NoWidth, ["enable_x64", "narrow that"], quiet_fit(model, y, 3e6))
    is_sound(fit(model, y, 30.0), mu=3)
    with jax.enable_x64(True):
        is_sound(fit(model, y, 3e6), mu=3)


def test_a_code_that_pins_a_slope():
    x, y = np.where(np.arange(200) < 10, -9999.0, X), 1 + 0.001 * X + NOISE
    earns(findings.DecisiveRows, ["-9999"], quiet_fit(regression, design(x), y, loss=BetaLoss(0.5)))
    is_sound(fit(regression, design(x[10:]), y[10:], loss=BetaLoss(0.5)), b=[1, 0])


def test_a_group_in_doubt():
    def model(y, spread):
        mu, tau = numpyro.sample("mu", dist.Normal(0, 5)), numpyro.sample("tau", dist.HalfNormal(spread))
        numpyro.sample(
            "y", dist.Normal(numpyro.sample("e", dist.Normal(mu, tau).expand([y.shape[1]])), 1), obs=y
        )

    y = NOISE[:160].reshape(20, 8) + NOISE[160:168] + 10 * (np.arange(8) == 0)
    call = partial(GVI(model, outlying_groups="e").fit, KEY, progress_bar=False)
    with pytest.warns(findings.GroupInDoubt, match="without those rows, or give the spread a prior"):
        call(y, 5.0)
    is_sound(call(y[:, 1:], 5.0), mu=0)
    is_sound(call(y, 0.7), mu=0)


def test_batches_that_run_out():
    batches = list(NOISE.reshape(4, 50))
    earns(findings.BatchesRanOut, ["not an iterator"], quiet_fit(location, Batches(iter(batches), 200)))
    is_sound(fit(location, Batches(batches, 200)), mu=0)


def test_paths_that_diverge_at_a_wall():
    def walled():
        numpyro.factor("wall", -1e6 * jax.nn.relu(numpyro.sample("theta", dist.Normal()) - 1) ** 2)

    def bounded():
        numpyro.factor(
            "wall", -1e6 * jax.nn.relu(numpyro.sample("theta", dist.TruncatedNormal(high=1.0)) - 1) ** 2
        )

    with pytest.warns(findings.RoughGeometry):
        GVI(walled).exact(KEY, num_chains=4)
    is_sound(GVI(bounded).exact(KEY, num_chains=4), theta=-0.29)


def test_too_few_draws():
    with pytest.warns(findings.Unreliable, match="Raise num_samples"):
        GVI(location).exact(KEY, NOISE, num_samples=20)
    is_sound(GVI(location).exact(KEY, NOISE, num_samples=1000), mu=0)


def test_a_power_in_doubt():
    x, y = np.append(X[:65], X[:35] + 20), np.append(2 * X[:65], np.full(35, 18)) + 0.2 * NOISE[:100]
    doubted = quiet_fit(regression, design(x), y, loss=BetaLoss("auto"))
    earns(findings.PowerInDoubt, ["GammaLoss(1)"], doubted)
    is_sound(fit(regression, design(x), y, loss=GammaLoss(1)), b=[0, 2])


def test_a_weight_that_cannot_calibrate_every_interval():
    def model(group, y, varies):
        b = numpyro.sample("b", dist.Normal(0, 10).expand([8]))
        log_sd = numpyro.sample("log_sd", dist.Normal(0, 3).expand([1 + varies]))
        numpyro.sample("y", dist.Normal(b[group], jnp.exp(log_sd[(group == 0) * int(varies)])), obs=y)

    group = np.arange(200) % 8
    data, loss = (group, np.where(group == 0, 10, 1) * NOISE), LogLoss("calibrated")
    earns(findings.CalibrationInDoubt, ["a spread that varies"], quiet_fit(model, *data, False, loss=loss))
    is_sound(fit(model, *data, True, loss=loss), b=0)


def test_a_loss_with_no_lower_bound():
    def model(y, prior):
        theta = numpyro.sample("theta", dist.Normal(0, 1).expand(y.shape))
        numpyro.sample("y", dist.Normal(theta, numpyro.sample("sigma", prior())), obs=y)

    call = partial(GVI(model).exact, KEY, NOISE[:3], method="smc", progress_bar=False)
    with pytest.warns(findings.Finding) as caught:
        doubted = call(partial(dist.LogNormal, 0, 0.3))
    assert caught and earns(findings.UnboundedLoss, ["keeps away from 0"], doubted)
    is_sound(call(partial(dist.Uniform, 0.5, 2)), theta=0)


def test_chains_that_cannot_cross_between_modes():
    def rippled():
        numpyro.factor("ripples", -20 * jnp.cos(20 * numpyro.sample("t", dist.Normal().expand([3]))).sum())

    def guide():
        numpyro.sample("t", dist.Normal(0, 1).expand([3]))

    smooth = earns(findings.Unconfirmed, ['method="smc"'], quiet_fit(rippled, guide=guide))
    with pytest.warns(findings.Finding):
        earns(findings.ChainsDisagree, ['method="smc"'], smooth.refine(KEY, progress_bar=False))
    crossed = GVI(rippled).exact(KEY, method="smc", progress_bar=False)
    is_sound(crossed, t=0)
    # The ripples are far finer than the prior, so they leave its spread as it is.
    np.testing.assert_allclose(crossed.sample(KEY, 4000)["t"].std(0), 1, atol=0.07)


def test_chains_allow_for_a_rounded_loss_or_ask_for_more_digits():
    def uptime(trials, successes):
        rate = numpyro.sample("rate", dist.Beta(5e5, 5).expand([len(successes)]))
        numpyro.sample("successes", dist.Binomial(trials, rate), obs=successes)

    def with_failures(trials):
        failures = np.random.default_rng(0).poisson(trials * 1e-5, 40)
        posterior = GVI(uptime).fit(KEY, trials, trials - failures, progress_bar=False)
        found = 1 - np.asarray(posterior.sample(KEY, 4000)["rate"], float)
        return posterior, (found * (trials + 5e5) - failures - 5) / np.sqrt(failures + 5)

    with pytest.warns(findings.ChainsDisagree, match="enable_x64"):
        with_failures(2 * 10**9)
    for trials, is_wide in ((3 * 10**8, False), (2 * 10**9, True)):
        with jax.enable_x64(is_wide):
            posterior, errors = with_failures(trials)
        assert not posterior.notes
        assert np.abs(errors.mean(0)).max() < 0.25 and np.abs(errors.std(0) - 1).max() < 0.15
