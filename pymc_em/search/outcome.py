"""Run a search from end to end, and say what came of it."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from pymc_em.errors import DegenerateFitError
from pymc_em.estep.contract import is_sampled
from pymc_em.search.climb import Climb, Run
from pymc_em.search.effects import has_effects
from pymc_em.search.explanations import describe, explain
from pymc_em.search.explore import explore
from pymc_em.search.field import Field
from pymc_em.search.finals import all_starts, choose_finalists
from pymc_em.search.ordering import best_labelling, keeps_order
from pymc_em.search.plateaus import off_plateaus
from pymc_em.search.scans import cross_jumps
from pymc_em.search.settle import on_boundary, relabelled, reordered, within_order
from pymc_em.search.survivors import fit_survivors
from pymc_em.search.terrain import Terrain
from pymc_em.search.unresolved import unresolved
from pymc_em.settings import MAX_ITER, TOL, Effort

MANY_COLLAPSED = 0.2


@dataclass(frozen=True)
class Outcome:
    """The winner of a search, and what became of the other starts."""

    winner: Run
    success: bool
    message: str
    n_params: int
    runs: list[Run]
    fates: list[str]
    ends: np.ndarray
    """`x` at the end of each run, with the labels in their usual order."""
    n_passes: int
    """The E-steps over all of the data."""
    collapse_note: str | None
    """What to tell the user if many starts collapsed."""
    mcse: np.ndarray | None = None
    """Under a sampled E-step, the Monte Carlo standard error of each element of `x`."""
    log_likelihood_mcse: float = 0.0


def search(
    terrain: Terrain,
    effort: Effort,
    given: np.ndarray,
    rng: np.random.Generator,
    observe: Callable[[Run], None] = lambda run: None,
    climber: Callable[..., Climb] = Climb,
) -> Outcome:
    """The best proper optimum. `given` is `x` from `initvals`, NaN where there is none."""
    if is_sampled((terrain.whole or terrain.landscape).e_step):
        from pymc_em.search.stochastic.search import stochastic_search  # It builds an `Outcome`.

        return stochastic_search(terrain, effort, given, rng, observe)
    heats = finals = Field(terrain, terrain.whole or terrain.landscape, effort, observe, climber)
    if finals.landscape is not terrain.landscape:
        in_full = replace(effort, tol=effort.tol or TOL, max_iter=MAX_ITER, accelerate=True)
        heats = Field(terrain, terrain.landscape, in_full, lambda run: None, climber)
    interrupted = False
    try:
        _fill(heats, finals, given, rng)
        if effort.tol and not effort.hard:
            cross_jumps(finals)
    except KeyboardInterrupt:
        if not any(run.points for run in (*heats.runs, *finals.runs)):
            raise
        if not any(run.points for run in finals.runs):
            leader = heats.best or max(heats.runs, key=heats.score)
            finals = Field(terrain, finals.landscape, replace(effort, max_iter=0), lambda run: None)
            finals.enter(leader.u[None], [leader.origin], [leader])
        finals.finished.update(finals.runs)
        interrupted = True
    best = finals.best
    if best is None and finals.runs and (interrupted or _cut_short(finals)):
        best = max(finals.runs, key=lambda run: run.objective)
    if best is None or not best.points:
        field = finals if finals.runs else heats
        verdicts = [field.verdict(run) for run in field.runs]
        raise DegenerateFitError(explain(finals.landscape, terrain.families, verdicts))
    return _conclude(heats, finals, best, interrupted)


def _fill(heats: Field, finals: Field, given: np.ndarray, rng: np.random.Generator) -> None:
    space, effort = finals.landscape.space, finals.effort
    n_starts = effort.n_starts
    if not np.isnan(space.with_fixed(given)).any():
        (run,) = finals.enter(space.unconstrained(space.with_fixed(given))[None], ["initvals"])
        tied = effort.tol > 0 and run.points and finals.verdict(run).fault == "duplicated"
        if (n_starts or 1) == 1 and not tied:
            return
        given, n_starts = given * np.nan, n_starts - 1 if n_starts and n_starts > 1 else None
    explore(heats, rng, given, n_starts)
    if heats is not finals and (finalists := choose_finalists(heats)):
        origins = [run.origin for run in finalists]
        finals.enter(np.stack([run.u for run in finalists]), origins, finalists)


def _cut_short(field: Field) -> bool:
    """Whether the user's settings ended the runs before they could be judged."""
    limit = field.effort.max_iter
    stopped = any(run.state == "climbing" and run.n_iter >= limit for run in field.runs)
    return field.effort.tol == 0 or (limit < 100 and stopped)


def _conclude(heats: Field, finals: Field, best: Run, interrupted: bool) -> Outcome:
    landscape, effort, terrain = finals.landscape, finals.effort, finals.terrain
    space, starts = landscape.space, all_starts(heats, finals, best)
    runs, fates = [run for run, _ in starts], [fate for _, fate in starts]
    own = [
        run
        for run in finals.runs
        if run.origin == "initvals" and run.state == best.state
        if run.objective >= best.objective - 1e-5 and keeps_order(space, run.points[-1])
    ]
    winner = best = own[0] if own else best
    verdict, n_params, notes = finals.verdict(best), terrain.n_params, []
    if verdict.vanished.size or verdict.unused.size:
        winner = fit_survivors(landscape, winner, verdict, effort)
        n_params -= verdict.vanished.size + verdict.unused.size
        what = f"{verdict.n_emptied} of the components" if verdict.n_emptied else "some entries"
        notes.append(f"The sparse prior emptied {what}; the objective covers the rest.")
    elif has_effects(landscape) and not interrupted and not verdict.fault:
        winner, notes = off_plateaus(landscape, winner, effort)
    if not own:
        winner = relabelled(terrain, winner)
    if not keeps_order(space, winner.points[-1]):
        winner = within_order(landscape, winner, effort)
    if winner.state == "converged" and not notes:
        winner = on_boundary(landscape, winner, effort)
    if verdict.fault and not interrupted:
        notes.append(describe(landscape, verdict))

    if doubt := unresolved(landscape, winner.points[-1]):
        notes.append(doubt)

    success = winner.state == "converged" and not (interrupted or verdict.fault or doubt)
    lead = _lead(winner, interrupted, effort, fates)
    ends = [winner.points[-1] if run is best else _end(terrain, run) for run in runs]
    n_passes = sum(run.n_passes for run in finals.runs) + winner.n_passes - best.n_passes
    note = _collapse_note(heats) if success else None
    message = " ".join([lead, *notes])
    return Outcome(winner, success, message, n_params, runs, fates, np.array(ends), n_passes, note)


def _end(terrain: Terrain, run: Run) -> np.ndarray:
    landscape = terrain.landscape
    if not run.points:
        return np.full(landscape.space.layout.size, np.nan)
    indices = best_labelling(landscape, terrain.symmetries, run.u)
    return reordered(landscape.space, run.points[-1], indices)


def _lead(winner: Run, interrupted: bool, effort: Effort, fates: list[str]) -> str:
    if interrupted:
        return "Interrupted: this is the best point so far."
    if winner.state == "converged":
        return f"Converged; {fates.count('best')} of {len(fates)} starts reached this optimum."
    if winner.state == "stalled":
        return (
            "Stalled: the gradient is not zero, but no step raises the objective. It may have a "
            "kink or a jump here, or parameters on very different scales."
        )
    return f"Stopped after max_iter={effort.max_iter} iterations, before converging."


def _collapse_note(field: Field) -> str | None:
    verdicts = [field.verdict(run) for run in field.runs if run in field.finished]
    texts = [describe(field.landscape, verdict) for verdict in verdicts if verdict.collapse]
    if not texts or len(texts) < MANY_COLLAPSED * len(field.runs):
        return None
    share = f"{len(texts)} of {len(field.runs)}"
    return f"{share} starts collapsed and were set aside. {max(texts, key=texts.count)}"
