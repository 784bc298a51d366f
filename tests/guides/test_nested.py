"""The nested guide's parts: links found by probing, the sparse factor, and the map with its density."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
import scipy
from jax.test_util import check_grads

from numpyro_gvi import GVI
from numpyro_gvi.energy import nesting as arrays
from numpyro_gvi.energy.nest import nest_about
from numpyro_gvi.energy.sparsity import colouring, elimination_order, find_links
from numpyro_gvi.guides.elimination import Factor, Precision, link_ends
from numpyro_gvi.guides.nested import bend_count, pull, push
from tests.models import KEY


def band(size, *offsets):
    return sum(scipy.sparse.eye_array(size, k=way * k) for k in (0, *offsets) for way in (1, -1)).tocsr() != 0


GRAPHS = {
    "groups": band(50),
    "three latents a group": band(90, 30, 60),
    "chain": band(150, 1),
    "second-order chain": band(130, 1, 2),
    "grid": band(144, 1, 12),
}


@pytest.mark.parametrize("graph", [*GRAPHS.values(), band(30_000, 1, 10_000)], ids=[*GRAPHS, "large"])
def test_links_are_found_with_few_products(graph):
    matrix, counted = graph * 1.0, []
    found = find_links(lambda vectors: counted.append(len(vectors)) or vectors @ matrix, graph.shape[0])
    assert (graph > found).nnz == 0 and found.nnz < 1.01 * graph.nnz and sum(counted) < 500
    colours = colouring(found)
    assert (found @ np.eye(colours.max() + 1)[colours]).max() == 1


def test_no_link_of_a_random_walk_is_lost_to_rounding():
    walk = scipy.sparse.diags_array([-1.0, 2.1, -1.0], offsets=[-1, 0, 1], shape=(5000, 5000)).tocsr()
    found = find_links(lambda vectors: np.round(vectors @ walk, 2), 5000)
    assert (band(5000, 1) > found).nnz == 0


def test_a_dense_matrix_has_no_links_to_find():
    assert find_links(lambda vectors: vectors.sum(1, keepdims=True) + vectors, 500) is None


def test_a_chain_takes_logarithmically_many_levels():
    assert len(elimination_order(band(2**14, 1)).levels) <= 10


@pytest.mark.parametrize("name", GRAPHS)
def test_the_factor_matches_dense_algebra(name):
    random, graph = np.random.default_rng(0), GRAPHS[name]
    order, levels = elimination_order(graph)
    size, locals_ = len(order) + 3, sum(len(level["neighbours"]) for level in levels)
    pattern = np.ones((size, size))
    pattern[:-3, :-3] = graph.toarray()[np.ix_(order, order)]
    dense = pattern * random.normal(size=pattern.shape)
    dense = dense + dense.T
    dense += (0.5 - np.linalg.eigvalsh(dense)[0]) * np.eye(size)
    slope, noise = random.normal(size=(2, size))
    rows, columns = map(np.asarray, link_ends(levels))
    parts = (
        dense.diagonal()[:locals_],
        dense[rows, columns] * (columns < locals_),
        *np.split(dense[:, locals_:], [locals_]),
    )

    @jax.jit
    def computed(precision):
        factor = Factor(levels, precision)
        return (
            factor.push(0 * noise),
            jax.jacfwd(factor.push)(noise),
            factor.log_volume,
            factor.whiten(factor.push(noise)),
        )

    with jax.enable_x64():
        mean, root, log_volume, again = map(np.asarray, computed(Precision(*parts, slope)))
    np.testing.assert_allclose(mean, -np.linalg.solve(dense, slope), atol=1e-9)
    np.testing.assert_allclose(root @ root.T, np.linalg.inv(dense), atol=1e-9)
    np.testing.assert_allclose([log_volume, *again], [-np.linalg.slogdet(dense)[1] / 2, *noise], atol=1e-9)


GROUP = np.arange(60, dtype=np.int32) % 20
DATA = np.random.default_rng(0).normal(3 + np.random.default_rng(1).normal(size=20)[GROUP])


def groups(y, centred):
    tau, sigma = (numpyro.sample(name, dist.HalfNormal(2)) for name in ("tau", "sigma"))
    mu = numpyro.sample("mu", dist.Normal(0, 5))
    a = numpyro.sample("a", (dist.Normal(mu, tau) if centred else dist.Normal(0, 1)).expand([20]))
    numpyro.sample("y", dist.Normal((a if centred else mu + tau * a)[GROUP], sigma), obs=y)


def nesting_of(centred):
    """About a crude Gaussian, with no fit."""
    gvi = GVI(groups, centred=centred)
    with pytest.warns(match="max_steps"):
        fitted = gvi.fit(KEY, DATA, max_steps=1, progress_bar=False)._fitted
    nesting = arrays.nesting_of(nest_about(fitted.energy, np.full(23, 0.2), np.full(23, 0.3)))
    return jax.tree.map(jnp.asarray, nesting | {"scale_root": 0.3 * np.eye(2)})


@pytest.mark.parametrize("centred", [True, False])
@jax.enable_x64(True)
def test_either_form_gets_the_exact_conditional_at_any_scales(centred):
    nesting = nesting_of(centred)

    @jax.jit
    def draw(noise):
        return push(nesting, jnp.zeros(bend_count(nesting)), noise)[0]

    for scales in ([0, 0], [-12, 2], [5, -3]):
        noise = jnp.zeros(23).at[:2].set(jnp.array(scales, float))
        point, root = np.asarray(draw(noise), float), np.asarray(jax.jacfwd(draw)(noise), float)[2:, 2:]
        (tau, sigma), design = np.exp(point[:2]), np.eye(21)[1 + GROUP]
        to_effects = np.block([[1, np.zeros(20)], [np.ones((20, 1)), tau * np.eye(20)]])
        prior = to_effects @ np.diag([25] + [1] * 20) @ to_effects.T
        covariance = np.linalg.inv(np.linalg.inv(prior) + design.T @ design / sigma**2)
        ours = np.eye(21) if centred else to_effects
        np.testing.assert_allclose(ours @ point[2:], covariance @ design.T @ DATA / sigma**2, atol=1e-6)
        np.testing.assert_allclose(ours @ root @ root.T @ ours.T, covariance, rtol=1e-5, atol=1e-8)


def test_the_map_has_its_inverse_its_determinant_and_its_gradient(precision):
    nesting, random = nesting_of(False), np.random.default_rng(0)
    nesting |= {"angles": np.array([1]), "turns": np.array([0.3])}
    bends, noise = 0.1 * random.normal(size=bend_count(nesting)), random.normal(size=23)
    point, log_volume = push(nesting, bends, noise)
    tolerance = {"float32": 2e-3, "float64": 1e-8}[precision]
    np.testing.assert_allclose(pull(nesting, bends, point), noise, atol=tolerance)
    jacobian = jax.jacfwd(lambda noise: push(nesting, bends, noise)[0])(noise)
    np.testing.assert_allclose(log_volume, np.linalg.slogdet(jacobian)[1], atol=tolerance)
    steps = {"float32": {"eps": 1e-3, "rtol": 0.02, "atol": 0.02}, "float64": {"eps": 1e-6}}[precision]
    check_grads(lambda bends: push(nesting, bends, noise), (bends,), 1, ["rev"], **steps)
