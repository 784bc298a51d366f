"""The masses of far tails, and the censored and truncated likelihoods that use them, against SciPy."""

# One line for each law keeps the table readable.
# ruff: noqa: E501

from itertools import pairwise

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.contrib.control_flow import scan
from scipy import integrate, special, stats

from numpyro_gvi import Censored, Observation
from numpyro_gvi.losses.integrals import log_power_integral
from numpyro_gvi.tracing.model import bind_model
from numpyro_gvi.tracing.tail_masses import log_tails
from tests.models import KEY

slow = pytest.mark.slow


def log_between(law, low, high):
    """By quadrature of SciPy's density over its greatest value, as SciPy's own tails underflow."""
    if hasattr(law, "logpmf"):
        return special.logsumexp(law.logpmf(np.arange(max(low + 1, 0), min(high, 20_000) + 1)))
    low, high = max(low, law.support()[0]), min(high, law.support()[1])
    if (mass := max(law.cdf(high) - law.cdf(low), 0)) > 1e-3:
        return np.log(mass)
    near, far = (low, high) if law.cdf(low) > 0.5 else (high, low)
    top, way = law.logpdf(near), np.sign(far - near)
    with np.errstate(all="ignore"):
        cuts = np.minimum(np.r_[0, max(abs(near), 1e-30) * 4.0 ** np.arange(-18, 40)], abs(far - near))
        parts = [
            integrate.fixed_quad(lambda t: np.exp(law.logpdf(near + way * t) - top), a, b, n=60)[0]
            for a, b in pairwise(cuts)
            if a < b
        ]
    return top + np.log(np.nansum(parts))


def slopes(fn, point, step=1e-5):
    ways = np.diag(step * np.abs(point))
    return np.stack([(fn(point + way) - fn(point - way)) / (2 * way.sum()) for way in ways], -1)


def agree(ours, exact, point, precision, curved=True):
    """Values, slopes both ways, and second derivatives, of functions from parameters to rows."""
    point, error = np.array(point, float), 2e-4 if precision == "float32" else 1e-6

    def everything(p):
        second = jax.hessian(ours)(p) if curved else None
        return ours(p), jax.jacfwd(ours)(p), jax.grad(lambda p: ours(p).sum())(p), second

    value, forward, backward, second = jax.jit(everything)(point)
    wanted = slopes(exact, point)
    np.testing.assert_allclose(value, exact(point), rtol=error / 10, atol=error)
    np.testing.assert_allclose(forward, wanted, rtol=10 * error, atol=10 * error)
    np.testing.assert_allclose(backward, wanted.sum(0), rtol=10 * error, atol=10 * error)
    if curved:
        wanted = slopes(lambda p: slopes(exact, p, 1e-3), point, 1e-3)
        size = 1 + np.abs(wanted).max((1, 2), keepdims=True)
        np.testing.assert_allclose(second / size, wanted / size, atol=0.02)


class Own(dist.Distribution):
    """A log-logistic law whose cdf is written in the plain way."""

    support = dist.constraints.positive
    pytree_data_fields = ("shape_", "scale")

    def __init__(self, shape, scale):
        self.shape_, self.scale = shape, scale
        super().__init__()

    def cdf(self, value):
        return 1 - 1 / (1 + (value / self.scale) ** self.shape_)

    def log_prob(self, value):
        z = self.shape_ * jnp.log(value / self.scale)
        return jnp.log(self.shape_ / value) + z - 2 * jax.nn.softplus(z)


class Two:
    """SciPy's side of a mixture of two Normals."""

    def __init__(self, loc, scale):
        self.parts = stats.norm([loc, 40], scale)

    def support(self):
        return -np.inf, np.inf

    def cdf(self, x):
        return self.parts.cdf(x) @ [0.999, 0.001]

    def logpdf(self, x):
        return special.logsumexp(self.parts.logpdf(np.asarray(x)[..., None]), -1, b=[0.999, 0.001])


def mixture(loc, scale):
    shares = dist.Categorical(jnp.array([0.999, 0.001]))
    return dist.MixtureSameFamily(shares, dist.Normal(jnp.stack([loc, 40.0]), scale))


# Ours and SciPy's law of some parameters, their values, and points from the far left to the far right.
# JAX has no derivative of a Beta's cdf in its shapes.
# fmt: off
LAWS = {
    "Weibull": (dist.Weibull, lambda s, k: stats.weibull_min(k, scale=s), (300, 1.5), [1e-9, 1, 300, 3000, 3e4]),
    "LogNormal": (dist.LogNormal, lambda m, s: stats.lognorm(s, scale=np.exp(m)), (1, 0.5), [1e-9, 2, 4, 1e9]),
    "Gamma": (lambda r: dist.Gamma(2.0, r), lambda r: stats.gamma(2, scale=1 / r), (1,), [1e-12, 0.05, 2, 8, 22, 900]),
    "Gamma's shape": (dist.Gamma, lambda k: stats.gamma(k), (30,), [0.1, 15, 30, 50, 900]),
    "Normal": (dist.Normal, stats.norm, (1, 2), [-2e4, -30, 1, 2, 12, 500]),
    "Exponential": (dist.Exponential, lambda r: stats.expon(scale=1 / r), (2,), [1e-15, 1, 500]),
    "Gompertz": (dist.Gompertz, lambda c, r: stats.gompertz(c, scale=1 / r), (0.1, 2), [1e-9, 1, 5]),
    "Gumbel": (dist.Gumbel, stats.gumbel_r, (1, 2), [-12, 1, 300]),
    "Cauchy": (dist.Cauchy, stats.cauchy, (1, 2), [-1e9, 1, 3, 1e9]),
    "Laplace": (dist.Laplace, stats.laplace, (1, 2), [-900, 2, 900]),
    "Logistic": (dist.Logistic, stats.logistic, (1, 2), [-900, 1, 900]),
    "Student": (lambda m, s: dist.StudentT(3.0, m, s), lambda m, s: stats.t(3, m, s), (1, 2), [-1e7, -20, 1, 1.1, 4, 300]),
    "light Student": (lambda m, s: dist.StudentT(50.0, m, s), lambda m, s: stats.t(50, m, s), (1, 2), [-300, -7, 3, 20]),
    "steep Gamma": (lambda r: dist.Gamma(0.2, r), lambda r: stats.gamma(0.2, scale=1 / r), (1,), [1e-14, 1, 3, 60]),
    "Beta": (lambda s: dist.TransformedDistribution(dist.Beta(2.0, 9.0), dist.transforms.AffineTransform(0, s, dist.constraints.unit_interval)), lambda s: stats.beta(2, 9, scale=s), (1,), [1e-9, 0.2, 0.7, 0.95]),
    "HalfNormal": (dist.HalfNormal, lambda s: stats.halfnorm(scale=s), (2,), [1e-9, 1, 7, 80]),
    "HalfCauchy": (dist.HalfCauchy, lambda s: stats.halfcauchy(scale=s), (2,), [1e-9, 1, 500, 1e9]),
    "InverseGamma": (lambda r: dist.InverseGamma(3.0, r), lambda r: stats.invgamma(3, scale=r), (2,), [0.005, 1, 1e6]),
    "Levy": (lambda s: dist.RightCensoredDistribution(dist.Levy(1.0, s)), lambda s: stats.levy(1, s), (2,), [1e9]),
    "SoftLaplace": (dist.SoftLaplace, stats.hypsecant, (1, 2), [-400, 2, 400]),
    "Pareto": (dist.Pareto, lambda s, a: stats.pareto(a, scale=s), (2, 3), [2.5, 1e9]),
    "Uniform": (dist.Uniform, lambda a, b: stats.uniform(a, b - a), (-1, 2), [-0.9, 0, 1.9]),
    "own": (Own, lambda k, s: stats.fisk(k, scale=s), (3, 2), [1e-6, 2, 15, 1e6]),
    "mixture": (mixture, Two, (1, 2), [-80, 2, 20, 90]),
    "truncated": (lambda m, s: dist.TruncatedNormal(m, s, low=20.0), lambda m, s: stats.truncnorm((20 - m) / s, np.inf, m, s), (1, 2), [20.0001220703125, 20.2, 40]),
    "Poisson": (dist.Poisson, stats.poisson, (150,), [0, 110, 150, 190, 600]),
    "negative binomial": (lambda m: dist.NegativeBinomial2(m, 4.0), lambda m: stats.nbinom(4, 4 / (4 + m)), (50,), [0, 50, 200, 2000]),
}
# fmt: on
QUICK = ("Weibull", "LogNormal", "Gamma")


@pytest.mark.parametrize("name", [k if k in QUICK else pytest.param(k, marks=slow) for k in LAWS])
def test_both_tails_from_end_to_end(name, precision):
    law, twin, point, xs = LAWS[name]

    def exact(p):
        return np.array([log_between(twin(*p), *ends) for x in xs for ends in ((-np.inf, x), (x, np.inf))])

    def ours(p):
        return jnp.stack(log_tails(law(*p), np.array(xs, float)), -1).ravel()

    agree(ours, exact, point, precision)


def test_a_gammas_tails_at_any_shape(precision):
    shapes, chances = np.geomspace(0.05, 1e5, 23)[:, None], np.r_[1e-30, 1e-6, np.linspace(0.02, 0.5, 9)]
    x = np.c_[special.gammaincinv(shapes, chances), special.gammainccinv(shapes, chances)]
    shapes, x = (np.asarray(own, precision).astype(float) for own in (shapes, np.maximum(x, 1e-30)))
    found = jax.jit(lambda shapes, x: log_tails(dist.Gamma(shapes), x))(shapes, x)
    wanted = np.log([special.gammainc(shapes, x), special.gammaincc(shapes, x)])
    error = 2e-4 if precision == "float32" else 1e-8
    np.testing.assert_allclose(found, wanted, rtol=error / 10, atol=error)


def test_a_count_with_no_form_of_its_own(precision):
    class Waiting(dist.GeometricProbs):
        def cdf(self, value):
            return 1 - (1 - self.probs) ** (value + 1)

    counts = np.array([0, 12, 300])
    ours, exact = (lambda p: log_tails(Waiting(p[0]), counts)[1]), (lambda p: (counts + 1) * np.log1p(-p[0]))
    agree(ours, exact, [0.4], precision, curved=False)
    # Its first terms do not hold a tail this long, and no number is better than a wrong one.
    assert np.isnan(log_tails(Waiting(1e-3), 1e5)[1])


def test_a_second_mode_that_the_nodes_miss_is_left_to_the_cdf():
    class Hidden(dist.Distribution):
        support, inner = dist.constraints.real, mixture(1.0, 0.01)
        cdf, log_prob = staticmethod(inner.cdf), staticmethod(inner.log_prob)

    assert jax.jit(lambda x: log_tails(Hidden(), x)[1])(1.05) == pytest.approx(np.log(0.001), abs=1e-3)


def density(law, value):
    return Observation.of("y", law, value).log_prob()


def test_flags_on_either_side_with_a_row_censored_at_zero(precision):
    times, flags = np.array([0, 1e-30, 100, 100, 30_000]), np.array([1, 1, 0, 1, 1], bool)

    def ours(p):
        right = density(dist.RightCensoredDistribution(dist.Weibull(*p), flags), times)
        return jnp.r_[right, density(dist.LeftCensoredDistribution(dist.Weibull(*p), flags[1:]), times[1:])]

    def exact(p):
        law = stats.weibull_min(p[1], scale=p[0])
        right, left = (np.where(flags, tail(times), law.logpdf(times)) for tail in (law.logsf, law.logcdf))
        return np.r_[right, left[1:]]

    agree(ours, exact, (300, 1.5), precision)


@pytest.mark.parametrize("name", ["Weibull", pytest.param("Gamma", marks=slow)])
def test_intervals_that_are_far_narrow_open_exact_or_excluded(name, precision):
    law, twin, point, _ = LAWS[name]
    unit = 256 if name == "Weibull" else 1
    inside = unit * np.array([[1, 2], [40, 41], [1, 1 + 2**-12], [0, 1e-6], [0, 1e-4], [50, np.inf]])
    value = np.r_[inside, unit * np.array([[2, 2], [1e-6, 30]])]
    left, right = np.isin(range(8), [4, 7]), np.isin(range(8), [5, 7])

    def exact(p):
        own, (low, high) = twin(*p), value[-1]
        outside = np.logaddexp(log_between(own, 0, low), log_between(own, high, np.inf))
        return np.r_[[log_between(own, *ends) for ends in inside], own.logpdf(2 * unit), outside]

    agree(
        lambda p: density(dist.IntervalCensoredDistribution(law(*p), left, right), value),
        exact,
        point,
        precision,
    )


def truncated(name, low, high):
    family = dist.TruncatedDistribution
    if name == "Gamma":
        return lambda r: dist.TruncatedGamma(2.0, r, low=low, high=high)
    return lambda *p: family(LAWS[name][0](*p), low=low, high=high)


@pytest.mark.parametrize(
    ("name", "low", "high", "value"),
    [
        ("Normal", 100.0, None, 100.0625),
        (
            "Normal",
            np.array([-1, 60, 2, -np.inf, -90]),
            np.array([4, 61, 2 + 2**-9, -50, np.inf]),
            [0, 60.5, 2, -51, 0],
        ),
        *(
            pytest.param(*case, marks=slow)
            for case in [
                ("Normal", None, -100.0, -100.0625),
                ("Logistic", None, -400.0, -401.0),
                ("Laplace", 50.0, 52.0, 51.0),
                ("Cauchy", 1e8, None, 2e8),
                ("Student", 2000.0, None, 3000.0),
                ("Gamma", 200.0, None, 201.0),
                ("Gamma", None, 1e-6, 5e-7),
                ("Gamma", 200.0, 202.0, 201.0),
            ]
        ),
    ],
)
def test_a_truncated_density_far_from_its_base(name, low, high, value, precision):
    _, twin, point, _ = LAWS[name]
    value = np.atleast_1d(value)
    ends = np.broadcast_arrays(-np.inf if low is None else low, np.inf if high is None else high, value)[:2]

    def exact(p):
        return twin(*p).logpdf(value) - [log_between(twin(*p), *own) for own in zip(*ends, strict=True)]

    agree(lambda p: density(truncated(name, low, high)(*p), value), exact, point, precision)


@pytest.mark.parametrize("high", [None, 50.0])
def test_a_truncated_normal_becomes_an_exponential(high):
    """The search for a start goes along this ridge, and rounding must not flatter the data there."""
    law, value = dist.TruncatedNormal(-2e10, 1e5, low=0.0, high=high), np.array([0.1, 1, 3])
    np.testing.assert_allclose(density(law, value), stats.expon.logpdf(value, scale=0.5), atol=1e-5)
    assert log_power_integral(law, 0.5, KEY) == pytest.approx(np.log(2**0.5 / 1.5), abs=1e-4)


@pytest.mark.parametrize(
    "law",
    [
        lambda m: dist.RightCensoredDistribution(dist.LogNormal(m, 2.0), m > 1.5),
        lambda m: Censored(dist.Normal(m, 2.0), low=1.3),
        lambda m: Censored(dist.LogNormal(0.0, 2.0), high=3 - m),
        pytest.param(lambda m: dist.TruncatedGamma(2.0, m, low=0.5, high=3.0), marks=slow),
    ],
)
def test_the_stacked_laws_of_a_scan(law):
    def model(y):
        scan(lambda carry, row: (carry, numpyro.sample("y", law(row), obs=row)), 0.0, y)

    y = np.linspace(1, 2, 6).reshape(2, 3)
    bound, data = bind_model(model, (y,), {})
    found = jax.jit(lambda data: bound.run(data, {}, KEY).observations["y"].log_prob())(data)
    np.testing.assert_allclose(found, jax.jit(lambda y: law(y).log_prob(y))(y), rtol=1e-5)


def test_a_known_limit_far_out(precision):
    assert jax.jit(Censored(dist.Gamma(2.0, 1.0), high=22.0).log_prob)(22.0) == pytest.approx(np.log(23) - 22)


def test_a_mask_on_the_base_holds():
    mask, value = np.array([True, False, True]), np.array([0.0, np.nan, 1.0])
    law = Censored(dist.Normal().mask(mask), low=0.0)
    np.testing.assert_allclose(law.log_prob(value), [np.log(0.5), 0, stats.norm.logpdf(1)], rtol=1e-6)
    np.testing.assert_array_equal(Observation.of("y", law, value).mask, mask)
