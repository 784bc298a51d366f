"""The β- and γ-losses of one observed site."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import integrate, stats

from numpyro_gvi import BetaLoss, GammaLoss, GVIError
from numpyro_gvi.tracing.observations import Observation, PlateRows

KEY = jax.random.key(0)
Y = np.array([-1.0, 0.3, 4.0])
both_losses = pytest.mark.parametrize("family", [BetaLoss, GammaLoss])


def rows_and_gradient(loss, build, numbers, y):
    """The rows' losses and the gradient of their masked sum."""

    def total(numbers, loss, y):
        observation = Observation.of("y", build(*numbers), y)
        rows = loss.evaluate(observation, KEY)
        return observation.total(rows.values), rows

    return jax.grad(total, has_aux=True)(numbers, loss, y)[::-1]


evaluate = jax.jit(rows_and_gradient, static_argnums=1)


def by_definition(family, power, loc, scale):
    law = stats.norm(loc, scale)
    raised, integral = law.pdf(Y) ** power, integrate.quad(lambda x: law.pdf(x) ** (1 + power), -40, 40)[0]
    if family is BetaLoss:
        return (1 - raised) / power + (integral - 1) / (1 + power)
    return (1 - raised / integral ** (power / (1 + power))) / power


@both_losses
def test_values_and_gradient_follow_the_definition(family, precision):
    numbers = np.array([0.5, 2.0])
    rows, gradient = evaluate(family(0.5), dist.Normal, numbers, Y)
    np.testing.assert_allclose(rows.values, by_definition(family, 0.5, *numbers), rtol=1e-5)
    steps = 1e-4 * np.eye(2)
    moved = [
        by_definition(family, 0.5, *numbers + h) - by_definition(family, 0.5, *numbers - h) for h in steps
    ]
    np.testing.assert_allclose(gradient, np.sum(moved, 1) / 2e-4, rtol=1e-4)


# A family, its parameters, ordinary data, and an outlier.
LIKELIHOODS = {
    "Normal": (dist.Normal, [0.5, 2.0], 1.0, 1e30),
    "StudentT": (dist.StudentT, [4.0, 0.5, 2.0], 1.0, 1e30),
    "Laplace": (dist.Laplace, [0.5, 2.0], 1.0, -1e30),
    "LogNormal": (dist.LogNormal, [0.5, 2.0], 1.0, 1e30),
    "Poisson": (dist.Poisson, [3.0], 2.0, 1e30),
    "Bernoulli": (lambda z: dist.Bernoulli(logits=z * jnp.array([1, 1e30])), [0.5], 1, 0),
    "Categorical": (lambda z: dist.Categorical(logits=z * jnp.array([[1, 2], [0, 1e30]])), [0.5], 1, 0),
    "Gumbel": (dist.Gumbel, [0.5, 2.0], 1.0, -1e3),
    "Weibull": (dist.Weibull, [2.0, 3.0], 1.0, 1e30),
    "Gamma": (dist.Gamma, [2.0, 3.0], 1.0, 1e30),
    "NegativeBinomial2": (dist.NegativeBinomial2, [3.0, 2.0], 2.0, 1e30),
}
QUICK = {(name, BetaLoss) for name in list(LIKELIHOODS)[:8]} | {("Normal", GammaLoss), ("Poisson", GammaLoss)}
every_likelihood = pytest.mark.parametrize(
    ("name", "family"),
    [
        pytest.param(name, family, marks=[] if (name, family) in QUICK else [pytest.mark.slow])
        for name in LIKELIHOODS
        for family in (BetaLoss, GammaLoss)
    ],
)


@every_likelihood
def test_a_vanishing_power_gives_the_log_loss(name, family):
    build, numbers, ordinary, _ = LIKELIHOODS[name]
    numbers, y = np.array(numbers), np.array([ordinary, ordinary])
    slope, log_density = jax.jit(jax.jacfwd(lambda x: (build(*x).log_prob(y),) * 2, has_aux=True))(numbers)
    for power in (1e-6, 1e-12, 0.0):
        rows, gradient = evaluate(family(power), build, numbers, y)
        np.testing.assert_allclose(rows.values, -log_density, atol=2e-5)
        np.testing.assert_allclose(gradient, -slope.sum(0), atol=2e-5)


@every_likelihood
def test_a_huge_outlier_has_a_bounded_loss_and_a_finite_gradient(name, family):
    build, numbers, ordinary, outlier = LIKELIHOODS[name]
    for power in (0.5, 1e-6):
        rows, gradient = evaluate(family(power), build, np.array(numbers), np.array([ordinary, outlier]))
        assert np.isfinite(gradient).all()
        # A positive value's loss is that of its log, plus a constant.
        steps = np.log([ordinary, outlier]) if name in ("LogNormal", "Weibull", "Gamma") else np.zeros(2)
        assert rows.values[0] - steps[0] < rows.values[1] - steps[1] <= 1.001 / power


def test_an_outlier_has_no_pull_under_the_gamma_loss():
    numbers = np.array([0.5, 2.0])
    rows, gradient = evaluate(GammaLoss(0.5), dist.Normal, numbers, np.array([1.0, 1e30]))
    _, twice = evaluate(GammaLoss(0.5), dist.Normal, numbers, np.array([1.0, 1.0]))
    np.testing.assert_allclose(gradient, twice / 2, rtol=1e-5)
    assert np.exp(rows.log_relative_weights[1]) == 0


@both_losses
@pytest.mark.parametrize("unit", [1e-12, 1e12])
def test_the_natural_unit_frees_the_gradient_from_the_datas(family, unit):
    @jax.jit
    @jax.grad
    def gradient(numbers, unit):
        observation = Observation.of("y", dist.Normal(*(unit * numbers)), unit * Y)
        log_unit = family(0.5).evaluate(observation, KEY).log_unit
        return family(0.5).evaluate(observation, KEY, log_unit).values.sum()

    numbers = np.array([0.5, 2.0])
    np.testing.assert_allclose(gradient(numbers, unit), gradient(numbers, 1.0), rtol=1e-4)


@both_losses
def test_masked_rows_add_nothing_even_as_nan(family):
    numbers, kept = np.array([0.5, 2.0]), np.array([True, False, True])
    rows, gradient = evaluate(
        family(0.5), lambda *x: dist.Normal(*x).mask(kept), numbers, np.where(kept, Y, np.nan)
    )
    expected_rows, expected = evaluate(family(0.5), dist.Normal, numbers, Y[kept])
    np.testing.assert_allclose(gradient, expected, rtol=1e-5)
    np.testing.assert_allclose(rows.log_unit, expected_rows.log_unit, rtol=1e-5)


def test_a_masked_part_of_an_event_is_left_out_even_as_nan():
    numbers, kept = np.array([0.5, 2.0]), np.array([True, False])
    pairs = np.column_stack([Y, np.full(3, np.nan)])
    rows, gradient = evaluate(
        BetaLoss(0.5), lambda *x: dist.Normal(*x).mask(kept).to_event(1), numbers, pairs
    )
    np.testing.assert_allclose(rows.values, by_definition(BetaLoss, 0.5, *numbers), rtol=1e-5)
    np.testing.assert_allclose(gradient, evaluate(BetaLoss(0.5), dist.Normal, numbers, Y)[1], rtol=1e-5)


@both_losses
def test_an_infinite_integral_makes_its_row_infinite_and_spoils_no_other(family):
    rows, gradient = evaluate(
        family(0.5, weight=1.0), lambda *a: dist.Gamma(jnp.stack(a)), np.array([0.3, 2.0]), np.ones(2)
    )
    assert np.isposinf(rows.values[0])
    assert np.isfinite([rows.values[1], rows.log_unit, *gradient]).all()


@both_losses
def test_data_wrapped_whole_in_to_event_is_refused_with_the_fix(family):
    whole = Observation.of("y", dist.Normal().expand([3]).to_event(1), Y)
    with pytest.raises(GVIError, match=r"Site 'y' is one observation of 3 values.*Remove to_event"):
        family(0.5).estimator(whole)


def test_a_gaussian_process_over_all_rows_is_refused():
    whole = Observation.of("y", dist.MultivariateNormal(np.zeros(30), scale_tril=np.eye(30)), np.zeros(30))
    with pytest.raises(GVIError, match="a latent that carries any correlation"):
        BetaLoss(0.5).estimator(whole)


def test_rows_of_vectors_are_accepted_even_one_at_a_time():
    law = dist.Normal().expand([3]).to_event(1)
    many = Observation.of("y", law, np.zeros((5, 3)))
    minibatch = Observation.of("y", law, np.zeros((1, 3)), batches=(PlateRows(-1, 5, np.array([2])),))
    assert {BetaLoss(0.5).estimator(rows) for rows in (many, minibatch)} == {"power integral: closed form"}


def test_the_name_of_the_sampling_route_says_which_loss_is_biased():
    observation = Observation.of("y", dist.DirichletMultinomial(np.ones(2), 2), np.ones((4, 2)))
    assert BetaLoss(0.5).estimator(observation) == "power integral: sampling (32 draws), unbiased"
    assert GammaLoss(0.5).estimator(observation).endswith("sampling (32 draws), with a bias of order 1/32")


@both_losses
@pytest.mark.parametrize("power", [-0.1, np.nan, [0.1, 0.2]])
def test_a_bad_power_is_refused(family, power):
    with pytest.raises(GVIError, match="0 is the log-loss"):
        family(power)
