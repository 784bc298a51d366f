"""A divergence for each site."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from numpyro_gvi.divergences.divergence import Composite, Divergence, checked_divergence
from numpyro_gvi.divergences.kl import KL
from numpyro_gvi.divergences.pair.view import Pair
from numpyro_gvi.errors import GVIError


class PerSite(Composite):
    """A sum over the latent sites, each with a divergence of its own.

    A site's term compares its law under the guide with its prior, both given the sites before it, and is
    averaged over those. With `KL` everywhere that is the chain rule, so the sum is the joint KL. The
    nested guide of a hierarchy puts the top-level sites that are not under KL first.

    Parameters
    ----------
    divergences
        A divergence by site name.
    default
        For each other site. The default is `KL`.

    Examples
    --------
    >>> from numpyro_gvi import Renyi
    >>> PerSite({"slope": Renyi(0.5)})
    PerSite({'slope': Renyi(alpha=0.5)}, default=KL())
    """

    def __init__(self, divergences: dict[str, Divergence], default: Divergence | None = None) -> None:
        if not isinstance(divergences, dict):
            raise GVIError(f"PerSite takes a dict from site names to divergences, not {divergences!r}.")
        self.divergences = {name: checked_divergence(value) for name, value in divergences.items()}
        self.default = KL() if default is None else checked_divergence(default)

    def split(self, pair: Pair) -> list[tuple[Divergence, Pair]]:
        """Each term's divergence, with the pair that it compares."""
        unknown = [name for name in self.divergences if name not in pair.names]
        if unknown:
            raise GVIError(
                f"PerSite names {unknown}, but the continuous latent sites are {list(pair.names)}. A "
                "reparameterised site goes by its new name."
            )
        terms = []
        # KL needs no law for each site, so it can take a flow's sites together.
        whole: set[str] = set()
        if all(isinstance(term, KL) for term in self.default.terms()):
            pieces = (piece for piece in pair.pieces if not set(piece.latents) & set(self.divergences))
            whole = {name for piece in pieces for name in piece.latents if name in pair.names}
        rest = replace(pair.only(whole), prior_factors=pair.prior_factors, guide_factors=pair.guide_factors)
        for index, name in enumerate(pair.names):
            if name in whole:
                continue
            single = pair.only([name], pair.names[:index])
            if not pair.can_condition(name):
                raise GVIError(
                    f"PerSite is refused at {name!r}: the guide draws a parent of this site from it, so the "
                    "site has no law given its parents. Draw the sites in the model's order."
                )
            terms.append((self.divergences.get(name, self.default), single))
        return [*terms, (self.default, rest)]

    def summands(self, pair: Any = None) -> Iterator[tuple[Any, Divergence, Any]]:
        if pair is not None:
            for divergence, part in self.split(pair):
                yield from divergence.summands(part)
            return
        # By the chain rule, KL at each site is the joint KL.
        joints = [divergence.joint() for divergence in (*self.divergences.values(), self.default)]
        weights = {joint[0] if joint and joint[1].is_kl else None for joint in joints}
        yield (weights.pop(), KL(), None) if len(weights) == 1 and None not in weights else (1.0, self, None)

    def terms(self) -> Iterator[Divergence]:
        for divergence in (*self.divergences.values(), self.default):
            yield from divergence.terms()

    def strength(self, step: Any) -> Any:
        return self.default.strength(step)

    def __repr__(self) -> str:
        return f"PerSite({self.divergences!r}, default={self.default!r})"
