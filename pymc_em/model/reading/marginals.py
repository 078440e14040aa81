"""Multivariate distributions given some of their cells: their density, and that of the others."""

from typing import Protocol

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.dist_math import check_parameters, logpow
from pymc.distributions.multivariate import quaddist_chol
from pytensor.graph import Variable
from pytensor.tensor.random.op import RandomVariable
from pytensor.tensor.type_other import NoneConst

from pymc_em.model.reading.mixtures import Observation, opened, with_inputs


class PartlyObserved(Protocol):
    """A distribution, with a value of which only the cells flagged `seen` count."""

    def __init__(self, rv: Variable, value: Variable, seen: Variable): ...

    def logp(self) -> Variable:
        """The log-probability of each draw's seen cells."""

    def cells(self) -> tuple[Variable, Variable | float]:
        """Each unseen cell given the seen ones: a univariate distribution, and its multiplier."""


class Elliptical:
    """A normal or Student vector. Unseen cells become independent, of unit scale, and zero."""

    def __init__(self, rv: Variable, value: Variable, seen: Variable):
        parameters = rv.owner.inputs[2:]
        self.nu = parameters[0] if isinstance(rv.owner.op, pm.MvStudentT) else None
        self.mu, self.scale = parameters[-2:]
        self.seen, self.count = seen, seen.sum(-1)
        identity = pt.eye(value.shape[-1])
        rows = pt.switch(seen[..., None], self.scale, identity)
        self.masked = pt.switch(seen[..., None, :], rows, identity)
        self.residual = pt.switch(seen, value - self.mu, 0.0)

    def logp(self) -> Variable:
        distance, log_scale, valid = quaddist_chol(self.residual, 0.0, self.masked)
        nu, count = self.nu, self.count
        if nu is None:
            logp = -(count * np.log(2 * np.pi) + distance) / 2
            return check_parameters(logp - log_scale, valid)
        norm = pt.gammaln((nu + count) / 2) - pt.gammaln(nu / 2) - count * pt.log(nu * np.pi) / 2
        logp = norm - (nu + count) * pt.log1p(distance / nu) / 2
        return check_parameters(logp - log_scale, valid, nu > 0)

    def cells(self) -> tuple[Variable, Variable | float]:
        lower = pt.linalg.cholesky(self.masked)
        across = pt.switch(self.seen[..., None], self.scale, 0.0)
        gain = pt.linalg.solve_triangular(lower, across, lower=True, b_ndim=2)
        white = pt.linalg.solve_triangular(lower, self.residual, lower=True, b_ndim=1)
        mean = self.mu + (gain * white[..., None]).sum(-2)
        variance = pt.diagonal(self.scale, axis1=-2, axis2=-1) - (gain**2).sum(-2)
        if self.nu is None:
            return pm.Normal.dist(mean, pt.sqrt(pt.maximum(variance, 0))), 1.0
        nu = (self.nu + self.count)[..., None]
        variance = variance * (self.nu + (white**2).sum(-1))[..., None] / nu
        return pm.StudentT.dist(nu, mu=mean, sigma=pt.sqrt(pt.maximum(variance, 0))), 1.0


class Compositional:
    """Counts or proportions with a known total. The unseen cells act as one, which has the rest."""

    def __init__(self, rv: Variable, value: Variable, seen: Variable):
        op, self.weights = rv.owner.op, rv.owner.inputs[-1]
        self.rv, self.value, self.seen = rv, value, seen
        self.counted = not isinstance(op, pm.Dirichlet)
        self.dispersed = not isinstance(op, pm.Multinomial)
        self.total = rv.owner.inputs[2] if self.counted else 1.0
        self.rest = self.total - pt.switch(seen, value, 0).sum(-1)
        self.rest_weight = pt.switch(seen, 0.0, self.weights).sum(-1)

    def _cell(self, value: Variable, weight: Variable) -> Variable:
        if not self.counted:
            logp = logpow(value, weight - 1) - pt.gammaln(weight)
        elif self.dispersed:
            logp = pt.gammaln(value + weight) - pt.gammaln(weight) - pt.gammaln(value + 1)
        else:
            logp = logpow(weight, value) - pt.gammaln(value + 1)
        return pt.switch(pt.lt(value, 0), -np.inf, logp)

    def logp(self) -> Variable:
        cells = pt.switch(self.seen, self._cell(self.value, self.weights), 0.0).sum(-1)
        whole = self._cell(pt.as_tensor(self.total), self.weights.sum(-1))
        lumped = cells + self._cell(self.rest, self.rest_weight) - whole
        return pt.switch(self.seen.all(-1), pm.logp(self.rv, self.value, warn_rvs=False), lumped)

    def cells(self) -> tuple[Variable, Variable | float]:
        rest, weight = self.rest[..., None], self.rest_weight[..., None]
        if not self.dispersed:
            return pm.Binomial.dist(rest, pt.minimum(self.weights / weight, 1)), 1.0
        if self.counted:
            return pm.BetaBinomial.dist(self.weights, weight - self.weights, rest), 1.0
        return pm.Beta.dist(self.weights, weight - self.weights), rest


def marginal_of(rv: Variable) -> type[PartlyObserved] | None:
    """How to take the marginals of `rv`, if we know."""
    if isinstance(rv.owner.op, pm.MvNormal | pm.MvStudentT):
        return Elliptical
    if isinstance(rv.owner.op, pm.Multinomial | pm.Dirichlet | pm.DirichletMultinomial):
        return Compositional
    return None


def density(rv: Variable, observation: Observation) -> Variable:
    """The log-probability of each draw: PyMC's own, unless some of its cells are unseen."""
    if observation.seen is not None and (marginal := marginal_of(opened(rv))):
        return marginal(opened(rv), observation.value, observation.seen).logp()
    if isinstance(rv.owner.op, RandomVariable) and not observation.censoring:
        # The value has every axis, and PyMC would rewrite a graph of the size to broadcast to it.
        rv = with_inputs(rv, [rv.owner.inputs[0], NoneConst, *rv.owner.inputs[2:]])
    return pm.logp(observation.censored(rv), observation.value, warn_rvs=False)
