"""A hierarchy's measured curvature, where float32 rounds its long sums."""

import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
import scipy

from numpyro_gvi import GVI
from numpyro_gvi.energy.nest import nest_about
from tests.models import KEY

ROWS, SIZES, SPREAD, NOISE = 200_000, (400, 30), 3.0, 1.3


def crossed(codes, y):
    mean = numpyro.sample("mu", dist.Normal(0, 10))
    for place, size in enumerate(SIZES):
        mean += numpyro.sample(f"u{place}", dist.Normal(0, SPREAD).expand([size]))[codes[place]]
    numpyro.sample("y", dist.Normal(mean, NOISE), obs=y)


@pytest.mark.filterwarnings("ignore::numpyro_gvi.GVIWarning")
def test_an_intercept_beside_crossed_effects_has_its_exact_mean_and_sd():
    random = np.random.default_rng(0)
    codes = [random.integers(size, size=ROWS) for size in SIZES]
    columns = [
        scipy.sparse.csr_array((np.ones(ROWS), (np.arange(ROWS), own))) for own in (0 * codes[0], *codes)
    ]
    design = scipy.sparse.hstack(columns)
    y = design @ random.normal(0, SPREAD, design.shape[1]) + NOISE * random.normal(size=ROWS)
    prior = np.r_[10.0, np.full(sum(SIZES), SPREAD)]
    covariance = np.linalg.inv((design.T @ design).toarray() / NOISE**2 + np.diag(prior**-2))
    mean, sd = (covariance @ (design.T @ y) / NOISE**2)[0], covariance[0, 0] ** 0.5

    energy = GVI(crossed).fit(KEY, codes, y, max_steps=1, progress_bar=False)._fitted.energy
    surrogate = nest_about(energy, np.zeros(len(prior)), np.full(len(prior), 0.01)).surrogate
    (place,) = energy.layout.indices(["mu"])
    assert surrogate.given.mean[place] == pytest.approx(mean, abs=0.05 * sd)
    assert np.linalg.norm(surrogate.offsets(np.eye(len(prior)))[:, place]) == pytest.approx(sd, rel=0.03)
