"""Discrete latents are summed out: row by row under any loss where that can be, and else all together."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import handlers, plate, sample
from numpyro.contrib.control_flow import scan
from numpyro.infer import TraceEnum_ELBO
from numpyro.infer.autoguide import AutoNormal
from scipy import stats

from numpyro_gvi import AutoMixture, BetaLoss, GammaLoss, GeneralizedELBO, GVIError, LogLoss
from tests import zoo
from tests.models import KEY, fit, quiet_fit

slow = pytest.mark.slow
Y, COUNTS, MU, POWER = np.array([0.3, 9.2, -4.0, 40.0]), np.array([0, 3, 0, 25]), 0.4, 0.5
GRID, SEEN, EACH = (
    np.linspace(-30, 30, 60_001),
    np.array([True, True, False, True]),
    {"enumerate": "parallel"},
)


def point(*args):
    """So narrow that the expected loss is the loss at its centre."""
    sample("mu", dist.Normal(numpyro.param("loc", MU), 1e-4))


def three_clusters():
    mu = sample("mu", dist.Normal(0, 1))
    with plate("rows", 4), handlers.mask(mask=SEEN):
        z = sample("z", dist.Categorical(np.array([0.5, 0.3, 0.2])), infer=EACH)
        sample("y", dist.Normal(mu + jnp.array([0, 9, -5])[z], jnp.array([1, 0.2, 2])[z]), obs=Y)


def chained():
    mu = sample("mu", dist.Normal(0, 1))
    with plate("rows", 4):
        first = sample("first", dist.Bernoulli(0.3), infer=EACH)
        second = sample("second", dist.Bernoulli(0.1 + 0.5 * first), infer=EACH)
        sample("y", dist.Normal(mu + 9 * second, 1), obs=Y)


def zero_inflated():
    mu = sample("mu", dist.Normal(0, 1))
    with plate("rows", 4):
        present = sample("present", dist.Bernoulli(0.6), infer=EACH)
        sample("y", dist.Poisson(jnp.where(present, jnp.exp(mu), 1e-9)), obs=COUNTS)


DENSITIES = {
    three_clusters: lambda y, mu: (
        stats.norm.pdf(y[:, None], mu + np.array([0, 9, -5]), [1, 0.2, 2]) @ [0.5, 0.3, 0.2]
    ),
    chained: lambda y, mu: 0.75 * stats.norm.pdf(y, mu) + 0.25 * stats.norm.pdf(y, mu + 9),
    zero_inflated: lambda y, mu: 0.4 * (y == 0) + 0.6 * stats.poisson.pmf(y, np.exp(mu)),
}


def by_scipy(model, loss, mu):
    y, grid = (COUNTS, np.arange(60)) if model is zero_inflated else (Y, GRID)
    density = DENSITIES[model](y[SEEN] if model is three_clusters else y, mu)
    integral = np.sum(DENSITIES[model](grid, mu) ** (1 + POWER)) * (grid[1] - grid[0])
    rows = {
        LogLoss: -np.log(density),
        BetaLoss: (1 - density**POWER) / POWER + (integral - 1) / (1 + POWER),
        GammaLoss: (1 - (density / integral ** (1 / (1 + POWER))) ** POWER) / POWER,
    }
    return rows[loss].sum() + (mu**2 - 1) / 2 - np.log(1e-4)


@pytest.mark.parametrize(
    ("model", "loss"),
    [
        pytest.param(model, loss, marks=[slow] * ((model, loss) != (three_clusters, BetaLoss)))
        for model in DENSITIES
        for loss in (LogLoss, BetaLoss, GammaLoss)
    ],
)
def test_each_row_gets_its_mixtures_loss(model, loss):
    elbo = GeneralizedELBO(LogLoss() if loss is LogLoss else loss(POWER, 1.0))
    value, slope = jax.jit(jax.value_and_grad(lambda mu: elbo.loss(KEY, {"loc": mu}, model, point)))(MU)
    below, wanted, above = (by_scipy(model, loss, MU + step) for step in (-1e-4, 0, 1e-4))
    np.testing.assert_allclose([value, slope], [wanted, (above - below) / 2e-4], rtol=2e-3)


@slow
def test_a_robust_fit_is_that_of_the_written_mixture_and_has_its_reports():
    summed, written = (fit(model, loss=BetaLoss(0.5)) for model in (zoo.summed_mixture, zoo.written_mixture))
    np.testing.assert_allclose(summed.summary(), written.summary(), atol=1e-3)
    np.testing.assert_allclose(
        summed.observation_weights()["y"], written.observation_weights()["y"], atol=1e-3
    )
    np.testing.assert_allclose(summed.loo(KEY).se, written.loo(KEY).se, rtol=1e-2)


@slow
def test_rows_with_their_own_discrete_latents_may_be_subsampled():
    def model():
        mu = sample("mu", dist.Normal(0, 3))
        with plate("rows", 12, subsample_size=4) as rows:
            sample(
                "y", dist.Normal(mu + 2 * sample("z", dist.Bernoulli(0.3)), 1), obs=jnp.asarray(zoo.Y)[rows]
            )

    np.testing.assert_allclose(fit(model).summary(), fit(zoo.written_mixture).summary(), atol=0.03)


@slow
@pytest.mark.parametrize("model", [zoo.summed_mixture, zoo.shared_switch])
def test_the_export_has_the_data_and_the_summed_log_likelihood(model):
    data = fit(model).to_inference_data(KEY, 5)
    rows = stats.norm.pdf(zoo.Y[:, None], data["posterior"]["mu"].values[..., None, None] + [0, 2])
    wanted = np.log((rows if model is zoo.summed_mixture else rows.prod(-2)) @ [0.7, 0.3])
    np.testing.assert_allclose(data["log_likelihood"]["y"], wanted, rtol=1e-4)
    np.testing.assert_array_equal(data["observed_data"]["y"], zoo.Y)


def with_rows(observe):
    def model():
        mu = sample("mu", dist.Normal(0, 1))
        with plate("rows", 4):
            observe(mu, sample("z", dist.Bernoulli(0.3), infer=EACH))

    return model


JOINED = {
    "two sites": with_rows(lambda mu, z: [sample(name, dist.Normal(mu + z, 1), obs=Y) for name in "yw"]),
    "a mask": with_rows(lambda mu, z: sample("y", dist.Normal(mu, 1).mask(z == 1), obs=Y)),
    "a factor": with_rows(
        lambda mu, z: numpyro.factor("f", -z * mu**2) or sample("y", dist.Normal(mu), obs=Y)
    ),
}


@pytest.mark.parametrize("name", JOINED)
def test_a_sum_that_leaves_no_density_for_a_row_is_refused_under_a_robust_loss(name):
    with pytest.raises(GVIError, match=r"\['z'\] can be summed out only under one LogLoss"):
        fit(JOINED[name], loss=BetaLoss(0.5))


@slow
@pytest.mark.parametrize("model", [*JOINED.values(), chained, zero_inflated, zoo.shared_switch])
def test_the_log_loss_is_numpyros_sum(model):
    found, wanted = (
        jax.jit(lambda elbo=elbo: elbo.loss(KEY, {"loc": MU}, model, point))()
        for elbo in (GeneralizedELBO(), TraceEnum_ELBO(4000, max_plate_nesting=1))
    )
    assert found == pytest.approx(float(wanted), abs=0.05)


READINGS, LENGTHS = np.array([[0.1, 2.2, 1.9, 0.4], [2.5, -0.3, 99, 99]]), np.array([4, 2])
MOVES = np.array([[0.8, 0.2], [0.4, 0.6]])


def ragged_chains():
    mu = sample("mu", dist.Normal(0, 1))

    def step(last, time):
        with plate("chains", 2), handlers.mask(mask=time < LENGTHS):
            state = sample("state", dist.Categorical(jnp.asarray(MOVES)[last]))
            sample("y", dist.Normal(mu + 2 * state, 1), obs=jnp.asarray(READINGS)[:, time])
        return state, None

    scan(step, jnp.zeros(2, int), jnp.arange(4))


def by_one_chain(mu, readings=READINGS[0]):
    belief = np.array([1.0, 0.0])
    for y in readings:
        belief = belief @ MOVES * stats.norm.pdf(y, mu[:, None] + [0, 2])
    return belief.sum(1)


def by_the_forward_algorithm(mu):
    return by_one_chain(mu) * by_one_chain(mu, READINGS[1, :2])


def noisy_states(prior_reads="nothing"):
    """The prior of a step's noise reads nothing, or the state of that step or of an earlier one."""

    def step(last, y):
        state = sample("state", dist.Categorical(jnp.asarray(MOVES)[last]))
        shift = {"nothing": 0.0, "this": state, "earlier": last}[prior_reads]
        sample("y", dist.Normal(mu + 2 * state + sample("noise", dist.Normal(shift, 0.6)), 0.8), obs=y)
        return state, None

    mu = sample("mu", dist.Normal(0, 1))
    scan(step, 0, jnp.asarray(READINGS[0]))


def missing_labels():
    mu = sample("mu", dist.Normal(0, 1))
    with plate("rows", 4):
        z = sample("z", dist.Bernoulli(0.3), obs=np.array([0, 1, 0, 0]), obs_mask=SEEN)
        sample("y", dist.Normal(mu + 2 * z, 1), obs=READINGS[0])


def by_the_one_missing_label(mu):
    densities = stats.norm.pdf(READINGS[0][:, None, None], mu[:, None] + [0, 2])
    return densities[0, :, 0] * densities[1, :, 1] * (densities[2] @ [0.7, 0.3]) * densities[3, :, 0]


@pytest.mark.parametrize(
    ("model", "likelihood"),
    [
        pytest.param(ragged_chains, by_the_forward_algorithm, marks=slow),
        pytest.param(noisy_states, by_one_chain, marks=slow),
        (missing_labels, by_the_one_missing_label),
    ],
)
def test_states_are_summed_out_under_masks_and_beside_continuous_latents(model, likelihood):
    mu = np.linspace(-5, 5, 2001)
    weights = likelihood(mu) * stats.norm.pdf(mu)
    mean = np.average(mu, weights=weights)
    sd = np.sqrt(np.average((mu - mean) ** 2, weights=weights))
    assert fit(model).summary().loc["mu", ["mean", "sd"]].tolist() == pytest.approx([mean, sd], abs=0.07 * sd)


@pytest.mark.parametrize("prior_reads", ["this", "earlier"])
def test_a_prior_that_reads_a_hidden_state_is_refused(prior_reads):
    with pytest.raises(GVIError, match=r"prior of 'noise' depends on the discrete \['state'\]"):
        fit(noisy_states, prior_reads)


@slow
def test_a_mixture_guide_finds_both_sides_of_a_discrete_switch():
    def model():
        mu = sample("mu", dist.Normal(0, 3))
        sample("y", dist.Normal(mu * (2 * sample("side", dist.Bernoulli(0.7)) - 1), 0.3), obs=2.0)

    draws = fit(model, guide=AutoMixture(model)).sample(KEY, 4000)
    assert np.mean(draws["mu"] > 0) == pytest.approx(0.7, abs=0.04)
    np.testing.assert_array_equal(draws["side"], draws["mu"] > 0)


@slow
def test_a_mixture_guide_leaves_the_states_of_a_scan_to_the_sum():
    found, wanted = (
        quiet_fit(ragged_chains, guide=guide).summary().loc["mu"]
        for guide in (AutoMixture(ragged_chains), None)
    )
    assert found["mean"] == pytest.approx(wanted["mean"], abs=0.3 * wanted["sd"])


def test_a_stock_autoguide_refuses_discrete_latents_as_in_svi():
    with pytest.raises(ValueError, match="discrete"):
        fit(zoo.shared_switch, guide=AutoNormal(zoo.shared_switch))
