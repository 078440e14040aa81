"""Run a search from end to end."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

import numpy as np

from pymc_em.errors import DegenerateFitError, PriorPoleError
from pymc_em.optimize.context import SearchContext
from pymc_em.optimize.degeneracy.explanations import explain
from pymc_em.optimize.explore import climb_to_dense_clusters, explore
from pymc_em.optimize.finishing.exchange import in_data_order
from pymc_em.optimize.finishing.finalists import choose_finalists
from pymc_em.optimize.multistart import MultiStart
from pymc_em.optimize.objective import Objective
from pymc_em.optimize.result import SearchResult, finalize
from pymc_em.optimize.scanning.jumps import cross_jumps
from pymc_em.optimize.solvers.em import AcceleratedEM
from pymc_em.optimize.solvers.run import Run, Status
from pymc_em.optimize.stochastic.search import stochastic_search
from pymc_em.optimize.thresholds import FIRST_ROUND, MOST_FINALISTS
from pymc_em.settings import MAX_ITER, TOL, SearchOptions


def search(
    context: SearchContext,
    options: SearchOptions,
    given: np.ndarray,
    rng: np.random.Generator,
    observe: Callable[[Run], None] = lambda run: None,
    make_solver: Callable[..., AcceleratedEM] | None = None,
) -> SearchResult:
    """The best proper optimum. `given` is `x` from `initvals`, NaN where there is none."""
    if context.full.noisy:
        given = _from_approximation(context.full, options, given, rng)
        return stochastic_search(context, options, given, rng, observe)
    is_guided = context.full.marginal.traits.has_q > context.objective.marginal.traits.has_q
    if is_guided and not (options.tol and options.accelerate):  # The user wants to see plain EM.
        return search(context.unguided, options, given, rng, observe, make_solver)
    context.full.marginal.forget()
    coreset_runs = full_runs = MultiStart(context, context.full, options, observe, make_solver)
    if full_runs.objective is not context.objective:
        in_full = replace(options, tol=options.tol or TOL, max_iter=MAX_ITER, accelerate=True)
        coreset_runs = MultiStart(
            context, context.objective, in_full, lambda run: None, make_solver
        )
    interrupted = False
    try:
        _fill(coreset_runs, full_runs, given, rng)
        if options.tol and not options.hard:
            cross_jumps(full_runs)
        full_runs.certify()
        best = full_runs.best and in_data_order(full_runs, full_runs.best)
    except KeyboardInterrupt:
        if not any(run.points for run in (*coreset_runs.runs, *full_runs.runs)):
            raise
        if not any(run.points for run in full_runs.runs):
            leader = coreset_runs.best or max(coreset_runs.runs, key=coreset_runs.score)
            full_runs = MultiStart(
                context, full_runs.objective, replace(options, max_iter=0), lambda run: None
            )
            full_runs.enter(leader.u[None], [leader.origin], [leader])
        full_runs.finished.update(full_runs.runs)
        best, interrupted = full_runs.best, True
    if best is None and full_runs.runs and (interrupted or _cut_short(full_runs)):
        best = max(full_runs.runs, key=lambda run: run.objective)
    if best is None and is_guided:  # The approximation may be at fault.
        return search(context.unguided, options, given, rng, observe, make_solver)
    if best is None or not best.points:
        multistart = full_runs if full_runs.runs else coreset_runs
        diagnoses = [multistart.diagnosis(run) for run in multistart.runs]
        error = DegenerateFitError
        if {diagnosis.fault for diagnosis in diagnoses} == {"prior pole"}:
            error = PriorPoleError
        raise error(explain(full_runs.objective, context.component_sets, diagnoses))
    return finalize(coreset_runs, full_runs, best, interrupted)


def _from_approximation(
    objective: Objective, options: SearchOptions, given: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """A start for a sampled search: the optimum of an approximation, if it is a proper one."""
    if options.n_starts or options.hard or not np.isnan(objective.space.with_fixed(given)).any():
        return given
    if (rough := objective.approximated()) is not objective:
        rough.marginal.forget()
        with suppress(DegenerateFitError):
            coarse = SearchOptions(max_iter=60, tol=1e-3)  # Any more would hide a scale of zero.
            found = search(SearchContext.of(rough), coarse, given, rng)
            if found.interrupted:
                raise KeyboardInterrupt
            if found.success and not found.winner.limits.any():
                return found.winner.points[-1]
    return given


def _fill(
    coreset_runs: MultiStart, full_runs: MultiStart, given: np.ndarray, rng: np.random.Generator
) -> None:
    space, options = full_runs.objective.space, full_runs.options
    n_starts = options.n_starts
    if not np.isnan(space.with_fixed(given)).any():
        (run,) = full_runs.enter(space.unconstrain(space.with_fixed(given))[None], ["initvals"])
        tied = options.tol > 0 and run.points and full_runs.diagnosis(run).fault == "duplicated"
        if (n_starts or 1) == 1 and not tied:
            return
        given, n_starts = given * np.nan, n_starts - 1 if n_starts and n_starts > 1 else None
    explore(coreset_runs, rng, given, n_starts)
    if coreset_runs is full_runs:
        return
    _climb_finalists(coreset_runs, full_runs)
    if n_starts is None and options.tol:
        climb_to_dense_clusters(coreset_runs, full_runs, rng)


def _climb_finalists(coreset_runs: MultiStart, full_runs: MultiStart) -> None:
    """The best may rest on a few heavy units and collapse on all rows. Then others follow.

    Moves find such clumps without end, so the optima of the first starts come last in any case.
    """
    shorter = np.sqrt(full_runs.objective.weight_scale / coreset_runs.objective.weight_scale)
    tried: list[Run] = []

    def climb(among: list[Run]) -> bool:
        """Climb the next finalists, and say whether more are needed."""
        if not (finalists := choose_finalists(coreset_runs, among, tried)):
            return False
        for run in finalists:
            run.axes = None if run.axes is None else shorter * run.axes
        tried.extend(finalists)
        origins = [run.origin for run in finalists]
        full_runs.enter(np.stack([run.u for run in finalists]), origins, finalists)
        return not (full_runs.best or _cut_short(full_runs))

    if not (needs_more := climb(coreset_runs.runs)):
        return
    while needs_more and len(tried) < 3 * MOST_FINALISTS:
        needs_more = climb(coreset_runs.runs)
    climb(coreset_runs.runs[:FIRST_ROUND])


def _cut_short(multistart: MultiStart) -> bool:
    """Whether the user's settings ended the runs before they could be judged."""
    limit = multistart.options.max_iter
    stopped = any(run.status == Status.RUNNING and run.n_iter >= limit for run in multistart.runs)
    return multistart.options.tol == 0 or (limit < 100 and stopped)
