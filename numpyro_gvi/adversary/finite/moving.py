"""The game under a cost of moving mass between atoms: Wasserstein distances and total variation."""

import numpy as np
import scipy

from numpyro_gvi.divergences.conjugates import Vector
from numpyro_gvi.errors import GVIError

_TOLERANCES = {"primal_feasibility_tolerance": 1e-10, "dual_feasibility_tolerance": 1e-10}


def price(adversary: Vector, prior: Vector, costs: np.ndarray) -> float:
    """The prior mean of the most that a move gains, less its cost."""
    return float(prior @ np.max(adversary - costs, 1))


def over_all(loss: Vector, prior: Vector, costs: np.ndarray) -> tuple[Vector, float, Vector]:
    """The optimum, its cost and the adversary. Each atom's mass goes where loss and cost add up least."""
    rows, targets = np.arange(len(prior)), np.argmin(loss + costs, 1)
    q, cost = np.bincount(targets, prior, len(prior)), float(prior @ costs[rows, targets])
    reached = loss[targets] + costs[rows, targets]
    return q, cost, np.min(costs - reached[:, None], 0)


def at_a_flat_cost(loss: Vector, prior: Vector, cost: float) -> tuple[Vector, float, Vector, float]:
    """`over_all` and the price, where every move costs the same, as under total variation."""
    moves = loss > loss.min() + cost
    q, adversary = np.where(moves, 0.0, prior), -np.minimum(loss, loss.min() + cost)
    q[np.argmin(loss)] += prior @ moves
    return q, cost * float(prior @ moves), adversary, float(prior @ adversary)


def over_mixtures(
    loss: Vector, prior: Vector, costs: np.ndarray, members: np.ndarray
) -> tuple[Vector, float, Vector]:
    """The members' weights, the cost and the adversary, from a linear program in the weights and the plan."""
    size, count = len(prior), len(members)
    identity, ones = scipy.sparse.eye_array(size), np.ones((1, size))
    margins = scipy.sparse.block_array(
        [
            [scipy.sparse.kron(identity, ones), None],
            [scipy.sparse.kron(ones, identity), scipy.sparse.csr_array(-members.T)],
        ]
    )
    objective, wanted = np.append(costs, members @ loss), np.append(prior, np.zeros(size))
    found = scipy.optimize.linprog(objective, A_eq=margins, b_eq=wanted, options=_TOLERANCES)
    if not found.success:
        raise GVIError(f"The linear program failed: {found.message} Rescale the losses or the atoms.")
    weights = np.maximum(found.x[-count:], 0)
    return weights / weights.sum(), float(costs.ravel() @ found.x[:-count]), found.eqlin.marginals[size:]
