import numpy as np
import pytest
import scipy.sparse

from numpyro_gvi.energy.cholesky import SparseCholesky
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
