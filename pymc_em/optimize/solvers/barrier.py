"""Follow an edge of the likelihood, as where a log-binomial model's largest probability is 1.

The objective has no value beyond it, so this is an interior-point method: the climbs add a
logarithmic barrier whose weight falls towards zero.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.graph import Variable
from pytensor.graph.traversal import ancestors

from pymc_em.graph.freeze import Freezer, constant, free_inputs
from pymc_em.graph.function import Function
from pymc_em.graph.stable import operands, single_value
from pymc_em.model.reading.constraints import FiniteValues
from pymc_em.model.types.term import Factor, Term
from pymc_em.mstep.penalized_q import finite
from pymc_em.optimize.information import whitening_axes
from pymc_em.optimize.local import STEP, LocalObjective
from pymc_em.optimize.objective import Objective
from pymc_em.optimize.solvers.quasi_newton import quasi_newton
from pymc_em.optimize.solvers.run import Run, Status, run_at

WEIGHTS = 1e-1, 1e-2, 1e-3, 1e-4, 1e-5, 1e-6
"""In nats. The optimum under each is about that far below the true one, for each row on an edge."""
ON_EDGE = 1e-4
"""A margin is this small beside the largest of its array."""
INSIDE = 1e-3
"""How far inward the first climb begins at most, in the same terms."""
FAR = 10.0
"""A margin that is not negative at so many times the parameters' sizes is taken never to be."""
MOST_ROUNDS, MOST_ITERATIONS, MOST_COORDINATES = 6, 30, 300


@dataclass(frozen=True)
class Barrier:
    """For a point `u` on an edge. `margins` are arrays that are all positive inside the edges."""

    objective: Objective
    u: np.ndarray
    margins: list[Variable]

    @staticmethod
    def at(objective: Objective, u: np.ndarray) -> "Barrier | None":
        """None if the point is on no edge."""
        if len(u) > MOST_COORDINATES or objective.noisy or objective.smoothness.jumps:
            return None
        move = ON_EDGE * _sizes(objective, u) * np.cos(np.arange(len(u)))
        if np.isfinite(objective.logps(np.stack([u - move, u + move]))).all():
            return None
        every = Barrier(objective, u, [m for t in objective.problem.terms for m in _margins(t)])
        points = u + np.outer([0, -FAR / ON_EDGE, FAR / ON_EDGE], move)
        found = zip(every.margins, every._values(points)) if every.margins else ()
        kept = {m: own[0] for m, own in found if own[0].min() >= 0 and (own < 0).any()}
        is_reached = any(own.min() < ON_EDGE * own.max() for own in kept.values())
        return Barrier(objective, u, list(kept)) if is_reached else None

    def _values(self, u: np.ndarray) -> list[np.ndarray]:
        space = self.objective.space
        point = space.layout.unpack(space.constrain(u))
        return Function(space.layout.inputs, self.margins)(*point.values())

    def weighted(self, weight: float) -> Objective:
        """The objective plus so many nats times the logarithms of the margins."""
        prior, nats = self.objective.prior, weight * self.objective.weight_scale
        logp = Freezer()(nats * pt.add(0.0, *(pt.log(margin).sum() for margin in self.margins)))
        factors = *prior.factors, Factor("barrier", "prior", logp)
        return self.objective.with_prior(replace(prior, factors=factors))

    def all_margins(self, points: np.ndarray) -> np.ndarray:
        """(point, margin), as shares of the largest of their array at the first point."""
        return np.hstack([v.reshape(len(points), -1) / v[0].max() for v in self._values(points)])

    def _inside(self) -> np.ndarray:
        """The best point on the shortest way that takes the rows on an edge inside."""
        steps = 1e-6 * _sizes(self.objective, self.u)
        shares = self.all_margins(self.u + np.vstack([0 * steps, np.diag(steps)]))
        slopes = (shares[1:] - shares[0]).T[shares[0] < INSIDE]
        move = steps * np.linalg.lstsq(slopes, np.full(len(slopes), INSIDE))[0]
        points = self.u + np.outer(0.1 ** np.arange(6), move)
        return points[self.weighted(WEIGHTS[0]).logps(points).argmax()]

    def climb(self, weights: Sequence[float] = WEIGHTS) -> Run | None:
        """The optimum under the last weight, with `axes` that whiten it; None if a climb fails."""
        u, axes = self._inside(), None
        for weight in weights:
            run = run_at(objective := self.weighted(weight), u)
            if not np.isfinite(run.objective):
                return None
            axes = whitening_axes(objective, u) if axes is None else axes
            for _ in range(MOST_ROUNDS):
                before = run.objective
                axes = quasi_newton(
                    objective, run, axes, weight / 100, run.n_iter + MOST_ITERATIONS
                )
                axes = _whitened(LocalObjective(objective, run.u), axes, STEP * weight**0.5)
                if run.objective - before < weight / 100 * objective.weight_scale:
                    break
            if run.status != Status.CONVERGED:
                return None
            u, run.axes = run.u, axes
        return run


def _whitened(local: LocalObjective, axes: np.ndarray, step: float) -> np.ndarray:
    """Measured again. The edge lies at the root of the barrier's weight along such axes."""
    below, above = local.sides(step * axes)
    matrix = finite((below - above) @ axes.T) / (2 * step * local.objective.weight_scale)
    values, vectors = np.linalg.eigh((matrix + matrix.T) / 2)
    return (vectors / np.sqrt(np.maximum(np.abs(values), 1e-6))).T @ axes


def _sizes(objective: Objective, u: np.ndarray) -> np.ndarray:
    return np.abs(u) + objective.space.unitless + 1e-30


def _margins(term: Term) -> Iterator[Variable]:
    """Those of the term's own checks that set the parameters against its data."""
    graph = term.graph
    frozen = Freezer(dict(zip(graph.columns, map(constant, term.columns))))
    for variable in ancestors([graph.logp]):
        if (inputs := operands(variable, ps.Switch)) and single_value(inputs[2]) == -np.inf:
            for margin in FiniteValues(inputs[0]).margins(inputs[0], frozenset([1.0])):
                read = set(ancestors([margin]))
                if graph.draws not in read and not read.isdisjoint(graph.columns):
                    if free_inputs([margin := frozen(margin)]):
                        yield margin
