"""Take the best optima of a search on a coreset to the whole data."""

from dataclasses import replace

from pymc_em.optimize.multistart import MultiStart
from pymc_em.optimize.solvers.run import Run
from pymc_em.optimize.thresholds import MOST_FINALISTS


def choose_finalists(coreset_runs: MultiStart, among: list[Run], tried: list[Run]) -> list[Run]:
    """One run for each of the best proper optima not yet `tried`, which the coreset cannot rank."""
    margin = coreset_runs.noise
    finalists: list[Run] = []
    for run in sorted(among, key=coreset_runs.score, reverse=True):
        lags = finalists and coreset_runs.score(run) < coreset_runs.score(finalists[0]) - margin
        if lags or len(finalists) == MOST_FINALISTS:
            break
        known = any(run in coreset_runs.reached(finalist) for finalist in tried + finalists)
        if not known and not coreset_runs.diagnosis(run).fault:
            finalists.append(run)
    return finalists


def all_starts(coreset_runs: MultiStart, full_runs: MultiStart, best: Run) -> list[tuple[Run, str]]:
    """Every start with its fate.

    Those that ran on the coreset alone are put as far below the best as they were there.
    """
    listed = [(run, full_runs.fate(run, best)) for run in full_runs.runs]
    if coreset_runs is full_runs or not best.parent:
        return listed
    parents, shift = {run.parent for run in full_runs.runs}, best.objective - best.parent.objective
    for run in coreset_runs.runs:
        if run not in parents:
            leaders = (
                r for r in full_runs.runs if r.parent and run in coreset_runs.reached(r.parent)
            )
            leader, fate = next(leaders, None), coreset_runs.fate(run, best.parent)
            own_shift = leader.objective - run.objective if leader else shift
            objectives = [value + own_shift for value in run.objectives]
            fate = full_runs.fate(leader, best) if leader else fate
            listed.append((replace(run, objectives=objectives), fate))
    return listed
