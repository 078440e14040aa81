"""The exact E-step for shares whose posterior is a Dirichlet, as under multinomial counts.

A unit's log-density is then linear in the logarithms of its shares. So its values at a few anchors
give the concentrations, and the same anchors with signed weights stand for the posterior in Q.
"""

import numpy as np
from scipy.special import digamma, gammaln, log_softmax

from pymc_em.compute.q import Q
from pymc_em.estep.contract import Evaluation, Marginal, Posterior, Responsibilities, Traits
from pymc_em.estep.nodes.integrand import Integrand
from pymc_em.estep.nodes.posterior import posterior_of
from pymc_em.estep.nodes.weighted import Nodes
from pymc_em.model.problem import Problem

LEAST_CONCENTRATION = 1e-9
"""A smaller one is lost in rounding, since the graph subtracts one from it."""
DRAWN_WORK, FEWEST_DRAWS, MOST_DRAWS = 2_000_000, 64, 4096


class DirichletMarginal(Marginal):
    """For a problem in which each unit has one simplex, and no other latent."""

    def __init__(self, problem: Problem):
        self.problem, self.whole, (self.shares,) = problem, Integrand.of(problem), problem.latents
        self.size = self.shares.domain.simplex
        self.owners = self.whole.site_units[:: self.size]
        self.traits = Traits("conjugate", self.size + 1)
        self._logs = log_softmax(2 * np.eye(self.size + 1, self.size), 1)
        self._inverse = np.linalg.inv(np.c_[self._logs, np.ones(self.size + 1)])

    @staticmethod
    def of(problem: Problem) -> "DirichletMarginal | None":
        """The E-step, if the log-density is linear at random shares and parameters."""
        (latent, *others), layout, rng = problem.latents, problem.layout, np.random.default_rng(0)
        if (
            others
            or not (size := latent.domain.simplex)
            or latent.size != size * len(problem.units)
        ):
            return None
        found, logs = DirichletMarginal(problem), log_softmax(3 * rng.normal(size=(8, size)), 1)
        values = layout.unpack(rng.uniform(0.2, 0.8, layout.size)).items()
        x = layout.pack({n: v / v.sum(-1, keepdims=True) if v.ndim else v for n, v in values})
        x = np.stack([x, 1e-6 * x])  # On a large covariate the first would overflow.
        with np.errstate(all="ignore"):
            expected = np.c_[logs, np.ones(len(logs))] @ found._coefficients(x)
            errors = np.abs(found._logps(x, logs) - expected)
        is_sound = (np.abs(expected) < 1e9).all((1, 2))
        is_linear = (errors < 1e-9 * (1 + np.abs(expected))).all((1, 2))
        return found if is_sound.any() and is_linear[is_sound.argmax()] else None

    @property
    def description(self) -> str:
        return f"exact Dirichlet integrals over {self.size} shares"

    def _values(self, logs: np.ndarray, n_starts: int) -> np.ndarray:
        values = np.tile(np.exp(logs), len(self.owners))
        return np.broadcast_to(values, (n_starts, *values.shape))

    def _logps(self, x: np.ndarray, logs: np.ndarray) -> np.ndarray:
        """(start, node, unit), where every unit has the log-shares `logs` (node, share)."""
        parts = (self._values(logs[at], len(x)) for at in self.whole.chunks(x, len(logs)))
        return np.concatenate([self.whole.logps(self.whole.tables(x, own)) for own in parts], 1)

    def _coefficients(self, x: np.ndarray) -> np.ndarray:
        return self._inverse @ self._logps(x, self._logs)

    def _integrals(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The concentrations (start, share, unit), and the log-likelihoods (start, unit)."""
        coefficients = self._coefficients(x)
        alpha, constant = coefficients[:, :-1] + 1, coefficients[:, -1]
        logps = constant + gammaln(alpha).sum(1) - gammaln(alpha.sum(1))
        is_sound = (alpha > LEAST_CONCENTRATION).all(1) & np.isfinite(logps)
        return np.where(is_sound[:, None], alpha, 1), np.where(is_sound, logps, -np.inf)

    def evaluate(self, x: np.ndarray, hard: bool = False) -> Evaluation:
        (alpha, logps), weights = self._integrals(x), self.problem.units.weights
        logs = digamma(alpha) - digamma(alpha.sum(1, keepdims=True))
        signed = self._inverse[:-1].T @ logs + self._inverse[-1][:, None]
        nodes = Nodes(self.whole, np.arange(len(x)), self._values(self._logs, len(x)), signed)
        return Evaluation(x, np.where(weights > 0, logps, 0) @ weights, Q([nodes.share(x)]))

    def q_given(self, x: np.ndarray, responsibilities: Responsibilities) -> Q:
        return self.evaluate(x).q

    def posterior(self, x: np.ndarray, hard: bool = False) -> Posterior:
        (alpha,), (by_unit,) = self._integrals(x[None])
        count = int(np.clip(DRAWN_WORK // self.whole.work, FEWEST_DRAWS, MOST_DRAWS))
        values = self.draw(x, count, np.random.default_rng(0))[self.shares.name]
        weights = np.full((1, count, len(by_unit)), 1 / count)
        nodes = Nodes(self.whole, np.zeros(1, int), values[None], weights)
        posterior = posterior_of(self.problem, x, [nodes], by_unit)
        mean = alpha / alpha.sum(0)
        moments = {"mean": mean, "sd": np.sqrt(mean * (1 - mean) / (alpha.sum(0) + 1))}
        posterior.summaries[self.shares.name] = {
            name: own.T[self.owners].ravel() for name, own in moments.items()
        }
        return posterior

    def draw(
        self, x: np.ndarray, count: int, rng: np.random.Generator, hard: bool = False
    ) -> dict[str, np.ndarray]:
        return {self.shares.name: self._drawn(self._integrals(x[None])[0].repeat(count, 0), rng)}

    def draw_at_each(self, x: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return self._drawn(self._integrals(x)[0], rng)

    def _drawn(self, alpha: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        gammas = np.maximum(rng.standard_gamma(alpha.mT[:, self.owners]), 1e-300)
        return (gammas / gammas.sum(-1, keepdims=True)).reshape(len(alpha), -1)
