import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import integrate, optimize, special, stats

from numpyro_gvi import ABCLoss, GVIError, Simulator
from numpyro_gvi.tracing.observations import Observation

KEY = jax.random.key(0)
# The bias falls as 1 / MANY and the standard error as 1 / sqrt(40 MANY), so the second is far larger.
MANY = 4000


def assert_matches(loss, family, y, likelihood, theta=1.2, step=1e-4):
    def value(theta, key):
        return loss.pointwise(Observation.of("y", family(theta), y), key)

    found = np.column_stack(
        jax.jit(jax.vmap(jax.value_and_grad(value), (None, 0)))(theta, jax.random.split(KEY, 40))
    )
    low, middle, high = (-np.log(likelihood(theta + shift)) for shift in (-step, 0, step))
    np.testing.assert_array_less(
        abs(found.mean(0) - [middle, (high - low) / (2 * step)]), 4 * stats.sem(found)
    )


def convolved(error, y):
    return lambda scale: integrate.quad(
        lambda x: stats.norm.pdf(x, 0, scale) * error(y - x), -12, 12, points=[y]
    )[0]


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        ({"tolerance": 0.5}, stats.norm(0, 0.5).pdf),
        ({"tolerance": 0.5, "error_model": "indicator"}, lambda gap: special.expit(10 - 20 * abs(gap))),
        pytest.param(
            {"error_model": lambda x: dist.StudentT(3, x, 0.4)},
            stats.t(3, 0, 0.4).pdf,
            marks=pytest.mark.slow,
        ),
    ],
    ids=["normal", "indicator", "own"],
)
def test_error_models_match_their_convolutions(arguments, error, precision):
    loss = ABCLoss(**arguments, num_simulations=MANY)
    assert_matches(loss, lambda scale: dist.Normal(0, scale), 1.8, convolved(error, 1.8))


@pytest.mark.slow
def test_a_sharp_indicator_is_the_acceptance_rate():
    loss = ABCLoss(0.5, "indicator", softness=0.01, num_simulations=MANY)
    assert_matches(loss, dist.Normal, 2.0, lambda loc: np.diff(stats.norm.cdf([1.5, 2.5], loc))[0])


@pytest.mark.slow
def test_exact_matches_of_counts_give_the_likelihood():
    loss = ABCLoss(0.5, "indicator", softness=0.05, num_simulations=MANY)
    assert_matches(loss, dist.Poisson, 3, lambda rate: stats.poisson.pmf(3, rate))


@pytest.mark.slow
def test_a_summary_of_a_whole_data_set():
    y = np.linspace(0, 3, 9)
    loss = ABCLoss(0.2, summary=jnp.mean, num_simulations=MANY)

    def family(loc):
        return Simulator(lambda key, loc: loc + jax.random.normal(key, (9,)), loc)

    assert_matches(loss, family, y, lambda loc: stats.norm.pdf(1.5, loc, np.hypot(1 / 3, 0.2)))


def test_rows_of_one_distribution_share_simulations():
    site = Observation.of("y", dist.Normal().expand([3]), [0.5, 0.5, 0.5])
    values = jax.jit(lambda: ABCLoss(0.3, num_simulations=8).pointwise(site, KEY))()
    assert values.shape == (3,)
    assert np.ptp(values) < 1e-6


def test_a_row_that_no_simulation_reaches_still_pulls():
    def loss(loc):
        return ABCLoss(0.5, "indicator").pointwise(Observation.of("y", dist.Normal(loc), 1000.0), KEY)

    assert jax.jit(jax.grad(loss))(0.0) == pytest.approx(-1 / (0.5 * 0.1), rel=1e-2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "tolerance"),
        ({"tolerance": 0}, "tolerance"),
        ({"tolerance": 1, "error_model": "box"}, "error model must"),
        ({"error_model": dist.Normal()}, "error model must"),
        ({"tolerance": 1, "error_model": dist.Normal}, "Leave out"),
        ({"tolerance": 1, "summary": "mean"}, "summary must"),
        ({"tolerance": [1, 2, 3]}, "3 tolerances"),
        ({"error_model": lambda x: x}, "must give a distribution"),
        ({"error_model": lambda x: dist.Uniform(x - 1, x + 1)}, "indicator"),
        ({"tolerance": 1, "summary": lambda x: jnp.mean(x > 0)}, "counts or rounds"),
    ],
)
def test_bad_settings_are_refused(arguments, message):
    def loss(loc):
        return ABCLoss(**arguments).pointwise(Observation.of("y", dist.Normal(loc).to_event(1), loc), KEY)

    with pytest.raises(GVIError, match=message):
        jax.eval_shape(loss, jnp.zeros(2))


@pytest.mark.slow
def test_few_simulations_inflate_the_scale():
    y = stats.norm.ppf((np.arange(200) + 0.5) / 200, scale=np.hypot(1, 0.1))

    def best_scale(count):
        def total(scale, key):
            site = Observation.of("y", dist.Normal(0, scale), y)
            return ABCLoss(0.1, num_simulations=count).pointwise(site, key).sum()

        keys = jax.random.split(KEY, 400)
        mean = jax.jit(lambda scale: jax.lax.map(lambda key: total(scale, key), keys).mean())
        return optimize.minimize_scalar(lambda s: float(mean(s)), bounds=(0.5, 3), options={"xatol": 5e-3}).x

    scales = [best_scale(count) for count in (32, 128, 512, 2048)]
    print("fitted scales:", np.round(scales, 2))
    assert np.all(np.diff(scales) < 0)
    assert abs(scales[-1] - 1) < 1 / np.sqrt(2 * len(y))  # the posterior sd
