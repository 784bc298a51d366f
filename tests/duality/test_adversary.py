"""The adversary's report against closed forms and quadrature."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.infer.autoguide import AutoNormal
from scipy import stats

from numpyro_gvi import (
    IMQ,
    IPM,
    KL,
    MMD,
    BetaLoss,
    ChiSquared,
    FDivergence,
    Fisher,
    GVIError,
    Hellinger,
    JensenShannon,
    McAllester,
    PerSite,
    PowerDivergence,
    Renyi,
    ReverseKL,
    TotalVariation,
    Wasserstein,
)
from numpyro_gvi.adversary.gap import pareto_shape
from tests import zoo
from tests.duality.reference import GAUSSIAN_GAPS
from tests.models import KEY, STARS, Y, fit, normal_mean, quiet_fit, regression

slow = pytest.mark.slow
DIVERGENCES = {"kl": KL(), "chi2": ChiSquared(), "renyi": Renyi(0.5), "w2sq": Wasserstein(2, squared=True)}


def quadratic(hessian, mle):
    theta = numpyro.sample("theta", dist.Normal(0, 1).expand(mle.shape))
    numpyro.factor("loss", -(theta - mle) @ hessian @ (theta - mle) / 2)


def mean_field(_, mle):
    scale = numpyro.param("scale", jnp.full(mle.shape, 0.5), constraint=dist.constraints.positive)
    numpyro.sample("theta", dist.Normal(numpyro.param("loc", jnp.zeros(mle.shape)), scale))


def banded(size, rho, height=20):
    return height * rho ** np.abs(np.subtract.outer(np.arange(size), np.arange(size)))


def gaussian_case(name, weight, size, rho):
    return quiet_fit(
        quadratic,
        banded(size, rho),
        np.cos(np.arange(size)),
        guide=mean_field,
        divergence=weight * DIVERGENCES[name],
    )


@pytest.mark.parametrize(
    "case", [pytest.param(case, marks=() if case[2] == 10 else slow) for case in GAUSSIAN_GAPS], ids=str
)
def test_the_gap_matches_within_its_stated_error(case):
    objective, gap, atom = GAUSSIAN_GAPS[case]
    adversary = gaussian_case(*case).adversary(KEY)
    assert adversary.gap.status == "estimate" and not adversary.assumptions
    # The reference is the gap of the very best guide, and a fit is within a thousandth of that.
    assert adversary.gap.value == pytest.approx(gap, abs=4 * adversary.gap.se + 1e-3 * objective)
    assert adversary.gap.se < 0.02 + 0.05 * gap
    assert adversary.gap.atom == pytest.approx(atom, abs=0.01)
    assert adversary.objective == pytest.approx(objective, rel=0.02)


def test_annealing_finds_the_gap_too():
    gap = gaussian_case("kl", 1.0, 10, 0.9).adversary(KEY, annealed=True).gap
    assert gap.status == "estimate" and gap.value == pytest.approx(6.05021, abs=4 * gap.se)


def test_flatness_and_the_understated_sds():
    adversary, hessian = gaussian_case("kl", 1.0, 10, 0.9).adversary(KEY), banded(10, 0.9) + np.eye(10)
    assert adversary.flatness.value == pytest.approx(4.5597, rel=0.1)
    wanted = np.sqrt(np.linalg.inv(hessian).diagonal() * hessian.diagonal())
    np.testing.assert_allclose(adversary.understatement["theta"], wanted, rtol=0.03)
    assert "understates the sd of theta[" in str(adversary) and "certif" not in str(adversary)


@slow
@pytest.mark.parametrize("divergence", [KL(), Renyi(0.5)], ids=str)
@pytest.mark.filterwarnings("ignore::numpyro_gvi.findings.GuideMisfit")
def test_a_mean_field_guide_on_the_raw_stars_is_called_out(divergence):
    adversary = fit(
        regression, *STARS, guide=STAR_GUIDE, loss=BetaLoss(0.5), divergence=divergence
    ).adversary(KEY)
    assert adversary.understatement["b"].min() > 20 and adversary.understatement["sigma"] < 1.5
    assert any(
        "understates the sd of b[" in sentence and "sigma" not in sentence for sentence in adversary.sentences
    )


STAR_GUIDE = AutoNormal(regression)


@slow
def test_a_collinear_pair_is_named_among_hundreds():
    hessian = 20 * np.eye(300)
    hessian[7, 9] = hessian[9, 7] = 19.9
    adversary = fit(quadratic, hessian, np.zeros(300)).adversary(KEY)
    assert np.flatnonzero(adversary.understatement["theta"] > 2).tolist() == [7, 9]


@pytest.mark.parametrize("divergence", [KL(), Renyi(0.5)], ids=["KL", "Renyi"])
def test_a_conflict_is_named(divergence):
    hessian, mle = banded(3, 0.3, 4), np.array([0.5, 6, -0.5])
    posterior = quiet_fit(quadratic, hessian, mle, guide=mean_field, divergence=divergence)
    adversary = posterior.adversary(KEY)
    # With the wrong element's prior gone, and then with all of the site's.
    precision = hessian + np.diag([1.0, 0, 1])
    z = np.linalg.solve(precision, hessian @ mle)
    sds = [np.sqrt(np.linalg.inv(own).diagonal()) for own in (precision, hessian)]
    drag = np.where(
        [False, True, False],
        *((own - posterior.params["loc"]) / sd for own, sd in zip((z, mle), sds, strict=True)),
    )
    np.testing.assert_allclose([adversary.prior_z["theta"], adversary.drag["theta"]], [z, drag], atol=0.02)
    assert adversary.sentences[0].startswith("theta[1] ") and "Check that prior" in adversary.sentences[0]


@slow
def test_prior_z_of_heavy_tailed_positive_and_hierarchical_priors():
    def model():
        sites = {"t": dist.StudentT(3, 0, 1), "small": dist.HalfNormal(50), "large": dist.HalfNormal(0.5)}
        sites["top"] = dist.Normal(0, 1)
        values = {name: numpyro.sample(name, prior) for name, prior in sites.items()}
        values["child"] = numpyro.sample("child", dist.Normal(values["top"], 2))
        targets = {"t": -20.0, "small": 0.05, "large": 2.0, "top": 1.0, "child": 11.0}
        for name, target in targets.items():
            numpyro.sample(f"{name}_data", dist.Normal(values[name], 0.002), obs=target)

    z = fit(model).adversary(KEY).prior_z
    wanted = {"t": stats.norm.ppf(stats.t(3).cdf(-20)), "small": 0, "large": 4, "top": 1, "child": 5}
    np.testing.assert_allclose([z[name] for name in wanted], list(wanted.values()), atol=0.05)


GRID = np.linspace(-12, 12, 24_001)
STEP = GRID[1] - GRID[0]


def mmd(kernel):
    def value(q, prior):
        gap = (q - prior)[::20] * 20 * STEP
        return gap @ kernel(np.subtract.outer(GRID[::20], GRID[::20]) ** 2) @ gap

    return value


def by_generator(f):
    return lambda q, prior: np.sum(prior * f(q / prior)) * STEP


def kl(q, prior):
    return np.sum(q * np.log(q / prior + 1e-300)) * STEP


def wasserstein_squared(q, prior):
    ranks = (np.cumsum(q) - q / 2) * STEP
    return np.sum(q * (GRID - stats.norm.ppf(np.clip(ranks, 1e-12, 1 - 1e-12))) ** 2) * STEP


def wasserstein_one(q, prior):
    return np.sum(np.abs(np.cumsum(q - prior))) * STEP**2


def triangular(t):
    return (t - 1) ** 2 / (t + 1)


CONSTANT = np.log(2 * np.sqrt(20) / 0.05)
EXACT = [
    (2 * KL(), lambda *laws: 2 * kl(*laws)),
    (Renyi(0.5), lambda q, prior: -2 * np.log(np.sum(np.sqrt(q * prior)) * STEP)),
    (FDivergence(triangular), by_generator(triangular)),
    (Wasserstein(1), wasserstein_one),
    (MMD(), mmd(lambda square: np.exp(-square / 2))),
    *(
        pytest.param(*case, marks=slow)
        for case in [
            (ChiSquared(), by_generator(lambda t: (t - 1) ** 2)),
            (PowerDivergence(3), by_generator(lambda t: t**3 - 1)),
            (Hellinger(), by_generator(lambda t: (np.sqrt(t) - 1) ** 2 / 2)),
            (ReverseKL(), lambda q, prior: kl(prior, q)),
            (JensenShannon(), lambda q, prior: (kl(q, (q + prior) / 2) + kl(prior, (q + prior) / 2)) / 2),
            (TotalVariation(), by_generator(lambda t: abs(t - 1) / 2)),
            (McAllester(20), lambda *laws: np.sqrt(10) * (np.sqrt(kl(*laws) + CONSTANT) - np.sqrt(CONSTANT))),
            (Wasserstein(2, squared=True), wasserstein_squared),
            (Wasserstein(2), lambda *laws: np.sqrt(wasserstein_squared(*laws))),
            (
                MMD(IMQ(), squared=False),
                lambda *laws: np.sqrt(mmd(lambda square: (1 + square) ** -0.5)(*laws)),
            ),
            (
                PerSite({"mu": Renyi(0.5)}) + KL(),
                lambda q, p: kl(q, p) - 2 * np.log(np.sum(np.sqrt(q * p)) * STEP),
            ),
        ]
    ),
]


def fixed_guide(y):
    numpyro.sample("mu", dist.Normal(0.8, 0.6))


@pytest.mark.parametrize(
    ("divergence", "exact"), EXACT, ids=lambda value: str(value)[:24] if not callable(value) else ""
)
def test_the_perturbation_is_the_derivative_and_the_price_closes_the_books(divergence, exact):
    adversary = quiet_fit(normal_mean, Y, guide=fixed_guide, divergence=divergence).adversary(KEY)
    q, prior, other = (stats.norm.pdf(GRID, *law) for law in ((0.8, 0.6), (0, 1), (0.3, 0.4)))
    perturbation = np.zeros_like(GRID)
    perturbation[q > 1e-9] = adversary.perturbation({"mu": GRID[q > 1e-9]})
    slope = (exact(q + 1e-4 * (other - q), prior) - exact(q, prior)) / 1e-4
    # A witness, or a price, that is sampled comes from 512 draws or more of terms whose sd is about 1/2.
    error = 4 * 0.5 / np.sqrt(512) if "IMQ" in str(divergence) else 2e-3
    assert perturbation @ (other - q) * STEP == pytest.approx(slope, abs=error, rel=0.01)
    spread = np.sqrt(perturbation**2 @ q * STEP)
    assert perturbation @ q * STEP - adversary.price == pytest.approx(
        exact(q, prior), abs=error + 4 * spread / 2048**0.5
    )


@slow
def test_the_critic_is_the_perturbation():
    adversary = quiet_fit(normal_mean, Y + 5, divergence=IPM()).adversary(KEY)
    assert np.diff(adversary.perturbation({"mu": [1.0, 4.0]}))[0] == pytest.approx(3, rel=0.05)


@slow
@pytest.mark.filterwarnings("ignore::numpyro_gvi.findings.GuideMisfit")
def test_a_conditional_per_site_perturbation_has_the_divergence_as_its_mean():
    posterior = fit(zoo.centred, divergence=PerSite({"theta": Renyi(0.7)}))
    adversary = posterior.adversary(KEY)
    values = adversary.perturbation(posterior.sample(KEY, 8000))
    assert values.mean() - adversary.price == pytest.approx(
        adversary.divergence, abs=6 * float(values.std()) / 8000**0.5
    )
    assert "sum of divergences" in adversary.unavailable["gap"]


@pytest.mark.parametrize(
    ("divergence", "wanted"),
    # For l = θ / 2 under a standard Normal prior. χ²'s formula is exact while l stays above -2λ.
    [
        (2 * KL(), 1 / 16),
        (2 * ChiSquared(), 1 / 32),
        (2 * Wasserstein(2, squared=True), 1 / 32),
        (Wasserstein(1), 0),
    ],
    ids=str,
)
def test_a_users_perturbation_is_priced(divergence, wanted):
    price = (
        quiet_fit(normal_mean, Y, divergence=divergence).adversary(KEY).price(lambda draws: draws["mu"] / 2)
    )
    assert price == pytest.approx(wanted, abs=4 * price.se) and price.se < 0.02


def exact_fit(y):
    theta = numpyro.sample("theta", dist.Normal(0, 1).expand(y.shape))
    numpyro.sample("y", dist.Normal(theta, numpyro.sample("sigma", dist.LogNormal(0, 0.3))), obs=y)


@slow
@pytest.mark.parametrize(
    ("model", "args", "divergence", "words"),
    [
        (normal_mean, (Y,), Renyi(2), "is not convex in q"),
        (zoo.improper, (), KL(), "the prior is improper"),
        (exact_fit, (Y,), Renyi(0.5), "the loss has no lower bound"),
    ],
)
def test_a_failed_assumption_is_named(model, args, divergence, words):
    adversary = fit(model, *args, divergence=divergence).adversary(KEY)
    assert len(adversary.assumptions) == 1 and words in adversary.assumptions[0]
    assert (adversary.gap.status == "unavailable") == (not isinstance(divergence, KL))


def test_what_has_no_dual_is_unavailable_with_the_reason():
    adversary = fit(normal_mean, Y, divergence=Fisher()).adversary(KEY)
    assert (
        np.isnan(adversary.price) and "no dual is known for Fisher()" in adversary.unavailable["perturbation"]
    )
    assert np.isfinite(adversary.drag["mu"])
    with pytest.raises(GVIError, match="no dual is known"):
        adversary.perturbation({"mu": [0.0]})


def test_a_conflict_that_a_scale_absorbs_is_traced_to_it():
    def model(y):
        variance = numpyro.sample("variance", dist.InverseGamma(2, 2))
        mu = numpyro.sample("mu", dist.Normal(0, variance**0.5))
        numpyro.sample("y", dist.Normal(mu, variance**0.5), obs=y)

    y = 40 + np.random.default_rng(0).normal(size=100)
    said = quiet_fit(model, y).adversary(KEY).sentences
    assert said[0].startswith("mu lies") and "Check that prior" in said[0]
    assert float(said[1].split("variance is ")[1].split(",")[0]) == pytest.approx(y.var(), rel=0.05)


@pytest.mark.parametrize("shape", [-0.3, 0.3, 1.0])
def test_the_pareto_shape_of_the_weights(shape):
    weights = stats.genpareto(shape).ppf((np.arange(40_000) + 0.5) / 40_000)
    assert pareto_shape(weights) == pytest.approx(shape, abs=0.03)
