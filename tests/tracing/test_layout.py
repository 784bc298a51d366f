"""What a model's trace says of its latents."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest

from numpyro_gvi import KL, LogLoss
from numpyro_gvi.objective import Objective
from numpyro_gvi.problem.binding import bind_program
from tests.models import KEY


def layout_of(model, y):
    return bind_program(model, None, Objective(LogLoss(), KL()), KEY, (y,), {})[0].layout


@pytest.mark.parametrize(
    ("scale_of", "is_scale"),
    [
        (jnp.exp, True),
        (jax.nn.softplus, True),
        (lambda log_variance: jnp.exp(log_variance / 2), True),
        (lambda decades: 10**decades, True),
        (lambda slope: jnp.exp(slope * np.arange(8)), False),
        (lambda factor: factor, False),
    ],
)
def test_a_real_latent_is_a_scale_if_it_is_exponentiated_by_itself(scale_of, is_scale):
    def model(y):
        mean, spread = (numpyro.sample(name, dist.Normal()) for name in ("mean", "spread"))
        numpyro.deterministic("ratio", jnp.exp(mean))
        effects = scale_of(spread) * numpyro.sample("z", dist.Normal().expand([8]))
        numpyro.sample("y", dist.Poisson(jnp.exp(mean + effects)), obs=y)

    layout = layout_of(model, np.arange(8))
    assert layout.bounded == ["spread"] * is_scale and layout.is_hierarchical == is_scale


def lagged_walk(z, scale):
    return scale * jax.lax.scan(lambda level, step: (level + step, level), 0.0, z)[1]


LIKELIHOODS = {
    "a Gamma's mean": (False, lambda z, size: dist.Gamma(size, size / jnp.exp(z))),
    "a Beta's mean": (False, lambda z, size: dist.Beta(size * jax.nn.sigmoid(z), size * jax.nn.sigmoid(-z))),
    "a bounded intercept": (False, lambda z, level: dist.Normal(level + z)),
    "effects under a link": (True, lambda z, scale: dist.Exponential(jnp.exp(scale * z))),
    "a walk": (True, lambda z, scale: dist.Normal(lagged_walk(z, scale))),
    "a solve": (True, lambda z, scale: dist.Normal(scale * jnp.linalg.solve(np.tri(8), z))),
    "a filter": (True, lambda z, scale: dist.Normal(scale * jnp.convolve(z, jnp.ones(3), "same"))),
}


@pytest.mark.parametrize("name", LIKELIHOODS)
def test_only_a_latent_that_scales_effects_makes_a_hierarchy(name):
    expected, likelihood = LIKELIHOODS[name]

    def model(y):
        z = numpyro.sample("z", dist.Normal(0, 1).expand([len(y)]))
        numpyro.sample("y", likelihood(z, numpyro.sample("other", dist.HalfNormal(1))), obs=y)

    assert layout_of(model, np.full(8, 0.5)).is_hierarchical == expected
