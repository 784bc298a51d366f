"""A fit's rows and prior at chosen points, for reasoning on the host."""

from typing import Any, NamedTuple

import numpy as np
import scipy

from numpyro_gvi.checking.check import guide_draws
from numpyro_gvi.checking.health import guide_moments
from numpyro_gvi.foundation.gaussians import cholesky_of_root
from numpyro_gvi.guides.default import FULL_RANK_LIMIT, DefaultGuide
from numpyro_gvi.problem.binding import MOST_ROWS_UNASKED, Problem
from numpyro_gvi.result.fitted import Fitted


class Probed(NamedTuple):
    """By site, with a first axis over the points."""

    losses: dict[str, Any]
    log_weights: dict[str, Any]


def can_probe(problem: Problem) -> bool:
    layout = problem.stepper.program.model.whole.layout
    has_all_rows = problem.stream is None and not layout.plates and not layout.joins_rows
    is_plain = not problem.request.stock_loss and not problem.objective.couples_rows
    is_affordable = layout.rows <= MOST_ROWS_UNASKED or not problem.stepper.layout.plates
    return has_all_rows and is_plain and layout.size > 0 and is_affordable


def rows_at(fitted: Fitted, points: np.ndarray) -> Probed:
    rows = fitted.energy.at(points, lambda found: {name: own[:2] for name, own in found.rows.items()})
    return Probed(*({name: own[part] for name, own in rows.items()} for part in (0, 1)))


class Spread(NamedTuple):
    """A Gaussian about a fit, in the layout's order."""

    loc: np.ndarray
    #: A Cholesky factor, or a scale for each coordinate.
    root: np.ndarray

    @classmethod
    def of(cls, loc: Any, root: Any) -> "Spread | None":
        own = cls(np.asarray(loc, float), np.asarray(root, float))
        scales = own.root if own.root.ndim == 1 else own.root.diagonal()
        return own if np.isfinite(own.loc).all() and np.isfinite(own.root).all() and scales.all() else None

    @classmethod
    def of_guide(cls, fitted: Fitted) -> "Spread | None":
        """None for a guide that has no spread, or several centres."""
        params, pieces = fitted.setting.params, fitted.program.pieces
        if type(fitted.program.guide) is DefaultGuide:
            return cls.of(params["auto_loc"], params.get("auto_scale_tril", params.get("auto_scale")))
        order = fitted.layout.indices(name for piece in pieces.pieces for name in piece.latents)
        if pieces.points or len(order) != fitted.layout.size or any(own.components for own in pieces.pieces):
            return None
        # A diagonal would overstate the doubt about each row, where the guide has correlations.
        if len(order) <= FULL_RANK_LIMIT and len(points := guide_draws(fitted)[0]) > 8 * len(order):
            centre = points.mean(0, float)
            return cls.of(centre, cholesky_of_root((points - centre).T / np.sqrt(len(points)), np))
        return cls.of(*(np.asarray(part)[np.argsort(order)] for part in guide_moments(fitted)))

    @property
    def sd(self) -> np.ndarray:
        return self.root if self.root.ndim == 1 else np.linalg.norm(self.root, axis=1)

    @property
    def sd_alone(self) -> np.ndarray:
        """Each coordinate's, with the others held still."""
        if self.root.ndim == 1:
            return self.root
        inverse = scipy.linalg.solve_triangular(self.root, np.eye(len(self.loc)), lower=True)
        return 1 / np.linalg.norm(inverse, axis=0)

    def moves(self, coordinates: np.ndarray) -> np.ndarray:
        """For each, a move of one sd, with the other coordinates following."""
        if self.root.ndim == 1:
            return (np.arange(len(self.loc)) == coordinates[:, None]) * self.root
        return self.root[coordinates] @ self.root.T / self.sd[coordinates, None]
