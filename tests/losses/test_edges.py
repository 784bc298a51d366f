"""Densities that are infinite at an edge, or lie beside an atom, under the automatic weight."""

from itertools import pairwise

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.distributions.transforms import AffineTransform, ExpTransform, SigmoidTransform
from scipy import integrate, special, stats

from numpyro_gvi import BetaLoss, Censored, GammaLoss, Observation, findings
from numpyro_gvi.contrib import ContinuousBernoulli
from numpyro_gvi.losses.integrals import log_power_integral
from tests.models import KEY, fit

slow, B = pytest.mark.slow, 0.4


def slopes(fn, point, step=1e-4):
    ways = np.diag(step * np.abs(point))
    return np.stack([(fn(point + way) - fn(point - way)) / (2 * way.sum()) for way in ways], -1)


def on_the_line(log_density, low=-700, high=50):
    """``∫ q^(1+B)`` for the log-density of the unbounded variable."""
    cuts = np.unique(np.clip([-700, -100, -20, -5, -1, 0, 1, 2, 3, 5, 20, 50], low, high))
    with np.errstate(all="ignore"):
        return sum(
            integrate.quad(lambda u: np.nan_to_num(np.exp((1 + B) * log_density(u))), a, b, epsabs=1e-13)[0]
            for a, b in pairwise(cuts)
        )


def beta_loss(log_density, integral):
    return -np.expm1(B * log_density) / B + (integral - 1) / (1 + B)


def check(build, exact, point, values, precision, loss=None):
    """The rows' losses, less the step that `exact` leaves out too, and the gradient of their sum."""
    point, values = np.array(point, float), np.array(values, float)

    def ours(p):
        rows = (loss or BetaLoss(B)).pointwise(Observation.of("y", build(*p), values), KEY)
        return rows.sum(), rows

    (_, found), gradient = jax.jit(jax.value_and_grad(ours, has_aux=True))(point)
    error = 2e-4 if precision == "float32" else 5e-5
    np.testing.assert_allclose(found, exact(point), atol=error)
    np.testing.assert_allclose(gradient, slopes(exact, point).sum(0), atol=10 * error, rtol=10 * error)


def logs(law):
    return lambda u: law.logpdf(np.exp(u)) + u


def mixture(first, second):
    return dist.MixtureSameFamily(
        dist.Categorical(jnp.array([0.3, 0.7])), dist.Gamma(jnp.stack([first, second]))
    )


def scaled(law, scale, loc=0.0):
    return dist.TransformedDistribution(law, AffineTransform(loc, scale))


# Ours, the log-density of its log, and parameters at which most have no finite integral on their own scale.
POSITIVE = {
    "Gamma": (dist.Gamma, lambda k, r: logs(stats.gamma(k, scale=1 / r)), (0.15, 2)),
    "Weibull": (dist.Weibull, lambda s, k: logs(stats.weibull_min(k, scale=s)), (3, 0.25)),
    "LogNormal": (dist.LogNormal, lambda m, s: stats.norm(m, s).logpdf, (1, 4)),
    "Exponential": (dist.Exponential, lambda r: logs(stats.expon(scale=1 / r)), (3,)),
    "Chi2": (dist.Chi2, lambda k: logs(stats.chi2(k)), (0.4,)),
    "InverseGamma": (dist.InverseGamma, lambda k, r: logs(stats.invgamma(k, scale=r)), (0.7, 2)),
    "HalfNormal": (dist.HalfNormal, lambda s: logs(stats.halfnorm(scale=s)), (3,)),
    "HalfCauchy": (dist.HalfCauchy, lambda s: logs(stats.halfcauchy(scale=s)), (3,)),
    "Dagum": (dist.Dagum, lambda p, a, s: logs(stats.burr(a, p, scale=s)), (0.2, 1.2, 3)),
    "Gompertz": (dist.Gompertz, lambda c, r: logs(stats.gompertz(c, scale=1 / r)), (0.5, 0.4)),
    "log of t": (
        lambda m, s: dist.TransformedDistribution(dist.StudentT(9.0, m, s), ExpTransform()),
        lambda m, s: stats.t(9, m, s).logpdf,
        (0.5, 0.6),
    ),
    "scaled": (lambda k, s: scaled(dist.Gamma(k), s), lambda k, s: logs(stats.gamma(k, scale=s)), (0.2, 3)),
    "mixture": (
        mixture,
        lambda j, k: (
            lambda u: np.logaddexp(
                np.log(0.3) + logs(stats.gamma(j))(u), np.log(0.7) + logs(stats.gamma(k))(u)
            )
        ),
        (0.2, 5),
    ),
    "mixture of logs": (
        lambda m, s: dist.MixtureSameFamily(
            dist.Categorical(jnp.array([0.3, 0.7])), dist.LogNormal(m * np.arange(2), s)
        ),
        lambda m, s: (
            lambda u: np.logaddexp(
                np.log(0.3) + stats.norm(0, s).logpdf(u), np.log(0.7) + stats.norm(m, s).logpdf(u)
            )
        ),
        (3, 1.5),
    ),
}


def quick(names, *chosen):
    return [name if name in chosen else pytest.param(name, marks=slow) for name in names]


@pytest.mark.parametrize("name", quick(POSITIVE, "Gamma", "Weibull", "LogNormal"))
def test_a_positive_value_is_scored_by_its_log(name, precision):
    build, of_log, point = POSITIVE[name]
    u = np.log([1e-6, 0.5, 4.0])
    check(build, lambda p: beta_loss(of_log(*p)(u), on_the_line(of_log(*p))) + u, point, np.exp(u), precision)


def beta_in_logits(a, b):
    return lambda u: a * special.log_expit(u) + b * special.log_expit(-u) - special.betaln(a, b)


SHARES = {
    "Beta": (dist.Beta, beta_in_logits, 1),
    "percent": (lambda a, b: scaled(dist.Beta(a, b), 100.0), beta_in_logits, 100),
    "logit-Normal": (
        lambda m, s: dist.TransformedDistribution(dist.Normal(m, 10 * s), SigmoidTransform()),
        lambda m, s: stats.norm(m, 10 * s).logpdf,
        1,
    ),
}


@pytest.mark.parametrize("name", quick(SHARES, "Beta"))
def test_a_share_is_scored_by_its_logit(name, precision):
    (build, of_logit, whole), y = SHARES[name], np.array([2.0**-30, 0.25, 1 - 2.0**-7])

    def exact(p):
        own = of_logit(*p)
        integral = on_the_line(own, high=0) + on_the_line(lambda u: own(-u), high=0)
        return beta_loss(own(special.logit(y)), integral) + np.log(whole * y * (1 - y))

    check(build, exact, (0.2, 0.25), whole * y, precision)


def test_a_composition_is_scored_by_its_log_ratios(precision):
    y = np.array([[2.0**-20, 0.5 - 2.0**-20, 0.5], [0.25, 0.25, 0.5]])

    def exact(p):
        def log_beta(own):
            return special.gammaln(own).sum() - special.gammaln(own.sum())

        step, integral = np.log(y).sum(1), np.exp(log_beta((1 + B) * p) - (1 + B) * log_beta(p))
        return beta_loss(stats.dirichlet(p).logpdf(y.T) + step, integral) + step

    check(lambda *p: dist.Dirichlet(jnp.stack(p)), exact, (0.1, 0.25, 2), y, precision)


@pytest.mark.parametrize(
    ("family", "low", "high"),
    [
        ("Normal", 0.5, np.inf),
        ("Normal", np.array([-40, 9, -np.inf, 0, -np.inf]), np.array([np.inf, 10, 2, 0.25, np.inf])),
        pytest.param("Normal", -np.inf, 2.0, marks=slow),
        pytest.param("Logistic", 0.5, 3.0, marks=slow),
    ],
)
def test_censored_data_that_can_be_negative_are_scored_by_their_distance_from_the_limits(
    family, low, high, precision
):
    y, twin = np.array([0.5, 9.125, 1, 3, 0]), {"Normal": stats.norm, "Logistic": stats.logistic}[family]

    def row(law, y, low, high):
        def step(x):
            lengths = np.array([x - low, high - x, high - low])
            return np.sqrt(2 * np.pi) * np.prod(np.where(np.isinf(lengths), 1, lengths) ** [1, 1, -1])

        window = max(low, -40), min(high, 40)
        inside = integrate.quad(lambda x: law.pdf(x) ** (1 + B) * step(x) ** B, *window, epsabs=1e-12)[0]
        integral = inside + law.cdf(low) ** (1 + B) + law.sf(high) ** (1 + B)
        if low < y < high:
            return beta_loss(law.logpdf(y) + np.log(step(y)), integral) + np.log(step(y))
        return beta_loss(law.logcdf(low) if y <= low else law.logsf(high), integral)

    def exact(p):
        return np.array([row(twin(*p), *own) for own in np.broadcast(y, low, high)])

    check(lambda *p: Censored(getattr(dist, family)(*p), low, high), exact, (1, 2), y, precision)


HURDLES = {
    "Gamma": (lambda g, k: dist.HurdleGamma(g, k, 2.0), lambda k: stats.gamma(k, scale=0.5)),
    "logits": (
        lambda g, k: dist.HurdleLogits(dist.Weibull(2.0, k), jnp.log(g / (1 - g)), validate_args=False),
        lambda k: stats.weibull_min(k, scale=2),
    ),
    "Normal": (lambda g, m: dist.HurdleProbs(dist.Normal(m, 1.0), g), lambda m: stats.norm(m)),
    "Logistic": (lambda g, m: dist.HurdleProbs(dist.Logistic(m, 1.0), g), lambda m: stats.logistic(m)),
    "truncated": (
        lambda g, m: dist.HurdleProbs(dist.TruncatedNormal(m, 1.0, low=0.0), g, validate_args=False),
        lambda m: stats.truncnorm(-m, np.inf, m),
    ),
}


@pytest.mark.parametrize("name", quick(HURDLES, "Gamma"))
def test_a_hurdle_is_a_label_and_an_amount(name, precision):
    (build, twin), y = HURDLES[name], np.array([0, 0.01, 3])

    def exact(p):
        law, chances = twin(p[1]), np.array([p[0], 1 - p[0]])
        label = beta_loss(np.log(chances[np.sign(y).astype(int)]), np.sum(chances ** (1 + B)))
        integral = on_the_line(logs(law)) + on_the_line(lambda u: law.logpdf(-np.exp(u)) + u)
        u = np.log(y[1:])
        return label + np.r_[0, beta_loss(logs(law)(u), integral) + u]

    check(build, exact, (0.7, 0.3), y, precision)


def test_a_number_as_the_weight_keeps_the_datas_own_scale(precision):
    y = np.array([0.01, 3])

    def exact(p):
        law = stats.gamma(p[0], scale=1 / p[1])
        return beta_loss(law.logpdf(y), integrate.quad(lambda x: law.pdf(x) ** (1 + B), 0, 99)[0])

    check(dist.Gamma, exact, (2, 1.5), y, precision, BetaLoss(B, weight=1.0))


def test_a_class_with_a_formula_keeps_its_own_scale():
    law, y = ContinuousBernoulli(logits=np.array([-30, 0.01, 2.0])), np.array([0, 1, 1.0])
    grid = np.linspace(0, 1, 2001)[:, None]
    integral = integrate.simpson(
        np.exp((1 + B) * np.asarray(law.log_prob(grid), float)), x=grid[:, 0], axis=0
    )
    np.testing.assert_allclose(log_power_integral(law, B, KEY), np.log(integral), atol=1e-5)
    found = BetaLoss(B).pointwise(Observation.of("y", law, y), KEY)
    np.testing.assert_allclose(found, beta_loss(law.log_prob(y), integral), atol=1e-4)


def test_elements_of_an_event_may_be_masked_or_on_an_end():
    y, kept = np.array([[0.25, np.nan], [1.0, np.nan], [0.0, np.nan]]), np.array([True, False])

    @jax.jit
    @jax.value_and_grad
    def both(shape):
        law = dist.Beta(shape, 0.2)
        sites = Observation.of("y", law.mask(kept).to_event(1), y), Observation.of("y", law, y[:, 0])
        return jnp.sum(jnp.subtract(*(BetaLoss(B).pointwise(site, KEY) for site in sites)) ** 2)

    np.testing.assert_allclose(both(0.2), 0, atol=1e-8)


IN_A_UNIT = {
    "Gamma": lambda p, unit: dist.Gamma(p[0], p[1] / unit),
    "hurdle": lambda p, unit: dist.HurdleLogNormal(p[0], p[1] + jnp.log(unit), 1.0),
    "Tobit": lambda p, unit: Censored(dist.Normal(p[0] * unit, p[1] * unit), low=0.2 * unit),
    "flags": lambda p, unit: dist.LeftCensoredDistribution(dist.Normal(*(p * unit)), np.arange(20) > 3),
}


@pytest.mark.parametrize("name", quick(IN_A_UNIT, "hurdle", "Tobit"))
@pytest.mark.parametrize("loss", [BetaLoss(B), pytest.param(GammaLoss(B), marks=slow)], ids=str)
def test_no_pull_and_no_weight_depends_on_the_unit(name, loss):
    y = np.r_[0.3, 1, 2, 7, np.full(16, 0.0 if name == "hurdle" else 0.125)]

    @jax.jit
    def found(unit):
        def total(p):
            site = Observation.of("y", IN_A_UNIT[name](p, unit), unit * y)
            rows = loss.evaluate(site, KEY, loss.evaluate(site, KEY).row_units)
            return rows.values.sum(), rows.log_relative_weights

        return jnp.concatenate(jax.grad(total, has_aux=True)(jnp.array([0.3, 1.5])))

    for unit in (1e-6, 1e6):
        np.testing.assert_allclose(found(unit), found(1.0), rtol=1e-3, atol=1e-4)


def predictor(x):
    b = numpyro.sample("b", dist.Normal(0, 5).expand([2]))
    return b[0] + b[1] * x, numpyro.sample("shape", dist.LogNormal(0, 1.5))


# A likelihood of a predictor and a shape; the shape; and gross errors below and above.
REGRESSIONS = {
    "Gamma": (lambda eta, k: dist.Gamma(k, k * jnp.exp(-eta)), 0.3, (1e-30, 1e4)),
    "Weibull": (lambda eta, k: dist.Weibull(jnp.exp(eta), k), 0.5, (1e-20, 1e5)),
    "Beta": (lambda eta, k: dist.Beta(k * jax.nn.sigmoid(eta), k * jax.nn.sigmoid(-eta)), 3.0, (1e-30, 0.0)),
    "hurdle": (lambda eta, k: dist.HurdleGamma(0.6, k, k * jnp.exp(-eta - 8)), 2.0, (1e-2, 1e6)),
    "Tobit": (lambda eta, k: Censored(dist.Normal(1e4 * eta, 1e4 * k), low=0.0), 1.0, (1e5, 1e6)),
}


@slow
@pytest.mark.parametrize("name", REGRESSIONS)
def test_fits_agree_with_the_plain_one_and_discount_errors_on_both_sides(name):
    law, shape, errors = REGRESSIONS[name]

    def model(x, y):
        numpyro.sample("y", law(*predictor(x)), obs=y)

    for seed in range(3):
        x = np.random.default_rng(seed).uniform(-1, 1, 500)
        y = np.array(law(0.3 + 0.5 * x, shape).sample(jax.random.key(seed)))
        plain, dirty = fit(model, x, y).summary(), np.r_[np.tile(errors, 5), y[10:]]
        for values in (y, dirty):
            posterior = fit(model, x, values, loss=BetaLoss(0.3))
            summary, weights = posterior.summary(), posterior.observation_weights()["y"]
            np.testing.assert_array_less(np.abs(summary["mean"] - plain["mean"]), 1.5 * plain["sd"])
            assert np.all((summary["sd"] > 0.9 * plain["sd"]) & (summary["sd"] < 1.5 * plain["sd"]))
            assert np.mean(weights[10:] < 0.1) < 0.01
        assert np.all(weights[:10] < 0.05)


@slow
def test_an_end_that_moves_fits_if_it_passes_no_row_and_is_named_if_it_does():
    y = np.random.default_rng(0).uniform(0, 5, 200)

    def with_prior(prior):
        return lambda y: numpyro.sample("y", dist.Uniform(0, numpyro.sample("top", prior)), obs=y)

    summary = fit(with_prior(dist.Pareto(y.max(), 1.0)), y, loss=BetaLoss(0.3)).summary()
    assert summary["mean"]["top"] == pytest.approx(y.max() * 201 / 200, abs=0.025)
    with pytest.warns(findings.NotFinite, match="whose support depends on 'top'"):
        fit(with_prior(dist.LogNormal(1, 1)), y, loss=BetaLoss(0.3))


@slow
def test_a_hurdles_tail_probabilities_are_the_same_in_any_unit():
    def model(unit, y):
        numpyro.sample(
            "y", dist.HurdleLogNormal(0.5, numpyro.sample("m", dist.Normal()) + jnp.log(unit)), obs=y
        )

    y = np.random.default_rng(0).lognormal(size=100) * (np.arange(100) % 2)
    posterior, new = fit(model, np.array(1.0), y), np.array([0, 1e-3, 1, 1e3])
    found = [posterior.tail_probabilities(np.array(unit), unit * new)["y"] for unit in (1e-4, 1e4)]
    np.testing.assert_allclose(*found, atol=0.01)
    np.testing.assert_allclose(found[0], [1, 0, 0.5, 0], atol=0.1)
