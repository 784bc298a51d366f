"""A new frame's columns are matched with the fit's by name, or refused."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
import xarray as xr

from numpyro_gvi import Batches, BetaLoss, GVIError, Posterior
from numpyro_gvi.tracing.headers import aligned, headers_of
from tests.models import KEY, fit

COLUMNS = dict(
    zip(("age", "dose", "weight", "y"), np.random.default_rng(0).normal(size=(4, 30)), strict=True)
)
Y = 3 * COLUMNS["age"] - COLUMNS["dose"] + COLUMNS["y"]


@pytest.fixture(params=["pandas", "polars"])
def frame(request):
    kind = pytest.importorskip(request.param).DataFrame
    return lambda names: kind({name: COLUMNS[name] for name in names.split()})


def table(names):
    return pd.DataFrame(COLUMNS)[names.split()]


def product(x, y=None):
    b = numpyro.sample("b", dist.Normal(0, 5).expand([2]).to_event(1))
    numpyro.sample("y", dist.Normal(x @ b, 1), obs=y)


def reading(read):
    def model(d):
        product(jnp.asarray(read(d)), np.asarray(d["y"]) if "y" in d.columns else None)

    return model


@pytest.fixture(scope="module")
def posteriors(tmp_path_factory):
    path, live = (
        tmp_path_factory.mktemp("saved") / "fit",
        fit(product, table("age dose"), Y, loss=BetaLoss(0.3)),
    )
    live.save(path)
    return {"live": live, "loaded": Posterior.load(path, product)}


@pytest.mark.parametrize("source", ["live", "loaded"])
def test_every_call_on_new_rows_goes_by_the_names(posteriors, source, frame):
    posterior = posteriors[source]
    calls = [
        lambda *args, **kwargs: posterior.predict(KEY, *args, num_samples=5, **kwargs)["y"],
        lambda *args, **kwargs: posterior.afresh("b").predict(KEY, *args, num_samples=5, **kwargs)["y"],
        lambda *args, **kwargs: posterior.observation_weights(*args, **kwargs)["y"],
        lambda *args, **kwargs: posterior.tail_probabilities(*args, **kwargs)["y"],
        lambda *args, **kwargs: posterior.influence(*args, **kwargs).effects.to_numpy(),
    ]
    for call in calls if source == "live" else calls[:-1]:
        wanted = call(table("age dose").to_numpy(), Y)
        np.testing.assert_allclose(call(frame("dose age"), Y), wanted, atol=1e-5)
        np.testing.assert_allclose(call(x=frame("dose age"), y=Y), wanted, atol=1e-5)
        with pytest.raises(
            GVIError, match=r"'x' has the columns \[age, weight\], but the fit's had \[age, dose"
        ):
            call(frame("age weight"), Y)


BY_NAME = reading(lambda d: d[["age", "dose"]].to_numpy())
BY_COLUMN = reading(lambda d: jnp.stack([d["age"] * jnp.ones(()), d["dose"] * jnp.ones(())], 1))
ALL_BUT_Y = reading(lambda d: d[[name for name in d.columns if name != "y"]].to_numpy())
FIRST_TWO = reading(lambda d: d.to_numpy()[:, :2])
LAST_TWO = reading(lambda d: d.to_numpy()[:, -2:])


@pytest.mark.parametrize(
    ("model", "fitted", "given", "passed"),
    [
        (BY_NAME, "age dose y", "weight dose age", "age dose weight"),
        (BY_NAME, "y weight age dose", "dose age", "age dose"),
        (BY_COLUMN, "y age dose", "dose weight age", "age dose weight"),
        (BY_NAME, "age dose y", "age weight y", None),
        (ALL_BUT_Y, "y age dose", "dose age", "age dose"),
        (ALL_BUT_Y, "age dose y", "age weight y", None),
        (ALL_BUT_Y, "age dose y", "age dose weight", None),
        (FIRST_TWO, "age dose y", "weight dose age", "age dose weight"),
        (FIRST_TWO, "age dose y", "dose y", None),
        (LAST_TWO, "y age dose", "age dose weight", None),
    ],
)
def test_other_columns_pass_only_if_they_cannot_mislead_the_model(model, fitted, given, passed, frame):
    headers = headers_of((frame(fitted),), {})
    if passed is None:
        with pytest.raises(GVIError, match="but the fit's had"):
            aligned(model, headers, (frame(given),), {})
    else:
        (found,), _ = aligned(model, headers, (frame(given),), {})
        assert found.equals(frame(passed))


@pytest.mark.parametrize(
    "model", [product, numpyro.handlers.scale(product, 2), lambda *a, **k: product(*a, **k)]
)
def test_a_keyword_meets_its_position(model):
    old, new = table("age dose"), table("dose age")
    assert aligned(model, headers_of((old,), {}), (), {"x": new})[1]["x"].equals(old)
    assert aligned(model, headers_of((), {"x": old}), (new,), {})[0][0].equals(old)


def test_each_frame_of_an_argument_meets_its_own():
    old = [table("age dose"), table("dose age"), table("weight y")]
    (found,), _ = aligned(
        product, headers_of((old,), {}), ([table("dose age"), old[0], table("y weight")],), {}
    )
    assert all(own.equals(wanted) for own, wanted in zip(found, old, strict=True))


def test_one_row_and_a_labelled_matrix_go_by_their_names():
    old, new = table("age dose"), table("dose age")
    headers = headers_of((xr.DataArray(old),), {})
    assert aligned(product, headers, (new.iloc[0],), {})[0][0].equals(old.iloc[0])
    assert aligned(product, headers, (xr.DataArray(new),), {})[0][0].equals(xr.DataArray(old))
    with pytest.raises(GVIError, match="by position"):
        aligned(product, headers, (xr.DataArray(table("age y")),), {})


def test_names_that_repeat_are_refused():
    with pytest.raises(GVIError, match="names repeat"):
        aligned(product, headers_of((table("age dose age"),), {}), (table("dose age age"),), {})


def test_batches_of_frames_keep_their_names():
    first, second = table("age dose")[:15], table("age dose")[15:]
    posterior = fit(product, Batches([(first, Y[:15]), (second, Y[15:])], 30))
    found, wanted = (
        posterior.predict(KEY, x, num_samples=5) for x in (first[["dose", "age"]], first.to_numpy())
    )
    np.testing.assert_allclose(found["y"], wanted["y"], atol=1e-5)
    with pytest.raises(GVIError, match="Batch 1 differs from the first"):
        fit(product, Batches([(first, Y[:15]), (second[["dose", "age"]], Y[15:])], 30))
