"""Starts that give the state which a fit would miss least to the places where it may gain most."""

from functools import cached_property

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from pymc_em.optimize.starts import partitions
from pymc_em.optimize.starts.clumps import CLUMP, Clumps
from pymc_em.optimize.starts.dense_clusters import dense_clusters, may_have_dense_clusters
from pymc_em.optimize.starts.features import group_means
from pymc_em.optimize.starts.initializer import InitialAssignment
from pymc_em.optimize.starts.split_merge import REDRAW, RESIZE, SPLIT, SplitMerge
from pymc_em.optimize.thresholds import SPARE

LONE_SITE = "lone site"
LOCAL_MOVES = (REDRAW, RESIZE, LONE_SITE, CLUMP)
"""These change the best fit so little that their return to it says nothing of other optima."""
MOST_LONE_SITES, MOST_GROUPS = 8, 50
SPELLS, SPELLS_OF_A_LENGTH = (4, 8, 16), 3
FEW_SITES, FEW_PER_PARAMETER = 30, 8
"""A state with fewer sites than either has several optima of its own."""
N_RESIZES = 3

type Starts = list[InitialAssignment]


class SpareState:
    """That state of one component set, in a fit whose objective is `logp`."""

    def __init__(self, moves: SplitMerge, logp: float):
        self.moves, self.logp = moves, logp
        self.initializer, self.objective = moves.initializer, moves.initializer.objective
        self.clumps = Clumps(moves)
        is_plain = not (moves.component_set.sparse or self.objective.problem.effects)
        self._unhalved = [moves.features.response, moves.neg_logp[:, None]] * is_plain

    @cached_property
    def _cheapest(self) -> tuple[int, float]:
        return self.moves.cheapest()

    @property
    def state(self) -> int:
        return self._cheapest[0]

    @property
    def loss(self) -> float:
        """What the objective loses without it."""
        return self.logp - self._cheapest[1]

    def is_spare(self) -> bool:
        """Whether that is less than `SPARE` nats, and one for each of its parameters."""
        n_parameters = self.moves.component_set.own[self.state].sum()
        return self.loss < (SPARE + n_parameters) * self.objective.weight_scale

    def _may_repay(self, gain: float) -> bool:
        """Whether a gain with the others held may outweigh the loss, once they all move."""
        return 3 * gain > self.loss - self.objective.weight_scale

    def planned(self) -> Starts:
        """The moves that are worth making in any case."""
        moves, starts = self.moves, self.to_dense_clusters()
        few = np.maximum(FEW_PER_PARAMETER * moves.component_set.own.sum(1), FEW_SITES)
        if self.clumps.are_possible and self.is_spare():
            starts += self.clumps.starts(10, self.state)
        elif (moves.mass < few).any():
            starts += self.clumps.starts()
        if moves.may_resize:
            starts += map(moves.resized, np.flatnonzero(moves.mass < few).tolist() * N_RESIZES)
        starts += self._to_lone_sites()
        if (steps := self._steps()) is not None:
            starts += self._to_alternate_steps(steps[:, None]) + self._to_visits()
            starts += self._to_spells()
        return starts + self.to_halves() if self._unhalved and self.is_spare() else starts

    def to_dense_clusters(self, every: bool = False) -> Starts:
        """Give it to each that may repay it, or to `every` one. Softening would widen a cluster."""
        if not may_have_dense_clusters(self.objective.problem):
            return []
        moves = self.moves
        return [
            moves.given(np.isin(np.arange(len(moves.r)), sites), self.state, CLUMP)
            for gain, sites in dense_clusters(moves.features, moves.neg_logp)
            if every or self._may_repay(gain)
        ]

    def to_halves(self) -> Starts:
        """Give it half of each other state: by value at first, then by misfit, and then no more.

        Random picks would favour the heavy states.
        """
        return self._halves(self._unhalved.pop(0)) if self._unhalved else []

    def _halves(self, points: np.ndarray) -> Starts:
        moves, starts, merged = self.moves, [], self.moves.without(self.state)
        for state in np.flatnonzero(merged.max(0) > 0.5).tolist():
            along = partitions.most_correlated(points, merged[:, state] * moves.features.weights)
            moves.halve(r := merged.copy(), [state, self.state], along, True)
            starts.append(moves.start(SPLIT, self.initializer.softened(r)))
        return starts

    def _to_lone_sites(self) -> Starts:
        """Give it to the worst outliers, or to the groups that gain most; of a few, to each."""
        moves, own, problem = self.moves, self.moves.component_set, self.objective.problem
        are_groups = max(term.n_rows for term in problem.terms) >= 3 * len(moves.r)
        has_scale = self.initializer.has_own_scale(own)
        if (has_scale and not are_groups) or own.sparse or problem.effects or not self.is_spare():
            return []
        usual = moves.r @ (moves.neg_logp * moves.features.weights @ moves.r / moves.mass)
        sites = np.unique(usual - moves.neg_logp, return_index=True)[1]
        if has_scale and len(sites) > 2 * MOST_GROUPS:  # A tight group fits better than usual.
            sites = np.r_[sites[:MOST_GROUPS], sites[-MOST_GROUPS:]]
        elif not (has_scale or moves.has_few_sites):
            sites = sites[:MOST_LONE_SITES]
        starts = [moves.given(np.arange(len(moves.r)) == s, self.state, LONE_SITE) for s in sites]
        if moves.has_few_sites or len(starts) <= MOST_LONE_SITES:
            return starts
        return [starts[n] for n in np.argsort(-self.initializer.logps(starts))[:MOST_LONE_SITES]]

    def _steps(self) -> np.ndarray | None:
        """The time of each site, if this is a spare state of plain chains."""
        own, problem = self.moves.component_set, self.objective.problem
        times = [label.times for label in own.labels if label.times is not None]
        if len(times) < len(own.labels) or own.sparse or problem.effects or not self.is_spare():
            return None
        return np.concatenate(times)

    def _to_alternate_steps(self, steps: np.ndarray) -> Starts:
        """In a chain it may take turns with another state, which no split by value shows."""
        # Each spell may begin with either state, so the turns are tried in two phases.
        phases = steps % 2.0, (steps + steps // 16) % 2.0
        return [start for points in phases for start in self._halves(points)]

    def _to_visits(self) -> Starts:
        """Or it may take whole visits to another state, that differ in their mean or spread."""
        response, states = self.moves.features.response, self.moves.without(self.state).argmax(1)
        visits = np.cumsum(np.diff(states, prepend=states[0]) != 0)

        def means(groups: np.ndarray, values: np.ndarray) -> np.ndarray:
            return group_means(groups, groups.max() + 1, values.T).T[groups]

        squares = (response - means(states, response)) ** 2
        return self._halves(means(visits, response)) + self._halves(means(visits, squares))

    def _to_spells(self) -> Starts:
        """Or it may take a few steps in a row, that are more alike than the fit expects."""
        moves, found = self.moves, []
        if len(sites := np.arange(len(moves.r))) < max(SPELLS) or not self.clumps.are_possible:
            return []
        for length in SPELLS:
            windows = sliding_window_view(sites, length)
            spread = np.log(moves.features.response[windows].var(1) + 1e-12).sum(1) / 2
            gains = moves.neg_logp[windows].mean(1) - spread
            for _ in range(SPELLS_OF_A_LENGTH):
                found.append(windows[first := gains.argmax()])
                gains[max(first - length, 0) : first + length] = -np.inf
        return [moves.given(np.isin(sites, own), self.state, CLUMP) for own in found]
