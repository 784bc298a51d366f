"""Playing the dual game against one fit."""

from functools import cached_property
from typing import Any

import jax
import numpy as np
import scipy
from jax import Array

from numpyro_gvi.adversary import gap as gaps
from numpyro_gvi.adversary.annealing import by_annealing
from numpyro_gvi.adversary.floor import Floor, failed_assumptions, find_floor
from numpyro_gvi.adversary.pool import Pool, Quadratic, at_points, best_response, draw_pool, is_invertible
from numpyro_gvi.divergences.conjugates import Conjugate
from numpyro_gvi.divergences.schedule import frozen_at
from numpyro_gvi.errors import GVIError, Unavailable
from numpyro_gvi.foundation.compiling import remembered, sized_jit
from numpyro_gvi.foundation.keys import fixed_key, host_key, host_random
from numpyro_gvi.result.fitted import Fitted, repeated_terms
from numpyro_gvi.result.site_draws import sites_at
from numpyro_gvi.result.slopes import slopes


class Game:
    """The draws and the structure that the parts of an adversary's report share."""

    def __init__(self, fitted: Fitted, rng_key: Array) -> None:
        self.fitted, step = fitted, int(fitted.setting.step)
        random = host_random(rng_key)
        self.keys = [host_key(random) for _ in range(4)]
        self.divergence = frozen_at(fitted.objective.divergence, step)
        self.strength, self.joint = float(self.divergence.strength(step)), self.divergence.joint()
        self.kl_weight = self.joint[0] if self.joint and self.joint[1].is_kl else None
        self.transports = self.joint is not None and self.joint[1].transport is not None
        self.no_response = remembered(("responds", jax.tree.structure(fitted)), self._why_no_response)
        self.slopes = slopes(fitted, self.keys[0])
        if len(self.slopes.points) < 4:
            raise GVIError("The objective is not finite at the guide's draws, so it has no adversary.")
        self.quadratic = Quadratic.of(self.slopes)
        losses, shares = jax.device_get(repeated_terms(fitted, self.keys[1]))
        self.losses = sum(losses.values(), np.zeros(16))
        self.divergences = sum(shares.values(), np.zeros(16))

    def _why_no_response(self) -> str | None:
        try:
            jax.eval_shape(
                lambda fitted: best_response(fitted.objective.divergence, fitted.pair(fixed_key())),
                self.fitted,
            )
        except Unavailable as reason:
            return str(reason)
        return None

    @cached_property
    def pool(self) -> Pool:
        if self.kl_weight is None:
            ladder = self.quadratic.whole_ladder(4 / self.strength)
        else:
            ladder = np.array([1, 1, 0.5]) / self.kl_weight
        # A power of the density ratio is noisier than its logarithm.
        term = self.joint and self.joint[1]
        most = 1024 if term and not term.is_kl and term.generator and not term.allows_atoms else 256
        return draw_pool(self.fitted, self.keys[2], self.quadratic, ladder, self.no_response is None, most)

    @cached_property
    def floor(self) -> Floor:
        pool = self.pool
        floor = find_floor(self.fitted, self.quadratic.basis, pool.points[np.argmin(pool.loss)].astype(float))
        return floor._replace(bounded=floor.bounded or pool.noisy)

    def assumptions(self) -> list[str]:
        return failed_assumptions(self.fitted, self.divergence, self.floor)

    def _conjugate(self) -> tuple[float, Conjugate]:
        if self.joint is None:
            raise Unavailable("a sum of divergences has no conjugate in closed form")
        weight, term = self.joint
        if term.has_conjugate and not self.pool.from_prior.any():
            raise Unavailable("it needs draws from a proper prior, and the guide's density at them")
        return weight, term.conjugate

    def gap(self, annealed: bool) -> gaps.Gap:
        if annealed and (self.kl_weight is None or not is_invertible(self.fitted)):
            raise GVIError("Annealed importance sampling needs KL, and a guide with a density at any point.")
        try:
            if self.no_response is not None:
                raise Unavailable(self.no_response)
            if self.pool.noisy:
                raise Unavailable("the loss is simulated, and the optimum is not linear in it")
            if self.kl_weight is not None and annealed:
                return by_annealing(self.fitted, self.kl_weight, self.quadratic, self.pool, self.keys[3])
            if self.kl_weight is not None:
                return gaps.of_kl(self.pool, self.kl_weight)
            if self.joint and self.transports:
                if not self.floor.bounded:
                    raise Unavailable("the loss has no lower bound")
                return gaps.by_transport(
                    self.fitted, self.joint[1], self.joint[0], self.quadratic, self.pool, self.keys[3]
                )
            weight, conjugate = self._conjugate()
            return gaps.by_conjugate(conjugate, self.pool, self.floor, weight, self.divergences)
        except Unavailable as reason:
            return gaps.Gap.unavailable(str(reason))

    def perturbation(self, draws: dict[str, Any]) -> np.ndarray:
        if self.no_response is not None or not is_invertible(self.fitted):
            reason = self.no_response or "this guide has a density only at its own draws"
            raise Unavailable(f"The perturbation is unavailable: {reason}.")
        values, shape = self._by_site(draws)
        points = _unconstrained(self.fitted, self.quadratic.centre, values)
        return np.asarray(at_points(self.fitted, points, True)[3]).reshape(shape)

    def _by_site(self, draws: dict[str, Any]) -> tuple[dict[str, np.ndarray], tuple[int, ...]]:
        layout = self.fitted.layout
        unknown = (
            [name for name in draws if name not in layout.axes] if isinstance(draws, dict) else [type(draws)]
        )
        values = {} if unknown else {k: np.asarray(v, float) for k, v in draws.items() if k in layout.latents}
        if not values:
            raise GVIError(
                f"perturbation takes a dict of draws of {list(layout.latents)}, but got "
                f"{unknown or list(draws)}."
            )
        leading = set()
        for name, value in values.items():
            own = layout.latents[name].shape
            leading.add(value.shape[: max(value.ndim - len(own), 0)])
            if value.shape[value.ndim - len(own) :] != own or len(leading) > 1:
                raise GVIError(
                    f"Draws of {name!r} have shape {value.shape}; each site needs the same leading axes, "
                    f"and then its own, here {own}."
                )
        return {k: v.reshape(-1, *layout.latents[k].shape) for k, v in values.items()}, leading.pop()

    def price_of(self, perturbation: Any) -> tuple[float, float]:
        """The price of any function of a dict of draws, and its Monte Carlo error."""
        pool = self.pool
        sites = sites_at(self.fitted, pool.points, names=tuple(self.fitted.layout.latents))
        values = np.asarray(perturbation(sites), float)
        if values.shape != pool.loss.shape:
            raise GVIError(
                f"A perturbation gives one number for each draw: {pool.loss.shape}, not {values.shape}."
            )
        if np.isnan(values[pool.from_q]).any():
            raise GVIError("The perturbation is NaN at some of the posterior's draws.")
        if np.any(values == np.inf):
            return np.inf, 0.0
        if self.joint and self.transports:
            return self._transport_price(*self.joint, values, sites)
        weight, conjugate = self._conjugate()
        prices = [weight * best.value for best in gaps.conjugates(conjugate, pool, values / weight)]
        return prices[0], gaps.jackknife(prices[1:])

    def _transport_price(
        self, weight: float, term: Any, values: np.ndarray, sites: dict[str, np.ndarray]
    ) -> tuple[float, float]:
        """The mean over the prior of the most that a move to any draw gains, less the move's cost."""
        points = self.pool.points
        if not term.convex:
            raise Unavailable(f"{term!r} is not convex in q")
        if not self.pool.from_prior.any():
            raise Unavailable("it needs draws from a proper prior, and the guide's density at them")
        if term.space == "constrained":
            points = np.hstack([sites[name].reshape(len(points), -1) for name in self.fitted.layout.latents])
        gains = np.nanmax(
            values
            - weight * scipy.spatial.distance.cdist(points[self.pool.from_prior], points) ** term.order,
            1,
        )
        return float(gains.mean()), float(gains.std() / np.sqrt(len(gains)))


@sized_jit()
def _unconstrained(fitted: Fitted, centre: Array, values: dict[str, Array]) -> Array:
    others = {name: value for name, value in fitted.layout.unpack(centre).items() if name not in values}

    def point(values: dict[str, Array]) -> Array:
        key = fixed_key()
        run = fitted.program.model.run(
            fitted.data, fitted.setting.params, key, values, unconstrained=others, sum_discrete=False
        )
        return fitted.point_of(run)

    return jax.vmap(point)(values)
