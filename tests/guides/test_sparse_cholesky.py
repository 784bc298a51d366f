import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
import scipy.linalg
import scipy.sparse

from numpyro_gvi import GVI
from numpyro_gvi.energy.cholesky import SparseCholesky
from numpyro_gvi.energy.hessians import convex
from numpyro_gvi.energy.sparsity import elimination_order


@pytest.mark.parametrize("seed", range(3))
def test_crossed_factors_have_the_dense_factor(seed):
    random = np.random.default_rng(seed)
    codes = random.integers(0, (200, 30), (600, 2)) + np.array([0, 200])
    design = scipy.sparse.csr_array(
        (np.ones(1200), (np.repeat(np.arange(600), 2), codes.ravel())), (600, 230)
    )
    precision = (design.T @ design + scipy.sparse.eye_array(230)).tocsr()
    order, levels = elimination_order(precision != 0)
    precision = precision[order][:, order]
    factor, dense = (
        SparseCholesky(precision, [len(own["neighbours"]) for own in levels]),
        np.linalg.cholesky(precision.toarray()),
    )
    columns = random.normal(size=(230, 3))
    assert levels
    np.testing.assert_allclose(factor.log_pivots, np.log(dense.diagonal()), atol=1e-6)
    np.testing.assert_allclose(dense @ factor.whiten(columns), columns, atol=1e-6)
    np.testing.assert_allclose(dense.T @ factor.colour(columns), columns, atol=1e-6)


def lattice(side):
    chain = scipy.sparse.diags_array([-1.0, 1.0], offsets=[0, 1], shape=(side - 1, side))
    eye = scipy.sparse.eye_array(side)
    return scipy.sparse.vstack([scipy.sparse.kron(chain, eye), scipy.sparse.kron(eye, chain)]).tocsr()


def test_a_lattice_with_a_stiff_sum_has_a_small_core_and_the_dense_law():
    steps, random = lattice(30), np.random.default_rng(0)
    precision = (steps.T @ steps + 0.01 * scipy.sparse.eye_array(900)).tocsr()
    order, levels = elimination_order(precision != 0)
    precision, counts = precision[order][:, order], [len(own["neighbours"]) for own in levels]
    narrow = np.column_stack([np.full(900, 3.0), random.normal(size=900)])
    factor, dense = SparseCholesky(precision, counts, narrow), precision.toarray() + narrow @ narrow.T
    root = factor.colour(np.eye(900))
    assert sum(counts) >= 600
    np.testing.assert_allclose(root @ root.T, np.linalg.inv(dense), atol=1e-6)
    np.testing.assert_allclose(factor.whiten(np.eye(900)), root.T, atol=1e-9)
    np.testing.assert_allclose(2 * factor.log_pivots.sum(), np.linalg.slogdet(dense)[1], rtol=1e-6)


@pytest.mark.slow
def test_a_field_whose_sum_is_held_by_a_factor_is_nested_and_right():
    steps, y = lattice(40), np.random.default_rng(0).normal(1, 1, 1600)
    left, right = steps.indices.reshape(-1, 2).T

    def model(y):
        field = numpyro.sample("field", dist.ImproperUniform(dist.constraints.real, (), (1600,)))
        numpyro.factor("neighbours", -((field[left] - field[right]) ** 2).sum() / 2)
        numpyro.factor("centring", -(field.sum() ** 2) / 2)
        numpyro.sample("y", dist.Normal(field, 2.0), obs=y)

    posterior = GVI(model).fit(jax.random.key(0), y, progress_bar=False)
    covariance = np.linalg.inv((steps.T @ steps).toarray() + 1 + np.eye(1600) / 4)
    draws, sd = np.asarray(posterior.sample(jax.random.key(1), 2000)["field"]), np.sqrt(covariance.diagonal())
    assert not posterior.notes
    assert np.abs((draws.mean(0) - covariance @ y / 4) / sd).max() < 0.25
    np.testing.assert_allclose(draws.std(0), sd, rtol=0.2)
    np.testing.assert_allclose(draws.sum(1).std(), np.sqrt(covariance.sum()), rtol=0.15)


def test_a_group_in_a_curved_valley_cannot_cancel_its_prior():
    sound, bent = np.array([[4.0, 1.0], [1.0, 4.0]]), np.array([[1.0, 1.01], [1.01, 1.0]])
    # In the order of elimination: the first of each group, and then the second.
    order = [0, 2, 1, 3]
    found = convex(scipy.sparse.csr_array(scipy.linalg.block_diag(sound, bent)[np.ix_(order, order)]), [2, 2])
    found = found.toarray()[np.ix_(order, order)]
    np.testing.assert_array_equal(found[:2, :2], sound)
    np.testing.assert_allclose(np.linalg.eigvalsh(found[2:, 2:]), [0.01, 2.03])
