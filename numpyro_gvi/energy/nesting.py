"""A `Nest` as the arrays of `guides.nested`, with which JAX can follow the scales."""

import numpy as np
import scipy.sparse

from numpyro_gvi.energy.nest import Nest
from numpyro_gvi.energy.sparsity import elimination_order
from numpyro_gvi.energy.surrogate import NO_POWER, Surrogate, Term
from numpyro_gvi.guides.elimination import link_ends
from numpyro_gvi.guides.nested import Nesting
from numpyro_gvi.tracing.layout import SMALL_SITE

# The log of the most by which the scales multiply a term's root, so that its square stays a float.
_LARGEST_LOG = 12.0
# A link below this, between coordinates of unit precision, is rounding.
_ROUNDING = 1e-5
# A core that takes more multiplications than this to factorise does not follow the scales.
_AFFORDABLE = 3e7


def with_small_core(nest: Nest) -> Nest:
    """The same law, in the order of elimination that its measured links allow, if that leaves a smaller core.

    A group with many subgroups had to be probed as if it were linked to all.
    """
    surrogate, layout, pattern = nest.surrogate, nest.energy.layout, nest.surrogate.pattern
    is_large = np.isin(
        pattern.rest, layout.indices(k for k, own in layout.latents.items() if own.size > SMALL_SITE)
    )
    if is_large.sum() - sum(pattern.counts) <= SMALL_SITE:
        return nest
    large = np.flatnonzero(is_large)
    scaling = scipy.sparse.diags_array(np.abs(surrogate.precision.diagonal()[large]) ** -0.5)
    order, levels = elimination_order(
        (abs(scaling @ surrogate.precision[large][:, large] @ scaling) > _ROUNDING).tocsr()
    )
    order = np.concatenate([large[order], np.flatnonzero(~is_large)])
    later = pattern._replace(rest=pattern.rest[order], levels=levels, graph=None, colours=order[:0])
    if sum(later.counts) <= sum(pattern.counts):
        return nest
    terms = [
        Term(slope[order], hessian.tocsr()[order][:, order].tocoo(), powers, stretches[order], tilt[order])
        for slope, hessian, powers, stretches, tilt in surrogate.terms
    ]
    return nest._replace(
        surrogate=Surrogate(
            later,
            surrogate.scales,
            surrogate.origin[order],
            surrogate.unit[order],
            terms,
            surrogate.narrow[order],
        )
    )


def can_follow(nest: Nest) -> bool:
    pattern = nest.surrogate.pattern
    return (
        len(pattern.scales) > 0
        and not pattern.narrow.any()
        and (len(pattern.rest) - sum(pattern.counts)) ** 2 * len(pattern.rest) <= _AFFORDABLE
    )


def nesting_of(nest: Nest) -> Nesting:
    surrogate, pattern = nest.surrogate, nest.surrogate.pattern
    locals_, parts = sum(pattern.counts), []
    rows, columns = link_ends(pattern.levels, np)
    for term in surrogate.terms:
        hessian = term.hessian.tocsr()
        links = (
            hessian[rows, np.minimum(columns, locals_ - 1)] * (columns < locals_)
            if len(rows)
            else np.zeros(0)
        )
        dense = hessian[:, locals_:].toarray()
        parts.append((hessian.diagonal()[:locals_], links, dense[:locals_], dense[locals_:], term.slope))
    powers, stretches, tilts = (np.stack([term[part] for term in surrogate.terms]) for part in (2, 3, 4))
    steepest, moving = (
        np.abs(powers[:, None] / 2 + stretches).max((0, 1)),
        len(pattern.scales) * can_follow(nest),
    )
    return {
        "places": np.argsort(np.concatenate([pattern.scales, pattern.rest])).astype(np.int32),
        "scale_loc": surrogate.scales,
        "scale_root": nest.root,
        "centre": surrogate.origin,
        "unit": surrogate.unit,
        "levels": pattern.levels,
        "terms": [np.stack(each) for each in zip(*parts, strict=True)],
        "powers": powers[:, :moving],
        "stretches": stretches[..., :moving],
        "tilt": tilts[0],
        "pulls": np.concatenate([0 * tilts[:1], tilts[1:] * (moving > 0)]),
        "reach": _LARGEST_LOG / np.maximum(steepest, NO_POWER),
        "angles": np.zeros(0, np.int32),
        "turns": np.zeros(0),
    }
