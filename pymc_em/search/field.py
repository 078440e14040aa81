"""The starts of one search: climb them, judge those that could win, and rank them."""

from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np

from pymc_em.search.climbing.climb import Climb, Run
from pymc_em.search.judging.verdict import Verdict, judge
from pymc_em.search.landscape import Landscape
from pymc_em.search.terrain import Terrain
from pymc_em.settings import Effort
from pymc_em.structure.parameters.space import Scale

SHORT_TOL = 2e-3
SHORT_RUNS = (6, 12, 25, 60, 150)
"""After each of these iteration counts, the starts that lag hopelessly are dropped."""
COLLAPSE_CHECKS = (12, 25, 60, 150, 400, 1000, 2500)
SHRUNK = 5.0
"""A scale whose logarithm is nearer than this to the pooled one is not worth checking."""
SAME_OPTIMUM = 1e-2
CONTENDER = 0.5
"""A short run that ends within this many nats of the best is finished."""


class Field:
    """Every start so far."""

    def __init__(
        self,
        terrain: Terrain,
        landscape: Landscape,
        effort: Effort,
        observe: Callable[[Run], None],
        climber: Callable[..., Climb] = Climb,
    ):
        self.terrain, self.landscape, self.effort = terrain, landscape, effort
        self.observe, self.climber = observe, climber
        self.runs: list[Run] = []
        self.finished: set[Run] = set()
        self._verdicts: dict[Run, tuple[int, Verdict]] = {}

    def verdict(self, run: Run) -> Verdict:
        """The verdict on a run, which it shares with any that converged at the same height."""
        if self._verdicts.get(run, (None,))[0] != run.n_iter:
            twins = (
                verdict
                for other, (n_iter, verdict) in self._verdicts.items()
                if other.state == run.state == "converged"
                and n_iter == other.n_iter
                and not verdict.vanished.size
                and abs(other.objective - run.objective) < 1e-5 * self.landscape.nat
            )
            found = next(twins, None) or self._judge(run)
            self._verdicts[run] = run.n_iter, found
        return self._verdicts[run][1]

    def _judge(self, run: Run) -> Verdict:
        """What is proper on a summary is proper; a fault there needs a look at every row."""
        verdict = judge(self.terrain.landscape, self.terrain.families, run)
        if verdict.fault and self.landscape is not self.terrain.landscape and self.effort.tol:
            return judge(self.landscape, self.terrain.families, run)
        return verdict

    def fate(self, run: Run, best: Run) -> str:
        if run is best or abs(self.score(run) - self.score(best)) <= self._margin(best):
            return "best"
        if (run in self.finished or not run.points) and (fault := self.verdict(run).fault):
            return fault
        return "lower optimum" if run.state == "converged" else "dropped"

    def _margin(self, best: Run) -> float:
        return SAME_OPTIMUM * self.landscape.nat + 1e-12 * abs(best.objective)

    def score(self, run: Run) -> float:
        """The objective; under a sparse prior, whose objective has no bound, minus half the BIC."""
        if not self.ranked_by_bic or not run.points:
            return run.objective
        verdict, size = self.verdict(run), self._sample_size
        dropped = verdict.vanished.size + verdict.unused.size
        return run.log_likelihoods[-1] + dropped * np.log(max(size, 2)) / 2

    @cached_property
    def _sample_size(self) -> float:
        problem = self.landscape.problem
        steps = sum(problem.site_weights(v).sum() for v in problem.labels if v.times is not None)
        return steps or problem.units.weights.sum()

    @property
    def ranked_by_bic(self) -> bool:
        return self.terrain.has_sparse_prior

    @property
    def best(self) -> Run | None:
        """The highest finished run that is proper."""
        ranked = sorted((run for run in self.runs if run in self.finished), key=self.score)
        return next((run for run in reversed(ranked) if not self.verdict(run).fault), None)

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
        effort = self.effort
        climb = self.climber(self.landscape, u, runs, effort, self.observe)
        starts = np.arange(len(runs))
        if len(runs) == 1 or effort.tol == 0 or self.ranked_by_bic:
            if self.ranked_by_bic and len(runs) > 1 and effort.tol:
                starts = self._leaders_by_bic(climb)
            self._advance(climb, starts, effort.tol, effort.max_iter)
            self.finished.update(runs)
            return runs
        for length in SHORT_RUNS:
            self._advance(climb, starts, max(SHORT_TOL, effort.tol), min(length, effort.max_iter))
            starts = self._hopeful(climb, starts)
        self._finish(climb)
        return runs

    def _leaders_by_bic(self, climb: Climb) -> np.ndarray:
        """No start is hopeless while it may still empty a component, so all climb roughly."""
        effort, starts = self.effort, np.arange(len(climb.runs))
        self._advance(climb, starts, max(10 * SHORT_TOL, effort.tol), min(effort.max_iter, 400))
        proper = [self.score(run) for run in self.runs if not self.verdict(run).fault]
        bar = max(proper, default=-np.inf) - CONTENDER * self.landscape.nat
        return starts[[self.score(run) >= bar for run in climb.runs]]

    def _advance(self, climb: Climb, starts: np.ndarray, tol: float, max_iter: int) -> None:
        """Climb, but give up on a collapsing run, which would creep on through rounding noise."""
        for length in COLLAPSE_CHECKS:
            if tol > 0 and length <= max_iter:
                early = starts[climb.n_iter[starts] < length]
                climb.advance(early, tol, length)
                climb.abandon([start for start in early if self._collapsing(climb.runs[start])])
        climb.advance(starts, tol, max_iter)

    def _collapsing(self, run: Run) -> bool:
        if run.state != "climbing":
            return False
        logs, terrain = self.landscape.space.where[Scale.LOG], self.terrain
        pulled = (np.abs(run.slope[logs]) > 0.5 * self.landscape.nat).any()
        shrunk = (np.abs(run.u - terrain.centre)[logs] > SHRUNK).any()
        collapse = pulled and (shrunk or terrain.fault_in_data) and self.verdict(run).collapse
        return bool(collapse and collapse.unbounded)

    def _bar(self) -> float:
        """The height of the best proper optimum that any run has come close to."""
        arrived = [run for run in self.runs if run.state == "converged"]
        ranked = sorted(arrived, key=lambda run: -run.objective)
        return next((run.objective for run in ranked if not self.verdict(run).fault), -np.inf)

    def _hope(self, run: Run) -> float:
        """A generous guess at where the run will end."""
        if run.state != "climbing" or run.n_iter < 5:
            return run.objective + CONTENDER * self.landscape.nat
        recent = run.objective - run.objectives[-6]
        return run.objective + CONTENDER * self.landscape.nat + 15 * recent

    def _hopeful(self, climb: Climb, starts: np.ndarray) -> np.ndarray:
        starts = starts[[climb.runs[start].state == "climbing" for start in starts]]
        bar = self._bar() if starts.size else 0
        return starts[[self._hope(climb.runs[start]) > bar for start in starts]]

    def _finish(self, climb: Climb) -> None:
        """Finish the contenders, and more of them for as long as the leaders prove degenerate."""
        while True:
            best = self.best
            known = [r for r in self.reached(best) if r.state == "converged"] if best else []
            done = self.finished.union(
                run for run in known if best and run.objective <= best.objective
            )
            waiting = [i for i, run in enumerate(climb.runs) if run not in done]
            bar = best.objective if best else -np.inf
            hopes = np.array([self._hope(climb.runs[start]) for start in waiting])
            bar = max(bar, max((climb.runs[start].objective for start in waiting), default=0))
            starts = np.array(waiting, int)[hopes >= bar]
            if not starts.size:
                return
            self._advance(climb, starts, self.effort.tol, min(self.effort.max_iter, 400))
            going = [s for s in starts if climb.runs[s].state == "climbing"]
            going = [s for s in going if not self.verdict(climb.runs[s]).fault]
            self.finished.update(climb.runs[start] for start in starts)
            if going and (best := self.best):
                going = [s for s in going if self._hope(climb.runs[s]) >= best.objective]
                self._advance(climb, np.array(going, int), self.effort.tol, self.effort.max_iter)
