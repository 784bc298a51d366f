"""Discrete latents that a fit summed out are drawn given the data."""

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro import deterministic, plate, sample
from numpyro.contrib.control_flow import scan
from scipy import stats

from numpyro_gvi import GVIError, Posterior
from tests.models import KEY, fit

pytest.importorskip("funsor")
SEEN = (np.arange(40)[:, None] % 5 == np.arange(3)).astype(int)
DRAWS, EACH = 4000, {"enumerate": "parallel"}


def occupancy(y=None):
    share = sample("share", dist.Beta(1, 1))
    with plate("places", 40, dim=-2):
        z = sample("z", dist.Bernoulli(share), infer=EACH)
        with plate("visits", 3, dim=-1):
            sample("y", dist.Bernoulli(0.4 * z), obs=y)
    deterministic("occupied", z.sum())


def totals(y=None):
    share = sample("share", dist.Beta(1, 1))
    with plate("places", 40):
        z = sample("z", dist.Bernoulli(share), infer=EACH)
        sample("y", dist.Binomial(3, 0.4 * z), obs=y)
    deterministic("occupied", z.sum())


def chance_if_unseen():
    share = np.linspace(0, 1, 2001)
    unseen = 1 - share + share * 0.6**3
    return np.average(share * 0.6**3 / unseen, weights=share**24 * unseen**16)


@pytest.mark.parametrize(
    ("model", "y"), [(occupancy, SEEN), pytest.param(totals, SEEN.sum(1), marks=pytest.mark.slow)]
)
def test_a_place_with_a_sighting_is_occupied(model, y, tmp_path):
    posterior, seen = fit(model, y), SEEN.any(1)
    posterior.save(tmp_path / "fit")
    loaded, exported = (
        Posterior.load(tmp_path / "fit", model),
        posterior.to_inference_data(KEY, DRAWS, groups="posterior"),
    )
    for draws in (
        posterior.sample(KEY, DRAWS),
        posterior.predict(KEY, y, num_samples=DRAWS),
        posterior.predict(KEY, num_samples=DRAWS),
        loaded.predict(KEY, y, num_samples=DRAWS),
        {name: own.values for name, own in exported["posterior"].items()},
    ):
        z = np.reshape(draws["z"], (DRAWS, 40))
        assert z[:, seen].all() and z[:, ~seen].mean() == pytest.approx(chance_if_unseen(), abs=0.03)
        np.testing.assert_array_equal(z.sum(1), np.ravel(draws["occupied"]))
    assert "z" not in loaded.sample(KEY, 2)
    assert not posterior.afresh("z").predict(KEY, y)["z"][:, seen].all()
    # Other rows' data do not enter their own prediction.
    first, second = (posterior.predict(KEY, own) for own in (y[::-1], 0 * y))
    np.testing.assert_array_equal(first["y"], second["y"])
    assert first["z"][:, seen[::-1]].all()


def test_latents_that_share_a_row_are_drawn_together():
    y = np.array([0.9, 1.3])

    def model(y):
        sample("unused", dist.Normal())
        first = sample("first", dist.Bernoulli(0.3), infer=dict(EACH))
        second = sample("second", dist.Bernoulli(0.4 + 0.2 * first), infer=dict(EACH))
        with plate("rows", 2):
            sample("y", dist.Normal(1.0 * first + second, 0.5), obs=y)

    chances = np.array([0.42, 0.28, 0.12, 0.18]) * stats.norm.pdf(y, np.c_[[0, 1, 1, 2]], 0.5).prod(1)
    drawn = fit(model, y).sample(KEY, DRAWS)
    counts = np.bincount(2 * drawn["first"] + drawn["second"], minlength=4)
    np.testing.assert_allclose(counts / DRAWS, chances / chances.sum(), atol=0.03)


def test_the_states_of_a_scan_are_never_passed_off_as_given_the_data():
    moves, y = np.array([[0.9, 0.1], [0.2, 0.8]]), np.array([0.1, 0.6, 0.4, 1.2])

    def model(y):
        mu = sample("mu", dist.Normal(1, 0.1))

        def step(state, reading):
            state = sample("state", dist.Categorical(jnp.asarray(moves)[state]), infer=dict(EACH))
            sample("y", dist.Normal(mu * state, 0.7), obs=reading)
            return state, None

        scan(step, 0, jnp.asarray(y))

    posterior = fit(model, y)
    assert set(posterior.sample(KEY, 2)) == {"mu"}
    with pytest.raises(GVIError, match=r"'state' is in a scan.*afresh\('state'\)"):
        posterior.predict(KEY, y)
    first = posterior.afresh("state").predict(KEY, y, num_samples=DRAWS)["state"][:, 0]
    assert first.mean() == pytest.approx(0.1, abs=0.02)
