"""The table of rows, against conjugate posteriors and SciPy."""

import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from scipy import stats

from numpyro_gvi import BetaLoss, GVIError, Posterior
from tests.models import KEY, design, fit

RANDOM = np.random.default_rng(0)
X = design(np.r_[RANDOM.normal(size=19), 6.0])
NAMES = [f"plot {row}" for row in range(20)]
Y = pd.Series(X @ [1000, 2] + RANDOM.normal(size=20), NAMES)
COVARIANCE = np.linalg.inv(X.T @ X + np.eye(2) / 1e8)
# A variance from 2,048 draws has a relative error of 3%.
DRAWS, RTOL = 2048, 4 * (2 / 2048) ** 0.5


def line(x, y=None, mask=True):
    b = numpyro.sample("b", dist.Normal(0, 1e4).expand([2]).to_event(1))
    with numpyro.plate("plots", len(x)):
        numpyro.sample("y", dist.Normal(x @ b, 1).mask(mask), obs=y)


@pytest.fixture(scope="module")
def posterior():
    return fit(line, X, Y)


def assert_conjugate(table, x, y):
    mean, hat = x @ COVARIANCE @ X.T @ Y.values, np.sum(x @ COVARIANCE * x, 1)
    assert list(table) == ["value", "prediction", "weight", "tail_probability", "leverage"]
    assert list(table.index) == list(y.index) and table.index.name == "plots"
    np.testing.assert_allclose(table["value"], y, rtol=1e-6)
    np.testing.assert_array_less(abs(table["prediction"] - mean), 4 * np.sqrt(hat / DRAWS))
    np.testing.assert_allclose(table["leverage"], hat, rtol=RTOL)
    tails = 2 * stats.norm.sf(abs(y - mean), scale=np.sqrt(1 + hat))
    # Twice a mean of 512 Normal cdfs, whose slope is at most 0.4.
    np.testing.assert_array_less(abs(table["tail_probability"] - tails), 4 * 0.8 * np.sqrt(hat / 512))
    np.testing.assert_allclose(table["weight"], 1)


def test_fitted_rows_have_the_hat_matrix(posterior):
    assert_conjugate(posterior.rows(), X, Y)


def test_new_rows_live_and_loaded(posterior, tmp_path):
    x, y = design(np.array([0.0, 1, 20])), pd.Series([1000.5, 1005, 1041], ["a", "b", "c"])
    posterior.save(tmp_path / "fit.gvi")
    loaded = Posterior.load(tmp_path / "fit.gvi", line)
    for each in (posterior, loaded):
        assert_conjugate(each.rows(x, y), x, y)
    assert list(loaded.rows()) == ["weight"] and list(loaded.rows().index) == list(range(20))


def test_a_masked_row_is_still_predicted(posterior):
    table = posterior.rows(X, Y.where(np.arange(20) > 0), np.arange(20) > 0)
    assert np.isnan(posterior.observation_weights(X, Y, np.arange(20) > 0)["y"][0])
    assert table.isna().sum().tolist() == [1, 0, 1, 1, 0] and table.index[0] == "plot 0"


def test_what_is_refused(posterior):
    with pytest.raises(GVIError, match=r"one of \['y'\] as var_name"):
        posterior.rows(var_name="b")
    with pytest.raises(GVIError, match="data"):
        posterior.rows(X)


def test_a_likelihood_without_moments():
    """KL between Cauchy laws is log(1 + d² / 4), and that between categorical laws is a finite sum."""

    def model(y, label):
        mu, p = numpyro.sample("mu", dist.Normal(0, 10)), numpyro.sample("p", dist.Dirichlet(np.ones(3)))
        numpyro.sample("y", dist.Cauchy(mu, 1), obs=y)
        numpyro.sample("label", dist.Categorical(p), obs=label)

    found = fit(model, 5 + stats.cauchy.ppf(np.linspace(0.02, 0.98, 30)), np.repeat([0, 1, 2], [30, 20, 40]))
    draws, table, labels = found.sample(KEY, 8000), found.rows(var_name="y"), found.rows(var_name="label")
    np.testing.assert_allclose(table["prediction"], 5, atol=4 * np.pi / 2 / DRAWS**0.5)
    mu, p = np.asarray(draws["mu"]), np.asarray(draws["p"])
    assert table["leverage"].mean() == pytest.approx(np.log1p(np.diff(mu) ** 2 / 4).mean(), rel=RTOL)
    assert labels["leverage"].mean() == pytest.approx(stats.entropy(p[1:], p[:-1], axis=1).mean(), rel=RTOL)
    assert set(labels["prediction"]) == {2}


def test_a_row_of_several_values_has_a_line_for_each():
    def model(y):
        numpyro.sample(
            "y", dist.Normal(numpyro.sample("mu", dist.Normal(0, 1e4)), 1).expand([2]).to_event(1), obs=y
        )

    y = pd.DataFrame(np.linspace(-1, 1, 40).reshape(20, 2), NAMES)
    y.loc["plot 3", 1] = 30
    table = fit(model, y, loss=BetaLoss(0.3)).rows()
    assert table.loc[("plot 3", 1), "value"] == 30 and len(table) == 40
    assert list(table.index[table["weight"] < 0.1]) == [("plot 3", 0), ("plot 3", 1)]


@pytest.mark.slow
def test_the_row_after_an_outlier_is_predicted_from_its_stand_in():
    def model(y):
        numpyro.sample("y", dist.Normal(numpyro.sample("rho", dist.Normal()) * y[:-1], 1), obs=y[1:])

    y = np.zeros(200)
    for step, shock in enumerate(np.random.default_rng(1).normal(size=199)):
        y[step + 1] = 0.8 * y[step] + shock
    spoiled = y + 40 * (np.arange(200) == 100)
    table = fit(model, spoiled, loss=BetaLoss("auto")).rows()
    assert table.loc[99, "value"] == pytest.approx(spoiled[100]) and table.loc[99, "weight"] < 0.01
    assert abs(table.loc[100, "prediction"] - 0.8 * y[100]) < 3


@pytest.mark.slow
def test_a_censored_row_predicts_its_event_time():
    def model(time, censored):
        law = dist.Exponential(numpyro.sample("rate", dist.Gamma(1, 1)))
        numpyro.sample("time", dist.RightCensoredDistribution(law, censored), obs=time)

    times = stats.expon.ppf(np.linspace(0.01, 0.99, 60), scale=3)
    table = fit(model, np.minimum(times, 4), times > 4).rows()
    # The rate's posterior is Gamma(1 + events, 1 + exposure).
    wanted = (1 + np.minimum(times, 4).sum()) / np.sum(times <= 4)
    np.testing.assert_allclose(table["prediction"], wanted, rtol=4 / np.sqrt(np.sum(times <= 4) * DRAWS))
