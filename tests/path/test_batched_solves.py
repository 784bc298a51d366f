"""Large batches of solves are taken in pieces, as side by side they can hang a CPU."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from jax.scipy.linalg import solve_triangular
from numpyro import sample

from numpyro_gvi import BetaLoss
from numpyro_gvi.foundation.batched_solves import with_small_solves
from numpyro_gvi.foundation.jaxprs import equations
from tests.models import fit

USES = {
    "cholesky": lambda matrix: jnp.linalg.cholesky(matrix),
    "triangular_solve": lambda matrix: solve_triangular(matrix, matrix**2),
    "lu": lambda matrix: jnp.linalg.solve(matrix, matrix**2),
    "eigh": lambda matrix: jnp.linalg.eigvalsh(matrix) ** 2,
    "svd": lambda matrix: jnp.linalg.svdvals(matrix) ** 2,
}


@pytest.mark.parametrize("shape", [(3, 1001, 4, 4), (2, 2, 60, 60)])
@pytest.mark.parametrize("name", USES)
def test_values_and_slopes_are_unchanged_and_no_batch_is_large(name, shape):
    roots = np.random.default_rng(0).normal(size=shape)
    matrices = roots @ roots.swapaxes(-1, -2) / shape[-1] + np.eye(shape[-1])
    fn = jax.vmap(jax.vmap(jax.value_and_grad(lambda matrix: USES[name](matrix).sum())))
    with jax.enable_x64():
        jitted = jax.jit(with_small_solves(fn))
        solves = [own for own in equations(jitted.trace(matrices).jaxpr) if own.primitive.name in USES]
        value, slope = (own[-1, -1] for own in jitted(matrices))
        wanted = jax.value_and_grad(lambda matrix: USES[name](matrix).sum())(matrices[-1, -1])
        np.testing.assert_allclose(value, wanted[0], 1e-9)
        np.testing.assert_allclose(slope, wanted[1], atol=1e-8)
    assert name in {own.primitive.name for own in solves}
    for aval in (own.invars[0].aval for own in solves):
        assert aval.ndim == 2 or aval.size * aval.shape[-1] < 200_000


@pytest.mark.slow
@pytest.mark.parametrize("by_row", [False, True])
def test_many_rows_of_a_multivariate_normal(by_row):
    random, kind = np.random.default_rng(0), np.arange(6000) % 2
    y = random.normal(size=(6000, 4)) + random.normal(size=(6000, 1))

    def model(y):
        root = sample("sd", dist.HalfNormal(5).expand([4]))[:, None] * sample("root", dist.LKJCholesky(4))
        root = jnp.stack([root, root])[kind] if by_row else root
        sample(
            "y", dist.MultivariateNormal(sample("mu", dist.Normal(0, 9).expand([4])), scale_tril=root), obs=y
        )

    found = fit(model, y + 20 * np.outer(np.arange(6000) < 600, [1, 0, 0, 0]), loss=BetaLoss("auto"))
    table = found.summary(["mu", "sd"])
    assert np.all(np.abs(table["mean"] - np.r_[y[600:].mean(0), y[600:].std(0)]) < table["sd"])
