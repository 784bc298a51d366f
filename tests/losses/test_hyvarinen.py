import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro.distributions import constraints

from numpyro_gvi import GVIError, HyvarinenLoss, KSDLoss, Simulator, Unnormalized
from numpyro_gvi.tracing.observations import Observation

Y = np.array([0.3, 1.0, 2.5])


def losses(distribution, y):
    return HyvarinenLoss().pointwise(Observation.of("y", distribution, y), None)


def test_normal_value_and_gradient(precision):
    def total(theta):
        return losses(dist.Normal(*theta), Y).sum()

    value, gradient = jax.jit(jax.value_and_grad(total))(jnp.array([0.5, 2.0]))
    gap = Y - 0.5
    assert value == pytest.approx(np.sum(gap**2 / 32 - 1 / 4), rel=1e-5)
    np.testing.assert_allclose(gradient, [-gap.sum() / 16, np.sum(1 / 4 - gap**2 / 16)], rtol=1e-5)


def test_wide_events_and_unknown_constants(precision):
    rng = np.random.default_rng(0)
    root, y = rng.normal(size=(20, 20)), rng.normal(size=(2, 3, 20))
    matrix = root @ root.T / 20
    family = Unnormalized(
        lambda x, constant: constant - x @ matrix @ x / 2, [1.0, 5.0, 9.0], event_shape=(20,)
    )
    expected = np.sum((y @ matrix) ** 2, -1) / 2 - np.trace(matrix)
    np.testing.assert_allclose(jax.jit(losses)(family, y), expected, atol=1e-4)


def test_positive_data_is_scored_by_its_log():
    # The log of a Gamma(a, r) variable has score a - r y and curvature -r y.
    found = jax.jit(losses)(dist.Gamma(3.0, 2.0), Y)
    np.testing.assert_allclose(found, (3 - 2 * Y) ** 2 / 2 - 2 * Y, atol=1e-5)
    assert "unconstrained" in HyvarinenLoss().estimator(Observation.of("y", dist.Gamma(3.0, 2.0), Y))


def test_bounds_may_be_data_but_not_latents():
    def total(loc, low):
        return losses(dist.TruncatedNormal(loc, 1.0, low=low), Y).sum()

    # With e = y - low, the score of log e is 1 - (y - loc) e.
    expected = np.sum((1 - (Y - 0.5) * Y) * Y + Y)
    assert jax.grad(jax.jit(total))(0.5, 0.0) == pytest.approx(expected, rel=1e-5)
    with pytest.raises(GVIError, match="'y' depends on a latent"):
        jax.eval_shape(jax.grad(jax.jit(total), 1), 0.5, 0.0)


def test_a_masked_row_is_harmless_where_the_density_is_singular():
    def total(power, y):
        family = Unnormalized(lambda x: -(jnp.abs(x) ** power)).mask(~jnp.isnan(y))
        site = Observation.of("y", family, y)
        return site.total(HyvarinenLoss().pointwise(site, None))

    slope = jax.jit(jax.grad(total))
    assert slope(1.8, np.append(np.nan, Y)) == pytest.approx(float(slope(1.8, Y)), rel=1e-5)


@pytest.mark.parametrize("loss", [HyvarinenLoss(), KSDLoss()], ids=["hyvarinen", "ksd"])
@pytest.mark.parametrize(
    ("family", "message"),
    [
        (lambda: dist.Poisson(1.0), "single points"),
        (lambda: dist.HurdleGamma(0.3, 2.0, 1.0), "single points"),
        (lambda: Simulator(jax.random.normal), "needs log_prob"),
        (lambda: Unnormalized(jnp.sum, event_shape=(3,), support=constraints.sphere), "no unconstrained"),
        (lambda: Unnormalized(jnp.sum, event_shape=(2,)), "last axes"),
        (lambda: Unnormalized(jnp.square, event_shape=(3,)), "Return one number"),
    ],
)
def test_sites_with_no_score_are_refused(loss, family, message):
    with pytest.raises(GVIError, match=message):
        jax.eval_shape(lambda y: loss.estimator(Observation.of("y", family(), y)), Y)


def test_a_kink_is_refused():
    with pytest.raises(GVIError, match="kink"):
        HyvarinenLoss().estimator(Observation.of("y", dist.Laplace().expand([3]), Y))
