"""What all the losses that need no normalised density have in common."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import optimize, stats

from numpyro_gvi import ABCLoss, CRPSLoss, HyvarinenLoss, KSDLoss, MMDLoss, Simulator, Taper, Unnormalized
from numpyro_gvi.tracing.observations import Observation

KEY = jax.random.key(0)


def normal(loc, log_scale):
    return dist.Normal(loc, jnp.exp(log_scale))


def simulator(loc, log_scale):
    return Simulator(lambda key, loc, scale: loc + scale * jax.random.normal(key), loc, jnp.exp(log_scale))


def unnormalized(loc, log_scale):
    return Unnormalized(lambda x, loc: -(((x - loc) / jnp.exp(log_scale)) ** 2) / 2, loc)


def gamma(shape, log_scale):
    return dist.Gamma(jnp.abs(shape), jnp.exp(-log_scale))


CASES = {
    "crps": (CRPSLoss(), normal),
    "crps-simulated": (CRPSLoss(), simulator),
    "mmd": (MMDLoss(), simulator),
    "abc": (ABCLoss(0.5), simulator),
    "hyvarinen": (HyvarinenLoss(), unnormalized),
    "ksd": (KSDLoss(taper=Taper(1.0, 2.0)), unnormalized),
}


def total(loss, family, theta, y, mask=True):
    site = Observation.of("y", family(*theta).expand(jnp.shape(y)).mask(mask), y)
    return site.total(loss.evaluate(site, KEY).values)


@pytest.mark.parametrize("case", CASES)
def test_masked_rows_add_nothing_even_when_nan(case):
    loss, family = CASES[case]
    run = jax.jit(lambda *args: jnp.hstack(jax.value_and_grad(total, 2)(loss, family, jnp.ones(2), *args)))
    y, mask = np.array([0.5, 2.0, -1.0, np.nan]), np.array([True, True, True, False])
    found = run(y, mask)
    assert np.isfinite(found).all()
    np.testing.assert_array_equal(found, run(np.nan_to_num(y, nan=50.0), mask))
    np.testing.assert_array_equal(run(y, np.zeros(4, bool)), 0)
    if case not in ("crps-simulated", "mmd"):  # These draw other numbers for another count of rows.
        np.testing.assert_allclose(found, run(y[:3], mask[:3]), rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_integers_equal_floats_and_weights_sweep(case, precision):
    loss, family = CASES[case]

    def hessian(weight, y):
        return jax.hessian(total, 2)(loss.replace(weight=weight), family, jnp.array([0.3, 0.1]), y)

    run = jax.jit(jax.vmap(hessian, (0, None)))
    found = run(jnp.array([1.0, 3.0]), np.array([1, 2, 0]))
    assert np.isfinite(found).all() and found.any()
    np.testing.assert_allclose(
        found[1], 3 * run(jnp.ones(2), np.array([1.0, 2.0, 0.0]))[0], rtol=1e-4, atol=1e-6
    )


CLEAN = {name: (*case, stats.norm(1.5, 2.0)) for name, case in CASES.items()} | {
    # ABC fits the simulator plus its error, whose variance is 0.25 here and ε² (1 + (π / 10)²) / 3 below.
    "abc": (ABCLoss(0.5, num_simulations=4000), simulator, stats.norm(1.5, np.sqrt(4.25))),
    "abc-indicator": (
        ABCLoss(1.0, "indicator", num_simulations=4000),
        simulator,
        stats.norm(1.5, np.sqrt(4.366)),
    ),
    "hyvarinen-positive": (HyvarinenLoss(), gamma, stats.gamma(1.5, scale=2.0)),
    "ksd-positive": (KSDLoss(), gamma, stats.gamma(1.5, scale=2.0)),
}


@pytest.mark.slow
@pytest.mark.parametrize("case", CLEAN)
def test_a_large_clean_sample_gives_the_true_location_and_scale(case):
    loss, family, source = CLEAN[case]
    count = 4000
    y = source.rvs(count, random_state=np.random.default_rng(0))
    with jax.enable_x64(True):
        step = jax.jit(jax.value_and_grad(lambda theta: total(loss, family, theta, y) / count))
        found = optimize.minimize(step, [1.0, 0.2], jac=True, method="L-BFGS-B").x
    # The MLE's errors are at most 2 and 1.5 over √n. Allow 4 of them, at half its efficiency.
    np.testing.assert_array_less(abs(found - [1.5, np.log(2.0)]), 4 * np.array([2, 1.5]) * np.sqrt(2 / count))
