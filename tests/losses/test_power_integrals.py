"""Every distribution of NumPyro: its route, its value and its derivatives."""

# One line for each distribution keeps the table readable.
# ruff: noqa: E501

import inspect
import itertools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro.distributions import transforms
from scipy import integrate

from numpyro_gvi import GVIError
from numpyro_gvi.losses.integrals import log_power_integral, power_integral_route

KEY = jax.random.key(0)
POWERS = (0.1, 0.5, 1.0)
CLOSED, FINITE, STABLE, QUADRATURE = "closed form", "finite sum", "stable sum", "quadrature"
SAMPLING = "sampling (32 draws)"


class Case(NamedTuple):
    """A route's name, a distribution as a function of some numbers, and values for those."""

    route: str
    build: Callable
    settings: list[tuple]
    atom_at_zero: bool = False


def vector(*entries):
    return jnp.stack([jnp.asarray(entry, float) for entry in entries])


def tril(s, t):
    return jnp.stack([vector(s, 0, 0), vector(-1, t, 0), vector(0.3, 0.2 * s, 0.4)])


def shares(p):
    return dist.Categorical(vector(p, 1 - p))


def ring(size):
    return np.roll(np.eye(size), 1, 0) + np.roll(np.eye(size), -1, 0)


def correlation(r):
    return jnp.stack([vector(1, r), vector(r, 1)])


LOC_SCALE = [(0, 1), (-3, 0.05), (100, 20)]
# fmt: off
SCALARS = {
    "AsymmetricLaplace": Case(CLOSED, dist.AsymmetricLaplace, [(1, 2, 0.3)]),
    "AsymmetricLaplaceQuantile": Case(CLOSED, dist.AsymmetricLaplaceQuantile, [(1, 2, 0.9)]),
    "BernoulliLogits": Case(FINITE, dist.BernoulliLogits, [(0.7,), (-12,), (0,)]),
    "BernoulliProbs": Case(FINITE, dist.BernoulliProbs, [(0.5,), (0.02,)]),
    "Beta": Case(CLOSED, dist.Beta, [(0.7, 2), (3, 0.8), (20, 5)]),
    "BetaBinomial": Case(FINITE, lambda a, b: dist.BetaBinomial(a, b, 100), [(2, 5), (0.4, 0.4)]),
    "BetaNegativeBinomial": Case(STABLE, dist.BetaNegativeBinomial, [(2, 5.5, 3), (30, 6, 20)]),
    "BetaProportion": Case(CLOSED, dist.BetaProportion, [(0.3, 9)]),
    "BinomialLogits": Case(FINITE, lambda z: dist.BinomialLogits(z, 10), [(-0.8,), (6,)]),
    "BinomialProbs": Case(STABLE, lambda p: dist.BinomialProbs(p, 10_000), [(0.6,), (0.003,), (0.99,)]),
    "CategoricalLogits": Case(FINITE, lambda *z: dist.CategoricalLogits(vector(*z)), [(0, 1, -1), (8, -3, 2)]),
    "CategoricalProbs": Case(FINITE, lambda p: dist.CategoricalProbs(vector(p, 0.9 - p, 0.1, 0)), [(0.2,)]),
    "Cauchy": Case(CLOSED, dist.Cauchy, LOC_SCALE),
    "Chi2": Case(CLOSED, dist.Chi2, [(1.5,), (3,), (20,)]),
    "Dagum": Case(CLOSED, dist.Dagum, [(2, 3, 4), (0.5, 1.5, 1)]),
    "DiscreteUniform": Case(CLOSED, lambda _: dist.DiscreteUniform(2, 9), [(1,)]),
    "DoublyTruncatedPowerLaw": Case(QUADRATURE, lambda a: dist.DoublyTruncatedPowerLaw(a, 0.5, 30.0), [(-2,), (1.5,)]),
    "ExpandedDistribution": Case(CLOSED, lambda s: dist.ExpandedDistribution(dist.Normal(0, s), ()), [(2,)]),
    "Exponential": Case(CLOSED, dist.Exponential, [(0.05,), (1,), (12,)]),
    "FoldedDistribution": Case(QUADRATURE, lambda m, s: dist.FoldedDistribution(dist.Normal(m, s)), [(1, 2), (-30, 1)]),
    "Gamma": Case(CLOSED, dist.Gamma, [(0.7, 1), (2, 0.5), (200, 10)]),
    "GammaPoisson": Case(STABLE, dist.GammaPoisson, [(3, 0.5), (0.5, 0.001)]),
    "GeometricLogits": Case(CLOSED, dist.GeometricLogits, [(1,), (-5,)]),
    "GeometricProbs": Case(CLOSED, dist.GeometricProbs, [(0.6,), (0.002,)]),
    "Gompertz": Case(QUADRATURE, dist.Gompertz, [(0.01, 0.1), (3, 2)]),
    "Gumbel": Case(CLOSED, dist.Gumbel, LOC_SCALE),
    "HalfCauchy": Case(CLOSED, dist.HalfCauchy, [(0.1,), (1,), (30,)]),
    "HalfNormal": Case(CLOSED, dist.HalfNormal, [(0.1,), (1,), (30,)]),
    "HurdleGamma": Case(CLOSED, dist.HurdleGamma, [(0.3, 2, 3)], atom_at_zero=True),
    "HurdleLogNormal": Case(CLOSED, dist.HurdleLogNormal, [(0.3, 1, 0.5)], atom_at_zero=True),
    "HurdleLogits": Case(CLOSED, lambda z, p: dist.HurdleLogits(dist.Geometric(p), z), [(-1, 0.3)]),
    "HurdlePoisson": Case(STABLE, dist.HurdlePoisson, [(0.3, 2), (0.6, 1e-4), (0.1, 50)]),
    "HurdleProbs": Case(STABLE, lambda g, m: dist.HurdleProbs(dist.NegativeBinomial2(m, 2.0), g), [(0.3, 4), (0.5, 1e-3)]),
    "InverseGamma": Case(CLOSED, dist.InverseGamma, [(0.8, 1), (5, 2)]),
    "Kumaraswamy": Case(CLOSED, dist.Kumaraswamy, [(2, 5), (0.8, 1.5)]),
    "Laplace": Case(CLOSED, dist.Laplace, LOC_SCALE),
    "LeftTruncatedDistribution": Case(CLOSED, lambda m, s, a: dist.TruncatedNormal(m, s, low=a), [(1, 2, 0.5), (0, 1, 5)]),
    "LeftTruncatedGamma": Case(QUADRATURE, lambda k, r, a: dist.LeftTruncatedGamma(dist.Gamma(k, r), a), [(3, 1, 2), (0.2, 1, 0.1)]),
    "Levy": Case(CLOSED, dist.Levy, [(0, 2)]),
    "LogNormal": Case(CLOSED, dist.LogNormal, [(0, 1), (3, 0.2), (-1, 1.5)]),
    "LogUniform": Case(CLOSED, dist.LogUniform, [(0.1, 30)]),
    "Logistic": Case(CLOSED, dist.Logistic, LOC_SCALE),
    "LowerTruncatedPowerLaw": Case(CLOSED, dist.LowerTruncatedPowerLaw, [(-2.5, 3)]),
    "MaskedDistribution": Case(CLOSED, lambda s: dist.Normal(0, s).mask(np.array(True)), [(2,)]),
    "MixtureGeneral": Case(QUADRATURE, lambda p, m, a, b: dist.MixtureGeneral(shares(p), [dist.Laplace(m, 0.5), dist.Uniform(a, b)], support=dist.constraints.real), [(0.8, 1, -5, 2)]),
    "MixtureSameFamily": Case(QUADRATURE, lambda p, m, s: dist.MixtureSameFamily(shares(p), dist.Normal(vector(0, m), vector(1, s))), [(0.3, 2, 0.5), (0.9, 30, 0.1), (0.5, 1, 50)]),
    "NegativeBinomial2": Case(STABLE, dist.NegativeBinomial2, [(2, 0.3), (500, 5)]),
    "NegativeBinomialLogits": Case(STABLE, dist.NegativeBinomialLogits, [(4, 2)]),
    "NegativeBinomialProbs": Case(STABLE, dist.NegativeBinomialProbs, [(4, 0.3)]),
    "Normal": Case(CLOSED, dist.Normal, LOC_SCALE),
    "OrderedLogistic": Case(FINITE, lambda x, a, b: dist.OrderedLogistic(x, vector(a, b)), [(0.5, -1, 2)]),
    "Pareto": Case(CLOSED, dist.Pareto, [(1, 0.8), (2.5, 3)]),
    "Poisson": Case(STABLE, dist.Poisson, [(0.01,), (3,), (9.9,), (10.1,), (30,), (5000,)]),
    "RelaxedBernoulliLogits": Case(QUADRATURE, dist.RelaxedBernoulliLogits, [(2, 1), (0.9, -0.5)]),
    "RightTruncatedDistribution": Case(QUADRATURE, lambda m, s, b: dist.TruncatedCauchy(m, s, high=b), [(1, 2, 0.5), (0, 1, -100)]),
    "RightTruncatedGamma": Case(QUADRATURE, lambda k, r, b: dist.RightTruncatedGamma(dist.Gamma(k, r), b), [(3, 1, 2), (0.6, 1, 4)]),
    "SoftLaplace": Case(CLOSED, dist.SoftLaplace, [(1, 2)]),
    "StudentT": Case(CLOSED, dist.StudentT, [(1.5, 0, 1), (4, 2, 0.3), (100, -1, 5)]),
    "TransformedDistribution": Case(QUADRATURE, lambda m, s: dist.TransformedDistribution(dist.Normal(m, s), transforms.SigmoidTransform()), [(1, 0.5), (-2, 2)]),
    "TruncatedPolyaGamma": Case(QUADRATURE, lambda _: dist.TruncatedPolyaGamma(), [(1,)]),
    "TwoSidedTruncatedDistribution": Case(QUADRATURE, lambda m, s, a, b: dist.TruncatedDistribution(dist.Laplace(m, s), low=a, high=b), [(1, 2, 0.5, 3), (0, 1, 8, 9)]),
    "TwoSidedTruncatedGamma": Case(QUADRATURE, lambda k, a, b: dist.TwoSidedTruncatedGamma(dist.Gamma(k, 1.0), a, b), [(3, 1, 5)]),
    "Uniform": Case(CLOSED, dist.Uniform, [(0, 0.5), (-2, 5)]),
    "VonMises": Case(CLOSED, dist.VonMises, [(0, 0.5), (1, 40)]),
    "Weibull": Case(CLOSED, dist.Weibull, [(1, 0.7), (2, 1.5), (10, 6)]),
    "ZeroInflatedLogits": Case(FINITE, lambda z, p: dist.ZeroInflatedLogits(dist.Binomial(8, p), z), [(-1, 0.3)]),
    "ZeroInflatedPoisson": Case(STABLE, dist.ZeroInflatedPoisson, [(0.3, 2), (0.05, 80)]),
    "ZeroInflatedProbs": Case(STABLE, lambda g, m: dist.ZeroInflatedProbs(dist.NegativeBinomial2(m, 2.0), g), [(0.3, 4)]),
}
VECTORS = {
    "CAR": Case(CLOSED, lambda r, t: dist.CAR(jnp.zeros(4), r, t, ring(4)), [(0.6, 2)]),
    "CirculantNormal": Case(CLOSED, lambda a, b: dist.CirculantNormal(jnp.ones(4), vector(a, b, 0.1, b)), [(2, 0.5)]),
    "Dirichlet": Case(CLOSED, lambda *a: dist.Dirichlet(vector(*a)), [(2, 3, 4)]),
    "DirichletMultinomial": Case(SAMPLING, lambda *a: dist.DirichletMultinomial(vector(*a), 6), [(2, 0.5, 4)]),
    "EulerMaruyama": Case(SAMPLING, lambda a, s: dist.EulerMaruyama(jnp.arange(3.0), lambda x, t: (-a * x, s), dist.Normal()), [(0.5, 0.7)]),
    "GaussianCopula": Case(SAMPLING, lambda r, s: dist.GaussianCopula(dist.Logistic(0, vector(1, s)), correlation(r)), [(0.5, 2)]),
    "GaussianRandomWalk": Case(CLOSED, lambda s: dist.GaussianRandomWalk(s, 3), [(0.5,)]),
    "GaussianStateSpace": Case(CLOSED, lambda a, r: dist.GaussianStateSpace(2, a * jnp.eye(2), correlation(r)), [(0.8, 0.5)]),
    "Independent": Case(CLOSED, lambda *s: dist.Laplace(0, vector(*s)).to_event(1), [(1, 3)]),
    "InverseWishart": Case(CLOSED, lambda v, s, t: dist.InverseWishart(v, scale_tril=tril(s, t)), [(9, 2, 0.5)]),
    "InverseWishartCholesky": Case(CLOSED, lambda v, s, t: dist.InverseWishartCholesky(v, scale_tril=tril(s, t)), [(9, 2, 0.5)]),
    "LKJ": Case(CLOSED, lambda a: dist.LKJ(4, a), [(2.5,)]),
    "LKJCholesky": Case(CLOSED, lambda a: dist.LKJCholesky(4, a), [(2.5,)]),
    "LowRankMultivariateNormal": Case(CLOSED, lambda s, t: dist.LowRankMultivariateNormal(jnp.ones(3), tril(s, 1)[:, :2], vector(1, t, 2)), [(2, 0.5)]),
    "MatrixNormal": Case(CLOSED, lambda s, t: dist.MatrixNormal(jnp.ones((3, 2)), tril(s, t), tril(t, 3)[:2, :2]), [(2, 0.5)]),
    "MultinomialLogits": Case(STABLE, lambda *z: dist.MultinomialLogits(vector(*z), 50), [(1, -1, 0.5)]),
    "MultinomialProbs": Case(STABLE, lambda p: dist.MultinomialProbs(vector(p, 0.9 - p, 0.1), 50), [(0.2,)]),
    "MultivariateNormal": Case(CLOSED, lambda s, t: dist.MultivariateNormal(jnp.ones(3), scale_tril=tril(s, t)), [(2, 0.5)]),
    "MultivariateStudentT": Case(CLOSED, lambda v, s, t: dist.MultivariateStudentT(v, jnp.ones(3), tril(s, t)), [(3, 2, 0.5)]),
    "ProjectedNormal": Case(SAMPLING, lambda *m: dist.ProjectedNormal(vector(*m)), [(1, 2)]),
    "SineBivariateVonMises": Case(SAMPLING, lambda k, r: dist.SineBivariateVonMises(0.0, 1.0, k, 3.0, r), [(2, 0.5)]),
    "SineSkewed": Case(SAMPLING, lambda k, w: dist.SineSkewed(dist.VonMises(jnp.zeros(1), k).to_event(1), vector(w)), [(2, 0.5)]),
    "Wishart": Case(CLOSED, lambda v, s, t: dist.Wishart(v, scale_tril=tril(s, t)), [(9, 2, 0.5)]),
    "WishartCholesky": Case(CLOSED, lambda v, s, t: dist.WishartCholesky(v, scale_tril=tril(s, t)), [(9, 2, 0.5)]),
    "ZeroSumNormal": Case(CLOSED, lambda s: dist.ZeroSumNormal(s, (4,)), [(0.5,)]),
}
REFUSED = {
    "GaussianCopulaBeta": (lambda: dist.GaussianCopulaBeta(jnp.ones(2), jnp.ones(2), correlation(0.5)), "infinite"),
    "IntervalCensoredDistribution": (lambda: dist.IntervalCensoredDistribution(dist.Normal(), 0, 0), "Censored\\("),
    "LeftCensoredDistribution": (lambda: dist.LeftCensoredDistribution(dist.Normal()), "Censored\\("),
    "RightCensoredDistribution": (lambda: dist.RightCensoredDistribution(dist.Normal()), "Censored\\("),
}
NOT_OBSERVABLE = {
    "Delta": (dist.Delta, "not a density"),
    "Distribution": (dist.Distribution, "no log_prob"),
    "ImproperUniform": (lambda: dist.ImproperUniform(dist.constraints.real, (), ()), "not normalised"),
    "Unit": (lambda: dist.Unit(0.0), "not a density"),
}
QUICK = {
    "BernoulliLogits", "BernoulliProbs", "Beta", "BinomialProbs", "CategoricalLogits", "CategoricalProbs",
    "Cauchy", "Exponential", "Gamma", "GeometricProbs", "Gumbel", "HalfCauchy", "HalfNormal", "HurdlePoisson",
    "InverseGamma", "Laplace", "LeftTruncatedDistribution", "Logistic", "LogNormal", "MixtureSameFamily",
    "MultivariateNormal", "NegativeBinomial2", "Normal", "Pareto", "Poisson", "StudentT", "Uniform",
    "VonMises", "Weibull", "ZeroInflatedPoisson",
}
# fmt: on
QUICK_IN_FLOAT64 = {"Gamma", "Normal", "Poisson"}
HANDLED = SCALARS | VECTORS


def cases(names, quick):
    return [pytest.param(name, marks=[] if name in quick else [pytest.mark.slow]) for name in names]


def cases_by_width(names):
    return [
        pytest.param(*case.values, width, marks=case.marks)
        for width, quick in (("float32", QUICK), ("float64", QUICK_IN_FLOAT64))
        for case in cases(names, quick)
    ]


def log_integral_of(case):
    return lambda numbers, power, key=KEY: log_power_integral(case.build(*numbers), power, key)


def central_differences(function, numbers, step=1e-4):
    moves = step * np.diag(scales_of(numbers))
    return np.array([(function(numbers + m) - function(numbers - m)) / (2 * m.sum()) for m in moves])


def scales_of(numbers):
    return np.where(numbers == 0, 1.0, np.abs(numbers))


def brute_force(case):
    """log I from NumPyro's float64 log_prob, by a plain sum or by SciPy's quadrature."""
    log_prob = jax.jit(lambda numbers, x: case.build(*numbers).log_prob(x))

    def log_integral(numbers, power):
        with jax.enable_x64():
            support = case.build(*numbers).support
            low = float(getattr(support, "lower_bound", 0 if support.is_discrete else -np.inf))
            high = float(
                getattr(support, "upper_bound", 1 if support is dist.constraints.boolean else np.inf)
            )
            if support.is_discrete:
                counts = np.arange(int(low), int(min(high, 60_000)) + 1)
                return np.log(np.exp((1 + power) * np.asarray(log_prob(numbers, counts))).sum())

            def raised(x):
                return np.nan_to_num(np.exp((1 + power) * float(log_prob(numbers, np.float64(x)))))

            inner = np.add.outer([0, *numbers], [-30, -1, 0, 1, 30]).ravel()
            cuts = [low, *np.unique(inner[(low + 1e-3 < inner) & (inner < high - 1e-3)]), high]
            panels = itertools.pairwise(cuts)
            area = sum(
                integrate.quad(raised, a, b, epsabs=1e-13, epsrel=1e-10, limit=200)[0] for a, b in panels
            )
            return np.log(area + (raised(0.0) if case.atom_at_zero else 0.0))

    return log_integral


def test_every_distribution_of_numpyro_is_accounted_for():
    public = {name: getattr(dist, name) for name in dist.__all__}
    families = {name for name, x in public.items() if inspect.isclass(x) and issubclass(x, dist.Distribution)}
    assert families == {*HANDLED, *REFUSED, *NOT_OBSERVABLE}
    assert len(HANDLED) >= 0.9 * (len(HANDLED) + len(REFUSED))


@pytest.mark.parametrize("name", HANDLED)
def test_route_is_named_from_abstract_values(name):
    case, seen = HANDLED[name], []

    def look(numbers):
        distribution = case.build(*numbers)
        seen.extend([type(distribution).__name__, power_integral_route(distribution, "y")])

    jax.eval_shape(look, np.array(case.settings[0], float))
    assert seen == [name, case.route]


@pytest.mark.parametrize("name", REFUSED | NOT_OBSERVABLE)
def test_refusal_names_the_site_the_family_and_the_reason(name):
    build, reason = (REFUSED | NOT_OBSERVABLE)[name]
    with pytest.raises(GVIError, match=f"Site 'y': {name} .*{reason}"):
        jax.eval_shape(lambda: power_integral_route(build().expand([3]), "y"))


@pytest.mark.parametrize(("name", "width"), cases_by_width(SCALARS))
def test_scalar_value_and_gradient_match_brute_force(name, width):
    case, oracle = SCALARS[name], brute_force(SCALARS[name])
    compiled = jax.jit(jax.value_and_grad(log_integral_of(case)))
    is_exact = width == "float64" and case.route in (CLOSED, FINITE)
    for numbers in np.array(case.settings, float):
        with jax.enable_x64(width == "float64"):
            results = {power: jax.device_get(compiled(numbers, power)) for power in (0.0, *POWERS)}
        assert results[0.0][0].dtype == width
        assert results[0.0][0] == pytest.approx(0.0, abs=1e-5)
        for power in POWERS:
            assert results[power][0] == pytest.approx(oracle(numbers, power), abs=1e-6 if is_exact else 1e-4)
        slopes, scales = central_differences(lambda x: oracle(x, 0.5), numbers), scales_of(numbers)
        np.testing.assert_allclose(results[0.5][1] * scales, slopes * scales, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(
    "name", cases([n for n in HANDLED if HANDLED[n].route != SAMPLING], QUICK_IN_FLOAT64)
)
def test_hessian_matches_differences_of_the_gradient(name):
    case = HANDLED[name]
    gradient = jax.grad(lambda x: log_integral_of(case)(x[:-1], x[-1]))
    both = jax.jit(jax.jacfwd(lambda x: (gradient(x),) * 2, has_aux=True))
    with jax.enable_x64():
        numbers = np.array([*case.settings[-1], 0.4])
        expected = central_differences(lambda x: np.asarray(both(x)[1]), numbers, 1e-3)
        scales = np.outer(scales_of(numbers), scales_of(numbers))
        np.testing.assert_allclose(both(numbers)[0] * scales, expected * scales, rtol=1e-2, atol=5e-3)


def monte_carlo(case, numbers, power, draws=200_000):
    """I and its gradient as means over NumPyro's own draws, with their standard errors."""

    def terms(sample):
        def log_prob(numbers):
            return (case.build(*numbers).log_prob(sample),) * 2

        scores, log_density = jax.jacfwd(log_prob, has_aux=True)(numbers)
        return jnp.exp(power * log_density) * jnp.append(1.0, (1 + power) * scores)

    def chunk(key):
        return jax.vmap(terms)(case.build(*numbers).sample(key, (100,)))

    # Small chunks: large batches of triangular solves can deadlock XLA's CPU thread pool.
    with jax.enable_x64():
        numbers = jnp.asarray(numbers)
        return mean_and_error(jax.lax.map(chunk, jax.random.split(KEY, draws // 100)).reshape(draws, -1))


def mean_and_error(rows):
    rows = np.asarray(rows, float)
    return rows.mean(0), rows.std(0) / len(rows) ** 0.5


@pytest.mark.parametrize(("name", "width"), cases_by_width(VECTORS))
def test_vector_value_and_gradient_match_monte_carlo(name, width):
    case = VECTORS[name]
    numbers = np.array(case.settings[0], float)
    expected, error = monte_carlo(case, numbers, 0.5)
    integral = jax.value_and_grad(lambda x, key: jnp.exp(log_integral_of(case)(x, 0.5, key)))
    keys = jax.random.split(jax.random.key(1), 2000 if case.route == SAMPLING else 1)
    with jax.enable_x64(width == "float64"):
        found, own_error = mean_and_error(
            np.column_stack(jax.jit(jax.vmap(integral, (None, 0)))(numbers, keys))
        )
    assert error[0] < 0.01 * expected[0]
    np.testing.assert_array_less(np.abs(found - expected), 4.5 * np.hypot(error, own_error))
