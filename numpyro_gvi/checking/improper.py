"""Latents with a flat prior that the data do not pin down either."""

from collections.abc import Iterator

import numpy as np

from numpyro_gvi.checking.health import guide_moments
from numpyro_gvi.findings import Finding, Improper
from numpyro_gvi.result.finished import Result
from numpyro_gvi.tracing.data_checks import listed

# In sds of the fit. A proper posterior falls by far more than `_LEVEL` nats on the way.
_FAR, _LEVEL = 30.0, 3.0
_MOST_TRIED, _ROUNDINGS = 64, 10


def improper_posterior(result: Result) -> Iterator[Finding]:
    """Move each such coordinate far off, with the others following as the start's curvature has it."""
    fitted, start = result.own, result.problem.request.start
    layout = fitted.layout
    flat = layout.indices(name for name, latent in layout.latents.items() if not latent.proper)
    if start is None or not flat.size or fitted.objective.redescends(layout):
        return
    flat = flat[np.linspace(0, len(flat) - 1, min(len(flat), _MOST_TRIED)).astype(int)]
    loc, root = np.asarray(start.loc, float), np.asarray(start.root, float)
    if root.ndim == 1:
        # First-order steps find no width, and leave the start far too narrow. An improper guide overflows.
        widest = np.fmin(np.max(guide_moments(fitted)[1]), np.sqrt(np.finfo(start.loc.dtype).max))
        moves = (np.arange(len(loc)) == flat[:, None]) * np.maximum(root, widest)
    else:
        moves = root[flat] @ root.T / np.linalg.norm(root[flat], axis=1)[:, None]
    points = np.vstack([loc, loc + _FAR * moves, loc - _FAR * moves]).astype(start.loc.dtype)
    energies = fitted.energy.values(points)
    level = (energies[1:] < energies[0] + _LEVEL).reshape(2, -1).any(0)
    if root.ndim == 2 and root.any(1).all():
        eps, sd = np.finfo(start.loc.dtype).eps, np.linalg.norm(root, axis=1)
        alone = 1 / np.linalg.norm(np.linalg.inv(root + np.diag(eps * sd * (root.diagonal() == 0))), axis=0)
        # Along a flat valley the search runs off until rounding hides that it is level.
        level |= (alone / sd)[flat] < _ROUNDINGS * eps
    if level.any():
        yield Improper(
            "The posterior seems to be improper: the prior of "
            f"{listed([fitted.labels[i] for i in flat[level]])} is flat, and the data fit as well when that "
            "moves far away. Give it a proper prior, or drop a redundant term."
        )
