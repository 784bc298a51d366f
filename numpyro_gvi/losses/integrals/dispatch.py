"""Choosing the route for a distribution."""

import numpyro.distributions as dist

from numpyro_gvi.losses.integrals.general import scalar_route
from numpyro_gvi.losses.integrals.route import NoRouteError, Route, registered_rule
from numpyro_gvi.losses.integrals.sampling import sampled_route


def route_of(distribution: dist.Distribution) -> Route:
    """The registered route, else the general one for the support. Raises `NoRouteError`."""
    pick = registered_rule(type(distribution))
    return general_route(distribution) if pick is None else pick(distribution)


def general_route(distribution: dist.Distribution) -> Route:
    """The route that uses nothing but ``support``, ``log_prob`` and perhaps ``sample``."""
    if type(distribution).log_prob is dist.Distribution.log_prob:
        raise NoRouteError("It has no log_prob. Define one, or use a loss that needs no density.")
    if distribution.support is None:
        raise NoRouteError("It declares no support to integrate over. Set its `support` attribute.")
    return scalar_route(distribution) or sampled_route(distribution)
