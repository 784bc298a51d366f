"""Choosing the route for a distribution."""

import numpyro.distributions as dist

from numpyro_gvi.losses.integrals.route import NoRouteError, Route, registered_rule


def route_of(distribution: dist.Distribution) -> Route:
    """The registered route, else the general one for the support. Raises `NoRouteError`."""
    pick = registered_rule(type(distribution))
    if pick is None:
        raise NoRouteError("No route is registered for it. Add one with register_power_integral.")
    return pick(distribution)
