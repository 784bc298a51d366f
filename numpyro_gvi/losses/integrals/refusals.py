"""NumPyro's distributions that have no power integral, and why."""

from typing import Any, NoReturn

import numpyro.distributions as dist

from numpyro_gvi.losses.integrals.route import NoRouteError, rule


@rule(dist.Delta, dist.Unit)
def _no_density(_: Any) -> NoReturn:
    raise NoRouteError("It is a term of the log joint, not a density of data. Give the site LogLoss.")


@rule(dist.ImproperUniform)
def _improper(_: Any) -> NoReturn:
    raise NoRouteError("It is not normalised. Use a proper likelihood, such as Uniform.")


@rule(dist.LeftCensoredDistribution, dist.RightCensoredDistribution, dist.IntervalCensoredDistribution)
def _censored_by_flag(_: Any) -> NoReturn:
    raise NoRouteError(
        "It records which rows were censored, but the integral needs the limit at which each row would "
        "have been. Use numpyro_gvi.Censored(base_dist, low, high), or give the site LogLoss."
    )
