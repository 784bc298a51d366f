"""NumPyro's private names still mean what the package takes them to."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro import handlers
from numpyro.contrib.control_flow import scan
from numpyro.infer.autoguide import AutoLaplaceApproximation

from numpyro_gvi.tracing import private


def test_mask_of():
    mask = np.array([True, False])
    np.testing.assert_array_equal(private.mask_of(dist.Normal(jnp.zeros(2), 1).mask(mask)), mask)


def test_provenance():
    assert private.provenance(lambda a, b: (a + 1, a * b), a=1.0, b=2.0) == ({"a"}, {"a", "b"})


def test_validates():
    assert private.validates(dist.Normal(validate_args=True)) and not private.validates(
        dist.Normal(validate_args=False)
    )


def test_the_marks_of_a_scan():
    def model():
        numpyro.sample("outside", dist.Normal())
        scan(lambda carry, _: (carry, numpyro.sample("inside", dist.Normal())), 0.0, None, length=3)

    def by_step(site):
        step = private.scan_index(site) if site["type"] == "sample" else None
        return None if step is None else 10.0 * step

    sites = handlers.trace(handlers.substitute(handlers.seed(model, 0), substitute_fn=by_step)).get_trace()
    np.testing.assert_array_equal(sites["inside"]["value"], [0, 10, 20])
    assert private.is_scanned(sites["inside"]) and not private.is_scanned(sites["outside"])
    assert private.is_finished_scan_site(sites["inside"]) and not private.is_finished_scan_site(
        sites["outside"]
    )


def test_a_flat_autoguide_gets_the_initial_point():
    class AtStart(private.FlatAutoGuide):
        def law(self, start):
            return dist.Delta(start, event_dim=1)

    start = numpyro.infer.init_to_value(values={"x": 3.0})
    assert (
        handlers.seed(AtStart(lambda: numpyro.sample("x", dist.Normal()), init_loc_fn=start), 0)()["x"] == 3
    )


def test_the_loss_and_the_hessian_of_a_laplace_guide():
    guide = AutoLaplaceApproximation(
        lambda: numpyro.sample("x", dist.Normal()), hessian_fn=lambda fn, x: jax.hessian(fn)(x) + 1
    )
    handlers.seed(guide, 0)()
    params = {"auto_loc": jnp.zeros(1)}
    np.testing.assert_allclose(private.loss_of(guide)(params), np.log(2 * np.pi) / 2, rtol=1e-6)
    assert private.hessian_of(guide, lambda x: x @ x, jnp.zeros(1)) == 3
    private.set_loss(guide, lambda params: 1.5 * params["auto_loc"][0] ** 2)
    assert guide.get_transform(params).scale_tril == 0.5


def test_building_with():
    def wider(kind, args, kwargs):
        return dist.Cauchy(*args, **kwargs) if kind is dist.Normal else None

    with private.building_with(wider):
        assert type(dist.Normal(0, 1)) is dist.Cauchy
    assert type(dist.Normal(0, 1)) is dist.Normal


def test_with_true_batch():
    stacked = private.with_true_batch(jax.vmap(dist.LogNormal)(jnp.zeros(3)))
    assert stacked.batch_shape == stacked.base_dist.batch_shape == (3,)


def test_after_a_scan():
    class Marked(dist.Normal):
        pass

    private.after_a_scan(Marked)(lambda law: dist.Cauchy(law.loc))
    assert type(private.with_true_batch(Marked())) is dist.Cauchy


def test_with_support():
    law = dist.Levy(2.0, 1.0)
    assert private.with_support(jax.tree.map(abs, law), law.support).support.lower_bound == 2
