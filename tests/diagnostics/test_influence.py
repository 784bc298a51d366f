"""Influence against closed forms and real refits."""

import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpyro.infer.autoguide import AutoNormal

from numpyro_gvi import BetaLoss, GammaLoss, GibbsLoss, GVIError, GVIWarning, KSDLoss, LogLoss, Renyi
from tests.diagnostics.cases import DIRTY, ROWS, conjugate, location
from tests.models import KEY, design, eight_schools, fit, regression

NEW = np.array([-1e4, -30, -3, -1, 0.5, 1.5, 3, 30, 1e4])


@pytest.fixture(scope="module")
def bayes():
    return fit(location, pd.Series(DIRTY, 100 + np.arange(ROWS)))


def test_the_rows_effects_are_the_conjugate_ones(bayes):
    influence, (mean, sd) = bayes.influence(), conjugate(DIRTY)
    np.testing.assert_allclose(influence.effects["mu"], (DIRTY - mean) * sd**2, atol=5e-4)
    np.testing.assert_allclose(influence.standardized["mu"], (DIRTY - mean) * sd, atol=0.01)
    assert influence.effects["mu"].idxmax() == 159 and "159" in str(influence).splitlines()[4]


def test_the_log_loss_has_no_bound(bayes):
    wanted = ROWS * (NEW - DIRTY.mean()) * conjugate(DIRTY)[1] ** 2
    np.testing.assert_allclose(bayes.influence(NEW).function["mu"], wanted, rtol=0.01)


def test_the_influence_on_the_density_is_the_gibbs_posteriors(bayes):
    draws, values = bayes.influence(NEW).density(KEY, 50)
    # The row's loss less the data's mean is linear in mu.
    wanted = ROWS * np.outer(draws["mu"] - conjugate(DIRTY)[0], NEW - DIRTY.mean())
    np.testing.assert_allclose(values / np.abs(wanted).max(0), wanted / np.abs(wanted).max(0), atol=0.02)


@pytest.mark.parametrize("loss", [BetaLoss(0.5), pytest.param(GammaLoss(0.5), marks=pytest.mark.slow)])
def test_a_robust_loss_has_the_bounded_influence_of_its_m_estimator(loss):
    found = fit(location, DIRTY, loss=loss).influence(NEW).function["mu"].to_numpy()
    slope = np.mean((1 - DIRTY**2 / 2) * np.exp(-(DIRTY**2) / 4))
    np.testing.assert_allclose(found, NEW * np.exp(-(NEW**2) / 4) / slope, rtol=0.03, atol=0.02)


def test_new_rows_need_values(bayes):
    with pytest.raises(GVIError, match="NaN or infinite in row 2"):
        bayes.influence(np.where(NEW == -3, np.nan, NEW))
    with pytest.raises(GVIError, match=r"Pass one of \['y'\] as var_name, not 'mu'"):
        bayes.influence(var_name="mu")


def regression_data(rows=100):
    rng = np.random.default_rng(0)
    x = design(rng.normal(size=rows))
    return x, x @ [1.0, 2.0] + rng.normal(size=rows) + 8 * (np.arange(rows) < 5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "options"),
    [
        (LogLoss, {}),
        (lambda weight: BetaLoss(0.5, 2 * weight), {}),
        (lambda weight: GammaLoss(0.5, 2 * weight), {"guide": AutoNormal(regression)}),
        (LogLoss, {"divergence": Renyi(0.5)}),
    ],
    ids=["log", "beta", "gamma-diagonal", "renyi"],
)
def test_effects_agree_with_refits(make, options):
    x, y = regression_data()
    whole = fit(regression, x, y, loss=make(np.ones(100)), **options)
    found, summary = whole.influence().standardized, whole.summary()
    for row in (0, 20, found["b[1]"].idxmax(), found["b[0]"].idxmin()):
        without = fit(regression, x, y, loss=make(np.arange(100) != row), **options).summary()
        wanted = (summary["mean"] - without["mean"]) / summary["sd"]
        np.testing.assert_allclose(found.loc[row], wanted, rtol=0.15, atol=0.03)


@pytest.mark.slow
@pytest.mark.parametrize(
    "loss", [KSDLoss(), GibbsLoss(lambda d, y: abs(y - d.loc), 0.2)], ids=["pairs", "kinks"]
)
def test_a_new_row_agrees_with_a_refit(loss, precision):
    whole, more = (fit(location, y, loss=loss) for y in (DIRTY, np.append(DIRTY, 2.0)))
    moved = more.summary()["mean"]["mu"] - whole.summary()["mean"]["mu"]
    assert whole.influence(np.array([2.0])).effects["mu"][0] == pytest.approx(moved, rel=0.15)


@pytest.mark.slow
def test_a_row_that_brings_a_latent_is_refused():
    def model(y):
        with numpyro.plate("rows", len(y)):
            numpyro.sample("y", dist.Normal(numpyro.sample("z", dist.Normal()), 1), obs=y)

    posterior = fit(model, DIRTY[:3])
    np.testing.assert_allclose(posterior.influence().effects, np.diag(DIRTY[:3] / 4), atol=0.02)
    with pytest.raises(GVIError, match="brings no latent of its own"):
        posterior.influence(DIRTY[:2])


@pytest.mark.slow
def test_a_hierarchy_has_finite_effects_of_the_right_sign():
    effects = fit(eight_schools, False).influence().effects
    assert effects["mu"].idxmax() in (0, 6) and effects["mu"].idxmin() in (2, 4)


def test_a_hessian_that_is_not_positive_is_refused():
    y, between = np.repeat([-2.0, 2.0], ROWS // 2), {"auto_loc": np.zeros(1)}
    with pytest.warns(GVIWarning, match="max_steps"):
        posterior = fit(location, y, loss=BetaLoss(1.0), max_steps=1, init_params=between)
    with pytest.raises(GVIError, match="Hessian is singular or not positive along auto_"):
        posterior.influence()


@pytest.mark.slow
def test_hundreds_of_covariates_have_the_conjugate_effects():
    def wide(x, y):
        b = numpyro.sample("b", dist.Normal(0, 1).expand([x.shape[1]]).to_event(1))
        numpyro.sample("y", dist.Normal(x @ b, 1), obs=y)

    rng = np.random.default_rng(0)
    x = rng.normal(size=(2000, 250)) + 0.3 * rng.normal(size=(2000, 1))
    y = rng.normal(x @ rng.normal(size=250))
    gain = x @ np.linalg.inv(x.T @ x + np.eye(250))
    exact = gain * (y - x @ (gain.T @ y))[:, None]
    np.testing.assert_allclose(fit(wide, x, y).influence().effects, exact, atol=0.02 * np.abs(exact).max())


@pytest.mark.slow
def test_tall_data_have_the_least_squares_effects():
    rng = np.random.default_rng(0)
    x = design(rng.normal(size=(300_000, 9)))
    y = rng.normal(x @ rng.normal(size=10))
    gain = x @ np.linalg.inv(x.T @ x)
    exact = gain * (y - x @ (gain.T @ y))[:, None]
    found = fit(regression, x, y).influence().effects.iloc[:, :10]
    np.testing.assert_allclose(found, exact, atol=0.02 * np.abs(exact).max())


@pytest.mark.slow
def test_the_density_of_tall_data_responds_in_its_scales_too():
    def model(x, y):
        slopes = numpyro.sample("slopes", dist.Normal(0, 10).expand([10]))
        numpyro.sample("y", dist.Normal(x @ slopes, 1), obs=y)

    rng = np.random.default_rng(0)
    x, new = rng.normal(size=(50_000, 10)), 30 * rng.normal(size=(1, 10))
    y = rng.normal(x.sum(1))
    draws, values = fit(model, x, y).influence(new, new.sum(1)).density(KEY, 200)
    slopes = np.asarray(draws["slopes"], float).T
    # This row lies on the fitted plane, so it narrows the posterior and hardly moves it.
    losses = (new.sum() - new @ slopes)[0] ** 2 / 2 - np.mean((y[:, None] - x @ slopes) ** 2, 0) / 2
    wanted = -len(y) * (losses - losses.mean())
    np.testing.assert_allclose(values[:, 0] - values.mean(), wanted, atol=0.05 * np.abs(wanted).max())
