"""What a posterior offers, and the data that users really hold."""

import arviz as az
import jax
import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import polars as pl
import pytest
import xarray as xr
from scipy import stats

from numpyro_gvi import GVI, BetaLoss, CRPSLoss, GVIError
from numpyro_gvi.reporting import export
from numpyro_gvi.result import site_draws
from tests import zoo
from tests.models import KEY, PHONES, Y, fit, normal_mean, quiet_fit, regression

X, CALLS = PHONES
YEARS = np.arange(1950, 1974)


@pytest.fixture(scope="module")
def phones():
    return fit(regression, X, pd.Series(CALLS, YEARS), loss=BetaLoss(0.5))


@pytest.fixture(scope="module")
def data(phones):
    return phones.to_inference_data(KEY, 500)


def test_the_printed_form_can_be_acted_on(phones):
    text = " ".join(str(phones).split())
    assert text.startswith("Posterior: converged") and "b[1]" in text
    assert str(phones).split("\n\n")[2:] == [f"{BetaLoss(0.5)!r}; KL(). Draws from the exact optimum."]
    assert phones.estimators["y"] == "BetaLoss: power integral: closed form"
    assert phones.estimators["b"] == "KL: closed form" and "closed form" not in text
    assert "random subsets" in phones.provenance["start"] and "random subsets" not in text
    assert "(8 of 24, weight below 0.1): 1963, 1964, 1965, 1966, 1967, 1968, 1969, 1970." in text


def test_draws_in_blocks_are_those_of_one_pass(phones, monkeypatch):
    in_blocks = phones.sample(KEY, 300)
    monkeypatch.setattr(site_draws, "_MOST_COPIED", 0)
    for name, values in phones.sample(KEY, 300).items():
        np.testing.assert_allclose(in_blocks[name], values, rtol=1e-5)


def test_draws_agree_with_the_summary(phones):
    draws = phones.sample(KEY, 4000)
    assert {name: value.shape for name, value in draws.items()} == {"b": (4000, 2), "sigma": (4000,)}
    wanted = phones.summary().loc["sigma"]
    assert draws["sigma"].mean() == pytest.approx(wanted["mean"], abs=4 * wanted["sd"] / 4000**0.5)


def test_predictions_are_fresh_draws_for_any_rows(phones):
    again = fit(normal_mean, Y).predict(KEY, Y, num_samples=4000)["y"]
    assert again.shape == (4000, 4) and again.std() == pytest.approx(1.2**0.5, rel=0.04)
    later = phones.predict(KEY, np.array([[1.0, 80.0]]), num_samples=4000)["y"]
    assert later.mean() == pytest.approx(
        phones.summary()["mean"][:2] @ [1, 80], abs=4 * float(later.std()) / 4000**0.5
    )


def test_a_prediction_that_changes_a_latents_shape_is_refused(phones):
    with pytest.raises(GVIError, match=r"'b' has shape \(3,\) for these arguments"):
        phones.predict(KEY, np.ones((5, 3)))


def test_arviz_gets_every_group_with_named_dimensions(data):
    for group in ("posterior_predictive", "pointwise_loss"):
        assert data[group]["y"].dims == ("chain", "draw", "rows")
    assert data["log_likelihood"]["y"].dims == ("generalized_chain", "draw", "rows")
    assert data["prior"]["b"].std() == pytest.approx(100, rel=0.1)
    np.testing.assert_allclose(data["observed_data"]["y"].sel(rows=YEARS), CALLS, rtol=1e-6)
    assert data["observation_weights"]["y"].sel(rows=1966) < 1e-3
    assert list(data["adversary"]["drag"].coords["coordinate"]) == ["b[0]", "b[1]", "sigma"]
    assert (data.attrs["loss"], data.attrs["divergence"], data.attrs["status"]) == (
        repr(BetaLoss(0.5)),
        "KL()",
        "converged",
    )
    assert float(az.summary(data, kind="stats").loc["b[1]", "mean"]) == pytest.approx(1.09, abs=0.02)


@pytest.mark.parametrize("kind", ["guide", "refined", pytest.param("exact", marks=pytest.mark.slow)])
def test_prior_and_predictive_checks_work(kind):
    """Under the prior, each row is N(0, 2), and any two have a covariance of 1."""
    gvi = GVI(normal_mean, loss=BetaLoss(0.5))
    found = (gvi.exact if kind == "exact" else gvi.fit)(KEY, Y, progress_bar=False)
    found = found.refine(KEY, progress_bar=False) if kind == "refined" else found
    data = found.to_inference_data(KEY)
    rows, mu = data["prior_predictive"]["y"], data["prior"]["mu"].values[0]
    assert rows.dims == ("chain", "draw", "rows") and rows.shape == (1, 1000, 4)
    # Four standard errors of a variance of 2.
    np.testing.assert_allclose(np.cov(rows[0].T), 1 + np.eye(4), atol=4 * 2 * (2 / 1000) ** 0.5)
    assert stats.kstest((rows.values[0] - mu[:, None]).ravel(), "norm").pvalue > 1e-4
    for side in ("prior", "posterior"):
        if hasattr(az, "plot_ppc"):
            az.plot_ppc(data, group=side, num_pp_samples=5)
        else:
            az.plot_ppc_dist(data, group=f"{side}_predictive", num_samples=5)
    (az.plot_dist_comparison if hasattr(az, "plot_ppc") else az.plot_prior_posterior)(data)
    plt.close("all")
    if kind != "exact":
        alone = found.to_inference_data(KEY, groups="prior_predictive")
        np.testing.assert_allclose(alone["prior_predictive"]["y"], rows, atol=1e-6)


def test_the_log_likelihood_is_the_true_one(data):
    b, sigma = (data["posterior"][name].values[0] for name in ("b", "sigma"))
    wanted = stats.norm.logpdf(CALLS, b @ X.T, sigma[:, None])
    np.testing.assert_allclose(data["log_likelihood"]["y"][0], wanted, rtol=1e-4, atol=1e-4)


def test_arviz_data_survives_netcdf(data, tmp_path):
    data.to_netcdf(tmp_path / "fit.nc", engine="h5netcdf")
    back = az.from_netcdf(tmp_path / "fit.nc")
    for group in ("posterior", "adversary", "observation_weights"):
        for name in data[group].data_vars:
            np.testing.assert_array_equal(back[group][name], data[group][name])
    assert back.attrs["status"] == "converged"


def test_coords_and_dims(phones):
    data = phones.to_inference_data(KEY, 500, coords={"term": ["intercept", "year"]}, dims={"b": ["term"]})
    assert data["posterior"]["b"].sel(term="year").shape == (1, 500)
    assert list(data["adversary"]["drag"].coords["coordinate"]) == ["b[intercept]", "b[year]", "sigma"]
    with pytest.raises(GVIError, match="coords gives 'rows' 2 labels"):
        phones.to_inference_data(KEY, 500, coords={"rows": [1, 2]})


def test_an_export_computes_only_the_groups_that_are_asked_for(phones, data, monkeypatch):
    monkeypatch.setattr(export, "adversary_group", None)
    chosen = phones.to_inference_data(KEY, data["posterior"].sizes["draw"], groups=["log_likelihood"])
    np.testing.assert_allclose(chosen["log_likelihood"]["y"], data["log_likelihood"]["y"], rtol=1e-4)
    assert not hasattr(chosen, "posterior") and not hasattr(chosen, "observed_data")
    monkeypatch.setattr(export, "_MOST_ROWS_UNASKED", 10)
    tall = phones.to_inference_data(KEY, 500)
    assert hasattr(tall, "observation_weights") and not hasattr(tall, "adversary")
    for groups, message in (("draws", "groups takes some of"), ("sample_stats", "has no")):
        with pytest.raises(GVIError, match=message):
            phones.to_inference_data(KEY, groups=groups)


def test_the_summary_selects_sites_and_takes_labels(phones):
    whole, labels = phones.summary(), {"coords": {"term": ["intercept", "year"]}, "dims": {"b": ["term"]}}
    pd.testing.assert_frame_equal(phones.summary(["sigma", "b[1]"]), whole.iloc[[2, 1]])
    pd.testing.assert_frame_equal(
        phones.summary("b", **labels), whole[:2].set_axis(["b[intercept]", "b[year]"])
    )
    with pytest.raises(GVIError, match="var_names has 'c'"):
        phones.summary("c")
    with pytest.raises(GVIError, match="'term' 1 labels, but it has size 2"):
        phones.summary(**labels | {"coords": {"term": ["year"]}})


@pytest.mark.parametrize(
    ("index", "first"),
    [
        (pd.date_range("2024-01-01", periods=4, tz="Europe/Paris"), np.datetime64("2023-12-31T23")),
        (pd.period_range("2024-01", periods=4, freq="M"), "2024-01"),
        (pd.interval_range(0, 4), "(0, 1]"),
        (pd.Index([1, "b", 2.5, None]), "1"),
        (pd.CategoricalIndex(list("abcd")), "a"),
    ],
    ids=["zone", "periods", "intervals", "mixed", "categories"],
)
def test_any_index_survives_netcdf(index, first, tmp_path):
    data = fit(normal_mean, pd.Series(Y, index)).to_inference_data(KEY, 2)
    data.to_netcdf(tmp_path / "fit.nc", engine="h5netcdf")
    assert az.from_netcdf(tmp_path / "fit.nc")["observed_data"]["y"].sel(rows=first) == np.float32(Y[0])


@pytest.mark.slow
def test_the_rows_of_a_table_and_new_rows_go_by_their_labels():
    def model(y):
        numpyro.sample("y", dist.Normal(numpyro.sample("mu", dist.Normal(0, 1)), 1), obs=np.asarray(y))

    table = pd.DataFrame(np.c_[Y, Y + [0, 0, 30, 0]], list("abcd"))  # noqa: RUF005
    posterior = fit(model, table, loss=BetaLoss(0.5))
    assert (
        "weight below 0.1): (c, 1)." in str(posterior) and posterior.influence().effects.index[1] == "(a, 1)"
    )
    assert list(posterior.influence(pd.Series([1.0, 2.0], ["e", "f"])).effects.index) == ["e", "f"]
    assert posterior.loo(KEY, score="robust").refitted["row"][5] == "(c, 1)"


@pytest.mark.slow
def test_a_loss_that_needs_no_density_still_exports_the_log_likelihood():
    data = fit(normal_mean, Y, loss=CRPSLoss()).to_inference_data(KEY, 5)
    wanted = stats.norm.logpdf(Y, data["posterior"]["mu"].values[..., None])
    np.testing.assert_allclose(data["log_likelihood"]["y"], wanted, rtol=1e-5)


def test_an_export_too_large_is_refused_at_once(phones):
    with pytest.raises(GVIError, match="Lower num_samples"):
        phones.to_inference_data(KEY, 10**8)


def test_a_subsampled_model_is_reported_over_all_rows():
    data = fit(zoo.subsampled_rows).to_inference_data(KEY, 5)
    np.testing.assert_array_equal(data["observed_data"]["y"], zoo.Y)
    assert data["log_likelihood"]["y"].shape == (1, 5, 12)


def test_site_names_stay_text():
    name = "<b>$x_{$</b>/a"

    def model(y):
        numpyro.sample("y", dist.Normal(numpyro.sample(name, dist.Normal(0, 0.1)), 1), obs=y)

    posterior = quiet_fit(model, Y + 20)
    adversary = posterior.adversary(KEY)
    for html in (posterior._repr_html_(), adversary._repr_html_()):
        assert "&lt;b&gt;$x_{$" in html and "<b>$" not in html
    axes = adversary.plot()
    axes.figure.canvas.draw()
    assert axes.get_yticklabels()[0].get_text().replace("\\", "") == name
    assert "<b>$x_{$<.b>.a" in posterior.to_inference_data(KEY, 2)["posterior"]


COUNTS = np.array([3, 1, 4, 1])


@pytest.mark.parametrize(
    "held",
    [
        COUNTS, COUNTS.tolist(), COUNTS.astype(np.float32), COUNTS.astype(np.uint8), pd.Series(COUNTS, [9,
        2, 7, 0]),
        pd.Series(COUNTS, dtype="Int64"), pd.Series(COUNTS, dtype="Float64"), pl.Series(COUNTS),
        np.ma.array(COUNTS),
        xr.DataArray(COUNTS, {"day": list("abcd")}),
    ],
    ids=lambda held: f"{type(held).__module__.split('.')[0]}-{getattr(held, 'dtype', '')}",
)  # fmt: skip
def test_a_column_as_users_hold_it(held):
    wanted = fit(normal_mean, COUNTS.astype(float), loss=BetaLoss(0.2)).params
    np.testing.assert_allclose(
        fit(normal_mean, held, loss=BetaLoss(0.2)).params["auto_loc"], wanted["auto_loc"], rtol=1e-5
    )


@pytest.mark.parametrize(
    "held",
    [pd.Series([1, None], dtype="Int64"), pl.Series([1.0, None]), np.ma.array([1, 2], mask=[0, 1])],
    ids=type,
)
def test_a_missing_entry_is_found_however_it_is_marked(held):
    with pytest.raises(GVIError, match="'y' is NaN or infinite in row 1"):
        fit(normal_mean, held)


@pytest.mark.parametrize(
    "table", [dict, pd.DataFrame, pl.DataFrame, lambda columns: pd.DataFrame(columns).to_xarray()]
)
def test_a_table_as_users_hold_it(table):
    def model(table):
        slope = numpyro.sample("slope", dist.Normal(0, 1))
        numpyro.sample("y", dist.Normal(slope * np.asarray(table["x"]), 1), obs=np.asarray(table["y"]))

    posterior = fit(model, table({"x": COUNTS, "y": 2.0 * COUNTS}))
    assert posterior.params["auto_loc"][0] == pytest.approx(54 / 28, abs=0.005)


def test_a_data_frame_as_a_design_matrix(phones):
    posterior = fit(regression, pd.DataFrame(X), CALLS, loss=BetaLoss(0.5))
    np.testing.assert_allclose(posterior.summary(), phones.summary(), rtol=1e-3)


def test_both_kinds_of_key_give_the_same_numbers():
    typed, raw = (fit(normal_mean, Y, key=key) for key in (jax.random.key(3), jax.random.PRNGKey(3)))
    np.testing.assert_allclose(typed.losses, raw.losses, rtol=1e-6)
    np.testing.assert_allclose(
        typed.sample(KEY, 3)["mu"], raw.sample(jax.random.PRNGKey(0), 3)["mu"], rtol=1e-5
    )
