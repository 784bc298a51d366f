"""What the divergences that measure distances between points share."""

import jax
from jax import Array

from numpyro_gvi.divergences.divergence import Divergence
from numpyro_gvi.divergences.pair.view import Pair
from numpyro_gvi.errors import GVIError
from numpyro_gvi.foundation.gaussians import Gaussian
from numpyro_gvi.tracing.layout import is_real


class Metric(Divergence):
    """A divergence that changes under a bijection, so that its space must be chosen."""

    def __init__(self, space: str) -> None:
        if space not in ("unconstrained", "constrained"):
            raise GVIError(f'space must be "unconstrained" or "constrained", not {space!r}.')
        self.space = space

    @property
    def needs_density(self) -> bool:
        return self.space == "constrained"

    def moves_points(self, pair: Pair) -> bool:
        """Whether the chosen space differs from the unconstrained one."""
        supports = (pair.run.model.sites[name]["fn"].support for name in pair.names)
        return self.space == "constrained" and not all(map(is_real, supports))

    def in_space(self, pair: Pair, points: Array) -> Array:
        return jax.vmap(pair.constrain)(points) if self.moves_points(pair) else points

    def gaussians(self, pair: Pair) -> tuple[Gaussian, Gaussian] | None:
        return None if self.moves_points(pair) else pair.gaussians()

    def route(self, how: str) -> str:
        return f"{how}, in {self.space} space"
