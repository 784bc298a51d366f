"""The look for `far_minima` before a fit, unless that will look itself."""

import math

import numpy as np

from numpyro_gvi.energy.energy import Energy
from numpyro_gvi.fitting.dispersal import component_count
from numpyro_gvi.fitting.far_minima import far_fits, past_flat_ground, softened, start_at
from numpyro_gvi.fitting.gaussian_fit import as_it_is, from_its_mode, settled
from numpyro_gvi.fitting.initial_state import has_fixed_energy
from numpyro_gvi.fitting.landscape import robust_sites
from numpyro_gvi.fitting.search import Start
from numpyro_gvi.problem.binding import Problem

# A subsampled plate gets the rows that cost as much as so many of a regression's.
_MOST_ROWS = 250_000


def _energy_of(problem: Problem) -> tuple[Energy, float]:
    """That of the rows at hand, and how many times as many there are.

    They stand only for themselves. Scaled up, their noise alone would make far minima.
    """
    model, stream = problem.stepper.program.model, problem.stream
    model = model.with_batches_of(max(1, _MOST_ROWS * model.layout.rows // model.cost))
    times = math.prod(plate.size / plate.batch_size for plate in model.layout.plates)
    times = stream.size / stream.rows if stream else times
    return Energy.of(model, problem.objective, problem.data, {}, share=times), times


def can_look(start: Start | None) -> bool:
    """A large model's start has no correlations. Its look waits for a nest."""
    return start is not None and start.root.ndim == 2


def looks_first(problem: Problem) -> bool:
    """A robust loss is flat far away. A solver's gradient may be useless where the search ended."""
    is_robust = problem.objective.redescends(problem.stepper.layout)
    return (is_robust or problem.stepper.program.model.has_solver) and can_look(problem.request.start)


def far_start(problem: Problem) -> Start | None:
    """None unless another minimum was found."""
    request, program, start = problem.request, problem.stepper.program, problem.request.start
    is_fresh = request.init_state is None and not request.init_params and request.until_settled
    if not (is_fresh and can_look(start) and has_fixed_energy(problem)) or component_count(program):
        return None
    loc, root = (np.asarray(part, float) for part in start[:2])
    if not np.isfinite(root).all():
        return None
    energy, times = _energy_of(problem)
    if sites := robust_sites(program.model, problem.objective):
        energy = softened(energy, loc, sites)
    first = (settled if program.layout.is_hierarchical else as_it_is)(energy, loc, root)
    # The start is no minimum of another energy, which matters only if it has a rival.
    if first and not first.nest and (sites or times > 1):
        first = from_its_mode(energy, loc, root) if any(far_fits(first)) else None
    if first is None:
        return None
    best, rival = past_flat_ground(first)
    if rival is None:
        return None
    start = start if best is first else start_at(best._replace(root=best.root / times**0.5))
    return start._replace(rival=rival if times == 1 else None)
