"""The default guide's second stage: a few *scales* first, and then the rest given them.

Given the scales, the rest is nearly Gaussian, with a precision that is a sum of *terms*: one for each prior
and each loss. A scale multiplies a whole term, as in a centred hierarchy, or it stretches some coordinates
within a term, as in a non-centred one. Both forms so get the same law. `hierarchy.surrogate` measures the
terms, which then stay fixed as the *nesting*. The optimiser learns the scales' law, and *bends* of the rest's
noise. All of those are 0 at the start, and have the same units as noise.

Top-level sites with a divergence of their own are the *head*. They come first among the scales, and stay
Gaussian. A point then has them first too.
"""

import math
from functools import partial
from itertools import pairwise
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.linalg import solve_triangular
from numpyro.distributions import constraints
from numpyro.distributions.transforms import Transform

from numpyro_gvi.foundation.compiling import exact_products
from numpyro_gvi.foundation.gaussians import diagonal
from numpyro_gvi.foundation.staging import staged
from numpyro_gvi.guides.elimination import Factor, Precision, link_ends

#: Arrays, in plain containers so that a file can hold them.
Nesting = dict[str, Any]

# Up to this many coordinates of the rest, bends can also mix them, and follow products of two scales.
_FEW = 24


def _shapes(nesting: Nesting) -> dict[str, tuple[int, ...]]:
    scales, rest = len(nesting["scale_loc"]), len(nesting["centre"])
    features = 1 + 2 * scales + math.comb(scales, 2) * (rest <= _FEW)
    return {
        "tails": (2, scales + rest),
        "scale_shift": (scales, 1 + 2 * scales),
        "scale_stretch": (scales, 1 + scales),
        "shift": (rest, features),
        "stretch": (rest, 1 + scales),
        "shear": (rest, rest, 1 + scales) if rest <= _FEW else (0,),
    }


def core_size(nesting: Nesting) -> int:
    """The side of the dense matrix that each draw factors; 0 for a stage that is no nesting."""
    return nesting["terms"][3].shape[-1] if "terms" in nesting else 0


def bend_count(nesting: Nesting) -> int:
    return sum(map(math.prod, _shapes(nesting).values()))


def _unpacked(nesting: Nesting, bends: Any) -> dict[str, Any]:
    shapes = _shapes(nesting)
    ends = np.cumsum([0, *map(math.prod, shapes.values())])
    parts = (bends[start:end] for start, end in pairwise(ends))
    found = {name: part.reshape(shape) for (name, shape), part in zip(shapes.items(), parts, strict=True)}
    if size := _head_size(nesting):
        found["tails"] = found["tails"].at[:, :size].set(0)
        found["scale_shift"] = found["scale_shift"].at[:size, 1 + size :].set(0)
        found["scale_stretch"] = found["scale_stretch"].at[:size, 1:].set(0)
    return found


def _head_size(nesting: Nesting) -> int:
    return sum(map(len, nesting.get("head", {}).values()))


def head_law(nesting: Nesting, flat_bends: Array) -> tuple[Array, Array]:
    """The head's mean and Cholesky factor."""
    size, bends = _head_size(nesting), _unpacked(nesting, jnp.asarray(flat_bends))
    root, shift = nesting["scale_root"][:size, :size], bends["scale_shift"][:size]
    own = jnp.tril(shift[:, 1 : 1 + size], -1) + jnp.diag(jnp.exp(bends["scale_stretch"][:size, 0]))
    with exact_products():
        return nesting["scale_loc"][:size] + root @ shift[:, 0], root @ own


def _features(noise: Array, rest: int) -> Array:
    """Hermite polynomials of the scales' noise, which are uncorrelated."""
    first, second = np.triu_indices(len(noise) if rest <= _FEW else 0, 1)
    return jnp.concatenate([jnp.ones(1), noise, (noise**2 - 1) / 2, noise[first] * noise[second] / 2])


def _powers(tails: Array, side: Array) -> Array:
    """A tail grows as this power of the noise: 1 is Gaussian, and 2 is exponential."""
    return 0.2 + 2.4 * jax.nn.sigmoid(2 * jnp.where(side < 0, tails[0], tails[1]) - math.log(2))


def _with_tails(tails: Array, noise: Array) -> tuple[Array, Array]:
    sign, power = jnp.where(noise < 0, -1.0, 1.0), _powers(tails, noise)
    log_size = jnp.log1p(sign * noise)
    return sign * jnp.expm1(power * log_size) / power, jnp.sum((power - 1) * log_size)


def _without_tails(tails: Array, bent: Array) -> Array:
    sign, power = jnp.where(bent < 0, -1.0, 1.0), _powers(tails, bent)
    return sign * jnp.expm1(jnp.log1p(power * sign * bent) / power)


def _scale_law(bends: dict[str, Array], bent: Array) -> tuple[Array, Array]:
    """Each scale's shift and log-stretch, given those before it."""
    earlier = np.tri(len(bent), k=-1, dtype=bent.dtype)
    ones = np.ones((len(bent), 1), bent.dtype)
    # Bounded slopes keep a heavy tail of one scale from exploding the next.
    size = jnp.hypot(bent, 1)
    shift = bends["scale_shift"] * jnp.hstack([ones, earlier * bent, earlier * (size - 1.35)])
    stretch = bends["scale_stretch"] * jnp.hstack([ones, earlier * jnp.arcsinh(bent) / 2])
    return shift.sum(1), stretch.sum(1)


def _rest_law(bends: dict[str, Array], scale_noise: Array) -> tuple[Array, Array, Array | None]:
    """The shift, the log-stretch and the mixing of the rest's noise."""
    rest = len(bends["shift"])
    features = _features(scale_noise, rest)
    linear = jnp.append(1, scale_noise / 2)
    shear = None
    if bends["shear"].size:
        shear = jnp.eye(rest) + np.tri(rest, k=-1, dtype=linear.dtype) * (bends["shear"] @ linear) / 2
    return bends["shift"] @ features, bends["stretch"] @ linear / 2, shear


def _factor(nesting: Nesting, offset: Array) -> Factor:
    """The law of the rest, where the scales are ``offset`` from their centre."""
    terms = Precision(*nesting["terms"])
    if "pulls" in nesting:
        terms = terms._replace(slope=terms.slope + nesting["pulls"] @ offset)
    if not nesting["powers"].size:
        return Factor(nesting["levels"], Precision(*(part.sum(0) for part in terms)))
    offset = jnp.clip(offset, -nesting["reach"], nesting["reach"])
    root_weights = jnp.exp(nesting["powers"] @ offset / 2)[:, None]
    scaling = root_weights * jnp.exp(nesting["stretches"] @ offset)
    of_locals, of_core = jnp.split(scaling, [terms.own.shape[1]], 1)
    links = terms.links.sum(0)
    if links.size:
        rows, columns = (of_locals.at[:, ends].get(mode="clip") for ends in link_ends(nesting["levels"]))
        links = jnp.sum(terms.links * rows * columns, 0)
    precision = Precision(
        jnp.sum(terms.own * of_locals**2, 0),
        links,
        jnp.sum(terms.border * of_locals[:, :, None] * of_core[:, None], 0),
        jnp.sum(terms.core * of_core[:, :, None] * of_core[:, None], 0),
        jnp.sum(terms.slope * root_weights * scaling, 0) + nesting["tilt"] @ offset,
    )
    return Factor(nesting["levels"], precision)


def turned(point: Array, angles: Any, turns: Any) -> tuple[Array, Array]:
    """The point with these coordinates turned by shares of their circle, and each one's log-slope.

    An angle's coordinate is the logit of its share of the circle, which cuts the circle open somewhere.
    """
    if not len(angles):
        return point, jnp.zeros_like(point)
    before, margin = point[angles], jnp.finfo(point.dtype).eps
    share = jnp.clip((jax.nn.sigmoid(before) + turns) % 1, margin, 1 - margin)
    log_slopes = jax.nn.log_sigmoid(before) + jax.nn.log_sigmoid(-before) - jnp.log(share * (1 - share))
    return point.at[angles].set(jax.scipy.special.logit(share)), jnp.zeros_like(point).at[angles].set(
        log_slopes
    )


def _bent(bends: dict[str, Array], noise: Array) -> tuple[Array, Array]:
    """The noise with all that was learned applied to it, and that map's log-determinant."""
    scales = len(bends["scale_shift"])
    tailed, log_volume = _with_tails(bends["tails"], noise)
    shift, stretch = _scale_law(bends, tailed[:scales])
    rest_shift, rest_stretch, shear = _rest_law(bends, noise[:scales])
    rest = jnp.exp(rest_stretch) * tailed[scales:]
    parts = shift + jnp.exp(stretch) * tailed[:scales], rest_shift + (rest if shear is None else shear @ rest)
    return jnp.concatenate(parts), log_volume + stretch.sum() + rest_stretch.sum()


def _unbent(bends: dict[str, Array], bent: Array) -> Array:
    scales = len(bends["scale_shift"])

    # Each pass gets one more scale right.
    def correct(tailed: Array, _: None) -> tuple[Array, None]:
        shift, stretch = _scale_law(bends, tailed)
        return (bent[:scales] - shift) / jnp.exp(stretch), None

    tailed = jax.lax.scan(correct, bent[:scales], length=scales)[0]
    scale_noise = _without_tails(bends["tails"][:, :scales], tailed)
    shift, stretch, shear = _rest_law(bends, scale_noise)
    rest = (
        bent[scales:] - shift if shear is None else solve_triangular(shear, bent[scales:] - shift, lower=True)
    )
    return jnp.concatenate([scale_noise, _without_tails(bends["tails"][:, scales:], rest / jnp.exp(stretch))])


_bent_without_score = jax.custom_jvp(_bent)


@_bent_without_score.defjvp
def _pathwise_slopes(inputs: tuple[Any, Array], tangents: tuple[Any, Array]) -> Any:
    def through_the_draw(bends: dict[str, Array], noise: Array) -> tuple[Array, Array]:
        bent, held = _bent(bends, noise)[0], jax.lax.stop_gradient(bends)
        again = _unbent(held, bent)
        return bent, _bent(held, again)[1] + jnp.sum(again**2 - noise**2) / 2

    return jax.jvp(staged(through_the_draw), inputs, tangents)


@partial(jax.jit, static_argnums=3)
def push(nesting: Nesting, flat_bends: Array, noise: Array, pathwise: bool = False) -> tuple[Array, Array]:
    """The point that belongs to standard Normal noise, and the map's log-determinant.

    With ``pathwise``, the density's gradient in the bends lacks its score, whose mean is 0. KL's gradient
    then has no noise where the guide is exact (Roeder, Wu and Duvenaud, 2017).
    """
    with exact_products():
        bent, log_volume = (_bent_without_score if pathwise else _bent)(_unpacked(nesting, flat_bends), noise)
    point, more = place(nesting, bent)
    return point, log_volume + more


def place(nesting: Nesting, noise: Array) -> tuple[Array, Array]:
    """`push` with no bends."""
    with exact_products():
        scales = len(nesting["scale_loc"])
        offset, rest = nesting["scale_root"] @ noise[:scales], noise[scales:]
        log_volume = jnp.log(jnp.append(diagonal(nesting["scale_root"]), nesting["unit"])).sum()
        if len(rest):
            factor = _factor(nesting, offset)
            rest, log_volume = factor.push(rest), log_volume + factor.log_volume
        point = jnp.concatenate([nesting["scale_loc"] + offset, nesting["centre"] + nesting["unit"] * rest])
        point = point.at[nesting["places"]].get(unique_indices=True, mode="promise_in_bounds")
        point, log_slopes = turned(point, nesting["angles"], nesting["turns"])
        return point, log_volume + log_slopes.sum()


@jax.jit
def pull(nesting: Nesting, flat_bends: Array, point: Array) -> Array:
    """The inverse of `push`."""
    with exact_products():
        point, scales = turned(point, nesting["angles"], -nesting["turns"])[0], len(nesting["scale_loc"])
        ordered = jnp.zeros_like(point).at[nesting["places"]].set(point)
        offset, rest = ordered[:scales] - nesting["scale_loc"], ordered[scales:]
        if len(rest):
            rest = _factor(nesting, offset).whiten((rest - nesting["centre"]) / nesting["unit"])
        bent = jnp.append(solve_triangular(nesting["scale_root"], offset, lower=True), rest)
        return _unbent(_unpacked(nesting, flat_bends), bent)


class NestedTransform(Transform):
    """`push`, as NumPyro takes it. Given the ``head``'s values, it maps only to the other coordinates."""

    domain = codomain = constraints.real_vector

    def __init__(self, nesting: Nesting, bends: Array, pathwise: bool, head: Array | None = None) -> None:
        self.nesting, self.bends, self.pathwise, self.head = nesting, bends, pathwise, head

    def call_with_intermediates(self, noise: Array) -> tuple[Array, Array]:
        def at(noise: Array) -> tuple[Array, Array]:
            if self.head is None:
                return push(self.nesting, self.bends, noise, self.pathwise)
            loc, tril = head_law(self.nesting, self.bends)
            noise = jnp.append(solve_triangular(tril, self.head - loc, lower=True), noise)
            point, log_volume = push(self.nesting, self.bends, noise, self.pathwise)
            return point[len(loc) :], log_volume - jnp.log(diagonal(tril)).sum()

        return jnp.vectorize(at, signature="(n)->(n),()")(noise)

    def __call__(self, noise: Array) -> Array:
        return self.call_with_intermediates(noise)[0]

    def _inverse(self, point: Array) -> Array:
        head = jnp.zeros(0) if self.head is None else self.head
        return jnp.vectorize(
            lambda own: pull(self.nesting, self.bends, jnp.append(head, own))[len(head) :],
            signature="(n)->(n)",
        )(point)

    def log_abs_det_jacobian(self, noise: Array, point: Array, intermediates: Any = None) -> Array:
        return self.call_with_intermediates(noise)[1] if intermediates is None else intermediates

    def tree_flatten(self) -> Any:
        names = "nesting", "bends", "head"
        return (self.nesting, self.bends, self.head), (names, {"pathwise": self.pathwise})
