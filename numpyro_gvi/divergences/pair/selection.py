"""Some latents, and how the guide and the prior tie them together. None of it needs a value."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from numpyro_gvi.errors import Refusal
from numpyro_gvi.tracing.gaussian_mixture import selector_of
from numpyro_gvi.tracing.layout import Layout
from numpyro_gvi.tracing.pieces import Piece
from numpyro_gvi.tracing.program import Program


@dataclass(frozen=True)
class Selection:
    """The latents in `names`, conditional on those in `given`."""

    program: Program
    names: tuple[str, ...]
    given: tuple[str, ...]
    #: The model's factors that the user assigned to the prior, and the guide's own factors.
    prior_factors: tuple[str, ...]
    guide_factors: tuple[str, ...]

    @property
    def layout(self) -> Layout:
        return self.program.layout

    @property
    def size(self) -> int:
        """The number of coordinates in a point."""
        return sum(self.layout.latents[name].size for name in self.names)

    def refusal(self, cause: str) -> Refusal:
        """The error to raise where a divergence is undefined. It names the sites."""
        return Refusal(f"at {', '.join(map(repr, self.names))}: {cause}")

    def only(self, names: Iterable[str], given: Iterable[str] = ()) -> Self:
        """Fewer latents, conditional on ``given`` as well."""
        wanted, known = set(names), {*self.given, *given}
        return replace(
            self,
            names=tuple(name for name in self.names if name in wanted),
            given=tuple(name for name in self.layout.latents if name in known),
            prior_factors=(),
            guide_factors=(),
        )

    @property
    def pieces(self) -> list[Piece]:
        return [piece for piece in self.program.pieces.pieces if set(piece.latents) & set(self.names)]

    def parts(self) -> list[Self]:
        """The pair cut along the guide's pieces."""
        return [self.only(piece.latents) for piece in self.pieces]

    def prior_parents(self, name: str) -> frozenset[str]:
        return self.layout.latents[name].parents & set(self.names)

    @property
    def is_conditional(self) -> bool:
        """Whether the guide or the prior here depends on the particle's other latents."""
        inputs = [self.layout.latents[name].parents for name in self.names]
        inputs += [piece.parents | set(() if piece.diagonal else piece.latents) for piece in self.pieces]
        return not set().union(*inputs) <= set(self.names)

    @property
    def has_outside_parents(self) -> bool:
        """Whether the laws that are compared, and not only the guide's noise, depend on other latents."""
        parents = set().union(*(self.layout.latents[name].parents for name in self.names))
        for piece in self.pieces:
            parents |= piece.parents | (set() if piece.diagonal else set(piece.latents) & set(self.given))
        return bool(parents - set(self.names))

    def guide_ancestors(self, name: str) -> set[str]:
        found: set[str] = set()
        waiting = [name]
        while waiting:
            parents = self.program.pieces.piece_of(waiting.pop()).parents - found
            found |= parents
            waiting += parents
        return found

    def can_condition(self, name: str) -> bool:
        """Whether the guide's law of a site stays as it is written once its prior's parents are known."""
        parents = self.layout.latents[name].parents - {name}
        return not any(name in self.guide_ancestors(parent) for parent in parents)

    def components(self) -> list[Self]:
        """The pair cut into groups that are independent under both the guide and the prior."""
        groups: list[set[str]] = []
        for name in self.names:
            piece = self.program.pieces.piece_of(name)
            tied = {
                name,
                *self.prior_parents(name),
                *piece.parents,
                *(() if piece.diagonal else piece.latents),
            }
            tied &= set(self.names)
            joined = tied.union(*(group for group in groups if group & tied))
            groups = [*(group for group in groups if not group & tied), joined]
        return [self.only(group) for group in groups]

    def require_whole_pieces(self) -> None:
        for piece in self.pieces:
            if not piece.diagonal and not set(piece.latents) <= set(self.names):
                raise self.refusal(
                    f"the guide draws {list(piece.latents)} together and has no law for a part of them. "
                    "Use one divergence for all, or an AutoGuideList with a guide for each site."
                )

    def noise_indices(self) -> np.ndarray:
        """The entries of a particle's Normal noise that drive these latents."""
        self.require_whole_pieces()
        found, slices = [np.zeros(0, int)], self.program.pieces.noise
        for piece in self.pieces:
            sources = (*piece.sources, *map(selector_of, piece.sources))
            for part in (slices[source] for source in sources if source in slices):
                own = [name for name in piece.latents if name in self.names]
                whole = np.arange(part.stop - part.start)
                found.append(
                    part.start + (self.layout.indices(own, piece.latents) if piece.diagonal else whole)
                )
        return np.concatenate(found)
