"""`finite_game`: both players' optima."""

from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
import scipy

from numpyro_gvi.adversary.finite import inputs, moving
from numpyro_gvi.adversary.finite.barrier import WeightedForms, central_path
from numpyro_gvi.divergences.conjugates import Best, Vector
from numpyro_gvi.divergences.divergence import Divergence, checked_divergence
from numpyro_gvi.divergences.kl import KL
from numpyro_gvi.divergences.schedule import frozen_at
from numpyro_gvi.divergences.smooth_forms import OfRatio
from numpyro_gvi.errors import GVIError

# The largest gap between the two values that is accepted, relative to the size of the objective's terms.
_TOLERANCE = 1e-6


class FiniteGame(NamedTuple):
    """The solution of a game on a finite set of atoms.

    Attributes
    ----------
    primal
        The objective at `q`.
    dual
        What `adversary` earns: the least expected perturbed loss of any member, less `price`. No mixture's
        objective is lower, so that ``primal - dual`` bounds the error.
    q, weights
        The best mixture, as a probability of each atom and as a weight of each member.
    divergence
        The divergence from `q` to the prior, with its weight.
    adversary, price
        The best perturbation at each atom, with a prior mean of 0, and what it costs.
    lower_bound
        The same adversary's earnings against any distribution at all. Without members it is `dual`.
    assumptions
        The assumptions of the duality theorem that fail. If one does, `dual` may be below `primal`.
    """

    primal: float
    dual: float
    q: np.ndarray
    weights: np.ndarray
    divergence: float
    adversary: np.ndarray
    price: float
    lower_bound: float
    assumptions: tuple[str, ...] = ()


class _Board(NamedTuple):
    loss: Vector
    prior: Vector
    #: None stands for the single atoms, whose mixtures are all distributions.
    members: np.ndarray | None

    def mixed(self, weights: Vector) -> Vector:
        return weights if self.members is None else weights @ self.members

    def scored(self, weights: Vector, divergence: float, adversary: Vector, price: float) -> FiniteGame:
        q, constant = self.mixed(weights), float(self.prior @ adversary)
        net = self.loss + adversary - price
        dual = np.min(net if self.members is None else self.members @ net)
        values = float(q @ self.loss + divergence), float(dual)
        return FiniteGame(
            *values, q, weights, divergence, adversary - constant, price - constant, float(net.min())
        )


def finite_game(
    losses: Any, prior: Any, divergence: Divergence | None = None, *, atoms: Any = None, members: Any = None
) -> FiniteGame:
    """Solve ``min_q E_q[loss] + divergence(q, prior)`` and its dual on a finite set, in float64.

    Parameters
    ----------
    losses, prior
        Each atom's loss and prior probability.
    divergence
        `KL` (the default), `Renyi` below 1, any f-divergence, `McAllester`, `Wasserstein` or `MMD`, with
        any weight. Those that have derivatives may be added up.
    atoms
        The atoms' locations, of shape ``(atoms,)`` or ``(atoms, dimensions)``, for Wasserstein and MMD.
    members
        Distributions, of shape ``(members, atoms)``, over whose mixtures q ranges. By default it ranges
        over all distributions. A single member gives the adversary's best response to it.

    References
    ----------
    Husain and Knoblauch, Adversarial interpretation of Bayesian inference.

    Examples
    --------
    >>> from numpyro_gvi import ChiSquared
    >>> game = finite_game([0.0, 1.0, 5.0], [0.25, 0.25, 0.5], ChiSquared())
    >>> game.q.round(4), round(game.primal, 6), round(game.dual, 6)
    (array([0.5625, 0.4375, 0.    ]), 1.46875, 1.46875)
    """
    divergence = KL() if divergence is None else checked_divergence(divergence)
    loss = inputs.checked_losses(losses)
    prior = inputs.checked_probabilities(prior, "prior", len(loss), 1)
    members = None if members is None else inputs.checked_probabilities(members, "members", len(loss), 2)
    # A constant in the loss would only cost digits.
    board = _Board(loss - loss.min(), prior, members)
    terms = [(float(weight), term) for weight, term, _ in frozen_at(divergence).summands()]
    game = _solved(board, terms, atoms)
    if not np.isfinite(game.primal):
        raise GVIError(
            f"{divergence!r} is infinite for every mixture of the members, as they leave out an atom of the "
            "prior. Add a member that covers it."
        )
    size = abs(game.primal) + sum(weight for weight, _ in terms)
    if not abs(game.primal - game.dual) <= _TOLERANCE * size and not game.assumptions:
        raise GVIError(
            f"The game under {divergence!r} was not solved: its primal and dual values differ by "
            f"{game.primal - game.dual:.3g}. A generator with a kink does that, and so do prior weights "
            "that differ by very many orders of magnitude. Smooth the one, or leave out the lightest atoms."
        )
    values = {name: getattr(game, name) + float(loss.min()) for name in ("primal", "dual", "lower_bound")}
    return game._replace(**values)


def _solved(board: _Board, terms: list[tuple[float, Divergence]], atoms: Any) -> FiniteGame:
    (weight, term), size = terms[0], len(board.loss)
    for _, part in terms:
        if not part.convex and part.of_kl is None:
            raise GVIError(
                f"The duality theorem needs a divergence that is convex in q, and {part!r} is not. Use an "
                "order below 1 or PowerDivergence for Renyi, and squared=True or order 1 for Wasserstein."
            )
        costs = part.moving_costs(partial(inputs.locations, atoms, size, part))
        if len(terms) > 1 and (costs is not None or part.of_kl is not None):
            raise GVIError(f"On a finite set {part!r} can be solved alone, but not in a sum.")
    if term.of_kl is not None:
        return _under_a_function_of_kl(board, weight, term)
    if costs is not None and np.ndim(costs) == 0 and board.members is None:
        return board.scored(*moving.at_a_flat_cost(board.loss, board.prior, weight * float(costs)))
    if costs is not None:
        inputs.check_size([term], size)
        return _under_transport(board, weight * costs * (1 - np.eye(size)))
    forms = [(own, inputs.smooth_form(part, board.prior, atoms)) for own, part in terms]
    if len(terms) > 1 if board.members is None else any(form.dense for _, form in forms):
        inputs.check_size([part for _, part in terms], size)
    return _under_smooth(board, forms)


def _under_transport(board: _Board, costs: np.ndarray) -> FiniteGame:
    loss, prior, members = board
    weights, cost, adversary = (
        moving.over_all(loss, prior, costs)
        if members is None
        else moving.over_mixtures(loss, prior, costs, members)
    )
    return board.scored(weights, cost, adversary, moving.price(adversary, prior, costs))


def _under_smooth(board: _Board, terms: WeightedForms) -> FiniteGame:
    def answered(weights: Vector, blur: float) -> FiniteGame:
        q = board.mixed(weights)
        return board.scored(
            weights,
            sum(weight * term.value(q) for weight, term in terms),
            np.sum([weight * term.gradient(q, blur) for weight, term in terms], 0),
            sum(weight * term.price(q, blur) for weight, term in terms),
        )

    weight, first = terms[0]
    if board.members is None and len(terms) == 1 and isinstance(first, OfRatio):
        best = Best(*first.conjugate(-board.loss / weight, np.log(board.prior)))
        q = best.masses + best.atom * (np.arange(len(board.loss)) == np.argmin(board.loss))
        return answered(q / q.sum(), 0.0)
    members, games = np.eye(len(board.loss)) if board.members is None else board.members, []
    for weights, blur in central_path(board.loss, terms, members):
        games.append(answered(weights, blur))
        if games[-1].primal - games[-1].dual < 1e-11 * weight:
            break
    # At a kink rounding spoils the last adversaries, so the closest pair of values wins.
    return min(games, key=lambda game: game.primal - game.dual)


def _under_a_function_of_kl(board: _Board, weight: float, term: Divergence) -> FiniteGame:
    """Its function of KL is the least of its tangents, so the best q is KL's at some weight."""
    kl = inputs.smooth_form(KL(), board.prior, None)

    def slope(value: float) -> float:
        with jax.enable_x64():
            return weight * float(jax.grad(term.of_kl)(value))

    def divergence(q: Vector) -> float:
        with jax.enable_x64():
            return weight * float(term.of_kl(kl.value(q)))

    def under_tangent(value: float) -> FiniteGame:
        return _under_smooth(board, [(slope(value), kl)])

    def objective(value: float) -> float:
        q = under_tangent(value).q
        return float(q @ board.loss) + divergence(q)

    grid = np.linspace(0, -np.log(board.prior.min()), 17)
    place = int(np.argmin([objective(value) for value in grid]))
    bounds = grid[max(place - 1, 0)], grid[min(place + 1, len(grid) - 1)]
    game = under_tangent(scipy.optimize.minimize_scalar(objective, bounds=bounds, options={"xatol": 1e-5}).x)
    # Values place a minimum only roughly. At the exact one, the tangent is that at q's own KL.
    for _ in range(5):
        game = under_tangent(kl.value(game.q))
    price = weight * term.conjugate(game.adversary / weight, np.log(board.prior))[0]
    return board.scored(game.weights, divergence(game.q), game.adversary, price)._replace(
        assumptions=(f"{term!r} is not convex in q, so the dual value may lie below the primal one",)
    )
