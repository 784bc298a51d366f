"""Every private or undocumented name of NumPyro that the package touches. Each has a test."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpyro.distributions import Distribution, ExpandedDistribution, MaskedDistribution
from numpyro.distributions.batch_util import promote_batch_shape
from numpyro.distributions.distribution import COERCIONS
from numpyro.infer.autoguide import AutoContinuous, AutoLaplaceApproximation
from numpyro.ops.provenance import eval_provenance


def mask_of(distribution: MaskedDistribution) -> Any:
    """The mask: a Python bool, or a boolean array of the batch shape."""
    return distribution._mask


@contextmanager
def building_with(builder: Callable[..., Distribution | None]) -> Iterator[None]:
    """Let ``builder(kind, args, kwargs)`` build each distribution, unless it returns None."""
    COERCIONS.append(builder)
    try:
        yield
    finally:
        COERCIONS.remove(builder)


def provenance(fn: Callable[..., Any], **inputs: Any) -> Any:
    """For each leaf of ``fn(**inputs)``, the set of the inputs' names on which it depends."""
    return eval_provenance(fn, **inputs)


def scan_index(site: dict[str, Any]) -> Any:
    """The current step of the enclosing ``scan``, or None outside one."""
    return site["infer"].get("_scan_current_index")


def is_scanned(site: dict[str, Any]) -> bool:
    """Whether a sample site is in a ``scan``, running or finished, and not only in a ``cond``."""
    return "_scan_current_index" in site["infer"]


def is_finished_scan_site(message: dict[str, Any]) -> bool:
    """Whether a message replays a site that ``scan`` has already run."""
    return message.get("_control_flow_done", False)


def without_validation(part: Any) -> Any:
    """A copy of a distribution whose ``log_prob``, like that of those inside it, checks no support."""
    if type(part) in (list, tuple):
        return type(part)(map(without_validation, part))
    if not isinstance(part, Distribution):
        return part
    unchecked = copy.copy(part)
    vars(unchecked).update({name: without_validation(value) for name, value in vars(part).items()})
    unchecked._validate_args = False
    return unchecked


def with_true_batch(law: Distribution) -> Distribution:
    """A copy whose batch shape covers its parameters at any depth. ``scan`` mends only the outermost."""
    if isinstance(law, ExpandedDistribution | MaskedDistribution):
        return law
    twin = promote_batch_shape(law)
    for name, part in vars(law).items():
        if isinstance(part, Distribution):
            vars(twin)[name] = inner = with_true_batch(part)
            added = inner.batch_shape[: len(inner.batch_shape) - len(part.batch_shape)]
            twin._batch_shape = np.broadcast_shapes(twin.batch_shape, added + law.batch_shape)
    return twin


def after_a_scan(family: type) -> Callable[[Any], Any]:
    """Register the function that gives a class its batch shape once ``scan`` has stacked its arrays."""
    return promote_batch_shape.register(family)


def with_support(law: Distribution, support: Any) -> Distribution:
    """A copy with this support, as ``Levy`` loses its own in ``jax.tree.map`` in NumPyro 0.22."""
    twin = copy.copy(law)
    twin._support = support
    return twin


def validates(distribution: Distribution) -> bool:
    """Whether ``log_prob`` checks that its argument is in the support."""
    return distribution._validate_args


def hessian_of(guide: AutoLaplaceApproximation, fn: Callable[[Any], Any], point: Any) -> Any:
    """By the guide's ``hessian_fn``."""
    return guide._hessian_fn(fn, point)


def loss_of(guide: AutoLaplaceApproximation) -> Callable[[Any], Any]:
    """The function of the parameters whose Hessian is the guide's precision."""
    return guide._loss_fn


def set_loss(guide: AutoLaplaceApproximation, fn: Callable[[Any], Any]) -> None:
    guide._loss_fn = fn


class FlatAutoGuide(AutoContinuous):
    """An autoguide that needs only `law`: a distribution over the flat vector of unconstrained values."""

    def law(self, start: Any) -> Distribution:
        """Declare the parameters, beginning near ``start``, and return their distribution."""
        raise NotImplementedError

    def _get_posterior(self) -> Distribution:
        return self.law(self._init_latent)
