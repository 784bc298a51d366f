import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest

from numpyro_gvi import GibbsLoss, GVIError
from numpyro_gvi.tracing.observations import Observation

KEY = jax.random.key(0)


def pinball(distribution, y):
    error = y - distribution.loc
    return jnp.maximum(0.8 * error, -0.2 * error)


def hinge(distribution, label):
    return jax.nn.relu(1 - (2 * label - 1) * distribution.logits)


def test_fn_sees_the_distribution_under_a_plate_and_a_mask(precision):
    y = np.array([-1.0, np.nan, 3.0, 2.0])

    def total(loc):
        site = Observation.of("y", dist.Normal(loc).expand([4]).mask(~np.isnan(y)), y)
        return site.total(GibbsLoss(pinball, [1, 1, 2, 1]).evaluate(site, KEY).values)

    value, slope = jax.jit(jax.value_and_grad(total))(1.0)
    assert value == pytest.approx(0.2 * 2 + 2 * 0.8 * 2 + 0.8)
    assert slope == pytest.approx(0.2 - 2 * 0.8 - 0.8)


def test_hinge_takes_integer_labels():
    site = Observation.of("y", dist.Bernoulli(logits=jnp.array([2.0, 0.5, 0.5])), [1, 1, 0])
    np.testing.assert_allclose(GibbsLoss(hinge).pointwise(site, KEY), [0, 0.5, 1.5])


def test_redescends_survives_jit():
    assert jax.jit(lambda loss: loss)(GibbsLoss(hinge, redescends=True)).redescends
    assert not GibbsLoss(hinge).redescends


@pytest.mark.parametrize(
    ("fn", "message"),
    [(lambda d, y: pinball(d, y).sum(), "do not sum"), (lambda d, y: y > d.loc, "no gradient")],
)
def test_unusable_functions_are_refused(fn, message):
    with pytest.raises(GVIError, match=f"'y'.*{message}"):
        GibbsLoss(fn).estimator(Observation.of("y", dist.Normal(), [1.0, 2.0]))


def test_a_number_is_not_a_function():
    with pytest.raises(GVIError, match="needs a function"):
        GibbsLoss(0.5)
