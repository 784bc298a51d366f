"""How ``version_3.gvi`` was made: ``python -m tests.storage.version_3``. A released one stays as it is."""

from pathlib import Path

import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd

from tests.models import fit

PATH = Path(__file__).with_suffix(".gvi")
X = pd.DataFrame({"age": np.linspace(-2, 2, 12), "dose": np.cos(np.arange(12.0))})
Y = (3 * X["age"] - X["dose"]).to_numpy()


def model(x, y=None):
    b = numpyro.sample("b", dist.Normal(0, 5).expand([2]).to_event(1))
    numpyro.deterministic("total", b.sum())
    numpyro.sample("y", dist.Normal(x @ b, 1), obs=y)


if __name__ == "__main__":
    fit(model, X, Y).save(PATH)
