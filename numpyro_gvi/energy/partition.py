"""Sorting a model's coordinates into scales, locals and a core."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from numpyro_gvi.energy.energy import Energy
from numpyro_gvi.energy.sparsity import colouring, elimination_order, find_links, graph_of
from numpyro_gvi.tracing.layout import SMALL_SITE, Layout

_Linear = Callable[[np.ndarray], np.ndarray]

# Each scale costs a factorisation at each step of their search.
_MOST_SCALES = 12
# A real coordinate is a scale if an sd of it changes the others' curvature by about this many nats.
_SENSITIVE = 0.1
#: A dense precision of more coordinates takes over a twentieth of a second to factorise.
LARGEST_CORE = 1500
_PROBES = 4
# Products span fewer directions than they are many if the weakest is below this share of the strongest.
_NO_DIRECTION = 1e-3


class Pattern(NamedTuple):
    """Coordinates of the flat vector, by their part in the Hessian."""

    scales: np.ndarray
    #: The others, in the order of their elimination.
    rest: np.ndarray
    #: As `guides.elimination` takes them. What they leave of the rest is the core.
    levels: list[dict[str, np.ndarray]]
    #: The links among the first of the rest, and colours that tell those apart. All others are dense.
    graph: Any
    colours: np.ndarray
    #: The term that links all but bends only a few directions, as a soft constraint on a sum does.
    narrow: np.ndarray

    @property
    def counts(self) -> list[int]:
        return [len(level["neighbours"]) for level in self.levels]


def own_sds(energy: Energy, point: np.ndarray, guess: np.ndarray) -> np.ndarray:
    """About each coordinate's sd given all the others. Where there is no curvature, the ``guess`` stays."""
    layout, random, places = energy.layout, np.random.default_rng(0), np.arange(energy.layout.size)
    curvature = np.zeros(layout.size)
    sites = [layout.indices([name]) for name in layout.latents]
    alone = np.concatenate([places[:0], *(own for own in sites if len(own) <= SMALL_SITE)])
    if len(alone):
        curvature[alone] = energy.expansion(point, (places == alone[:, None]) * guess).products[
            np.arange(len(alone)), alone
        ]
    for own in (own for own in sites if len(own) > SMALL_SITE):
        vectors = random.choice([-1.0, 1.0], (_PROBES, layout.size)) * np.isin(places, own) * guess
        curvature[own] = np.sqrt(
            np.mean(energy.expansion(point, vectors).products[:, own].astype(float) ** 2, 0)
        )
    return np.where(np.abs(curvature) > 0, np.sqrt(guess / (np.abs(curvature) + 1e-300)), guess)


def _small_reals(layout: Layout) -> list[str]:
    return [
        k
        for k, own in layout.latents.items()
        if own.is_linear and k not in {*layout.effects, *layout.bounded}
    ]


def known_scales(layout: Layout) -> np.ndarray:
    """The small sites with bounds, and the real ones that set a prior's spread."""
    spreads = set().union(*(own.spread_parents for own in layout.latents.values()))
    real = layout.indices(k for k in _small_reals(layout) if k in spreads)
    return np.sort(np.concatenate([layout.indices(layout.bounded), real])[:_MOST_SCALES])


def hidden_scales(energy: Energy, loc: np.ndarray, colour: _Linear, whiten: _Linear) -> np.ndarray:
    """The other real coordinates that act as scales, as the log of the noise's does.

    ``colour`` takes rows of noise to offsets under a Gaussian that holds the `known_scales`, and ``whiten``
    is its transpose. The others follow each move, so a location that they can undo changes nothing.
    """
    known, sensitivities = known_scales(energy.layout), []
    real = np.setdiff1d(energy.layout.indices(_small_reals(energy.layout)), known)
    for index in real:
        way = whiten(1.0 * (np.arange(len(loc)) == index)[None])
        way /= np.linalg.norm(way)
        signs = np.random.default_rng(0).choice([-1.0, 1.0], (_PROBES, way.size))
        move, probes = colour(way)[0], colour(signs - signs @ way.T * way)
        ahead, behind = (energy.expansion(loc + side * move, probes).products for side in (1, -1))
        change = whiten((ahead - behind) / 2)
        sensitivities.append(np.sum((change - change @ way.T * way) ** 2) / _PROBES)
    ranked = np.argsort(np.nan_to_num(sensitivities))[::-1][: np.sum(np.array(sensitivities) > _SENSITIVE)]
    return real[ranked][: _MOST_SCALES - len(known)]


def narrow_root(energy: Energy, point: np.ndarray, unit: np.ndarray, term: np.ndarray) -> np.ndarray:
    """A root of a term's Hessian in these units, by Nyström's method. It is exact below `_PROBES` columns."""
    if not term.any():
        return np.zeros((len(point), 0))
    vectors = np.random.default_rng(0).standard_normal((_PROBES, len(point)))
    products = np.nan_to_num(energy.expansion(point, vectors * unit, term).products * unit)
    values, axes = np.linalg.eigh(vectors @ products.T)
    kept = np.abs(values) > _NO_DIRECTION * np.abs(values).max()
    return products.T @ axes[:, kept] / np.sqrt(np.abs(values[kept]))


def _narrow_term(energy: Energy, point: np.ndarray, unit: np.ndarray) -> np.ndarray:
    layout, term = energy.layout, np.zeros(len(energy.sites))
    for place, name in enumerate(energy.sites if layout.size > LARGEST_CORE else ()):
        if name not in layout.latents and (name not in layout.observed or not layout.observed[name].shape):
            term[place] = 0 < narrow_root(energy, point, unit, np.eye(len(term))[place]).shape[1] < _PROBES
    return term if narrow_root(energy, point, unit, term).shape[1] < _PROBES else 0 * term


def partition(energy: Energy, loc: np.ndarray, scales: np.ndarray, unit: np.ndarray) -> Pattern | None:
    """None if too many coordinates are densely linked. ``unit`` has the `own_sds`."""
    layout = energy.layout
    # At the centre itself, symmetry can make a link vanish.
    point = loc + unit * np.random.default_rng(0).standard_normal(len(loc)) / 2
    narrow = _narrow_term(energy, point, unit)
    large = sorted(
        (k for k, own in layout.latents.items() if own.size > SMALL_SITE),
        key=lambda k: -layout.latents[k].size,
    )
    # Crossed groups link each other densely, so the smaller ones join the core until the others are sparse.
    for count in range(len(large), -1, -1):
        locals_ = np.sort(layout.indices(large[:count]))
        core = np.setdiff1d(np.arange(layout.size), np.concatenate([scales, locals_]))
        if len(core) > LARGEST_CORE:
            break

        def products(vectors: np.ndarray, own: np.ndarray = locals_) -> np.ndarray:
            whole = np.zeros((len(vectors), layout.size), energy.dtype)
            whole[:, own] = vectors * unit[own]
            return energy.expansion(point, whole, 1 - narrow).products[:, own]

        graph = find_links(products, len(locals_)) if count else graph_of(locals_, locals_, 0)
        if graph is not None:
            order, levels = elimination_order(graph)
            graph = graph[order][:, order] if count else graph
            return Pattern(
                scales, np.concatenate([locals_[order], core]), levels, graph, colouring(graph), narrow
            )
    return None
