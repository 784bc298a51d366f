"""Wrappers, compositions, `Censored`, and a user's own distributions."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro.distributions import constraints, transforms
from scipy import integrate, stats

from numpyro_gvi import GVIError
from numpyro_gvi.losses.integrals import (
    Censored,
    log_power_integral,
    power_integral_route,
    register_power_integral,
)
from numpyro_gvi.tracing.private import without_validation

KEY = jax.random.key(0)
slow = pytest.mark.slow


def compute(build, *arguments, power=0.5):
    return jax.jit(lambda *values: log_power_integral(build(*values), power, KEY))(*arguments)


def log_normal_integral(scale, power=0.5):
    return -power * np.log(np.sqrt(2 * np.pi) * scale) - np.log1p(power) / 2


def quadrature(pdf, *cuts):
    return sum(integrate.quad(lambda x: pdf(x) ** 1.5, a, b)[0] for a, b in itertools.pairwise(cuts))


@pytest.mark.parametrize("order", list(itertools.permutations(["expand", "mask", "event"])), ids="-".join)
def test_wrappers_in_any_order(order):
    scales, kept = np.array([0.5, 2.0, 7.0]), np.array([[1, 0, 1], [0, 1, 1], [1, 1, 0]], bool)
    inside = order.index("mask") < order.index("event")

    def build(scale):
        law = dist.Normal(0.0, scale)
        for step in order:
            if step == "expand":
                law = law.expand((3,) if law.event_dim else (3, 3))
            else:
                law = law.to_event(1) if step == "event" else law.mask(kept if inside else kept[0])
        return law

    expected = np.sum((kept if inside else kept[0][:, None]) * log_normal_integral(scales), -1)
    np.testing.assert_allclose(compute(build, scales), expected, atol=1e-5)


def test_an_expanded_event_counts_every_element():
    found = compute(lambda s: dist.Normal(0.0, s).expand([4, 2, 3]).to_event(2), 2.0)
    np.testing.assert_allclose(found, np.full(4, 6 * log_normal_integral(2.0)), rtol=1e-5)


def test_a_masked_element_hides_its_divergence():
    found = compute(lambda a: dist.Gamma(a).mask(np.array([False, True])).to_event(1), np.array([0.1, 1.0]))
    assert found == pytest.approx(-np.log(1.5), abs=1e-5)


def test_an_affine_map_keeps_the_closed_form():
    def build(scale):
        return dist.TransformedDistribution(dist.Normal(), transforms.AffineTransform(3.0, scale))

    assert power_integral_route(build(2.0), "y") == "closed form"
    np.testing.assert_allclose(
        compute(build, np.array([0.1, 5.0])), log_normal_integral(np.array([0.1, 5])), 1e-5
    )


@slow
def test_three_routes_agree_on_independent_log_normals():
    loc, scale = np.array([1.0, -2.0]), np.array([0.5, 1.5])
    expected = sum(
        np.log(quadrature(stats.lognorm(s, scale=np.exp(m)).pdf, 0, 1, np.inf))
        for m, s in zip(loc, scale, strict=True)
    )
    exp, joint = transforms.ExpTransform(), dist.MultivariateNormal(loc, scale_tril=np.diag(scale))
    laws = {
        "closed form": dist.TransformedDistribution(joint, exp),
        "quadrature": dist.TransformedDistribution(dist.Normal(loc, scale).to_event(1), exp),
        "sampling (32 draws)": dist.TransformedDistribution(joint, [transforms.IdentityTransform(), exp]),
    }
    for route, law in laws.items():
        assert power_integral_route(law, "y") == route
        estimates = np.exp(
            jax.vmap(log_power_integral, (None, None, 0))(law, 0.5, jax.random.split(KEY, 1000))
        )
        assert estimates.mean() == pytest.approx(
            np.exp(expected), abs=1e-5 + 4 * float(estimates.std()) / 1000**0.5
        )


@slow
def test_a_product_of_sampled_integrals_is_unbiased():
    law = dist.DirichletMultinomial(np.array([0.5, 4.5]), 3).expand([6]).to_event(1)
    estimates = jax.jit(jax.vmap(lambda key: jnp.exp(log_power_integral(law, 1.0, key))))(
        jax.random.split(KEY, 8000)
    )
    expected = np.sum(stats.betabinom.pmf(np.arange(4), 3, 0.5, 4.5) ** 2) ** 6
    assert estimates.mean() == pytest.approx(expected, abs=4 * float(estimates.std()) / 8000**0.5)


@slow
def test_sampling_follows_a_support_that_moves():
    def build(width):
        box = dist.Uniform(jnp.zeros(2), width).to_event(1)
        return dist.TransformedDistribution(box, transforms.OrderedTransform())

    # Only the second coordinate has a Jacobian, exp(x).
    def exact(width):
        return width**-2.0 * (1 - np.exp(-width / 2)) * 2

    slope = jax.grad(lambda width, key: jnp.exp(log_power_integral(build(width), 0.5, key)))
    slopes = jax.jit(jax.vmap(slope, (None, 0)))(2.0, jax.random.split(KEY, 1000))
    assert slopes.mean() == pytest.approx(
        (exact(2.001) - exact(1.999)) / 0.002, abs=4 * float(slopes.std()) / 1000**0.5
    )


@slow
def test_a_batch_of_count_mixtures():
    rates, counts = np.array([[0.5, 4.0], [20.0, 45.0], [3.0, 900.0]]), np.arange(2000)
    found = compute(
        lambda r: dist.MixtureSameFamily(dist.Categorical(np.array([0.3, 0.7])), dist.Poisson(r)), rates
    )
    pmf = stats.poisson.pmf(counts[:, None, None], rates) @ [0.3, 0.7]
    np.testing.assert_allclose(found, np.log(np.sum(pmf**1.5, 0)), atol=1e-4)


@slow
def test_a_batch_of_mixtures_with_narrow_distant_components():
    locs, scales = np.array([[0.0, 300.0], [-1e4, 1e4]]), np.array([[1.0, 0.1], [5.0, 50.0]])
    shares = np.array([0.9, 0.1])
    found = compute(
        lambda *x: dist.MixtureSameFamily(dist.Categorical(shares), dist.Normal(*x)), locs, scales
    )
    np.testing.assert_allclose(found, np.log(np.exp(log_normal_integral(scales)) @ shares**1.5), atol=1e-4)


def test_random_mixtures_of_normals_match_a_fine_grid():
    random = np.random.default_rng(0)
    shares, locs = random.dirichlet(np.full(5, 0.5), 12), 3 * random.normal(size=(12, 5))
    # The first have equal widths, which must still be put in some order.
    scales = np.exp(np.linspace(0, 1.5, 12)[:, None] * random.normal(size=(12, 5)))
    found = compute(
        lambda *x: dist.MixtureSameFamily(dist.Categorical(shares), dist.Normal(*x)), locs, scales
    )
    for own, share, loc, scale in zip(found, shares, locs, scales, strict=True):
        x = np.unique(loc + scale * np.linspace(-10, 10, 10001)[:, None])
        expected = np.trapezoid((stats.norm.pdf(x[:, None], loc, scale) @ share) ** 1.5, x)
        assert own == pytest.approx(np.log(expected), abs=1e-5)


def test_a_mixture_of_independent_normal_vectors_is_one_density():
    parts = dist.Normal(np.array([[0.0, 0.0], [100.0, 100.0]]), 2.0).to_event(1)
    found = log_power_integral(dist.MixtureSameFamily(dist.Categorical(np.full(2, 0.5)), parts), 0.5, KEY)
    assert found.shape == ()
    assert found == pytest.approx(2 * log_normal_integral(2.0) + np.log(2 * 0.5**1.5), abs=0.3)


@slow
def test_a_mixture_of_different_supports_has_the_right_gradient():
    def log_integral(shape):
        parts = [dist.Gamma(shape), dist.Normal()]
        law = dist.MixtureGeneral(dist.Categorical(np.array([0.5, 0.5])), parts, support=constraints.real)
        return log_power_integral(law, 0.5, KEY)

    def exact(a):
        return np.log(quadrature(lambda x: (stats.gamma.pdf(x, a) + stats.norm.pdf(x)) / 2, -9, 0, 1, 50))

    value, slope = jax.jit(jax.value_and_grad(log_integral))(1.5)
    assert value == pytest.approx(exact(1.5), abs=1e-4)
    assert slope == pytest.approx((exact(1.501) - exact(1.499)) / 0.002, abs=1e-3)


class Triangle(dist.Distribution):
    """No sampler, no moments and a support that moves."""

    def __init__(self, low, peak, high):
        self.low, self.peak, self.high = low, peak, high
        super().__init__(jnp.shape(peak))

    @property
    def support(self):
        return constraints.interval(self.low, self.high)

    def log_prob(self, value):
        rising, falling = (
            (value - self.low) / (self.peak - self.low),
            (self.high - value) / (self.high - self.peak),
        )
        return jnp.log(2 * jnp.minimum(rising, falling) / (self.high - self.low))


class SecretlyLaplace(dist.Normal):
    sample = dist.Distribution.sample

    def log_prob(self, value):
        return -jnp.abs(value - self.loc) / self.scale - jnp.log(2 * self.scale)


class TwoHumps(dist.Distribution):
    support = constraints.real

    def sample(self, key, sample_shape=()):
        first, second = jax.random.split(key)
        return jax.random.normal(first, sample_shape) + 500.0 * jax.random.bernoulli(
            second, 0.25, sample_shape
        )

    def log_prob(self, value):
        return jnp.log(0.75 * jax.scipy.stats.norm.pdf(value) + 0.25 * jax.scipy.stats.norm.pdf(value - 500))


class OwnPoisson(dist.Poisson):
    sample = dist.Distribution.sample

    def log_prob(self, value):
        return super().log_prob(value)


def test_a_subclass_with_its_own_density_does_not_inherit_the_closed_form():
    locs, scales = np.array([0.0, 1e3, -5e6, 3e-6]), np.array([1.0, 2.0, 1e5, 1e-7])
    assert power_integral_route(SecretlyLaplace(), "y") == "quadrature"
    np.testing.assert_allclose(
        compute(SecretlyLaplace, locs, scales), -np.log(2 * scales) / 2 - np.log(1.5), atol=1e-4
    )


def test_a_subclass_with_the_same_density_does():
    class Standard(dist.Normal):
        pass

    assert power_integral_route(Standard(), "y") == "closed form"


@slow
def test_a_users_density_with_a_kink_and_moving_ends(precision):
    compiled = jax.jit(jax.value_and_grad(lambda x: log_power_integral(Triangle(*x), 0.5, KEY)))
    value, slopes = compiled(np.array([-1.0, 0.2, 3.0]))
    assert value == pytest.approx(np.log(2**1.5 / 2.5 / 4**0.5), abs=1e-4)
    np.testing.assert_allclose(slopes, [0.125, 0.0, -0.125], atol=1e-3)


@slow
def test_draws_reveal_a_users_distant_modes():
    assert compute(TwoHumps) == pytest.approx(
        log_normal_integral(1.0) + np.log(0.75**1.5 + 0.25**1.5), abs=1e-4
    )


@slow
def test_a_users_counts():
    rates = np.array([0.01, 3.0, 31.0, 400.0])
    assert power_integral_route(OwnPoisson(rates), "y") == "stable sum"
    expected = np.log(np.sum(stats.poisson.pmf(np.arange(1000)[:, None], rates) ** 1.5, 0))
    np.testing.assert_allclose(compute(OwnPoisson, rates), expected, atol=1e-4)


@slow
def test_a_density_without_its_normaliser_gives_nan():
    class Unnormalised(SecretlyLaplace):
        def log_prob(self, value):
            return -jnp.abs(value)

    assert np.isnan(compute(Unnormalised))


@slow
def test_a_divergence_inside_the_support_gives_no_finite_number():
    class DoubleGamma(SecretlyLaplace):
        def log_prob(self, value):
            return jax.scipy.stats.gamma.logpdf(jnp.abs(value - self.loc), self.scale) - jnp.log(2.0)

    assert not np.isfinite(compute(DoubleGamma, np.array([[0.0], [1.0]]), np.array([0.1, 0.3, 1 / 3]))).any()


def test_a_registered_formula_is_used_under_wrappers():
    class Registered(Triangle):
        pass

    @register_power_integral(Registered)
    def triangle(d, power):
        return (1 + power) * jnp.log(2) - jnp.log(2 + power) - power * jnp.log(d.high - d.low)

    law = Registered(0.0, 1.0, 4.0).expand([3]).to_event(1)
    assert power_integral_route(law, "y") == "closed form"
    assert power_integral_route(Triangle(0.0, 1.0, 4.0), "y") == "quadrature"
    assert compute(lambda: law) == pytest.approx(3 * np.log(2**1.5 / 5), abs=1e-5)


def test_only_a_class_can_be_registered():
    with pytest.raises(GVIError, match="BernoulliLogits"):
        register_power_integral(dist.Bernoulli, lambda d, power: 0.0)


class VectorWithoutSampler(dist.Distribution):
    support = constraints.real_vector

    def log_prob(self, value):
        return jax.scipy.stats.norm.logpdf(value).sum(-1)


def spike_and_slab():
    parts = [dist.Bernoulli(0.5), dist.Normal()]
    return dist.MixtureGeneral(dist.Categorical(np.array([0.5, 0.5])), parts, support=constraints.real)


@pytest.mark.parametrize(
    ("build", "remedy"),
    [
        (lambda: VectorWithoutSampler(event_shape=(2,)), "register_power_integral"),
        (
            lambda: dist.TransformedDistribution(dist.Normal(), transforms.AbsTransform()),
            "FoldedDistribution",
        ),
        (lambda: dist.TransformedDistribution(dist.Poisson(1.0), transforms.ExpTransform()), "on the data"),
        (lambda: dist.TransformedDistribution(dist.Normal().mask(False), transforms.ExpTransform()), "Mask"),
        (spike_and_slab, "Hurdle"),
    ],
)
def test_refusals_give_a_remedy(build, remedy):
    with pytest.raises(GVIError, match=f"Site 'y'.*{remedy}"):
        power_integral_route(build(), "y")


@pytest.mark.parametrize(
    ("family", "oracle"), [(dist.Normal, stats.norm), pytest.param(dist.Logistic, stats.logistic, marks=slow)]
)
def test_censored_integral_and_gradient(family, oracle, precision):
    low, high = np.array([0.0, -np.inf, -1.0, -np.inf]), np.array([np.inf, 2.0, 0.5, np.inf])

    def exact(loc):
        law = oracle(loc, 1.5)
        between = [quadrature(law.pdf, a, b) for a, b in zip(low, high, strict=True)]
        return np.log(between + law.cdf(low) ** 1.5 + law.sf(high) ** 1.5)

    def total(loc, low, high):
        values = log_power_integral(Censored(family(loc, 1.5), low, high), 0.5, KEY)
        return values.sum(), values

    slopes, values = jax.jit(jax.grad(total, has_aux=True))(np.ones(4), low, high)
    np.testing.assert_allclose(values, exact(1.0), atol=1e-4)
    np.testing.assert_allclose(slopes, (exact(1.001) - exact(0.999)) / 0.002, atol=1e-3)


def test_censored_density_and_draws():
    law, oracle = Censored(dist.Weibull(2.0, 1.5), 0.5, 3.0), stats.weibull_min(1.5, scale=2.0)
    expected = [oracle.logcdf(0.5), oracle.logpdf(1.0), oracle.logsf(3.0)]
    np.testing.assert_allclose(
        jax.jit(Censored.log_prob)(law, np.array([0.5, 1.0, 3.0])), expected, rtol=1e-5
    )
    draws = jax.jit(lambda: law.sample(KEY, (10_000,)))()
    assert np.mean(draws == 3.0) == pytest.approx(oracle.sf(3.0), abs=4 * 0.5 / 100)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Censored(dist.Poisson(1.0)), "continuous"),
        (lambda: Censored(dist.Normal(), 1, 0), "low < high"),
    ],
)
def test_censored_checks_its_arguments(build, message):
    with pytest.raises(GVIError, match=message):
        build()


def test_without_validation_reaches_inner_distributions_and_changes_only_the_copy():
    law = dist.Poisson(2.0, validate_args=True).expand([1])
    assert np.isfinite(jax.jit(without_validation(law).log_prob)(1.5))
    assert np.isneginf(jax.jit(law.log_prob)(1.5))
