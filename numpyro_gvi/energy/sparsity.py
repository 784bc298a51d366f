"""Which coordinates a Hessian links, from its products with vectors, and an order to eliminate them in."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import scipy

#: From vectors, as rows, to their products with a symmetric matrix.
Products = Callable[[np.ndarray], np.ndarray]

# A probe sums the columns of one colour. With this many, a row of 8 links rules out most at each pass.
_COLOURS = 64
# A matrix is dense if its average row has more suspects than this, or one row links to half of all, or
# to as many as there are colours.
_MOST_SUSPECTS = 32
_COLUMNS = 3
# A local with more links than this joins the core, as its elimination would link all of those. A core of more
# coordinates than the second number is slow enough to be worth wider levels.
_WIDEST, _SLOW_CORE = 10, 300
# One more level costs the compiler more than so few coordinates cost the core.
_FEWEST_LEFT = 24


def graph_of(rows: np.ndarray, columns: np.ndarray, size: int) -> Any:
    return scipy.sparse.csr_array((np.ones(len(rows), bool), (rows, columns)), (size, size))


def find_links(products: Products, size: int) -> Any:
    """The matrix's pattern with its diagonal, from about ``32 log2(size)`` products; None if it is dense.

    Each row keeps the runs of columns that may hold an entry. A pass cuts them in four, and drops those whose
    colour gives that row a product of 0.
    """
    random, span, places = np.random.default_rng(0), 1, np.arange(size)
    # Most are diagonal or dense. Two places differ in some bit, and one full column is enough.
    bits = places >> np.arange(size.bit_length())[:, None] & 1
    first = np.vstack([bits, places == random.integers(size, size=(_COLUMNS, 1))])
    is_lit = products(first * random.uniform(1, 2, size)) != 0
    if not np.any(is_lit & (first == 0)):
        return graph_of(places, places, size)
    if is_lit[-_COLUMNS:].sum(1).mean() > _MOST_SUSPECTS:
        return None
    while size > span * _COLOURS:
        span *= 4

    def lit(colours: np.ndarray) -> np.ndarray:
        probes = colours[places // span] == np.arange(colours.max() + 1)[:, None]
        # A row's diagonal may cancel its other entries, once they are rounded.
        return probes | (products(probes * random.uniform(1, 2, size)) != 0)

    runs, rows = np.nonzero(lit(np.arange(-(-size // span))))
    while span > 1 and len(rows) <= _MOST_SUSPECTS * size:
        span //= 4
        rows, runs = np.repeat(rows, 4), (4 * runs[:, None] + np.arange(4)).ravel()
        colours = random.integers(_COLOURS, size=-(-size // span))
        rows, runs = rows[runs < len(colours)], runs[runs < len(colours)]
        kept = lit(colours)[colours[runs], rows]
        rows, runs = rows[kept], runs[kept]
    if len(rows) > _MOST_SUSPECTS * size:
        return None
    suspects = graph_of(rows, runs, size)
    if size > _COLOURS:
        # Suspects that are left by chance seldom survive another colouring, and from both ends.
        colours = random.integers(_COLOURS, size=size)
        kept = lit(colours)[colours[runs], rows]
        suspects = graph_of(rows[kept], runs[kept], size)
    graph = suspects.multiply(suspects.T) + graph_of(places, places, size)
    return graph if np.diff(graph.indptr).max() < min(_COLOURS, max(size / 2, _MOST_SUSPECTS + 1)) else None


def _unlinked(graph: Any, candidates: np.ndarray) -> np.ndarray:
    """As many of the candidates as share no link, taken in their order."""
    barred, chosen = np.zeros(graph.shape[0], bool), []
    for node in candidates.tolist():
        if not barred[node]:
            chosen.append(node)
            barred[graph.indices[graph.indptr[node] : graph.indptr[node + 1]]] = True
    return np.array(chosen, int)


def colouring(graph: Any) -> np.ndarray:
    """Colours such that no row has two entries of one colour, so that a product for each gives them all."""
    colours, within_two = np.full(graph.shape[0], -1), graph @ graph
    while (colours < 0).any():
        colours[_unlinked(within_two, np.flatnonzero(colours < 0))] = colours.max() + 1
    return colours


class Ordering(NamedTuple):
    #: The graph's nodes: first the levels' members, and then those that are left for the core.
    order: np.ndarray
    #: As `guides.elimination` takes them.
    levels: list[dict[str, np.ndarray]]


def elimination_order(graph: Any) -> Ordering:
    size, left, stages = graph.shape[0], np.arange(graph.shape[0]), []
    while len(left):
        degrees = np.diff(graph.indptr) - 1
        is_slow = len(left) > _SLOW_CORE
        widest = _MOST_SUSPECTS if is_slow else _WIDEST
        candidates = np.flatnonzero(
            degrees <= min(max(2 * degrees.min() + 2, is_slow * np.median(degrees)), widest)
        )
        chosen = _unlinked(graph, candidates[np.argsort(degrees[candidates], kind="stable")])
        if len(chosen) < len(left) and (len(left) <= _FEWEST_LEFT or len(chosen) < len(left) / widest):
            break
        others = np.setdiff1d(np.arange(len(left)), chosen)
        reach = graph[chosen][:, others]
        stages.append((left[chosen], reach.tocoo(), left[others]))
        graph, left = (graph[others][:, others] + reach.T @ reach).tocsr(), left[others]
    order = np.concatenate([*(members for members, _, _ in stages), left]).astype(int)
    place, locals_ = np.argsort(order), size - len(left)
    neighbours = [
        _padded(reach.row, place[nodes[reach.col]], len(members), locals_) for members, reach, nodes in stages
    ]
    return Ordering(order, _levels(neighbours, locals_))


def _padded(rows: np.ndarray, columns: np.ndarray, count: int, locals_: int) -> np.ndarray:
    """Each row's columns among the locals, in rising order, and then ``locals_``."""
    rows, columns = rows[columns < locals_], columns[columns < locals_]
    ranked, lengths = np.lexsort((columns, rows)), np.bincount(rows, minlength=count)
    table = np.full((count, lengths.max()), locals_)
    table[np.arange(lengths.max()) < lengths[:, None]] = columns[ranked]
    return table


def _levels(neighbours: list[np.ndarray], locals_: int) -> list[dict[str, np.ndarray]]:
    ends = np.cumsum([len(table) for table in neighbours], dtype=int)
    # A link's code orders it by its two ends, which is also the order in which the links are stored.
    codes = [
        ((end - len(table) + np.arange(len(table)))[:, None] * (locals_ + 1) + table).ravel()
        for end, table in zip(ends, neighbours, strict=True)
    ]
    levels = []
    for index, table in enumerate(neighbours):
        later = np.concatenate([np.zeros(0, int), *codes[index + 1 :]])
        first, second = (table[:, own] for own in np.triu_indices(table.shape[1], 1))
        fills = np.where(second < locals_, np.searchsorted(later, first * (locals_ + 1) + second), len(later))
        levels.append({"neighbours": (table - ends[index]).astype(np.int32), "fills": fills.astype(np.int32)})
    return levels
