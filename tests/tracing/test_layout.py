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

    layout = bind_program(model, None, Objective(LogLoss(), KL()), KEY, (np.arange(8),), {})[0].layout
    assert layout.bounded == ["spread"] * is_scale and layout.is_hierarchical == is_scale
