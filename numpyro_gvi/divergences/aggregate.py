"""A divergence from the average of local posteriors."""

from dataclasses import dataclass, fields
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array

from numpyro_gvi.divergences.divergence import Divergence, Estimate, checked_divergence
from numpyro_gvi.divergences.pair.requirements import is_subsampled
from numpyro_gvi.divergences.pair.view import Pair
from numpyro_gvi.errors import GVIError
from numpyro_gvi.foundation.keys import stream

_MOST_ROWS = 256


class Aggregate(Divergence):
    """A divergence from the average, over rows, of a local latent's posteriors to one row's prior.

    It is the penalty of a Wasserstein autoencoder. It is not multiplied by the number of rows, though the
    loss is, so it needs a large weight. With other latents in the model, put it in `PerSite`.

    Parameters
    ----------
    divergence
        `MMD`, `Wasserstein`, `IPM`, a `Divergence` of your own that needs only draws, or a sum of them.
        The average has no density.

    References
    ----------
    Tolstikhin, Bousquet, Gelly and Schölkopf (2018), Wasserstein auto-encoders.

    Examples
    --------
    >>> from numpyro_gvi import IPM
    >>> 1000 * Aggregate(IPM())
    1000 * Aggregate(divergence=IPM(critic=None, space='unconstrained'))
    """

    couples_rows = needs_density = handles_scales = True

    def __init__(self, divergence: Divergence) -> None:
        self.divergence = checked_divergence(divergence)
        for term in divergence.terms():
            if term.needs_density:
                raise GVIError(
                    f"Aggregate cannot use {term!r}: an average of posteriors has draws in unconstrained "
                    "space, but no density. Use MMD, Wasserstein or IPM."
                )

    def between(self, pair: Pair) -> Estimate:
        axes = [set(pair.layout.axes[name]) - {None} for name in pair.names]
        shared = [plate for plate in pair.layout.axes[pair.names[0]] if all(plate in own for own in axes)]
        if not shared:
            raise pair.refusal(
                "these sites share no plate to average over. Put the local latent in a plate, and name it "
                'as in PerSite({"z": Aggregate(...)}).'
            )
        subsampled = [plate.name for plate in pair.layout.plates if plate.name in shared]
        if is_subsampled(pair) and not subsampled:
            raise pair.refusal("a site is subsampled along a plate that the others lack. Use PerSite.")
        return self.divergence.named_estimate(_Rows(**_fields_of(pair), plate=(subsampled or shared)[0]))


def _fields_of(pair: Pair) -> dict[str, Any]:
    return {field.name: getattr(pair, field.name) for field in fields(Pair)}


@dataclass(frozen=True)
class _Rows(Pair):
    """The pair whose points are single rows of its latents."""

    plate: Any = None
    averages_rows = True

    @property
    def _whole(self) -> Pair:
        return Pair(**_fields_of(self))

    def components(self) -> list[Self]:
        return [self]

    def q_gaussian(self) -> None:
        return None

    def prior_gaussian(self) -> None:
        return None

    def log_q(self, point: Array | None = None) -> Array:
        raise self.refusal("an average of posteriors has no density. Use sample_q and sample_prior.")

    log_prior = log_q

    def sample_q(self, count: int) -> Array:
        return self._pick(self._whole.sample_q, count, 6)

    def sample_prior(self, count: int) -> Array:
        return self._pick(self._whole.sample_prior, count, 7)

    def _split(self, point: Array) -> Array:
        parts = []
        for name, value in self.layout.unpack(point, self.names).items():
            rows = jnp.moveaxis(value, self.layout.axes[name].index(self.plate), 0)
            parts.append(rows.reshape(len(rows), -1))
        return jnp.concatenate(parts, 1)

    def _pick(self, sample: Any, count: int, index: int) -> Array:
        key, name = stream(self.key, index), self.names[0]
        rows = self.layout.latents[name].shape[self.layout.axes[name].index(self.plate)]
        if rows <= _MOST_ROWS and not is_subsampled(self._whole):
            # A random row of each of several draws is an exact, independent draw from the average.
            return jax.vmap(self._split)(sample(count))[
                jnp.arange(count), jax.random.randint(key, (count,), 0, rows)
            ]
        # Distinct rows of one draw differ from that by one part in the number of all rows.
        drawn = self._split(sample(1)[0])
        return drawn if rows <= _MOST_ROWS else jax.random.choice(key, drawn, (_MOST_ROWS,), replace=False)
