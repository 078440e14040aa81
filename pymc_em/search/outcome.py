"""Run a search, and settle its winner: one label order, exact boundaries, and a message."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from pymc_em.errors import DegenerateFitError
from pymc_em.search import boundary
from pymc_em.search.climb import Climb, Run
from pymc_em.search.explanations import describe, explain
from pymc_em.search.explore import explore
from pymc_em.search.field import Field
from pymc_em.search.landscape import Landscape
from pymc_em.search.ordering import best_labelling, keeps_order
from pymc_em.search.survivors import fit_survivors
from pymc_em.search.terrain import Terrain
from pymc_em.settings import Effort
from pymc_em.structure.space import Scale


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
    """`x` at the end of each run, in the winner's kind of label order."""
    n_passes: int
    collapse_note: str | None
    """What to tell the user if many starts collapsed."""


def search(
    terrain: Terrain,
    effort: Effort,
    given: np.ndarray,
    rng: np.random.Generator,
    observe: Callable[[Run], None] = lambda run: None,
) -> Outcome:
    """The best proper optimum. `given` is `x` from `initvals`, NaN where there is none."""
    field, interrupted = Field(terrain, effort, observe), False
    try:
        explore(field, rng, given)
        _climb_relabelled(field)
    except KeyboardInterrupt:
        if not any(run.points for run in field.runs):
            raise
        field.finished.update(field.runs)
        interrupted = True
    best = field.best
    if best is None and (interrupted or effort.tol == 0 or _cut_short(field)):
        best = max(field.runs, key=lambda run: run.objective)
    if best is None or not best.points:
        verdicts = [field.verdict(run) for run in field.runs]
        raise DegenerateFitError(explain(terrain.landscape, terrain.families, verdicts))
    return _settle(field, best, interrupted)


def _cut_short(field: Field) -> bool:
    """Whether the user's `max_iter` ended the runs before they could be judged."""
    limit = field.effort.max_iter
    return limit < 100 and any(
        run.state == "climbing" and run.n_iter >= limit for run in field.runs
    )


def _keeps_labels(field: Field, run: Run) -> bool:
    return run.origin == "initvals" and keeps_order(field.landscape.space, run.points[-1])


def _climb_relabelled(field: Field) -> None:
    """Where the priors tell the states apart, climb again from the labelling that they favour."""
    landscape = field.landscape
    for _ in range(3):
        best = field.best
        if not best or not landscape.blueprint.prior.factors or field.effort.tol == 0:
            return
        if (len(field.runs) == 1 and _keeps_labels(field, best)) or field.ranked_by_bic:
            return
        u = best.u[best_labelling(landscape, field.terrain.symmetries, best.u)]
        before, after = landscape.blueprint.prior(landscape.space.natural(np.stack([best.u, u])))[0]
        if after <= before + 1e-6:
            return
        field.enter(u[None], ["relabelled"], whole=True)


def _settle(field: Field, best: Run, interrupted: bool) -> Outcome:
    landscape, effort, terrain = field.landscape, field.effort, field.terrain
    reached, verdict = field.reached(best), field.verdict(best)
    given = next(
        (run for run in reached if run in field.finished and _keeps_labels(field, run)), None
    )
    if given and given.state == best.state and given.objective >= best.objective - 1e-5:
        best, verdict = given, field.verdict(given)
    winner, n_params, notes = best, terrain.n_params, []
    if verdict.vanished.size or verdict.unused.size:
        winner = fit_survivors(landscape, winner, verdict, effort)
        n_params -= verdict.vanished.size + verdict.unused.size
        what = f"{verdict.n_emptied} components" if verdict.n_emptied else "some probabilities"
        notes.append(f"The sparse prior emptied {what}; the objective covers the rest.")
    if best is not given:
        winner = _relabelled(terrain, winner)
    if not keeps_order(landscape.space, winner.points[-1]):
        winner = _within_order(landscape, winner, effort)
    if winner.state == "converged" and not notes:
        winner = _on_boundary(landscape, winner, effort)

    success = winner.state == "converged" and not interrupted and not verdict.fault
    fates = ["best" if run in reached else _fate(field, run) for run in field.runs]
    if verdict.fault and not interrupted:
        notes.append(describe(landscape, verdict))
    collapsed = [field.verdict(run) for run, fate in zip(field.runs, fates) if fate == "collapsed"]
    note = None
    if success and len(collapsed) >= 0.25 * len(fates):
        commonest = max(texts := [describe(landscape, v) for v in collapsed], key=texts.count)
        note = f"{len(collapsed)} of {len(fates)} starts collapsed and were set aside. {commonest}"
    lead = _lead(winner, interrupted, effort, len(reached), len(fates))
    ends = [
        _relabelled(terrain, run, last_only=True).points[-1]
        if run.points
        else np.nan * winner.points[0]
        for run in field.runs
    ]
    n_passes = sum(run.n_passes for run in field.runs) + winner.n_passes - best.n_passes
    message = " ".join([lead, *notes])
    return Outcome(
        winner, success, message, n_params, field.runs, fates, np.array(ends), n_passes, note
    )


def _lead(winner: Run, interrupted: bool, effort: Effort, n_reached: int, n_starts: int) -> str:
    if interrupted:
        return "Interrupted: this is the best point so far."
    if winner.state == "converged":
        return f"Converged; {n_reached} of {n_starts} starts reached this optimum."
    if winner.state == "stalled":
        return (
            "Stalled: the gradient is not zero, but no step raises the objective. It may have a "
            "kink or a jump here, or parameters on very different scales."
        )
    return f"Stopped after max_iter={effort.max_iter} iterations, before converging."


def _fate(field: Field, run: Run) -> str:
    judged = run in field.finished or not run.points
    if judged and (fault := field.verdict(run).fault):
        return fault
    return "lower optimum" if run.state == "converged" else "dropped"


def _relabelled(terrain: Terrain, run: Run, last_only: bool = False) -> Run:
    """The run with its labels in their usual order, unless that would change the objective."""
    landscape, space = terrain.landscape, terrain.landscape.space
    indices = best_labelling(landscape, terrain.symmetries, run.u)
    points = np.array(run.points[-1:] if last_only else run.points)
    if (indices == np.arange(space.size)).all():
        return run
    moved = space.natural(space.unconstrained(points)[:, indices])
    direct = space.scale != Scale.OTHER
    moved[:, space.places[direct]] = points[:, space.places[indices][direct]]
    if last_only:
        return replace(run, points=list(moved))
    change = np.subtract(
        *(landscape.blueprint.prior(space.natural(u))[0] for u in (run.u[indices], run.u))
    )
    if abs(change) > 1e-9 * max(abs(run.objective), 1):
        return run
    return replace(run, points=list(moved), u=run.u[indices], slope=run.slope[indices])


def _within_order(landscape: Landscape, run: Run, effort: Effort) -> Run:
    """The search ignores ordered transforms; where no relabelling meets them, climb within them."""
    space, x = landscape.blueprint.ordered_space, run.points[-1].copy()
    if space is None:
        return run
    for name, support in landscape.space.supports.items():
        if support.order:
            value = support.order * np.sort(support.order * space.layout.value(x, name))
            x[space.layout.slices[name]] = value.ravel()
    ordered = Run(run.origin, n_passes=run.n_passes)
    climb = Climb(landscape.in_space(space), space.unconstrained(x)[None], [ordered], effort)
    climb.advance(np.arange(1), effort.tol, effort.max_iter)
    u = landscape.space.unconstrained(ordered.points[-1])
    return replace(ordered, u=u, slope=np.zeros_like(u))


def _on_boundary(landscape: Landscape, run: Run, effort: Effort) -> Run:
    """The run with probabilities that were all but 0 or 1 made exactly so, if that is no worse."""
    x = boundary.snapped(landscape.space, run.u, run.slope)
    if np.array_equal(x, landscape.space.natural(run.u)):
        return run
    surrogate, (objective,) = landscape.expect(x[None], effort.hard)
    if not run.objective - 1e-12 * abs(run.objective) <= objective < np.inf:
        return run
    return replace(
        run,
        points=[*run.points[:-1], x],
        log_likelihoods=[*run.log_likelihoods[:-1], surrogate.expectation.log_likelihood[0]],
        objectives=[*run.objectives[:-1], objective],
    )
