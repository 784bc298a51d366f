"""A divergence between a given guide and a given prior, outside any fit."""

from functools import partial

import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from numpyro.distributions.transforms import biject_to

from numpyro_gvi import LogLoss
from numpyro_gvi.objective import Objective, Setting
from numpyro_gvi.tracing.model import bind_model
from numpyro_gvi.tracing.program import Program


def one_site(prior, size=1):
    """A model with this prior on ``size`` coordinates, and a Gaussian guide in unconstrained space."""

    def model():
        numpyro.sample("theta", prior.expand([size]).to_event(1))
        numpyro.factor("data", 0.0)

    def guide():
        law = dist.Normal(numpyro.param("loc", jnp.zeros(size)), numpyro.param("scale", jnp.ones(size)))
        if prior.support is not dist.constraints.real:
            law = dist.TransformedDistribution(law, biject_to(prior.support))
        numpyro.sample("theta", law.to_event(1))

    return model, guide


class Evaluator:
    """The value that a report would give, as a function of the divergence and the guide's parameters."""

    def __init__(self, model, guide, particles=1):
        bound, self.data = bind_model(model, (), {})
        self.program, self.particles = Program(bound, guide, self.data), particles
        self.value = jax.jit(self._value, static_argnames="precise")
        self.with_gradient = jax.jit(jax.value_and_grad(partial(self._value, precise=False), 1))

    def _value(self, divergence, params, key, precise=True):
        objective = Objective(LogLoss(), divergence)
        noise = self.program.noise(key, self.particles, simple=objective.couples_rows)
        terms = objective.terms(
            self.program, self.data, Setting(params, None, {}, 0), noise, key, precise=precise
        )
        return sum(terms.divergences.values())

    def repeated(self, divergence, params, repeats=16, precise=True):
        """The mean of repeated estimates and of their gradients, each with its standard error."""
        once = jax.value_and_grad(lambda params, key: self._value(divergence, params, key, precise))
        keys = jax.random.split(jax.random.key(0), repeats)
        found = jax.device_get(
            jax.jit(lambda params: jax.lax.map(lambda key: once(params, key), keys))(params)
        )
        return jax.tree.map(lambda x: x.mean(0), found), jax.tree.map(
            lambda x: x.std(0) / repeats**0.5, found
        )

    def routes(self, divergence):
        return Objective(LogLoss(), divergence).plan(self.program).estimators


def isotropic(loc, scale, size=1):
    return {"loc": jnp.full(size, float(loc)), "scale": jnp.full(size, float(scale))}
