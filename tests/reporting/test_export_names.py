"""No site or axis of an export is lost to another of the same name."""

import arviz as az
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest

from numpyro_gvi import GVIError
from numpyro_gvi.reporting.groups import Dimensions, group_weights_dataset
from tests.models import KEY, fit

EXPORTED = {
    "draw": "draw__",
    "draw_": "draw_",
    "chain": "chain_",
    "a/b": "a.b_",
    "a.b": "a.b",
    "v_dim_0": "v_dim_0",
}


def clashing(y):
    for place, name in enumerate(EXPORTED):
        numpyro.sample(name, dist.Normal(10 * place, 0.1))
    numpyro.sample("v", dist.Normal(0, 1).expand([2]).to_event(1))
    with numpyro.plate("generalized_chain", 2), numpyro.plate("p/q", 3), numpyro.plate("p.q", 1):
        numpyro.sample("y/z", dist.Normal(0, 1), obs=y)


def test_every_site_is_exported_and_survives_netcdf(tmp_path):
    groups, coords = ["posterior", "log_likelihood"], {"p/q": list("abc")}
    data = fit(clashing, np.zeros((1, 3, 2))).to_inference_data(KEY, 7, coords, groups=groups)
    data.to_netcdf(tmp_path / "fit.nc", engine="h5netcdf")
    back = az.from_netcdf(tmp_path / "fit.nc")
    for place, name in enumerate(EXPORTED.values()):
        np.testing.assert_allclose(back["posterior"][name], np.full((1, 7), 10 * place), atol=1)
    rows = back["log_likelihood"]["y.z"]
    assert rows.shape == (1, 7, 1, 3, 2) and list(rows[rows.dims[3]]) == list("abc")
    assert back["posterior"]["v"].dims == ("chain", "draw", "v_dim_0_dim")


@pytest.mark.parametrize("axis", ["draw", "chain", "b"])
@pytest.mark.parametrize("is_plate", [True, False])
def test_an_axis_whose_name_is_taken_keeps_its_labels(axis, is_plate):
    axes, dims = ({"b": [axis]}, None) if is_plate else ({"b": [None]}, {"b": [axis]})
    dimensions = Dimensions(axes, {axis: ["x", "y"]}, dims, {})
    found = dimensions.dataset({"b": np.arange(4).reshape(1, 2, 2)}, ("chain", "draw"))
    assert found["b"].sel({f"{axis}_dim": "y", "draw": 1}).item() == 3
    assert dimensions.labelled(["b[0]", "b[1]"]) == ["b[x]", "b[y]"]


@pytest.mark.parametrize("dims", [{"a": ["k", "k"]}, {"a": ["k"], "b": ["k"]}])
def test_one_name_for_two_axes_is_refused(dims):
    dimensions = Dimensions({"a": [None, None], "b": [None]}, None, dims, {})
    with pytest.raises(GVIError, match="'k' names two axes"):
        dimensions.dataset({"a": np.eye(2), "b": np.zeros(3)})


def test_every_level_has_its_group_weights():
    names = "a", "a_weight", "a/b", "a.b", "draw"
    found = group_weights_dataset({name: (np.ones(size), range(size)) for size, name in enumerate(names, 1)})
    assert [own.size for own in found.data_vars.values()] == [1, 2, 3, 4, 5]
    assert not any("/" in name or name == "draw" for name in found.variables)
