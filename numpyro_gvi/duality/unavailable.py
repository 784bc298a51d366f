"""How a part of the dual says that it cannot be computed."""

from numpyro_gvi.errors import GVIError


class Unavailable(GVIError):
    """Its message is the reason, as a clause."""
