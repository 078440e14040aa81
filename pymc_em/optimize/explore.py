"""Decide which starts to try, and when enough have been tried."""

import numpy as np

from pymc_em.optimize.context import SearchContext
from pymc_em.optimize.labels.components import ComponentSet
from pymc_em.optimize.labels.ordering import favoured
from pymc_em.optimize.multistart import MultiStart
from pymc_em.optimize.scanning.peaks import scan_for_peaks
from pymc_em.optimize.solvers.run import Run
from pymc_em.optimize.starts import partitions
from pymc_em.optimize.starts.arithmetic import (
    by_residuals,
    in_runs,
    of_counts,
    shifted,
    swapped_within,
)
from pymc_em.optimize.starts.dense_clusters import may_have_dense_clusters
from pymc_em.optimize.starts.initializer import InitialAssignment, Initializer
from pymc_em.optimize.starts.rivals import Rivals, spares_of
from pymc_em.optimize.starts.spare_state import LONE_SITE, SpareState
from pymc_em.optimize.starts.split_merge import SplitMerge, moves_from
from pymc_em.optimize.starts.subsets import from_subsets
from pymc_em.optimize.thresholds import (
    BUDGET,
    CLOSE,
    FIRST_ROUND,
    FRUITLESS_STARTS,
    MANY_OPTIMA,
    MOST_MOVES_BY_WIDTH,
    MOST_STARTS,
    RIVALS_AFTER,
    STARTS_PER_MOVE,
    VISIBLE,
)

ROUND_WORK = 1_500_000
"""Starts share a pass, so a round takes as many as keep it near this size."""
ROUND_SIZES = (5, 64)
PASS_WORK = 80_000
"""Up to this size, the starts of a round cost less than the calls of its passes."""
STARTS_PER_CLUMPS = 8
"""A late round has one search for clumps for so many of its starts."""
ENOUGH = 0.85
"""Of the starts that close optima ask for. The rest would not repay a round of their own."""
UNLABELLED_WORK = 16_000
"""The same without labels, where further starts seldom find anything."""


def explore(
    multistart: MultiStart, rng: np.random.Generator, given: np.ndarray, n_starts: int | None
) -> None:
    """Add starts to the search. `given` is `x` from `initvals`, NaN where there is none."""
    Explorer(multistart, rng, given).run(n_starts and n_starts + len(multistart.runs))
    if n_starts is None and multistart.options.tol:
        if len(u := of_counts(multistart.objective, multistart.context.base_point, rng)):
            multistart.enter(u, ["consecutive states"] * len(u))
        if len(u := from_subsets(multistart.objective, multistart.context.base_point, rng)):
            multistart.enter(u, ["subsample"] * len(u))
        scan_for_peaks(multistart)
    _climb_relabelled(multistart)


def climb_to_dense_clusters(
    coreset_runs: MultiStart, full_runs: MultiStart, rng: np.random.Generator
) -> None:
    """Look on more rows for dense clusters, of which a coreset keeps too few.

    Such a cluster must gain what the fit loses by the component that it takes. The greater that
    loss, the smaller the sample that shows the cluster.
    """
    full, small = full_runs.objective, coreset_runs.objective
    if not may_have_dense_clusters(full.problem) or not (lead := coreset_runs.lead):
        return
    initializer = Initializer(coreset_runs.context, coreset_runs.context.base_point, rng)
    spares = spares_of(initializer, lead)
    loss = min((spare.loss for spare in spares), default=np.inf) - coreset_runs.noise
    units, visible = full.problem.units, VISIBLE * full.problem.units.weights.mean()
    share = visible / max(loss, visible)
    if share * full.work <= small.work:
        return
    kept = rng.random(len(units)) < max(share, 1 / len(units))
    for part in units.parts:
        kept[part.units] |= not (part.counted and kept[part.units].any())
    sample = full.on_units(np.flatnonzero(kept), units.weights[kept] / share)
    context = SearchContext(sample, sample)
    initializer, lead = Initializer(context, context.base_point, rng), full_runs.best or lead
    while True:
        spares = spares_of(initializer, lead)
        if starts := [start for spare in spares for start in spare.to_dense_clusters(every=True)]:
            full_runs.enter(initializer.points(starts), [start.origin for start in starts])
        if not (best := full_runs.best) or lead in full_runs.reached(best):
            return
        lead = best


def _climb_relabelled(multistart: MultiStart) -> None:
    """Where the priors tell the states apart, climb again from the labelling that they favour."""
    objective, prior = multistart.objective, multistart.objective.prior
    for _ in range(3):
        best = multistart.best
        if not best or not prior.factors or multistart.options.tol == 0 or multistart.ranked_by_bic:
            return
        u = favoured(multistart.context, best.u)
        before, after = prior(objective.space.constrain(np.stack([best.u, u])))[0]
        if after <= before + 1e-6:
            return
        multistart.enter(u[None], ["relabelled"])


def _starts_for_moves(component_set: ComponentSet, n_rows: int) -> float:
    """Any component may take over from any other, and a few wide ones have as many places to go."""
    count, width = len(component_set.components), int(component_set.own.sum(1).max())
    n_moves = max(count * (count - 1), min(width, MOST_MOVES_BY_WIDTH) * (count > 1))
    # A state of a chain also has its transitions, where that of a mixture has one weight.
    width += max(int(component_set.weights.sum()) // component_set.n_states - 1, 0)
    return n_moves * STARTS_PER_MOVE * np.clip(width, 2, 4) * np.log(n_rows)


class Explorer:
    """Rounds of starts: fresh ones first, then mostly moves from the best fit."""

    def __init__(self, multistart: MultiStart, rng: np.random.Generator, given: np.ndarray):
        self.multistart, self.objective, self.given = multistart, multistart.objective, given
        context, work = multistart.context, multistart.objective.cost
        self.initializer = Initializer(context, context.base_point, rng)
        self.component_sets, self.rng = context.component_sets, rng
        self.n_rows = max(term.n_rows for term in self.objective.problem.terms)
        self.size = self.objective.space.size * self.n_rows
        """Parameters times rows."""
        self.round_size = int(np.clip(ROUND_WORK // max(work, self.size / 4), *ROUND_SIZES))
        newton = multistart.objective.m_step.newton
        work *= max(newton.n_points // 8, 1) if newton else 1  # A wide Hessian outweighs the pass.
        unlabelled = int(np.clip(UNLABELLED_WORK // work, 2, 6))
        # Without a quick Q each start is costly, so labels count only if states can trade places.
        has_q = self.objective.marginal.traits.has_quick_q
        self.is_rugged = bool(self.component_sets and (has_q or context.symmetries))
        labelled = min(FIRST_ROUND if has_q else FIRST_ROUND // 2, self.round_size)
        self.first_size = labelled if self.is_rugged else unlabelled
        self.lead: Run | None = None
        self.n_before = 0
        """The starts that came before the round which found the lead."""
        self.moves: list[SplitMerge] = []
        self.spares: list[SpareState] = []
        self.rivals = Rivals(self.initializer)
        self.planned: list[InitialAssignment] = []
        """Moves from the lead that are made in any case, before random ones."""

    def run(self, n_starts: int | None) -> None:
        multistart, first = self.multistart, True
        self.objective.marginal.forget()
        if n_starts is None and self._hopeless():
            return
        size = min(self.first_size, (n_starts or MOST_STARTS) - len(multistart.runs))
        while size > 0:
            n_before = len(multistart.runs)
            self._round(size, first)
            if not (self.is_rugged or n_starts):
                multistart.certify(every=True)
            lead, first = multistart.lead, False
            if not n_starts and self._is_spent(lead):
                return
            if lead and self.lead not in multistart.reached(lead):
                self.lead, self.n_before, self.moves = lead, n_before, []
            wanted = n_starts - len(multistart.runs) if n_starts else self._wanted()
            # A round cannot build on its own gains, so it is small while those are frequent.
            small = max(2 * FIRST_ROUND, PASS_WORK // self.objective.work)
            size = min(wanted, self.round_size, max(small, self._n_fruitless))

    @property
    def _n_fruitless(self) -> int:
        return sum(run.origin != LONE_SITE for run in self.multistart.runs[self.n_before :])

    @property
    def _n_components(self) -> int:
        best = self.multistart.best
        count = sum(max(len(own.components), 2) for own in self.component_sets) or 1
        return count - (self.multistart.diagnosis(best).n_emptied if best else 0)

    def _is_spent(self, lead: Run | None) -> bool:
        """Whether the search is over its budget, and its last round has gained little."""
        multistart, size = self.multistart, self.size * max(self._n_components, 10)
        if not (lead and self.lead and multistart.best) or len(multistart.runs) * size < BUDGET:
            return False
        return multistart.score(lead) < multistart.score(self.lead) + multistart.noise

    def _hopeless(self) -> bool:
        """Whether the data have no spread somewhere, and the model does not make up for it."""
        multistart = self.multistart
        if not multistart.context.fault_in_data or multistart.options.tol == 0:
            return False
        self._round(1, first=False)
        collapse = multistart.diagnosis(multistart.runs[-1]).collapse
        return bool(collapse and collapse.unbounded)

    def _wanted(self) -> int:
        """How many more starts the evidence calls for."""
        multistart = self.multistart
        if len(multistart.runs) >= MOST_STARTS or multistart.options.tol == 0:
            return 0
        n_components = self._n_components
        needed = FRUITLESS_STARTS * n_components**0.5 * multistart.chance_of_better()
        if self.lead and self.is_rugged and not multistart.ranked_by_bic:
            for_moves = sum(_starts_for_moves(own, self.n_rows) for own in self.component_sets)
            for_moves *= multistart.chance_of_better(CLOSE)
            for_moves *= max(multistart.n_seen_once(self.lead, CLOSE) / MANY_OPTIMA, 1)
            needed = max(needed, for_moves if self._n_fruitless < ENOUGH * for_moves else 0)
        is_costly = self.first_size == 2 or not self.objective.marginal.traits.has_quick_q
        if is_costly and self.objective.problem.effects and not self.is_rugged:
            needed = 10 * multistart.chance_of_better()  # Two starts that agree are then enough.
        self._prepare_moves()
        if self.is_rugged and not (is_costly or multistart.ranked_by_bic):
            # Fresh starts may all agree on where a spare component goes, though it has many places.
            least = FIRST_ROUND * n_components
            if self.lead and not any(spare.clumps.are_possible for spare in self.spares):
                # Only random moves can then try those places, if they are seen to differ.
                least *= 2 if multistart.rivals(self.lead) else 1
            if needed < least and any(spare.is_spare() for spare in self.spares):
                needed = least
        missing = round(needed) - self._n_fruitless
        return max(missing, self.first_size) if missing > 0 else len(self.planned)

    def _prepare_moves(self) -> None:
        if self.lead and self.component_sets and not self.moves:
            diagnosis = self.multistart.diagnosis(self.lead)
            if diagnosis.states:
                diagnosis = self.multistart.own_diagnosis(self.lead)
            self.moves = moves_from(self.initializer, self.lead, diagnosis)
            logp = self.lead.objective
            self.spares = [SpareState(own, logp) for own in self.moves]
            self.planned = [start for spare in self.spares for start in spare.planned()]
            for own in self.moves:
                self.planned += own.close_swaps(logp) + swapped_within(own, logp)
                self.planned += shifted(own) + by_residuals(own)
                self.planned += [] if self.n_before else in_runs(own)

    def _round(self, size: int, first: bool) -> None:
        own_start = self.objective.model_graph.own_start
        special = [("initvals", self.given), ("initval", own_start)] if first else []
        special = [(name, x) for name, x in special if not np.isnan(x).all()][:size]
        if self.component_sets:
            starts = self._assignments(size)
            u, origins = self.initializer.points(starts), [start.origin for start in starts]
        else:
            u, origins = self.initializer.scattered(size), ["scattered"] * size
        for start, (name, x) in zip(range(size - 1, -1, -1), special):
            u[start], origins[start] = self._completed(x, u[0]), name
        if first and not np.isnan(self.given).all():
            for start in range(1, size - len(special), 2):
                u[start], origins[start] = self._completed(self.given, u[start]), "initvals"
        self.multistart.enter(u, origins)

    def _completed(self, x: np.ndarray, u: np.ndarray) -> np.ndarray:
        space = self.objective.space
        found = space.unconstrain(space.with_fixed(np.where(np.isnan(x), space.constrain(u), x)))
        return np.where(np.isnan(found), u, found)

    def _assignments(self, size: int) -> list[InitialAssignment]:
        """Planned moves, then random ones. Half of those use rivals, if there are any."""
        self._prepare_moves()
        is_late = self.moves and len(self.multistart.runs) >= RIVALS_AFTER
        rivals = self.multistart.rivals(self.lead) if self.lead and is_late else []
        of_rivals = self.rivals.in_turn(rivals, self.lead.objective if self.lead else np.inf)
        if is_late and not self.planned:
            for turn in range(max(size // STARTS_PER_CLUMPS, 1) if rivals else 1):
                for spare in next(of_rivals) if turn % 2 else self.spares:
                    self.planned += spare.clumps.starts() if rivals or spare.is_spare() else []
        for spare in self.spares:
            if len(self.planned) + len(spare.moves.states) <= size + 1:  # They fit in this round.
                self.planned += spare.to_halves()
        starts, self.planned = self.planned[:size], self.planned[size:]
        odds = np.array([own.n_states - 1.0 for own in self.component_sets])
        for turn in range(size - len(starts)):
            if not self.moves or turn % (6 if rivals else 3) == 2:
                starts.append(self.initializer.fresh())
                continue
            which = int(partitions.draw(self.rng, odds))
            if rivals and turn % 2:
                rival = next(of_rivals)[which].moves
                crossed = turn % 6 == 1
                starts.append(self.moves[which].borrow_from(rival) if crossed else rival.propose())
            else:
                starts.append(self.moves[which].propose())
        failing = self.multistart.runs and not self.multistart.best
        return [self.initializer.untied(start) for start in starts] if failing else starts
