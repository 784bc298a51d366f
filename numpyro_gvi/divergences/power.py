"""The f-divergences that are functions of Rényi's integral ``Z = ∫ q^α prior^(1-α)``."""

from abc import ABC, abstractmethod
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from numpyro_gvi.divergences.conjugates import Generator, Vector, gibbs, power_generator
from numpyro_gvi.divergences.divergence import Divergence, Estimate
from numpyro_gvi.divergences.pair.requirements import log_ratio_at
from numpyro_gvi.divergences.pair.view import Pair
from numpyro_gvi.divergences.renyi import BY_PROPOSAL, Renyi
from numpyro_gvi.divergences.schedule import at_step
from numpyro_gvi.foundation.numerics import box_cox
from numpyro_gvi.foundation.pytree import number, show

# Beyond exp(30) a step follows the tangent, as an optimiser's squared gradient would overflow.
_LARGEST_LOG = 30.0


class PowerFamily(Divergence, ABC):
    """``coefficient * (Z - 1) / (α - 1)``, whose generator is ``coefficient * (t^α - t) / (α - 1)``."""

    renyi: Renyi
    needs_density = True

    @abstractmethod
    def coefficient(self, alpha: Any) -> Any:
        """The factor that tells the members apart."""

    @property
    def is_kl(self) -> bool:
        return self.renyi.is_kl

    @property
    def allows_atoms(self) -> bool:
        return self.renyi.allows_atoms

    @property
    def generator(self) -> Generator:
        return power_generator(float(self.renyi.alpha), float(self.coefficient(self.renyi.alpha)))

    def conjugate(self, h: Vector, log_prior: Vector) -> tuple[float, Vector]:
        return gibbs(h, log_prior) if self.is_kl else super().conjugate(h, log_prior)

    def best_response(self, pair: Pair) -> tuple[Array, Any]:
        alpha = at_step(self.renyi.alpha, pair.occasion.step)
        perturbation = self.coefficient(alpha) * alpha * box_cox(log_ratio_at(pair), alpha - 1)
        return perturbation, (alpha - 1) * self.estimate(pair).value

    def between(self, pair: Pair) -> Estimate:
        alpha = at_step(self.renyi.alpha, pair.occasion.step)

        def of_renyi(renyi: Array) -> Array:
            if pair.occasion.precise:
                return self.coefficient(alpha) * box_cox(renyi, alpha - 1)
            cap = _LARGEST_LOG / jnp.maximum(alpha - 1, 1e-9)
            capped, tangent = jnp.minimum(renyi, cap), jnp.exp(_LARGEST_LOG) * jnp.maximum(renyi - cap, 0)
            return self.coefficient(alpha) * (box_cox(capped, alpha - 1) + tangent)

        auxiliaries = pair.occasion.auxiliaries
        held = replace(auxiliaries, values=jax.lax.stop_gradient(auxiliaries.values))
        frozen = replace(pair, occasion=pair.occasion._replace(auxiliaries=held))
        estimate = self.renyi.estimate(frozen).mapped(pair, of_renyi)
        if BY_PROPOSAL not in estimate.routes.values():
            return estimate
        # The estimate of Z is unbiased whatever the proposal is, so that learns from its logarithm.
        inputs = pair.inputs._replace(params=jax.lax.stop_gradient(pair.inputs.params))
        training = self.renyi.estimate(replace(pair, inputs=inputs, run=pair.program.run(*inputs))).value
        return estimate.mapped(pair, lambda value: value + (training - jax.lax.stop_gradient(training)))


class AlphaDivergence(PowerFamily):
    """Amari's ``(∫ q^α prior^(1-α) - 1) / (α (α - 1))``. α = 1 is `KL`.

    Below 1 it is bounded, and the posterior tends to collapse; above 1 it tends to ignore the data.

    Parameters
    ----------
    alpha
        Above 0, or an Optax schedule. The limit at 0 is `ReverseKL`.

    Examples
    --------
    >>> AlphaDivergence(0.9)
    AlphaDivergence(alpha=0.9)
    """

    def __init__(self, alpha: Any) -> None:
        self.renyi = Renyi(alpha)

    def coefficient(self, alpha: Any) -> Any:
        return 1 / alpha

    def __repr__(self) -> str:
        return f"AlphaDivergence(alpha={show(self.renyi.alpha)})"


class PowerDivergence(PowerFamily):
    """``E_prior (q / prior)^p - 1``, for p above 1. It grows exponentially with the number of latents.

    Parameters
    ----------
    p
        A number above 1, or an Optax schedule.

    References
    ----------
    Alquier (2021), Non-exponentially weighted aggregation: regret bounds for unbounded loss functions.

    Examples
    --------
    >>> PowerDivergence(3)
    PowerDivergence(p=3)
    """

    def __init__(self, p: Any) -> None:
        self.renyi = Renyi(p if callable(p) else number(p, "p", above=1.0))

    def coefficient(self, alpha: Any) -> Any:
        return alpha - 1

    def __repr__(self) -> str:
        return f"PowerDivergence(p={show(self.renyi.alpha)})"


class ChiSquared(PowerDivergence):
    """Pearson's ``E_prior (q / prior - 1)²``. With more than a few latents it ignores the data.

    Examples
    --------
    >>> ChiSquared()
    ChiSquared()
    """

    def __init__(self) -> None:
        super().__init__(2.0)

    def __repr__(self) -> str:
        return "ChiSquared()"


class Hellinger(PowerFamily):
    """The squared Hellinger distance ``1 - ∫ sqrt(q prior)``. It is bounded: fits tend to collapse.

    Examples
    --------
    >>> 2 * Hellinger()  # E_prior (sqrt(q / prior) - 1)²
    2 * Hellinger()
    """

    def __init__(self) -> None:
        self.renyi = Renyi(0.5)

    def coefficient(self, alpha: Any) -> Any:
        return 1 - alpha

    def __repr__(self) -> str:
        return "Hellinger()"
