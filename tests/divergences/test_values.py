"""Values and gradients against closed forms, SciPy and POT."""

import itertools
from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import integrate, special, stats

from numpyro_gvi import (
    IMQ,
    KL,
    MMD,
    AlphaDivergence,
    ChiSquared,
    FDivergence,
    Fisher,
    Hellinger,
    JensenShannon,
    McAllester,
    PowerDivergence,
    Renyi,
    ReverseKL,
    TotalVariation,
    Wasserstein,
)
from tests.divergences.evaluating import Evaluator, isotropic, one_site
from tests.divergences.reference import DIVERGENCES, GAUSSIAN_POINTS, GAUSSIAN_VALUES
from tests.models import KEY

PRIORS = {
    "Normal": (dist.Normal(0.0, 1.0), stats.norm()),
    "HalfCauchy": (dist.HalfCauchy(1.0), stats.halfcauchy()),
    "HalfNormal": (dist.HalfNormal(1.0), stats.halfnorm()),
    "Gamma": (dist.Gamma(2.0, 1.0), stats.gamma(2)),
    "StudentT": (dist.StudentT(3.0, 0.0, 1.0), stats.t(3)),
    "Laplace": (dist.Laplace(0.0, 1.0), stats.laplace()),
    "Cauchy": (dist.Cauchy(0.0, 1.0), stats.cauchy()),
}


@cache
def evaluator(prior, size=1, precision="float32"):
    return Evaluator(*one_site(PRIORS[prior][0], size))


def triangular(t):
    return (t - 1) ** 2 / (t + 1)


def entropic(t):
    return t * jnp.log(t)


def quadratic(t):
    return (t - 1) ** 2


@pytest.mark.parametrize("name", GAUSSIAN_VALUES)
def test_gaussian_values(name):
    for (size, mean, sd), wanted in zip(GAUSSIAN_POINTS, GAUSSIAN_VALUES[name], strict=True):
        pair, params = evaluator("Normal", size), isotropic(mean, sd, size)
        if "Monte Carlo" in pair.routes(DIVERGENCES[name])["theta"]:
            # The mean of 4,096 terms that lie between 0 and 1/2, from each law.
            tolerance = 4 * np.sqrt(2 / 4096) / 4
        else:
            tolerance = 1e-4 * max(1, wanted)
        assert float(pair.value(DIVERGENCES[name], params, KEY)) == pytest.approx(wanted, abs=tolerance)


def log_prior(prior, z):
    law = PRIORS[prior][1]
    return law.logpdf(np.exp(z)) + z if law.support()[0] == 0 else law.logpdf(z)


def integral(integrand, prior, loc, scale, reach=30):
    def at(z):
        return integrand(stats.norm.logpdf(z, loc, scale), log_prior(prior, z))

    edges = sorted({-reach, -30, 0, loc - 8 * scale, loc, loc + 8 * scale, 30, reach})
    return sum(
        integrate.quad(at, *ends, epsabs=1e-11, epsrel=1e-11, limit=200)[0]
        for ends in itertools.pairwise(edges)
    )


def renyi(alpha):
    return lambda *case: (
        np.log(integral(lambda q, p: np.exp(alpha * q + (1 - alpha) * p), *case)) / (alpha - 1)
    )


def by_generator(f):
    return lambda *case: integral(
        lambda q, p: np.exp(p) * f(np.exp(min(q - p, 100))),
        *case,
        reach=3000 if case[0] == "StudentT" else 30,
    )


def wasserstein(order):
    def cost(prior, loc, scale):
        law = PRIORS[prior][1]

        def at(score):
            quantile = law.ppf(stats.norm.cdf(score)) if score < 0 else law.isf(stats.norm.sf(score))
            quantile = np.log(quantile) if law.support()[0] == 0 else quantile
            return stats.norm.pdf(score) * abs(loc + scale * score - quantile) ** order

        return integrate.quad(at, -7.5, 7.5, epsabs=1e-10, limit=200)[0] ** (1 / order)

    return cost


def jensen_shannon(t):
    return (special.xlogy(t, 2 * t / (1 + t)) + np.log(2 / (1 + t))) / 2


def with_slopes(exact, prior, loc, scale, step=1e-4):
    shifted = [
        exact(prior, loc + a, scale + b) for a, b in ((0, 0), (step, 0), (-step, 0), (0, step), (0, -step))
    ]
    return shifted[0], (shifted[1] - shifted[2]) / (2 * step), (shifted[3] - shifted[4]) / (2 * step)


# A kink that falls between two nodes limits the gradients of total variation and of the 1-distance.
QUADRATURES = [
    *(
        (Renyi(0.5), renyi(0.5), prior, 1e-4)
        for prior in ("HalfCauchy", "HalfNormal", "Gamma", "StudentT", "Laplace")
    ),
    (Renyi(0.1), renyi(0.1), "HalfNormal", 1e-4),
    (Renyi(2), renyi(2), "Laplace", 1e-4),
    (Renyi(2), renyi(2), "HalfCauchy", 1e-4),
    (Hellinger(), by_generator(lambda t: (np.sqrt(t) - 1) ** 2 / 2), "Gamma", 1e-4),
    (PowerDivergence(3), by_generator(lambda t: t**3 - 1), "Laplace", 1e-4),
    (ReverseKL(), lambda *case: integral(lambda q, p: np.exp(p) * (p - q), *case), "HalfNormal", 1e-4),
    (JensenShannon(), by_generator(jensen_shannon), "HalfNormal", 1e-4),
    (TotalVariation(), by_generator(lambda t: abs(t - 1) / 2), "Laplace", 2e-2),
    (FDivergence(triangular), by_generator(triangular), "StudentT", 1e-4),
    (Wasserstein(2), wasserstein(2), "Gamma", 5e-4),
    (Wasserstein(1), wasserstein(1), "Laplace", 2e-2),
]


@cache
def exact_case(index):
    _, exact, prior, _ = QUADRATURES[index]
    return with_slopes(exact, prior, 0.6, 0.3)


@pytest.mark.parametrize(
    "index", range(len(QUADRATURES)), ids=[f"{case[0]}-{case[2]}" for case in QUADRATURES]
)
def test_quadrature_and_its_gradient_match_scipy(index, precision):
    divergence, _, prior, tolerance = QUADRATURES[index]
    pair = evaluator(prior, 1, precision)
    value, slopes = pair.with_gradient(divergence, isotropic(0.6, 0.3), KEY)
    wanted = exact_case(index)
    assert value == pytest.approx(wanted[0], rel=min(tolerance, 5e-4))
    np.testing.assert_allclose(
        [slopes["loc"][0], slopes["scale"][0]], wanted[1:], atol=tolerance * np.abs(wanted).max()
    )


@pytest.mark.parametrize("name", [name for name in DIVERGENCES if name not in ("jensen_shannon", "tv")])
def test_closed_form_gradients_match_differences(name):
    with jax.enable_x64():
        pair = evaluator("Normal", 3, "float64")

        def exact(_, loc, scale):
            return float(pair.with_gradient(DIVERGENCES[name], isotropic(loc, scale, 3), KEY)[0])

        slopes = pair.with_gradient(DIVERGENCES[name], isotropic(0.5, 0.7, 3), KEY)[1]
        np.testing.assert_allclose(
            [slopes["loc"].sum(), slopes["scale"].sum()], with_slopes(exact, None, 0.5, 0.7)[1:], 1e-6
        )


def imq_between(first, second):
    """Between two Gaussians in two dimensions, the squared distance is a scaled noncentral χ²."""
    variance = first[1] ** 2 + second[1] ** 2
    law = stats.ncx2(2, 2 * (first[0] - second[0]) ** 2 / variance + 1e-12, scale=variance)
    return law.expect(lambda square: (1 + square) ** -0.5)


def imq_mmd(_, loc, scale):
    q, prior = (loc, scale), (0, 1)
    return imq_between(q, q) - 2 * imq_between(q, prior) + imq_between(prior, prior)


def plane_generator(f):
    z = np.linspace(-9, 9, 901)

    def exact(_, loc, scale):
        prior, ratio = stats.norm.pdf(z), np.exp(stats.norm.logpdf(z, loc, scale) - stats.norm.logpdf(z))
        return np.sum(np.outer(prior, prior) * f(np.outer(ratio, ratio))) * (z[1] - z[0]) ** 2

    return exact


def student_fisher(_, loc, scale):
    return 2 * stats.norm(loc, scale).expect(lambda z: ((z - loc) / scale**2 - 4 * z / (3 + z**2)) ** 2)


@pytest.mark.parametrize(
    ("divergence", "prior", "exact"),
    [
        (KL(), "Gamma", lambda *case: 2 * integral(lambda q, p: np.exp(q) * (q - p), *case)),
        (JensenShannon(), "Normal", plane_generator(jensen_shannon)),
        (TotalVariation(), "Normal", plane_generator(lambda t: abs(t - 1) / 2)),
        (FDivergence(entropic), "Normal", plane_generator(lambda t: special.xlogy(t, t))),
        (FDivergence(quadratic), "Normal", plane_generator(quadratic)),
        (MMD(IMQ()), "Normal", imq_mmd),
        (MMD(lambda x, y: (1 + jnp.sum((x - y) ** 2)) ** -0.5), "Normal", imq_mmd),
        (Fisher(), "StudentT", student_fisher),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_step_and_its_gradient_are_unbiased(divergence, prior, exact):
    (value, slopes), (value_se, slope_se) = evaluator(prior, 2).repeated(
        divergence, isotropic(0.5, 0.7, 2), 1024, False
    )
    wanted = with_slopes(exact, prior, 0.5, 0.7, 1e-2)
    assert abs(value - wanted[0]) < 4 * value_se
    for name, slope in zip(("loc", "scale"), wanted[1:], strict=True):
        assert abs(slopes[name].sum() - slope) < 4 * slope_se[name].sum() + 1e-3 * abs(slope)


def correlated_pair():
    rng = np.random.default_rng(0)
    roots = np.tril(rng.normal(size=(2, 3, 3)), -1) * 0.4 + np.eye(3) * np.array([0.5, 1.5])[:, None, None]
    locs = rng.normal(size=(2, 3))

    def model():
        numpyro.sample("theta", dist.MultivariateNormal(locs[1], scale_tril=roots[1]))
        numpyro.factor("data", 0.0)

    def guide():
        numpyro.sample("theta", dist.MultivariateNormal(locs[0], scale_tril=roots[0]))

    return Evaluator(model, guide), locs, roots @ roots.transpose(0, 2, 1)


def test_dense_closed_forms():
    import ot

    pair, (m, m0), (s, s0) = correlated_pair()
    inverse, logdet, shift = np.linalg.inv, lambda matrix: np.linalg.slogdet(matrix)[1], m - m0
    blend, gap = 0.3 * s0 + 0.7 * s, inverse(s0) - inverse(s)

    def mean_rbf(shift, covariance):
        return stats.multivariate_normal(cov=covariance + np.eye(3)).pdf(shift) * (2 * np.pi) ** 1.5

    wanted = {
        KL(): (np.trace(inverse(s0) @ s) + shift @ inverse(s0) @ shift - 3 + logdet(s0) - logdet(s)) / 2,
        ReverseKL(): (np.trace(inverse(s) @ s0) + shift @ inverse(s) @ shift - 3 + logdet(s) - logdet(s0))
        / 2,
        Renyi(0.3): 0.15 * shift @ inverse(blend) @ shift
        + (logdet(blend) - 0.7 * logdet(s) - 0.3 * logdet(s0)) / 1.4,
        Fisher(): np.trace(gap @ s @ gap) + np.sum((inverse(s0) @ shift) ** 2),
        Wasserstein(2): ot.gaussian.bures_wasserstein_distance(m, m0, s, s0),
        MMD(): mean_rbf(0 * m, 2 * s) - 2 * mean_rbf(shift, s + s0) + mean_rbf(0 * m, 2 * s0),
    }
    for divergence, value in wanted.items():
        assert "closed form" in pair.routes(divergence)["theta"]
        assert float(pair.value(divergence, {}, KEY)) == pytest.approx(value, rel=1e-4)


def test_sampled_wasserstein_lies_just_above_pot():
    import ot

    rng = np.random.default_rng(0)
    x, y = rng.normal(0.5, 0.4, (2000, 2)), rng.laplace(size=(2000, 2))
    wanted = ot.emd2([], [], ot.dist(x, y, "euclidean"), numItermax=10**6)
    (value, _), _ = evaluator("Laplace", 2).repeated(Wasserstein(1), isotropic(0.5, 0.4, 2), 8)
    assert value == pytest.approx(wanted, rel=0.05)


def test_the_space_is_chosen_and_named():
    pair, law = evaluator("Gamma"), stats.lognorm(0.3, scale=np.exp(0.6))
    wanted = integrate.quad(lambda x: abs(law.cdf(x) - stats.gamma(2).cdf(x)), 0, 40, limit=200)[0]
    constrained = Wasserstein(1, space="constrained")
    assert float(pair.value(constrained, isotropic(0.6, 0.3), KEY)) == pytest.approx(wanted, rel=1e-3)
    assert pair.routes(constrained)["theta"] == "Wasserstein: quantiles, in constrained space"


def test_mcallester_is_its_function_of_kl():
    kl, constant = GAUSSIAN_VALUES["kl"][0], np.log(2 * np.sqrt(20) / 0.05)
    value = evaluator("Normal").value(McAllester(20), isotropic(*GAUSSIAN_POINTS[0][1:]), KEY)
    assert float(value) == pytest.approx(np.sqrt(10) * (np.sqrt(kl + constant) - np.sqrt(constant)), rel=1e-5)


@pytest.mark.parametrize(
    ("divergence", "prior", "scale"),
    [
        (Renyi(2), "HalfNormal", 0.1), (Renyi(2), "Gamma", 0.01), (Renyi(2), "Normal", 1.5), (ChiSquared(),
        "HalfNormal", 0.1),
        (AlphaDivergence(1.5), "Gamma", 0.1), (FDivergence(quadratic), "HalfNormal", 0.1), (ReverseKL(),
        "Cauchy", 0.1),
        (Wasserstein(1), "Cauchy", 0.1), (Wasserstein(2), "Cauchy", 0.1),
    ],
    ids=str,
)  # fmt: skip
def test_an_infinite_divergence_is_never_finite(divergence, prior, scale):
    assert evaluator(prior).value(divergence, isotropic(0.0, scale), KEY) == np.inf


def test_chi_squared_beyond_float32_still_has_a_gradient():
    (value, slopes), _ = evaluator("Normal", 10).repeated(ChiSquared(), isotropic(20, 0.2, 10), 1, False)
    assert np.isfinite(value) and np.all(slopes["loc"] > 0)
