"""The starts of one search: climb them, judge those that could win, and rank them."""

from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np

from pymc_em.optimize.certificate import certify
from pymc_em.optimize.context import SearchContext
from pymc_em.optimize.degeneracy.diagnosis import Diagnosis, diagnose
from pymc_em.optimize.em_objective import EMObjective
from pymc_em.optimize.solvers.em import NEVER, SHORT_TOL, AcceleratedEM, Until
from pymc_em.optimize.solvers.run import Run, Status
from pymc_em.optimize.solvers.support import relabelled_inside
from pymc_em.optimize.starts.spare_state import LOCAL_MOVES
from pymc_em.optimize.thresholds import (
    CERTIFIED,
    CLOSE,
    CONTENDER,
    CORESET_NOISE,
    HOPE,
    MOST_FINALISTS,
    SAME_OPTIMUM,
    UNSEEN_PER_PROBABILITY,
)
from pymc_em.settings import SearchOptions

LEADING_RUN, SHORT_RUN = 60, 150
PAUSES = (6, 15, 23, 33, 45, 60, 80, 110, 150, 220, 400, 1000, 2500, NEVER)
"""After so many moves, the runs that collapse or lag hopelessly are dropped."""
SPARSE_CHECKS = (12, 25, 60, 150, 400)
SHRUNK = 5.0
"""A scale whose logarithm is nearer than this to the pooled one is not worth checking."""
LEAST_PULL = 0.2
"""In nats for each unit of that logarithm. A collapse gains up to one for each of its rows."""


class MultiStart:
    """Every start so far."""

    def __init__(
        self,
        context: SearchContext,
        objective: EMObjective,
        options: SearchOptions,
        observe: Callable[[Run], None],
        make_solver: Callable[..., AcceleratedEM] | None = None,
    ):
        self.context, self.objective, self.options = context, objective, options
        self.observe, self.make_solver = observe, make_solver or context.make_solver
        self.runs: list[Run] = []
        self.finished: set[Run] = set()
        self._diagnoses: dict[Run, tuple[int, Diagnosis]] = {}
        self._certified: dict[Run, tuple[float, int]] = {}
        """Each certified run's objective before that, and its iterations after."""

    def diagnosis(self, run: Run) -> Diagnosis:
        """The diagnosis on a run, or on one at the same optimum, whose labels may differ."""
        if self._diagnoses.get(run, (None,))[0] != run.n_iter:
            twins = (
                diagnosis
                for other, (n_iter, diagnosis) in self._diagnoses.items()
                if other.status == run.status == Status.CONVERGED
                and n_iter == other.n_iter
                and not diagnosis.vanished.size
                and abs(other.objective - run.objective) < 1e-5 * self.objective.weight_scale
            )
            found = next(twins, None) or self.own_diagnosis(run)
            self._diagnoses[run] = run.n_iter, found
        return self._diagnoses[run][1]

    def _had_fault(self, run: Run) -> bool:
        """Whether the last look at the run, if there was one, found any."""
        return run in self._diagnoses and bool(self._diagnoses[run][1].fault)

    def own_diagnosis(self, run: Run) -> Diagnosis:
        """What is proper on a coreset is proper; a fault there needs a look at every row."""
        if self.context.is_plainly_proper(run):
            return Diagnosis()
        diagnosis = diagnose(self.context.objective, self.context.component_sets, run)
        if diagnosis.fault and self.objective is not self.context.objective and self.options.tol:
            return diagnose(self.objective, self.context.component_sets, run)
        return diagnosis

    def fate(self, run: Run, best: Run) -> str:
        if run is best or abs(self.score(run) - self.score(best)) <= self._margin(best):
            return "best"
        if (run in self.finished or not run.points) and (fault := self.diagnosis(run).fault):
            return fault
        return "lower optimum" if run.status == Status.CONVERGED else "dropped"

    def _margin(self, best: Run) -> float:
        return SAME_OPTIMUM * self.objective.weight_scale + 1e-12 * abs(best.objective)

    def score(self, run: Run) -> float:
        """The objective; under a sparse prior, whose objective has no bound, minus half the BIC."""
        if not self.ranked_by_bic or not run.points:
            return run.objective
        diagnosis, size = self.diagnosis(run), self._sample_size
        dropped = diagnosis.vanished.size + diagnosis.unused.size
        return run.log_likelihoods[-1] + dropped * np.log(max(size, 2)) / 2

    @cached_property
    def _sample_size(self) -> float:
        problem = self.objective.problem
        steps = sum(problem.site_weights(v).sum() for v in problem.labels if v.times is not None)
        return steps or problem.units.weights.sum()

    @cached_property
    def ranked_by_bic(self) -> bool:
        return self.context.has_sparse_prior

    @property
    def best(self) -> Run | None:
        """The highest finished run that is proper. One that has stalled must be clearly higher."""
        margin = CERTIFIED * self.objective.weight_scale
        ranked = sorted(
            (run for run in self.runs if run in self.finished),
            key=lambda run: self.score(run) - margin * (run.status == Status.STALLED),
        )
        return next((run for run in reversed(ranked) if not self.diagnosis(run).fault), None)

    @property
    def lead(self) -> Run | None:
        """The best run, or else the highest of those that only waste components, and fewest."""
        ended = (run for run in self.runs if run in self.finished)
        spare = (run for run in ended if self.diagnosis(run).wastes_a_component)
        return self.best or max(
            spare, key=lambda run: (-self.diagnosis(run).n_wasted, run.objective), default=None
        )

    @property
    def noise(self) -> float:
        """By how much a coreset may misjudge two optima."""
        return CORESET_NOISE * self.objective.space.size**0.5 * self.objective.weight_scale

    def chance_of_better(self, within: float = np.inf) -> float:
        """The probability that the best optimum has not been seen.

        By Good and Turing's estimate, the unseen optima attract as many starts as those that were
        seen once. Each optimum is taken to be the best with odds in proportion to the starts that
        it attracts, and of the seen ones only the best so far is still in question. An optimum
        counts for less by a factor of e for each `within` nats that it lies below that.
        """
        if not (best := self.best):
            return 1.0
        unseen = self.n_seen_once(best, within)
        n_seen = sum(run.origin not in LOCAL_MOVES for run in self.reached(best))
        return unseen / (unseen + max(n_seen, 1))

    def n_seen_once(self, best: Run, within: float) -> float:
        """Of the optima, each weighted as in `chance_of_better`."""
        scores = np.sort([self.score(run) for run in self.runs if run.points])
        apart = np.diff(scores, prepend=-np.inf, append=np.inf) > self._margin(best)
        gaps = (self.score(best) - scores[apart[1:] & apart[:-1]]) / self.objective.weight_scale
        if within < np.inf:
            return np.exp(-gaps[gaps >= 0] / within).sum()
        n_probabilities = self.objective.space.probabilities.sum()
        labelled = bool(self.context.component_sets)
        return len(gaps) + labelled * UNSEEN_PER_PROBABILITY * n_probabilities

    def rivals(self, lead: Run) -> list[Run]:
        """A run at each other optimum that is close below the lead's, or spurious and above it."""
        bar, margin = lead.objective - CLOSE * self.objective.weight_scale, self._margin(lead)
        close = (run for run in self.runs if run.status == Status.CONVERGED and run.objective > bar)
        found, last, top = [], np.inf, self.score(lead)
        for run in sorted(close, key=self.score, reverse=True):
            if (score := self.score(run)) < last - margin and abs(score - top) > margin:
                last = score
                if score < top or self.diagnosis(run).wastes_a_component:
                    found.append(run)
        return found

    def certify(self, every: bool = False) -> None:
        """Certify the best run, and while that gains, those behind it, or `every` other."""
        certified = {run: was for run, (was, n) in self._certified.items() if n == run.n_iter}
        gained, margin = False, SAME_OPTIMUM * self.objective.weight_scale
        while (best := self.best) and not self.diagnosis(best).is_sparse:
            known = np.array([run.objective if every else was for run, was in certified.items()])
            rivals = (
                run
                for run in sorted(self.runs, key=self.score, reverse=True)
                if run not in certified and (np.abs(known - run.objective) > margin).all()
                if not self.diagnosis(run).fault
            )
            further = every or (gained and len(certified) < MOST_FINALISTS)
            run = best if best not in certified else next(rivals, None) if further else None
            if run is None:
                return
            certified[run] = run.objective
            if not self.context.is_plainly_certified(run):
                certify(self.objective, run, self.options, self.observe)
            self._certified[run] = certified[run], run.n_iter
            self.finished.add(run)
            gained |= run.objective > certified[run] + margin

    def reached(self, best: Run) -> list[Run]:
        """The runs that ended at the same optimum."""
        score, margin = self.score(best), self._margin(best)
        return [run for run in self.runs if abs(self.score(run) - score) <= margin]

    def enter(
        self, u: np.ndarray, origins: Sequence[str], parents: Sequence[Run] | None = None
    ) -> list[Run]:
        """Climb from each start for as long as it might win."""
        runs = [Run(o, parent=parents[i] if parents else None) for i, o in enumerate(origins)]
        self.runs += runs
        options = self.options
        if self.objective.prior.support.factors:
            swaps = [swap for symmetry in self.context.symmetries for swap in symmetry.swaps]
            u = relabelled_inside(self.objective, swaps, u)
        solver = self.make_solver(self.objective, u, runs, options, self.observe)
        starts = np.arange(len(runs))
        if len(runs) == 1 or options.tol == 0 or self.ranked_by_bic:
            if self.ranked_by_bic and len(runs) > 1 and options.tol:
                starts = self._leaders_by_bic(solver)
            self._advance(solver, starts, options.tol, options.max_iter)
            self.finished.update(runs)
            return runs
        if self._takes_turns and not self.context.symmetries:
            # The others mostly end where the first does, and may take its curvature from there.
            self._advance(solver, starts[:1], options.tol, min(LEADING_RUN, options.max_iter))
            if runs[0].status == Status.CONVERGED and not self.diagnosis(runs[0]).fault:
                self.finished.add(runs[0])
                solver.leader, starts = runs[0], starts[1:]
        # Where passes are cheap, contenders finish beside the others, and need none of their own.
        tol = max(SHORT_TOL * self.objective.is_costly, options.tol)
        self._advance(solver, starts, tol, min(SHORT_RUN, options.max_iter), drops=True)
        self._finish(solver)
        return runs

    @property
    def _takes_turns(self) -> bool:
        """Whether the starts gain nothing by sharing passes."""
        return bool(self.objective.problem.effects) and self.objective.is_costly

    def _leaders_by_bic(self, solver: AcceleratedEM) -> np.ndarray:
        """Climb roughly, each start for as long as it may catch up by emptying components."""
        options, starts = self.options, np.arange(len(solver.runs))
        scores, bar = np.full(len(starts), -np.inf), -np.inf
        for length in SPARSE_CHECKS:
            tol = max(10 * SHORT_TOL, options.tol)
            self._advance(solver, starts, tol, min(options.max_iter, length))
            before, scores = scores, np.array([self.score(run) for run in solver.runs])
            proper = [self.score(run) for run in self.runs if not self.diagnosis(run).fault]
            bar = max(proper, default=-np.inf) - CONTENDER * self.objective.weight_scale
            starts = np.flatnonzero(scores + 2 * (scores - before) >= bar)
        return np.flatnonzero(scores >= bar)

    def _advance(
        self,
        solver: AcceleratedEM,
        starts: np.ndarray,
        tol: float,
        max_iter: int,
        drops: bool = False,
    ) -> None:
        """Climb, but give up on a run that heads for a collapse or a pole, and would creep on."""
        runs = solver.runs
        done = min((runs[start].n_iter for start in starts), default=0)
        bar, margin = self._bar() if drops else -np.inf, CONTENDER * self.objective.weight_scale
        for pause in (pause for pause in PAUSES if pause > done) if tol else [NEVER]:
            solver.advance(starts, Until(tol, max_iter, pause, bar - margin))
            if tol:
                solver.abandon(self._diverging(runs, starts))
            going = [runs[s].status == Status.RUNNING and runs[s].n_iter < max_iter for s in starts]
            starts = starts[np.array(going, bool)]
            if drops and starts.size:
                starts = self._hopeful(solver, starts, bar := self._bar())
            if not starts.size:
                return

    @cached_property
    def _shrunk(self) -> float:
        """Many components are each that much narrower than the pooled one."""
        n_states = max((own.n_states for own in self.context.component_sets), default=1)
        return SHRUNK + np.log(max(n_states / 10, 1))

    def _diverging(self, runs: list[Run], starts: np.ndarray) -> list[int]:
        if not (going := [start for start in starts if runs[start].status == Status.RUNNING]):
            return []
        scales, context = self.objective.scales, self.context
        u, grads = np.array([(runs[s].u, runs[s].grad) for s in going]).swapaxes(0, 1)
        pulls, falls = grads[:, scales], (u - context.base_point)[:, scales]
        if not context.fault_in_data:
            pulls = np.where((np.abs(falls) > self._shrunk) & (pulls * falls > 0), pulls, 0)
        pulls = np.abs(pulls).max(1, initial=0) / self.objective.weight_scale
        least = 0.01 if self.objective.prior.factors else LEAST_PULL

        def is_lost(found: Diagnosis, pull: float) -> bool:
            collapses = pull > LEAST_PULL and found.collapse and found.collapse.is_lost
            return bool(collapses) or found.fault == "prior pole"

        pulled = ((start, pull) for start, pull in zip(going, pulls.tolist()) if pull >= least)
        return [start for start, pull in pulled if is_lost(self.diagnosis(runs[start]), pull)]

    def _bar(self) -> float:
        """The logp of the best proper optimum that any run has come close to."""
        arrived = [run for run in self.runs if run.status == Status.CONVERGED]
        ranked = sorted(arrived, key=lambda run: -run.objective)
        return next((run.objective for run in ranked if not self.diagnosis(run).fault), -np.inf)

    def _hope(self, run: Run) -> float:
        """A generous guess at where the run will end."""
        if run.status != Status.RUNNING or not run.points:
            return run.objective + CONTENDER * self.objective.weight_scale
        recent = run.objective - run.objectives[-6:][0]
        return run.objective + CONTENDER * self.objective.weight_scale + HOPE * recent

    def _hopeful(self, solver: AcceleratedEM, starts: np.ndarray, bar: float) -> np.ndarray:
        hopes = np.array([self._hope(solver.runs[start]) for start in starts])
        if bar == -np.inf:  # Should the leader prove degenerate, `_finish` takes the others up.
            leader = max((solver.runs[start] for start in starts), key=lambda run: run.objective)
            was_proper = leader in self._diagnoses and not self._had_fault(leader)
            trusted = was_proper and self.objective.is_costly
            if hopes.min() < leader.objective and (trusted or not self.diagnosis(leader).fault):
                bar = leader.objective
        return starts[hopes > bar]

    def _finish(self, solver: AcceleratedEM) -> None:
        """Finish the contenders, and more of them for as long as the leaders prove degenerate."""
        while True:
            best = self.best
            known = [r for r in self.reached(best) if r.status == Status.CONVERGED] if best else []
            done = self.finished.union(
                run for run in known if best and run.objective <= best.objective
            )
            waiting = [i for i, run in enumerate(solver.runs) if run not in done]
            bar = best.objective if best else -np.inf
            hopes = np.array([self._hope(solver.runs[start]) for start in waiting])
            sound = (solver.runs[s] for s in waiting if not self._had_fault(solver.runs[s]))
            bar = max([bar, *(run.objective for run in sound)])
            starts = np.array(waiting, int)[hopes >= bar]
            if not starts.size:
                return
            if self._takes_turns:  # Those that have reached the leader then need no finish.
                starts = np.array([max(starts, key=lambda start: solver.runs[start].objective)])
            self._advance(solver, starts, self.options.tol, min(self.options.max_iter, 400))
            going = [s for s in starts if solver.runs[s].status == Status.RUNNING]
            going = [s for s in going if not self.diagnosis(solver.runs[s]).fault]
            self.finished.update(solver.runs[start] for start in starts)
            if going and (best := self.best):
                going = [s for s in going if self._hope(solver.runs[s]) >= best.objective]
                self._advance(solver, np.array(going, int), self.options.tol, self.options.max_iter)
