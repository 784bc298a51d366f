"""What a repeated call leaves out must never make it stale."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest

from numpyro_gvi import GVI, GVIError
from numpyro_gvi.tracing.fingerprint import fingerprint
from tests.models import KEY, Y, fit, normal_mean


def test_a_fingerprint_tells_apart_whatever_differs():
    def variants():
        yield from (lambda x, y: x - y, lambda x, y: y - x, lambda x, y: (x - y, x), lambda x, y: (x - y, y))
        for number in (0.0, -0.0, 1.0, 1 + 2e-7):
            yield lambda x, y, number=number: x * number
            yield lambda x, y, number=number: jax.lax.cond(y[0, 0] > 0, lambda: x, lambda: x * number)
        for setting in (0, 1):
            yield lambda x, y, axis=setting: x.sum(axis)
            yield lambda x, y, power=setting + 2: jax.lax.map(lambda row: row**power, x)
            yield lambda x, y, fn=(jax.nn.relu, jax.nn.softplus)[setting]: fn(x)
            yield lambda x, y, dtype=(jnp.int32, jnp.int8)[setting]: x.astype(dtype)

    first, again = ([fingerprint(fn, np.eye(2), np.eye(2)) for fn in variants()] for _ in range(2))
    assert first == again and len(set(first)) == len(first)


@pytest.mark.parametrize("convert", [jnp.asarray, np.array])
def test_data_that_passed_once_excuse_no_other(convert):
    gvi, y = GVI(normal_mean), convert(Y)
    gvi.init(KEY, y)
    if convert is np.array:
        y[1] = np.nan
    else:
        y = y.at[1].set(np.nan)
    for _ in range(2):
        with pytest.raises(GVIError, match="NaN or infinite in row 1"):
            gvi.init(KEY, y)


@pytest.mark.slow
def test_subsampled_groups_get_their_exact_means(tmp_path):
    def model(y):
        mu = numpyro.sample("mu", dist.Normal(0, 10))
        with numpyro.plate("groups", len(y), subsample_size=16, dim=-2) as chosen:
            effect = numpyro.sample("effect", dist.Normal(mu, 2))
            with numpyro.plate("rows", 8, dim=-1):
                numpyro.sample("y", dist.Normal(effect, 1), obs=y[chosen])

    random = np.random.default_rng(0)
    y = random.normal(random.normal(3, 2, (2000, 1)), 1, (2000, 8))
    posterior, precision = fit(model, y), 2000 / (4 + 1 / 8) + 0.01
    mu = y.mean() * (1 - 0.01 / precision)
    assert posterior.status == "converged" and posterior.notes == []
    assert posterior.params["mu_auto_loc"] == pytest.approx(mu, abs=0.05 * precision**-0.5)
    exact = (y.sum(1, keepdims=True) + mu / 4) / 8.25
    np.testing.assert_allclose(posterior.params["effect_auto_loc"], exact, atol=0.02)
    np.testing.assert_allclose(posterior.params["effect_auto_scale"], 8.25**-0.5, rtol=0.02)
    posterior.save(tmp_path / "fit")
    loaded = type(posterior).load(tmp_path / "fit", model)
    np.testing.assert_allclose(loaded.sample(KEY, 2)["effect"], posterior.sample(KEY, 2)["effect"], atol=1e-5)
    again = GVI(model).run(KEY, 1, y, init_state=posterior.state, progress_bar=False)
    assert np.isfinite(again.losses).all()


@pytest.mark.parametrize("refine", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_subsampled_groups_leave_their_centre_as_uncertain_as_it_is(refine):
    def model(y):
        mu = numpyro.sample("mu", dist.Normal(0, 10))
        with numpyro.plate("groups", len(y), subsample_size=10) as chosen:
            numpyro.sample("y", dist.Normal(numpyro.sample("effect", dist.Normal(mu, 0.5)), 1), obs=y[chosen])

    y = np.random.default_rng(0).normal(3, 1.25**0.5, 60)
    posterior = GVI(model).fit(KEY, y, progress_bar=False, refine=refine)
    # Independent Normals would make it under half as wide.
    assert posterior.summary().loc["mu", "sd"] == pytest.approx((60 / 1.25 + 0.01) ** -0.5, rel=0.1)
    assert posterior.notes == []


@pytest.mark.slow
def test_a_hierarchy_of_over_a_million_subsampled_rows_finds_its_centre():
    rows, groups, random = 1_100_000, 250, np.random.default_rng(0)

    def model(group, y):
        mu = numpyro.sample("mu", dist.Normal(0, 10))
        effect = numpyro.sample("effect", dist.Normal(0, 1).expand([groups]))
        with numpyro.plate("rows", rows, subsample_size=1024) as chosen:
            numpyro.sample("y", dist.Normal(mu + effect[group[chosen]], 1), obs=y[chosen])

    group = np.arange(rows) % groups
    y = random.normal(random.normal(3, 1, groups)[group])
    posterior, sd = fit(model, group, y), groups**-0.5
    found = posterior.summary().loc["mu"]
    assert found["mean"] == pytest.approx(y.mean(), abs=0.2 * sd)
    assert found["sd"] == pytest.approx(sd, rel=0.15)
    assert posterior.notes == []


def test_a_large_subsampled_hierarchy_that_must_keep_its_minibatches_is_refused():
    def model(group, y):
        effect = numpyro.sample(
            "effect", dist.Normal(0, numpyro.sample("tau", dist.HalfNormal())).expand([9])
        )
        with numpyro.plate("rows", len(y), subsample_size=100) as rows:
            numpyro.sample("y", dist.Normal(effect[group[rows]], 1), obs=y[rows])

    with pytest.raises(GVIError, match=r"'effect'.*no subsample_size"):
        fit(model, jnp.arange(1_100_000) % 9, jnp.zeros(1_100_000), optim=numpyro.optim.Adam(0.01))
