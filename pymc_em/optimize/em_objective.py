"""An objective with the M-step that suits it."""

from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
from scipy.special import softmax

from pymc_em.estep.contract import MakeMarginal, Marginal, Responsibilities
from pymc_em.model.model_graph import ModelGraph
from pymc_em.model.properties.shapes import ShapeLimits
from pymc_em.model.types.ranges import parts_of
from pymc_em.model.types.space import ParameterSpace
from pymc_em.mstep.newton import FD_STEP_IN_SE
from pymc_em.mstep.penalized_q import PenalizedQ
from pymc_em.mstep.shear import times
from pymc_em.mstep.step import HESSIAN_LIFE, MStep
from pymc_em.optimize.curves import fitted_curves
from pymc_em.optimize.objective import START_MARGIN, Objective
from pymc_em.optimize.pooling import at_edges_of_plateaus, pooled_fit, possible_point, start_q

MOST_BISECTED = 4
"""Bisection takes one coordinate of each block at a time, so the blocks must be this narrow."""
FEW_COEFFICIENTS = 10
"""A random start moves each of more coefficients by less."""


@dataclass(frozen=True, eq=False)
class EMObjective(Objective):
    """All that EM needs."""

    m_step: MStep
    pooled: np.ndarray
    """The fit in which all components share all rows: the data's location and scale."""
    shifts: np.ndarray
    """(fit, coordinate): from there to each equally good fit of the curves. The first is zero."""
    guide: Objective
    """Where those were found: on a coreset, if the data are large."""

    @staticmethod
    def prepare(objective: Objective, start: np.ndarray | None = None) -> "EMObjective":
        """Choose the M-step, and make the pooled fit. Any curves are known to fit at `start`."""
        choose = partial(MStep, triangles=objective.triangles, shapes=objective.shapes)
        starts = fitted_curves(objective, possible_point(objective)) if start is None else start
        typical = starts[:1]
        free, held = start_q(objective, typical, {})
        u = pooled_fit(choose(free, typical[0]), held, typical, objective.weight_scale)
        if objective.marginal.traits.needs_mode:  # One long step may leave the latents without one.
            u = u if objective.marginal.is_possible(objective.space.constrain(u[0])) else typical
        u = objective.off_boundary(at_edges_of_plateaus(objective, held, u), held)
        # Under even labels the links of ``a - d`` and ``a + d`` would cancel, and be missed.
        uneven = {
            v.name: np.broadcast_to(
                softmax(np.linspace(0, 0.3, v.n_states)), (1, v.size, v.n_states)
            )
            for v in objective.problem.labels
        }
        m_step = choose(start_q(objective, u, uneven)[0], u[0])
        return EMObjective(*_fields(objective), m_step, u[0], starts - typical, objective)

    @cached_property
    def triangles(self) -> list[np.ndarray]:
        return self.m_step.triangles

    @cached_property
    def shapes(self) -> ShapeLimits:
        return self.m_step.shapes

    @cached_property
    def start_limits(self) -> tuple[np.ndarray, np.ndarray]:
        """They take in the pooled fit, with room below it in a wide interval."""
        low, high = super().start_limits
        room = START_MARGIN * (self.space.intervals & (self.space.origin == 0))
        return np.minimum(low, self.pooled - room), np.maximum(high, self.pooled)

    @cached_property
    def loadings(self) -> np.ndarray:
        """Without latents: whether each coefficient stays at zero when pooled, as on a saddle."""
        newton = self.m_step.newton
        at_saddle = bool(newton and newton.at_saddle and not self.problem.latents)
        return self.space.coefficients & (self.pooled == 0) & at_saddle

    @cached_property
    def pooled_hessians(self) -> np.ndarray | None:
        """Without latents the pooled fit is an optimum, whose wide Hessians serve every start."""
        if self.problem.latents or self.loadings.any() or self.m_step.life == HESSIAN_LIFE:
            return None
        u = self.pooled[None]
        q, kept = self.evaluate(self.space.constrain(u)).q, np.zeros((1, self.m_step.n_kept))
        self.m_step.propose_at_once(q, u, kept, np.ones(1, bool))
        return kept

    def extended_to(self, other: Objective) -> "EMObjective":
        """Another objective in the same space, with this one's M-step."""
        return EMObjective(*_fields(other), self.m_step, self.pooled, self.shifts, self.guide)

    def restricted(self, space: ParameterSpace) -> "EMObjective":
        """`in_space`, with an M-step for that space."""
        x, guide = space.with_fixed(self.space.constrain(self.pooled)), self.guide.in_space(space)
        is_kept = self.model_graph.curves and guide.marginal.is_possible(x)
        start = space.unconstrain(x[None]) if is_kept else None
        return EMObjective.prepare(guide, start).extended_to(self.in_space(space))

    def random_moves(self, sizes: np.ndarray, draws: np.ndarray) -> np.ndarray:
        """The `draws` (start, coordinate) times about these `sizes`."""
        space, newton = self.space, self.m_step.newton
        of_one_row = self.m_step.spreads(self.pooled, self.work)
        if (share := FEW_COEFFICIENTS / max(space.coefficients.sum(), 1)) < 1:
            # The moves of many add up in a row, and saturate its link. Latents' scales still vary.
            shrinks = space.coefficients | (not self.problem.latents)
            sizes = np.where(shrinks, np.fmin(sizes, share * of_one_row), sizes)
        sizes = np.where(self.loadings, of_one_row, sizes)
        # An interval around zero is a vague prior on a coefficient. Any other says where to look.
        is_vague = space.intervals & (space.origin < 0) & (space.origin + space.span > 0)
        if not (newton and newton.shear):
            return np.where(is_vague, np.fmin(sizes, of_one_row), sizes) * draws
        # The coefficients of raw years are huge, and cancel only along these axes.
        axes, steps = newton.shear
        of_one_row, moves = steps / FD_STEP_IN_SE * self.work**0.5, sizes * draws
        is_plain = newton.has_units & (is_vague | ~space.unitless)
        return times(is_plain * np.fmin(sizes, of_one_row) * draws, axes) + ~is_plain * moves

    def start_from(self, responsibilities: Responsibilities, u: np.ndarray) -> np.ndarray:
        """The M-step from each `u`, with the labels' probabilities taken as given."""
        u = self.off_boundary(u)
        for batch in parts_of(len(u), self.batch_size):
            own = {name: p[batch] for name, p in responsibilities.items()}
            q = start_q(self, u[batch], own)[1]
            u[batch] = self.off_boundary(self._maximised(q, u[batch]), q)
        return u

    def _maximised(self, q: PenalizedQ, start: np.ndarray) -> np.ndarray:
        """While the large terms of a sum settle, a small one may sink to where it has no slope."""
        maximise = partial(self.m_step.maximise, precision=self.weight_scale, most_sweeps=8)
        u, sunk = maximise(q, start), np.zeros(start.shape, bool)
        newton = None if self.problem.effects else self.m_step.newton
        if newton and newton.n_points <= MOST_BISECTED and self.may_kink:
            u = maximise(q, newton.bisected(q, u))
        sunk[:, self.summands] = (u < start - 1)[:, self.summands]
        if sunk.any():
            sunk &= np.abs(q(u).gradient) < self.weight_scale
        if (at := np.flatnonzero(sunk.any(1))).size:
            u[at] = maximise(q.take(at), np.where(sunk, start, u)[at])
        return u


def _fields(plain: Objective) -> tuple[ModelGraph, Marginal, MakeMarginal, float]:
    return plain.model_graph, plain.marginal, plain.make_marginal, plain.weight_scale
