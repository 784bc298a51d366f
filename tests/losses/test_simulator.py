"""`Simulator`, and the choice of a gradient's route through any sampler."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import stats

from numpyro_gvi import GVI, CRPSLoss, GVIError, Simulator, Unnormalized
from numpyro_gvi.tracing.observations import Observation

KEY = jax.random.key(0)


class Shifted(dist.Distribution):
    """The least that a user might write: no support, no constraints, no density."""

    def __init__(self, loc):
        self.loc = loc
        super().__init__(jnp.shape(loc))

    def sample(self, key, sample_shape=()):
        return self.loc + jax.random.normal(key, self.shape(sample_shape))


class IgnoresShape(Shifted):
    def sample(self, key, sample_shape=()):
        return self.loc + jax.random.normal(key)


def shifted(key, loc):
    return loc + jax.random.normal(key)


def switched(key, chance, size):
    return jnp.where(jax.random.bernoulli(key, chance), size, 0.0)


def walk(key, chance, size):
    def step(position, key):
        return position + switched(key, chance, size), None

    return jax.lax.scan(step, jnp.zeros(()), jax.random.split(key, 3))[0]


def doubled(key, start):
    return jax.lax.while_loop(lambda x: x < 10, lambda x: 2 * x, start + jax.random.uniform(key))


def route(family):
    """The estimator's name, once the Hessian has been traced."""
    names = []

    def total(a, b):
        distribution = family(a, b)
        site = Observation.of("y", distribution, jnp.ones((3, *distribution.event_shape)))
        names.append(CRPSLoss().estimator(site))
        return CRPSLoss().pointwise(site, KEY).sum()

    jax.eval_shape(jax.hessian(jax.jit(total), (0, 1)), 0.3, 0.6)
    return names[0]


def mixture(chance, loc):
    return dist.MixtureSameFamily(
        dist.Categorical(jnp.array([chance, 1 - chance])), dist.Normal(loc * jnp.ones(2))
    )


@pytest.mark.parametrize(
    ("family", "expected"),
    [
        (lambda a, b: Shifted(a), "reparameterised"),
        (lambda a, b: Simulator(lambda key: a + b * jax.random.normal(key)), "reparameterised"),
        (lambda a, b: Simulator(switched, 0.5, b), "reparameterised"),
        (dist.Uniform, "reparameterised"),
        (mixture, "score function of the density"),
        (dist.VonMises, "score function of the density"),
        pytest.param(dist.Beta, "reparameterised", marks=pytest.mark.slow),
        (lambda a, b: Simulator(switched, a, b, jitter=0.01), "score function of the jitter"),
        (lambda a, b: Simulator(doubled, a, jitter=0.01).expand([2]).to_event(1), "of the jitter"),
    ],
)
def test_the_route_is_named(family, expected):
    assert expected in route(family)


@pytest.mark.parametrize(
    ("family", "message"),
    [
        (lambda a, b: Simulator(jax.random.poisson, a), "jitter="),
        (lambda a, b: Simulator(lambda key: jnp.round(shifted(key, a))), "jitter="),
        (lambda a, b: Simulator(doubled, a), "jitter="),
        (lambda a, b: Simulator(switched, a, b), "jitter="),
        (lambda a, b: Simulator(walk, a, b), "jitter="),
        (lambda a, b: Simulator(switched, a, b, jitter=[0.1, None]), "has no jitter"),
        (lambda a, b: Simulator(lambda key, a: switched(key, a, b), a, jitter=0.1), "has no jitter"),
        (lambda a, b: IgnoresShape(a), "wrap the function"),
        (lambda a, b: Unnormalized(lambda x: -a * x**2), "no sample"),
        (lambda a, b: dist.Unit(a), "factor"),
        (lambda a, b: dist.RightCensoredDistribution(dist.Exponential(a), True), "censored"),
        (
            lambda a, b: dist.Normal(a).expand([2]).mask(np.array([True, False])).to_event(1),
            "part of an event",
        ),
    ],
)
def test_a_gradient_is_never_lost_in_silence(family, message):
    with pytest.raises(GVIError, match=message) as caught:
        route(family)
    assert "'y'" in str(caught.value)


def test_a_simulator_may_branch_on_data():
    def total(size, chances):
        site = Observation.of("y", Simulator(switched, chances, size), jnp.zeros(2))
        return CRPSLoss().pointwise(site, KEY).sum()

    assert jax.grad(jax.jit(total))(2.0, jnp.array([0.0, 1.0])) == pytest.approx(1.0)


def test_a_model_that_holds_a_constant_key_has_draws():
    """A Simulator makes a key of its own to learn its shape, and the model's fingerprint reads that."""

    def model(y):
        a, b = numpyro.sample("a", dist.Normal(0, 5)), numpyro.sample("b", dist.LogNormal())
        numpyro.sample(
            "y", Simulator(lambda key, a, b, c: a + b * c * jax.random.normal(key), a, b, 1.0), obs=y
        )

    y = 2 + stats.norm.ppf(np.linspace(0.02, 0.98, 20))
    a = GVI(model, loss=CRPSLoss()).fit(jax.random.key(0), y, progress_bar=False).summary().loc["a"]
    assert a["mean"] == pytest.approx(2, abs=a["sd"] / 2)


def test_rows_get_their_own_parameters_and_noise():
    simulator = Simulator(shifted, [0, 10], jitter=0.75)
    draws = np.asarray(jax.jit(lambda d: d.sample(KEY, (4000,)))(simulator))
    assert stats.kstest(draws[:, 1], stats.norm(10, 1.25).cdf).pvalue > 1e-4
    assert abs(np.corrcoef(draws.T)[0, 1]) < 4 / np.sqrt(4000)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Simulator(1.0), "must be a function"),
        (lambda: Simulator(switched, np.ones(2), np.ones(3)), "do not broadcast"),
        (lambda: Simulator(shifted, 0.0, jitter=[0.1, 0.1]), "1 parameters"),
        (lambda: Simulator(jax.random.normal, jitter=0.1), "0 parameters"),
        (lambda: Simulator(shifted, 0.0, jitter=0), "above 0"),
    ],
)
def test_bad_simulators_are_refused(build, message):
    with pytest.raises(GVIError, match=message):
        build()
