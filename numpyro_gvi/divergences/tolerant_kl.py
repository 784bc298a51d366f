"""The KL divergence from a prior that may be wrong."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from numpyro_gvi.divergences.conjugates import Vector
from numpyro_gvi.divergences.divergence import Divergence, Estimate, Sum, Weighted
from numpyro_gvi.divergences.kl import KL
from numpyro_gvi.divergences.pair.view import Pair
from numpyro_gvi.divergences.per_site import PerSite
from numpyro_gvi.divergences.smooth_forms import Smooth
from numpyro_gvi.errors import GVIError
from numpyro_gvi.tracing.model import BoundModel
from numpyro_gvi.tracing.top_level import top_level
from numpyro_gvi.tracing.wide_prior import Doubting, Extent, doubting


class TolerantKL(KL):
    """`KL` from ``0.99 prior + 0.01 twin``, for each element of each top-level prior.

    The twin is a Cauchy law thirty times as wide, or uniform on an interval. So it acts as `KL` where a prior
    agrees with the data, and ignores a prior that they contradict. Priors that pool groups stay as they are.

    References
    ----------
    Berger and Berliner (1986), Robust Bayes and empirical Bayes analysis with ε-contaminated priors.

    Examples
    --------
    >>> import jax, numpy as np, numpyro, numpyro.distributions as dist
    >>> from numpyro_gvi import GVI
    >>> def model(y):
    ...     numpyro.sample("y", dist.Normal(numpyro.sample("mu", dist.Normal(0, 1)), 1), obs=y)
    >>> gvi, y = GVI(model, divergence=TolerantKL()), np.linspace(9, 11, 10)
    >>> round(float(gvi.fit(jax.random.key(0), y, progress_bar=False).summary().loc["mu", "mean"]), 1)
    10.0
    """

    def between(self, pair: Pair) -> Estimate:
        if not isinstance(pair.program.model.fn, Doubting):
            raise GVIError("TolerantKL() rewrites the model's priors, which stock SVI cannot. Use GVI.")
        return super().between(pair)

    def smooth_form(self, prior: Vector, locations: Callable[[], np.ndarray]) -> Smooth | None:
        raise GVIError("TolerantKL() needs a model. On a grid, mix a wide law into the prior and use KL().")


def is_tolerant(divergence: Divergence) -> bool:
    return any(isinstance(term, TolerantKL) for term in divergence.terms())


def _terms_at(divergence: Divergence, site: str, is_named: bool = False) -> Iterator[tuple[bool, bool]]:
    """For each term that covers the site: whether it is tolerant, and whether `PerSite` names the site."""
    if isinstance(divergence, PerSite):
        own = divergence.divergences.get(site, divergence.default)
        yield from _terms_at(own, site, is_named or site in divergence.divergences)
    elif isinstance(divergence, Weighted):
        yield from _terms_at(divergence.divergence, site, is_named)
    elif isinstance(divergence, Sum):
        for part in (divergence.first, divergence.second):
            yield from _terms_at(part, site, is_named)
    else:
        yield isinstance(divergence, TolerantKL), is_named


def model_under(divergence: Divergence, model: BoundModel) -> Callable[..., Any]:
    """The model under whose priors `TolerantKL` is plain KL."""
    extents, names = top_level(model), []
    for name in model.layout.latents:
        terms = list(_terms_at(divergence, name))
        has_twin = extents.get(name) not in (None, Extent.BOUNDED_EVENT)
        if not has_twin and (True, True) in terms:
            raise GVIError(
                f"TolerantKL() cannot let go of the prior of {name!r}: it is improper, pools groups, or has "
                "a support or a law with no wide twin. Use KL() or Renyi(0.5) there, or outlying_groups."
            )
        if has_twin and any(tolerant for tolerant, _ in terms):
            if not all(tolerant for tolerant, _ in terms):
                raise GVIError(
                    f"TolerantKL() changes the prior of {name!r}, so no other divergence can be added to it "
                    "there. Give each site one divergence, with PerSite."
                )
            names.append(name)
    return doubting(model.fn, tuple(names))
