"""Give each data set of a stack a context of its own, whose heavy work joins the others'."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from pymc_em.estep.contract import Evaluation, Posterior, Responsibilities, Stack, Wrapper
from pymc_em.model.properties.smoothness import Smoothness
from pymc_em.model.types.ranges import parts_of
from pymc_em.model.types.space import TransformKind
from pymc_em.optimize.batch.lockstep import Lockstep
from pymc_em.optimize.batch.regular import are_proper, certify_regular, has_converged
from pymc_em.optimize.batch.solver import SharedEM, StackedEM
from pymc_em.optimize.context import SearchContext
from pymc_em.optimize.em_objective import EMObjective
from pymc_em.optimize.explore import ROUND_SIZES
from pymc_em.optimize.labels.components import ComponentSet
from pymc_em.optimize.labels.relabelling import Symmetry
from pymc_em.optimize.objective import Objective
from pymc_em.optimize.pooling import start_q
from pymc_em.optimize.solvers.em import AcceleratedEM, Until
from pymc_em.optimize.solvers.run import Run
from pymc_em.settings import SearchOptions

FIRST_CLIMB = 150
"""The iterations for which `Batch.climb` waits. Slower runs are left to a search."""


def can_batch(context: SearchContext) -> bool:
    """Whether the search keeps to what a stack offers."""
    full = context.full
    plain = not (full.problem.effects or full.prior.support.factors or full.smoothness.jumps)
    return (
        plain
        and full.marginal.traits.own_evaluators
        and context.objective is full
        and full.space.size > 0
    )


class Batch:
    """The data sets of `stack`, which share the graphs, M-step and labels of `context`."""

    def __init__(self, context: SearchContext, stack: Stack, options: SearchOptions):
        self.context, self.stack, self.options = context, stack, options
        self.lockstep = Lockstep(len(stack))

    def _at(self, which: np.ndarray) -> EMObjective:
        return replace(self.context.full, marginal=self.stack.at(which))

    @cached_property
    def solver(self) -> StackedEM:
        width = min(self.options.n_starts or ROUND_SIZES[1], ROUND_SIZES[1])
        return StackedEM(self.context.full, self.stack, width, self.options)

    def climb(self, x: np.ndarray) -> list[Run | None]:
        """The climb from `x` on each data set, where it plainly ends at a proper optimum."""
        full, options, every = self.context.full, self.options, np.arange(len(self.stack))
        solver, runs = StackedEM(full, self.stack, 1, options), [Run("initvals") for _ in every]
        solver.begin(slice(None), np.tile(full.space.unconstrain(x), (len(runs), 1)), runs)
        solver.advance(every, Until(options.tol, min(options.max_iter, FIRST_CLIMB)))
        good = [number for number, run in enumerate(runs) if has_converged(run)]
        for test in (self.are_proper, self.are_certified):
            passed = test(good, [runs[number] for number in good]) if good else []
            good = [number for number, own in zip(good, passed) if own]
        kept = {
            n: runs[n]
            for n in good
            if full.model_graph.ordered_space is None or full.space.keeps_order(runs[n].points[-1])
        }
        return [kept.get(number) for number in range(len(runs))]

    def run[R](self, job: Callable[[int, SearchContext], R], own_scale: bool) -> list[R]:
        """`job` of each data set's number and context."""
        full = self.context.full
        pooled = self._pooled() if own_scale else [full.pooled] * len(self.stack)

        def with_context(number: int) -> R:
            own = full.model_graph, _Asking(self, number), full.make_marginal, full.weight_scale
            plain = Objective(*own)
            found = full.m_step, pooled[number], full.shifts
            member = _Member(*own, *found, plain, self, number, plain)
            return job(number, _MemberContext(member, member))

        return self.lockstep.run(with_context)

    def _pooled(self) -> np.ndarray:
        full = self.context.full
        u, logs = np.tile(full.pooled, (len(self.stack), 1)), full.space.where[TransformKind.LOG]
        for which in full.batches(np.arange(len(u))):
            q = start_q(self._at(which), u[which], {})[1]
            found = full.m_step.maximise(q, u[which], 1e-3 * full.weight_scale)
            sound = np.isfinite(q(found).gradient).all(1) & (np.abs(found[:, logs]) < 200).all(1)
            # The search says so if the others have no spread.
            u[which[sound]] = self._at(which).off_boundary(found, q)[sound]
        return u

    def start_from(self, numbers: list[int], requests: list[Any]) -> list[np.ndarray]:
        given, points = zip(*requests)
        counts = list(map(len, points))
        which, u = np.repeat(numbers, counts), np.concatenate(points)
        joined = self.stack.joined(numbers, given)
        for at in parts_of(len(u), self.context.full.batch_size):
            u[at] = self._at(which[at]).start_from({n: p[at] for n, p in joined.items()}, u[at])
        return np.split(u, np.cumsum(counts)[:-1])

    def values(self, numbers: list[int], points: list[np.ndarray]) -> list[np.ndarray]:
        counts, x = list(map(len, points)), np.concatenate(points)
        which, batches = np.repeat(numbers, counts), self.context.full.batches(np.arange(len(x)))
        found = [self._at(which[at]).evaluate(x[at]).value for at in batches]
        return np.split(np.concatenate(found), np.cumsum(counts)[:-1])

    def posteriors(self, numbers: list[int], points: list[np.ndarray]) -> list[Posterior]:
        return self.stack.posteriors(np.array(points), numbers)

    def are_proper(self, numbers: list[int], runs: list[Run]) -> list[bool]:
        return are_proper(self.context, self.stack, np.array(numbers), runs).tolist()

    def are_certified(self, numbers: list[int], runs: list[Run]) -> list[bool]:
        which = np.array(numbers)
        return certify_regular(self.context, self.stack, which, runs, self.options).tolist()


class _Asking(Wrapper):
    """A member's E-step. Its posterior lacks the paths of a chain, which no search reads."""

    description = "exact sums, in a batch"

    def __init__(self, batch: Batch, number: int):
        super().__init__(batch.stack.member(number))
        self.batch, self.number = batch, number

    def evaluate(self, x: np.ndarray, hard: bool = False) -> Evaluation:
        return self.inner.evaluate(x, hard)

    def posterior(self, x: np.ndarray, hard: bool = False) -> Posterior:
        if hard:
            return self.inner.posterior(x, hard)
        return self.batch.lockstep.ask(self.number, self.batch.posteriors, x)


@dataclass(frozen=True, eq=False)
class _Member(EMObjective):
    batch: Batch
    number: int
    own: Objective

    @property
    def _is_own(self) -> bool:
        """False for a copy with another prior or E-step, of which the batch knows nothing."""
        return self.marginal is self.own.marginal and self.prior is self.own.prior

    def ask(self, service: Callable, request: Any) -> Any:
        return self.batch.lockstep.ask(self.number, service, request)

    def start_from(self, responsibilities: Responsibilities, u: np.ndarray) -> np.ndarray:
        if not self._is_own:
            return super().start_from(responsibilities, u)
        return self.ask(self.batch.start_from, (responsibilities, u))

    def values(self, x: np.ndarray) -> np.ndarray:
        return self.ask(self.batch.values, x) if self._is_own else super().values(x)

    # What the graphs alone decide is worked out once.
    @cached_property
    def smoothness(self) -> Smoothness:
        return self.batch.context.full.smoothness

    @cached_property
    def may_kink(self) -> bool:
        return self.batch.context.full.may_kink

    @cached_property
    def locations(self) -> np.ndarray:
        return self.batch.context.full.locations


@dataclass(frozen=True, eq=False)
class _MemberContext(SearchContext):
    full: _Member

    @cached_property
    def _sets(self) -> dict[ComponentSet, ComponentSet]:
        labels = {label.name: label for label in self.full.problem.labels}
        return {
            old: old
            if set(old.labels) <= set(labels.values())
            else replace(old, labels=tuple(labels[label.name] for label in old.labels))
            for old in self.full.batch.context.component_sets
        }

    @cached_property
    def component_sets(self) -> list[ComponentSet]:
        return list(self._sets.values())

    @cached_property
    def symmetries(self) -> list[Symmetry]:
        return [
            old
            if (new := self._sets[old.component_set]) is old.component_set
            else replace(old, component_set=new)
            for old in self.full.batch.context.symmetries
        ]

    @cached_property
    def has_sparse_prior(self) -> bool:
        return self.full.batch.context.has_sparse_prior

    def make_solver(
        self,
        objective: EMObjective,
        u: np.ndarray,
        runs: Sequence[Run],
        options: SearchOptions,
        observe: Callable[[Run], None],
    ) -> AcceleratedEM:
        batch = self.full.batch
        if objective is not self.full or len(u) > batch.solver.width:
            return AcceleratedEM(objective, u, runs, options, observe)
        return SharedEM(batch.solver, batch.lockstep, self.full.number, u, runs)

    def is_plainly_proper(self, run: Run) -> bool:
        return has_converged(run) and self.full.ask(self.full.batch.are_proper, run)

    def is_plainly_certified(self, run: Run) -> bool:
        return has_converged(run) and self.full.ask(self.full.batch.are_certified, run)
