"""The start finds the right minimum on raw data, whatever the key and the units."""

from dataclasses import replace

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import optax
import pytest
from numpyro.infer import init_to_uniform
from numpyro.infer.autoguide import AutoMultivariateNormal, AutoNormal
from scipy import special, stats

from numpyro_gvi import GVI, BetaLoss, GammaLoss, Posterior, findings
from numpyro_gvi.findings import MaxSteps
from numpyro_gvi.path import solve
from numpyro_gvi.problem.binding import bind
from numpyro_gvi.reporting.live import Live
from tests.models import (
    EPILEPSY,
    KEY,
    NEWCOMB,
    PHONES,
    STACKLOSS,
    STARS,
    design,
    fit,
    poisson_regression,
    regression,
)

slow = pytest.mark.slow

# The means come from a separate implementation of the same objective, whitened by the Hessian.
PUBLISHED = {
    "phones": (regression, PHONES, 0.25, {"b[1]": 1.095}, 0.057),
    "stars": (regression, STARS, 0.5, {"b[1]": 2.775}, 0.72),
    "newcomb": (regression, NEWCOMB, 0.5, {"b[0]": 27.5}, 0.77),
    "stackloss": (regression, STACKLOSS, 0.25, {"b[1]": 0.80, "sigma": 3.4}, 0.18),
    "epilepsy": (
        poisson_regression,
        EPILEPSY,
        0.25,
        {"b[0]": 1.70, "b[1]": 0.045, "b[2]": 0.009, "b[3]": -0.29},
        None,
    ),
}


def assert_lands(summary, means):
    for label, mean in means.items():
        assert summary.loc[label, "mean"] == pytest.approx(mean, abs=summary.loc[label, "sd"] / 2)


def gaussian_stage(posterior):
    """The published means are the best Gaussian's, and chains may have taken its place."""
    return Posterior(Live(replace(posterior._live.result, sequel=None, chains=None))).summary()


def published_loss(name):
    """The references lack the log-loss that "auto" would add in two data sets. So those get its weight."""
    beta, sigma = PUBLISHED[name][2], {"stars": 0.42, "stackloss": 3.4}.get(name)
    return BetaLoss(
        beta, weight=(2 * np.pi * sigma**2) ** (beta / 2) * np.sqrt(1 + beta) if sigma else "auto"
    )


def quick(*names):
    return [name if name in names else pytest.param(name, marks=slow) for name in PUBLISHED]


@pytest.mark.parametrize("name", quick("phones"))
def test_ten_keys_of_ten_find_the_right_minimum(name):
    model, data, _, means, first_sd = PUBLISHED[name]
    for seed in range(10):
        posterior = fit(model, *data, key=jax.random.key(seed), loss=published_loss(name))
        assert posterior.status == "converged"
        assert_lands(gaussian_stage(posterior), means)
    if first_sd is not None:
        # The reference is the best Gaussian, which is the guide's first stage.
        place = list(posterior.summary().index).index(next(iter(means)))
        assert np.linalg.norm(posterior.params["auto_scale_tril"][place]) == pytest.approx(first_sd, rel=0.1)


@slow
@pytest.mark.parametrize("name", PUBLISHED)
def test_the_order_of_the_rows_does_not_matter(name):
    """The subsets depend on the order and not on the key, so this is what tries other subsets."""
    model, (x, y), _, means, _ = PUBLISHED[name]
    for seed in range(10):
        order = np.random.default_rng(seed).permutation(len(y))
        assert_lands(gaussian_stage(fit(model, x[order], y[order], loss=published_loss(name))), means)


@slow
@pytest.mark.parametrize("name", list(PUBLISHED)[:-1])
def test_the_posterior_is_free_of_units(name):
    """Of the Gaussian stage. Where the check is near its limit, chance decides whether another follows."""
    _, (x, y), beta, _, _ = PUBLISHED[name]

    def in_units(unit):
        return gaussian_stage(fit(regression, x, y * unit, unit, loss=BetaLoss(beta))) / unit

    plain = in_units(1.0)
    for scaled in map(in_units, (1000.0, 0.001)):
        assert (scaled - plain)[["mean", "sd"]].abs().div(plain["sd"], axis=0).max(axis=None) < 0.05


@slow
@pytest.mark.parametrize("name", PUBLISHED)
def test_run_with_an_autoguide_finds_the_same_minimum(name):
    model, data, beta, means, _ = PUBLISHED[name]
    gvi = GVI(model, AutoMultivariateNormal(model), numpyro.optim.Adam(0.001), BetaLoss(beta))
    assert_lands(gvi.posterior(gvi.run(KEY, 5000, *data, progress_bar=False), *data).summary(), means)


@pytest.mark.slow
def test_the_search_finds_the_same_start_inside_a_callers_jit():
    gvi = GVI(regression, loss=BetaLoss(0.5))
    outside, inside = (gvi.get_params(init(KEY, *PHONES)) for init in (gvi.init, jax.jit(gvi.init)))
    root = np.asarray(outside["auto_scale_tril"], float)
    np.testing.assert_allclose(np.linalg.solve(root, inside["auto_loc"] - outside["auto_loc"]), 0, atol=0.05)
    np.testing.assert_allclose(np.linalg.solve(root, inside["auto_scale_tril"]), np.eye(3), atol=0.05)


def test_the_discounted_rows():
    # The calls of 1963, row 13, were miscounted for part of the year. The optimum gives it 0.09.
    for data, rows in ((PHONES, range(13, 21)), (NEWCOMB, [1, 53])):
        weights = fit(regression, *data, loss=BetaLoss(0.5)).observation_weights()["y"]
        assert np.flatnonzero(weights < 0.1).tolist() == list(rows)
        assert 0.8 < np.median(weights) < 1.3


@slow
@pytest.mark.parametrize("loss", [BetaLoss(0.5), GammaLoss(0.5)], ids=str)
def test_an_outlier_of_1e30_changes_nothing(loss):
    x, y = NEWCOMB
    far = fit(regression, x, np.where(y == -44, 1e30, y), loss=loss).summary()
    np.testing.assert_allclose(far, fit(regression, x, y, loss=loss).summary(), rtol=0.01)


@slow
def test_a_hierarchy_with_outliers():
    rng = np.random.default_rng(0)
    group, effects = np.repeat(np.arange(12), 10), rng.normal(100, 5, 12)
    y = effects[group] + rng.normal(size=120) + 50 * (np.arange(120) % 11 == 0)

    def model(group, y):
        mu, tau = numpyro.sample("mu", dist.Normal(0, 100)), numpyro.sample("tau", dist.HalfNormal(20))
        with numpyro.plate("groups", len(np.unique(group))):
            theta = numpyro.sample("theta", dist.Normal(mu, tau))
        numpyro.sample("y", dist.Normal(theta[group], numpyro.sample("sigma", dist.HalfNormal(20))), obs=y)

    posterior = fit(model, group, y, loss=BetaLoss(0.3))
    draws = posterior.sample(KEY, 1000)
    assert posterior.status == "converged"
    np.testing.assert_array_less(np.abs(draws["theta"].mean(0) - effects), 4 * draws["theta"].std(0))
    assert draws["sigma"].mean() == pytest.approx(1, abs=0.25)


@slow
def test_a_likelihood_with_a_kink_on_raw_covariates():
    def model(x, y):
        b = numpyro.sample("b", dist.Normal(0, 100).expand([2]))
        numpyro.sample("y", dist.Laplace(x @ b, numpyro.sample("scale", dist.HalfNormal(50))), obs=y)

    posterior = fit(model, *PHONES, loss=BetaLoss(0.3))
    assert posterior.status == "converged"
    assert_lands(posterior.summary(), {"b[1]": 1.095})


@slow
@pytest.mark.parametrize(("rows", "columns"), [(20_000, 2), (1000, 60), (4000, 400)])
def test_tall_and_wide_data(rows, columns):
    rng = np.random.default_rng(0)
    x, b = design(*rng.normal(size=(columns - 1, rows))), rng.normal(0, 3, columns)
    y = x @ b + rng.normal(size=rows) + 100 * (np.arange(rows) % 10 == 0)
    posterior = fit(regression, x, y, loss=BetaLoss(0.3))
    summary = posterior.summary()
    assert posterior.status == "converged"
    assert np.sqrt(np.mean(((summary["mean"][:-1] - b) / summary["sd"][:-1]) ** 2)) < 2.5
    assert summary.loc["sigma", "mean"] == pytest.approx(1, abs=0.15)


def test_a_near_tie_is_reported():
    def model(y):
        numpyro.sample("y", dist.Normal(numpyro.sample("mu", dist.Normal(0, 100)), 1), obs=y)

    half = np.linspace(-1, 1, 20)
    with pytest.warns(findings.RivalMinimum):
        posterior = fit(model, np.concatenate([half, half + 30]), loss=BetaLoss(0.5))
    assert "Another minimum is nearly as good" in posterior.notes[0]


@pytest.mark.parametrize("power", [0.5, pytest.param("auto", marks=slow)])
def test_a_second_mode_of_the_likelihood_is_reported_under_a_robust_loss(power):
    def model(y):
        root, sigma = numpyro.sample("root", dist.Normal(0, 3)), numpyro.sample("sigma", dist.HalfNormal(3))
        numpyro.sample("y", dist.Normal(root**2, sigma), obs=y)

    with pytest.warns(findings.RivalMinimum, match="there root is"):
        fit(model, np.random.default_rng(0).normal(9, 1, 40), loss=BetaLoss(power))


@slow
def test_a_network_keeps_its_units_through_the_start():
    def network(x, y=None):
        first, bias, second = (
            numpyro.sample(name, dist.Normal(0, 1).expand(shape).to_event())
            for name, shape in {"first": [8, 50], "bias": [50], "second": [50]}.items()
        )
        mean = numpyro.deterministic("mean", jax.nn.relu(x @ first + bias) @ second)
        noise = numpyro.param("noise", 0.5, constraint=dist.constraints.positive)
        numpyro.sample("y", dist.Normal(mean, noise), obs=y)

    random = np.random.default_rng(0)
    x = random.normal(size=(300, 8))
    truth = x[:, 0] + 0.3 * np.abs(x[:, 1]) - 0.3 * np.abs(x[:, 2])
    y = random.normal(truth, 0.05)
    guide = AutoNormal(network, init_loc_fn=init_to_uniform(radius=0.3))
    gvi = GVI(network, guide, optax.adam(1e-3), GammaLoss(0.25), num_particles=2)
    with pytest.warns(MaxSteps):
        posterior = gvi.posterior(gvi.run(KEY, 5000, x, y, progress_bar=False), x, y)
    # A network that is left with its linear part alone is off by 0.25.
    assert np.std(posterior.sample(KEY, 100)["mean"].mean(0) - truth) < 0.05


@slow
def test_a_likelihood_with_no_second_derivative_fits():
    def model(y):
        shape = numpyro.sample("shape", dist.LogNormal(0, 2))
        numpyro.sample("y", dist.Gamma(shape, 1.0), obs=y)
        numpyro.factor("truncation", -len(y) * jax.numpy.log(jax.scipy.special.gammaincc(shape, 2.0)))

    y = np.random.default_rng(0).gamma(3.0, size=300)
    y, grid = y[y > 2], np.linspace(2, 4, 400)[:, None]
    log_density = np.sum(stats.gamma.logpdf(y, grid) - stats.gamma.logsf(2, grid), 1, keepdims=True)
    exact = np.sum(special.softmax(log_density + stats.lognorm.logpdf(grid, 2)) * grid)
    posterior = fit(model, y)
    assert posterior.status == "converged"
    assert posterior.summary().loc["shape", "mean"] == pytest.approx(exact, abs=0.02)
    assert posterior.adversary(KEY).gap.value < 0.05


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_a_factor_does_not_take_all_the_noise_of_one_column(seed):
    random, loadings = np.random.default_rng(seed), np.array([1, 0.8, 1.2, 0.6, 0.9])
    y = 10 + random.normal(size=(150, 1)) * loadings + 0.6 * random.normal(size=(150, 5))

    def model(y):
        scores = numpyro.sample("scores", dist.Normal().expand([150, 1]))
        loading, noise = (numpyro.sample(k, dist.HalfNormal(3).expand([5])) for k in ("loading", "noise"))
        mean = numpyro.sample("mean", dist.Normal(0, 30).expand([5]))
        numpyro.sample("y", dist.Normal(mean + scores * loading, noise), obs=y)

    table = fit(model, y).summary(["loading", "noise"])
    assert np.all(abs(table["mean"] - np.r_[loadings, [0.6] * 5]) < 3.5 * table["sd"])
    assert table["sd"].max() < 0.12


def test_multiplied_latents_are_found_from_a_noise_that_is_far_too_small():
    def model(x, y):
        scales = numpyro.sample("scales", dist.HalfCauchy(1).expand([20]))
        mean = numpyro.sample("mean", dist.Normal(0, 1e5)) + x @ (
            numpyro.sample("tau", dist.HalfCauchy(1))
            * scales
            * numpyro.sample("z", dist.Normal().expand([20]))
        )
        numpyro.sample("y", dist.Normal(mean, numpyro.sample("sigma", dist.HalfCauchy(1))), obs=y)

    random = np.random.default_rng(0)
    x = random.normal(size=(200, 20))
    y = 5e4 + x[:, :3] @ [2e4, -1e4, 5e3] + 3e3 * random.normal(size=200)
    # The chains take a minute on a horseshoe, so this is the first stage.
    problem = bind(GVI(model)._request(KEY), (x, y), {}, streams=True)
    fitted = solve(problem.changed(rough=True)).own
    found = fitted.layout.unpack(fitted.setting.params["auto_loc"])
    assert np.exp(found["sigma"]) == pytest.approx(np.std(y - 5e4 - x[:, :3] @ [2e4, -1e4, 5e3]), rel=0.1)
