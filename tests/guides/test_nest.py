"""A nest finds its scales from afar, where precise rows leave only a narrow ridge to follow."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import optimize, special, stats

from numpyro_gvi import GVI, findings
from numpyro_gvi.energy.nest import nest_about
from tests.models import KEY

GROUPS = 80
SIZES = np.random.default_rng(0).normal(size=GROUPS)


def scales_of(model, y, loc):
    with pytest.warns(match="max_steps"):
        energy = GVI(model).fit(KEY, y, max_steps=1, progress_bar=False)._fitted.energy
    return nest_about(energy, loc, np.full(len(loc), 0.01)).surrogate.scales


def test_a_factor_of_positive_effects_is_followed_as_their_location():
    def model(y):
        mean, shape = (numpyro.sample(name, dist.LogNormal(4, 5)) for name in ("mean", "shape"))
        frailty = numpyro.sample("frailty", dist.Gamma(shape, shape).expand([GROUPS]))
        numpyro.sample("y", dist.Poisson(mean * frailty), obs=y)

    def summed_out(logs):
        mean, shape = np.exp(logs)
        return np.sum((logs - 4) ** 2) / 50 - stats.nbinom.logpmf(y, shape, shape / (shape + mean)).sum()

    y = np.round(2e4 * np.exp(0.2 * SIZES))
    best = optimize.minimize(summed_out, [10.0, 3.0], method="Nelder-Mead").x
    np.testing.assert_allclose(scales_of(model, y, np.r_[6, 0, np.log(y) - 6]), best, atol=0.05)


@pytest.mark.parametrize("centred", [True, False])
def test_a_location_is_followed_while_the_noise_changes(centred):
    def model(y):
        top, tau, sigma = (numpyro.sample(name, dist.LogNormal(2, 9)) for name in ("top", "tau", "sigma"))
        effects = numpyro.sample("effects", dist.Normal(0, tau if centred else 1).expand([GROUPS]))
        numpyro.sample("y", dist.Normal(top * jnp.exp(effects if centred else tau * effects), sigma), obs=y)

    y = 3000 * np.exp(0.3 * SIZES) + 5 * np.random.default_rng(1).normal(size=(10, GROUPS))
    logs = np.log(y.mean(0))
    best = logs.mean(), np.log(logs.std()), np.log(y.var(0, ddof=1).mean()) / 2
    np.testing.assert_allclose(scales_of(model, y, np.r_[6, 0, 1, logs - 6]), best, atol=0.05)


@pytest.mark.slow
def test_the_scales_wait_for_effects_that_are_far_from_their_rows():
    def model(y):
        mean, size = numpyro.sample("mean", dist.Uniform()), numpyro.sample("size", dist.LogNormal(8, 9))
        rate = numpyro.sample("rate", dist.Beta(mean * size, (1 - mean) * size).expand([GROUPS]))
        numpyro.sample("y", dist.Binomial(5_000_000, rate), obs=y)

    rates = 0.3 + 0.003 * SIZES
    mean, size = rates.mean(), 0.21 / rates.var()
    found = scales_of(model, np.round(5e6 * rates), np.r_[0, 8, np.zeros(GROUPS)])
    np.testing.assert_allclose(found, [np.log(mean / (1 - mean)), np.log(size)], atol=0.1)


def test_effects_leave_rows_that_have_no_curvature_and_a_steep_slope():
    def model(y):
        tau = numpyro.sample("tau", dist.LogNormal(0, 1))
        effects = numpyro.sample("effects", dist.Normal(0, tau).expand([GROUPS]))
        numpyro.sample("y", dist.Binomial(40, logits=30 * effects), obs=y)

    def summed_out(log):
        grid = np.linspace(-6, 6, 601)[:, None]
        rows = stats.binom.pmf(y, 40, special.expit(30 * np.exp(log) * grid)) * stats.norm.pdf(grid)
        return log**2 / 2 - np.log(rows.sum(0)).sum()

    y = np.round(40 * special.expit(SIZES))
    best = optimize.minimize_scalar(summed_out, bounds=(-5, -2)).x
    np.testing.assert_allclose(scales_of(model, y, np.r_[0, np.ones(GROUPS)]), [best], atol=0.05)


def test_a_bounded_location_is_followed_along_its_curved_ridge():
    def model(y):
        exponent, tau = (
            numpyro.sample("exponent", dist.Uniform(0, 3)),
            numpyro.sample("tau", dist.HalfNormal()),
        )
        effects = numpyro.sample("effects", dist.Normal().expand([GROUPS]))
        numpyro.sample("y", dist.Normal(exponent + tau * effects, 0.002), obs=y)

    y = 0.4 + 0.05 * SIZES
    found = scales_of(model, y, np.r_[0, 0, y - 1.5])
    np.testing.assert_allclose(found, [np.log(y.mean() / (3 - y.mean())), np.log(y.std())], atol=0.05)


def test_the_scale_of_nearly_equal_effects_is_no_location():
    def model(y):
        mean, tau = numpyro.sample("mean", dist.Normal(0, 10)), numpyro.sample("tau", dist.HalfNormal(5))
        effects = numpyro.sample("effects", dist.Normal().expand([GROUPS]))
        numpyro.sample("y", dist.Normal(mean + tau * effects, 1e-4), obs=y)

    y = 1e-3 * SIZES
    found = scales_of(model, y, np.r_[0.5, 0, y - 0.5])
    np.testing.assert_allclose(found, np.log(y.var(ddof=1) - 1e-8) / 2, atol=0.05)


@pytest.mark.slow
def test_effects_far_smaller_than_their_prior_give_the_same_fit_in_any_unit():
    def model(y):
        tau, sigma = (numpyro.sample(name, dist.HalfNormal(5)) for name in ("tau", "sigma"))
        effects = numpyro.sample("effects", dist.Normal().expand([GROUPS]))
        numpyro.sample(
            "y", dist.Normal(numpyro.sample("mean", dist.Normal(0, 10)) + tau * effects, sigma), obs=y
        )

    y = 5 + SIZES + 0.3 * np.random.default_rng(1).normal(size=(5, GROUPS))
    usual, tiny = (
        GVI(model).fit(KEY, y * unit).summary(["tau", "sigma", "mean"]) / unit for unit in (0.1, 1e-8)
    )
    np.testing.assert_allclose((tiny["mean"] - usual["mean"]) / usual["sd"], 0, atol=0.2)
    np.testing.assert_allclose(tiny["sd"], usual["sd"], rtol=0.15)


def _in_dollars(y, centred, width=1.0):
    tau = numpyro.sample("tau", dist.HalfCauchy(width))
    effects = numpyro.sample("effects", dist.Normal(0, tau if centred else 1).expand([len(y)]))
    mean = numpyro.sample("mean", dist.Normal(0, 1e6)) + (effects if centred else tau * effects)
    numpyro.sample("y", dist.Normal(mean[:, None], numpyro.sample("sigma", dist.HalfCauchy(1))), obs=y)


@pytest.mark.parametrize(("groups", "centred"), [(40, False), (40, True), (400, True)])
def test_a_scale_leaves_its_priors_mode_for_effects_that_are_far_larger(groups, centred):
    random = np.random.default_rng(0)
    y = 3e5 + 5e4 * random.normal(size=(groups, 1)) + 2e4 * random.normal(size=(groups, 10))
    posterior, noise = GVI(_in_dollars).fit(KEY, y, centred), y.var(1, ddof=1).mean()
    found = posterior.summary(["tau", "sigma"])
    assert not posterior.notes
    assert np.all(abs(found["mean"] - np.sqrt([y.mean(1).var(ddof=1) - noise / 10, noise])) < found["sd"] / 2)


@pytest.mark.slow
def test_two_modes_of_a_scale_get_a_note_whose_remedy_works():
    rows = np.random.default_rng(0).normal(size=(GROUPS, 10))
    rows, spread = rows - rows.mean(1, keepdims=True), (SIZES - SIZES.mean()) / SIZES.std()
    logs = np.linspace(-6, 20, 521)

    def mass_above(y):
        """By quadrature over both scales."""
        noise = y.var(1, ddof=1).mean() * np.exp(np.linspace(-0.3, 0.4, 71))[:, None]
        between = np.exp(2 * logs) + noise / 10
        within = 9 * GROUPS * np.log(noise) + 10 * y.var(1).sum() / noise
        energy = within + (GROUPS - 1) * np.log(between) + GROUPS * y.mean(1).var() / between
        mass = special.softmax(-energy / 2 - np.log(np.cosh(logs))).sum(0)
        return mass[logs > 7].sum()

    size = optimize.brentq(lambda size: mass_above(1e6 * (rows + size * spread[:, None])) - 0.5, 0.3, 1)
    y = 1e6 * (rows + size * spread[:, None])
    with pytest.warns(findings.RivalMinimum, match="tau.*prior of the size"):
        GVI(_in_dollars).fit(KEY, y, False)
    assert not GVI(_in_dollars).fit(KEY, y, False, 1e6).notes
