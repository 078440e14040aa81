"""The posterior in whitened coordinates, as a PyMC model that `pm.sample` can take."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph import Apply, Op, Variable

from pymc_em.estep.contract import EStep
from pymc_em.mcmc.marginal import log_posterior
from pymc_em.mcmc.whitening import Whitening
from pymc_em.structure.blueprint import Blueprint, Prior
from pymc_em.structure.problem import Problem
from pymc_em.structure.space import Space

NAME = "whitened_parameters"


@dataclass(frozen=True, eq=False)
class Density:
    """The log-posterior and its gradient from the E-step, by Fisher's identity."""

    whitening: Whitening
    space: Space
    prior: Prior
    e_step: EStep

    def __call__(self, q: np.ndarray) -> tuple[float, np.ndarray]:
        with np.errstate(all="ignore"):
            u = self.whitening(q)[None]
            x = self.space.natural(u)
            log_prior, slope = self.prior(x)
            if log_prior[0] > -np.inf:
                expectation = self.e_step.expect(x)
                height = log_prior[0] + expectation.log_likelihood[0]
                slope = self.space.gradient(u, x, slope + expectation.q(x)[1])[0]
                if np.isfinite(height + slope.sum()):
                    return height, self.whitening.pull_back(slope)
        return -np.inf, np.zeros_like(q)


class DensityOp(Op):
    """Gives a `Density` and its gradient from one call."""

    def __init__(self, density: Density):
        self.density = density

    def make_node(self, q: Variable) -> Apply:
        return Apply(self, [q], [pt.dscalar(), q.type()])

    def perform(self, node: Apply, inputs: list[np.ndarray], outputs: list[list[Any]]) -> None:
        height, outputs[1][0] = self.density(inputs[0])
        outputs[0][0] = np.asarray(height)

    def pullback(self, inputs: Any, outputs: Any, cotangents: Any) -> list[Variable]:
        return [cotangents[0] * outputs[1]]


def stepwise_model(density: Density) -> pm.Model:
    """A model that calls the E-step for each gradient, so it has nothing to compile."""
    with pm.Model(model=None) as model:
        q = pm.Flat(NAME, shape=density.whitening.size)
        pm.Potential("posterior", DensityOp(density)(q.astype("float64"))[0])
    return model


def graph_model(whitening: Whitening, blueprint: Blueprint, problem: Problem) -> pm.Model:
    """The same density as a graph, for any of PyMC's samplers and backends."""
    with pm.Model(model=None) as model:
        q = pm.Flat(NAME, shape=whitening.size)
        pm.Potential("posterior", log_posterior(blueprint, problem, whitening(q, pt)))
    return model
