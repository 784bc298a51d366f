"""Measuring the *nesting* of `guides.nested`: each term's Hessian, and what the scales do to it.

If a term is ``exp(power · δ) E(exp(stretches · δ) x)``, δ being the scales' offset, then at every point its
gradient g and Hessian H obey ``dg/dδ = power g + stretches g + H (stretches x)``. That is linear in the
unknowns, whatever the likelihood and the loss are, so least squares at a few draws finds them.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jax import Array

from numpyro_gvi.foundation.compiling import sized_jit
from numpyro_gvi.foundation.gaussians import Gaussian, root_of
from numpyro_gvi.guides.default import BENDS, STAGE
from numpyro_gvi.guides.elimination import link_ends
from numpyro_gvi.guides.nested import Nesting, push, turned
from numpyro_gvi.hierarchy.angles import angles_at_the_cut
from numpyro_gvi.hierarchy.curvature import EnergyTerms, Expansion, Pattern, expansion
from numpyro_gvi.hierarchy.partition import partition
from numpyro_gvi.hierarchy.sparsity import Ordering, elimination_order
from numpyro_gvi.result.fitted import Fitted
from numpyro_gvi.tracing.layout import Layout
from numpyro_gvi.tracing.program import Params

# Draws, in mirrored pairs, and the rows times coordinates up to which the larger number costs nothing.
_FEWEST_DRAWS, _MOST_DRAWS, _CHEAP = 4, 16, 20_000
# In a small site each coordinate has a stretch of its own; in a larger one, each place on a short axis.
_STRETCHED_ALONE, _SHORT_AXIS = 64, 8
# Smaller powers are the draws' noise.
_NO_POWER = 0.02
# Stretches count only if they leave less than this share of the squares that a power alone leaves.
_EXPLAINED = 0.05
# A power counts if it explains this share of what the stretches leave. A robust loss's noise scale does.
_POWER_EXPLAINS = 0.15
# The log of the most by which the scales multiply a term's root, so that its square stays a float.
_LARGEST_LOG = 12.0
# The share of the whole precision that steadies a term while it is made convex.
_STEADYING = 0.01
# A core that takes more multiplications than this to factorise does not follow the scales.
_AFFORDABLE = 3e7


class _Term(NamedTuple):
    """Means over the draws, in the rest's units."""

    gradient: Any
    hessian: Any
    powers: np.ndarray
    stretches: np.ndarray
    #: What those two leave unexplained of the gradient's slopes in the scales.
    tilt: np.ndarray


def _sites_of_terms(energy: EnergyTerms, pattern: Pattern) -> list[np.ndarray]:
    """The priors that no scale touches make one term."""
    layout = energy.fitted.layout
    scales = {name for name in layout.latents if np.isin(layout.indices([name]), pattern.scales).any()}
    fixed = np.array([k in layout.latents and not layout.latents[k].parents & scales for k in energy.sites])
    return [energy.whole * own for own in (fixed, *np.eye(len(fixed))[~fixed]) if own.any()]


def _stretch_groups(layout: Layout, rest: np.ndarray) -> Any:
    """A column for each set of coordinates that share a stretch."""
    labels, count = [], 0
    for latent in layout.latents.values():
        shape = latent.unconstrained_shape
        own = np.arange(latent.size)
        if latent.size > _STRETCHED_ALONE:
            own = np.indices(shape)[np.argmin(shape)].ravel() * (len(shape) > 1 and min(shape) <= _SHORT_AXIS)
        labels.append(count + own)
        count += own.max(initial=0) + 1
    groups = np.unique(np.concatenate(labels)[rest], return_inverse=True)[1]
    return scipy.sparse.csr_array((np.ones(len(rest)), (np.arange(len(rest)), groups)))


def _fitted_term(found: list[Expansion], draws: np.ndarray, groups: Any, unit: np.ndarray) -> _Term:
    scaling = scipy.sparse.diags_array(unit)
    found = [Expansion(unit * g, scaling @ h @ scaling, unit[:, None] * c) for g, h, c in found]
    gradients, cross = (np.concatenate([each[part] for each in found]) for part in (0, 2))
    design = scipy.sparse.vstack(
        [
            groups * g[:, None] + h @ (groups * (x / unit)[:, None])
            for (g, h, _), x in zip(found, draws, strict=True)
        ]
    ).tocsr()
    size = gradients @ gradients + 1e-30
    # With the power solved for first, a stretch is used only for what no power can do.
    along, powers = gradients @ design / size, gradients @ cross / size
    left = cross - np.outer(gradients, powers)
    normal = (design.T @ design).toarray()
    ridge = float(np.finfo(jnp.result_type(float)).eps) * (normal.diagonal() + 10)
    stretches = np.linalg.solve(normal - size * np.outer(along, along) + np.diag(ridge), design.T @ left)
    stretches *= np.abs(stretches) > _NO_POWER
    after = left - design @ stretches + np.outer(gradients, along @ stretches)
    stretches *= np.sum(after**2, 0) < _EXPLAINED * np.sum(left**2, 0) - 1e-6 * np.sum(cross**2, 0)
    powers = powers - along @ stretches
    unpowered = cross - design @ stretches
    explained = size * powers**2 / (np.sum(unpowered**2, 0) + 1e-30)
    powers *= (np.abs(powers) > _NO_POWER) & (explained > _POWER_EXPLAINS)
    tilt = (
        (cross - np.outer(gradients, powers) - design @ stretches).reshape(len(found), len(unit), -1).mean(0)
    )
    gradient, hessian = (sum(each[part] for each in found) / len(found) for part in (0, 1))
    return _Term(gradient, hessian, powers, groups @ stretches, tilt)


def _convex(hessian: Any, total: np.ndarray, locals_: int) -> Any:
    """The Hessian without the locals that it pushes away, and with no negative curvature left in the core."""
    kept = scipy.sparse.diags_array(1.0 * ((hessian.diagonal() > 0) | (np.arange(len(total)) >= locals_)))
    hessian = (kept @ hessian @ kept).tocsc()
    if locals_ == len(total):
        return hessian
    left = hessian[locals_:, locals_:].toarray()
    if locals_:
        own = hessian[:locals_, :locals_] + scipy.sparse.diags_array(_STEADYING * total[:locals_])
        border = hessian[:locals_, locals_:].toarray()
        left -= border.T @ scipy.sparse.linalg.splu(own.tocsc()).solve(border)
    values, vectors = np.linalg.eigh(left)
    raised = (vectors * (np.abs(values) - values)) @ vectors.T
    return hessian + scipy.sparse.block_diag([scipy.sparse.csr_array((locals_, locals_)), raised])


def measure(
    energy: EnergyTerms, pattern: Pattern, points: np.ndarray, scale_root: np.ndarray
) -> Nesting | None:
    """The nesting about ``points``, which share their scales; None if a Hessian is not finite there."""
    ordering, layout = elimination_order(pattern.graph), energy.fitted.layout
    order = np.concatenate([ordering.order, len(pattern.locals) + np.arange(len(pattern.core))]).astype(int)
    rest, locals_ = pattern.rest[order], sum(len(level["neighbours"]) for level in ordering.levels)
    nesting = {
        "places": np.argsort(np.concatenate([pattern.scales, rest])).astype(np.int32),
        "scale_loc": points[0, pattern.scales],
        "scale_root": scale_root,
        "centre": points[:, rest].mean(0),
        "levels": ordering.levels,
        "angles": energy.turning[0],
        "turns": energy.turning[1],
    }
    if not len(rest):
        return nesting | {"unit": np.zeros(0)}
    found = []
    for sites in _sites_of_terms(energy, pattern):
        each = (expansion(energy, pattern, point, sites) for point in points)
        found.append([Expansion(g[order], h[order][:, order], c[order]) for g, h, c in each])
    if not all(np.isfinite(part).all() for own in found for g, h, c in own for part in (g, h.data, c)):
        return None
    total = sum(np.abs(each.hessian.diagonal()) for own in found for each in own) / len(points)
    # Where nothing has a curvature, as between kinks, the draws' own spread stands in.
    flat = total * points[:, rest].var(0) < 1e-6
    unit = np.where(flat, points[:, rest].std(0), 1 / np.sqrt(np.where(flat, 1, total)))
    groups = _stretch_groups(layout, rest)
    terms = [_fitted_term(own, points[:, rest], groups, unit) for own in found]
    core = len(rest) - locals_
    if core**2 * (locals_ + core) > _AFFORDABLE:
        terms = [term._replace(powers=term.powers[:0], stretches=term.stretches[:, :0]) for term in terms]
    return nesting | {"unit": unit} | _stacked(terms, flat, nesting["centre"], unit, ordering, locals_)


def _stacked(
    terms: list[_Term],
    flat: np.ndarray,
    centre: np.ndarray,
    unit: np.ndarray,
    ordering: Ordering,
    locals_: int,
) -> Nesting:
    moving = [term.powers.any() or term.stretches.any() for term in terms]
    fixed = _Term(
        0 * unit,
        scipy.sparse.diags_array(flat + 1e-9),
        0 * terms[0].powers,
        0 * terms[0].stretches,
        0 * terms[0].tilt,
    )
    for term in (term for term, moves in zip(terms, moving, strict=True) if not moves):
        fixed = _Term(*(ours + theirs for ours, theirs in zip(fixed, term, strict=True)))
    terms = [fixed, *(term for term, moves in zip(terms, moving, strict=True) if moves)]
    powers, stretches = (
        np.stack([term.powers for term in terms]),
        np.stack([term.stretches for term in terms]),
    )
    # A coordinate is stretched about 0. The others keep their digits by being measured from their centre.
    origin = np.where(stretches.any((0, 2)), 0.0, centre)
    rows, columns = (np.asarray(ends) for ends in link_ends(ordering.levels))
    parts = []
    for term in terms:
        hessian = _convex(term.hessian, np.ones(len(unit)), locals_).tocsr()
        links = np.zeros(len(rows))
        if len(rows):
            links = hessian[rows, np.minimum(columns, locals_ - 1)] * (columns < locals_)
        dense = hessian[:, locals_:].toarray()
        slope = term.gradient + hessian @ ((origin - centre) / unit)
        parts.append((hessian.diagonal()[:locals_], links, dense[:locals_], dense[locals_:], slope))
    steepest = np.abs(powers[:, None] / 2 + stretches).max((0, 1))
    return {
        "centre": origin,
        "terms": [np.stack(each) for each in zip(*parts, strict=True)],
        "powers": powers,
        "stretches": stretches,
        "tilt": sum(term.tilt for term in terms),
        "reach": _LARGEST_LOG / np.maximum(steepest, _NO_POWER),
    }


def nest(fitted: Fitted, gaussian: Gaussian, earlier: Params | None = None) -> Nesting | None:
    """The nesting about a Gaussian fit, or an ``earlier`` nested one; None if the model allows none."""
    turning, gaussian = angles_at_the_cut(fitted, gaussian)
    energy, layout = EnergyTerms(fitted, turning), fitted.layout
    draws = _MOST_DRAWS if layout.size * layout.rows < _CHEAP else _FEWEST_DRAWS
    try:
        pattern = partition(energy, gaussian)
    except NotImplementedError:  # Some of JAX's functions have no second derivative.
        return None
    if pattern is None:
        return None
    noise = np.random.default_rng(0).standard_normal((draws // 2, layout.size))
    noise = np.vstack([noise, -noise])
    about = (
        _about_gaussian(gaussian, pattern, noise)
        if earlier is None
        else _about_nested(fitted, earlier, pattern, noise)
    )
    return measure(energy, pattern, *about)


def _about_gaussian(gaussian: Gaussian, pattern: Pattern, noise: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Draws with the scales at their centre, and a root of the scales' covariance."""
    points, count = np.tile(np.asarray(gaussian.loc, float), (len(noise), 1)), len(pattern.scales)
    root = root_of(gaussian)
    if root.ndim == 1:
        points[:, pattern.rest] += noise[:, count:] * root[pattern.rest]
        return points, np.diag(root[pattern.scales])
    root = np.linalg.qr(root[np.concatenate([pattern.scales, pattern.rest])].T).R.T
    root *= np.sign(root.diagonal())
    points[:, pattern.rest] += noise[:, count:] @ root[count:, count:].T
    return points, root[:count, :count]


@sized_jit(passes=1)
def _unturned_points(fitted: Fitted, nesting: Nesting, bends: Array, noise: Array) -> Array:
    def point(noise: Array) -> Array:
        return turned(push(nesting, bends, noise)[0], nesting["angles"], -nesting["turns"])[0]

    return jax.lax.map(point, noise)


def _about_nested(
    fitted: Fitted, params: Params, pattern: Pattern, noise: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    count = len(pattern.scales)
    axes = np.eye(count, noise.shape[1])
    noise = np.vstack([axes, -axes, noise * (1 - axes.sum(0))])
    points = np.asarray(_unturned_points(fitted, params[STAGE], params[BENDS], noise), float)
    ahead, behind, points = np.split(points, [count, 2 * count])
    root = np.linalg.qr((ahead - behind)[:, pattern.scales] / 2).R.T
    return points, root * np.sign(root.diagonal())
