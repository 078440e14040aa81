"""Say what came of a search."""

from dataclasses import dataclass, replace

import numpy as np

from pymc_em.optimize.certificate import certify
from pymc_em.optimize.context import SearchContext
from pymc_em.optimize.degeneracy.explanations import describe, describe_infinite, describe_limits
from pymc_em.optimize.degeneracy.infinite import find_infinite
from pymc_em.optimize.degeneracy.unresolved import unresolved
from pymc_em.optimize.finishing.finalists import all_starts
from pymc_em.optimize.finishing.settle import on_boundary, relabelled, within_order
from pymc_em.optimize.finishing.survivors import fit_survivors
from pymc_em.optimize.identifiability import count_parameters
from pymc_em.optimize.labels.ordering import usual_order
from pymc_em.optimize.labels.relabelling import Relabelling
from pymc_em.optimize.multistart import MultiStart
from pymc_em.optimize.solvers.run import Run, Status
from pymc_em.settings import SearchOptions

INTERRUPTED = "Interrupted: this is the best point so far."
CUT_SHORT = "Stopped after max_iter={} iterations, before converging."
MANY_COLLAPSED = 0.2
CERTAIN = 0.01
"""In nats below a likelihood of one."""


@dataclass(frozen=True)
class SearchResult:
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
    interrupted: bool
    mcse: np.ndarray | None = None
    """Under a sampled E-step, the Monte Carlo standard error of each element of `x`."""
    log_likelihood_error: float = 0.0
    infinite_note: str | None = None
    """What to tell the user if some parameters have no finite estimate."""
    unresolved: bool = False
    """Whether the integral over the latents is too rough at the winner."""

    @property
    def stalled(self) -> bool:
        return self.winner.status == Status.STALLED


def finalize(
    coreset_runs: MultiStart, full_runs: MultiStart, best: Run, interrupted: bool
) -> SearchResult:
    """Finish the best run, and give an account of all of them."""
    objective, options, context = full_runs.objective, full_runs.options, full_runs.context
    space, starts = objective.space, all_starts(coreset_runs, full_runs, best)
    runs, fates = [run for run, _ in starts], [fate for _, fate in starts]
    own = [
        run
        for run in full_runs.runs
        if run.origin == "initvals" and run.status == best.status
        if run.objective >= best.objective - 1e-5 and space.keeps_order(run.points[-1])
        if run is best or not full_runs.diagnosis(run).fault
    ]
    if own and own[0] is not best and not interrupted:
        certify(objective, own[0], options)
    winner = best = own[0] if own else best
    diagnosis, n_params, notes = full_runs.diagnosis(best), context.n_params, []
    if diagnosis.is_sparse:
        winner = fit_survivors(objective, winner, diagnosis, options)
        n_params -= diagnosis.vanished.size + diagnosis.unused.size
        what = f"{diagnosis.n_emptied} of the components" if diagnosis.n_emptied else "some entries"
        notes.append(f"The sparse prior emptied {what}; the objective covers the rest.")
    ends, relabellings = _ends(context, [winner if run is best else run for run in runs], winner)
    for relabelling in () if own else relabellings:
        winner = relabelled(space, winner, relabelling)
    if not space.keeps_order(winner.points[-1]):
        winner = within_order(objective, winner, options)
    if winner.status == Status.CONVERGED and not (notes or winner.is_regular):
        winner = on_boundary(objective, winner, options)
        notes = describe_limits(space, winner.limits)
    if diagnosis.fault and not interrupted:
        notes.append(describe(objective, diagnosis))

    if doubt := unresolved(objective, winner.points[-1]):
        notes.append(doubt)

    success = winner.status == Status.CONVERGED and not (interrupted or diagnosis.fault or doubt)
    lead = _lead(winner, interrupted, options, fates)
    ends[[run is best for run in runs]] = winner.points[-1]
    n_passes = sum(run.n_passes for run in full_runs.runs) + winner.n_passes - best.n_passes
    note = _collapse_note(coreset_runs) if success else None
    message = " ".join(notes if doubt and winner.status == Status.STALLED else [lead, *notes])
    account = runs, fates, ends, n_passes, note, interrupted
    return SearchResult(winner, success, message, n_params, *account, unresolved=bool(doubt))


def with_integration_error(outcome: SearchResult, context: SearchContext) -> SearchResult:
    """The outcome with the error of its log-likelihood, and with any remainder added to that."""
    marginal, winner = context.full.marginal, outcome.winner
    if marginal.traits.method == "quadrature":
        return replace(outcome, log_likelihood_error=marginal.integration_error(winner.points[-1]))
    if marginal.traits.method != "laplace":
        return outcome
    if not marginal.approximation():  # Plain Laplace does not measure its error.
        return replace(outcome, log_likelihood_error=np.nan)
    value, error = marginal.log_likelihood(winner.points[-1])

    def shifted(run: Run) -> Run:
        logps = np.add([run.log_likelihoods, run.objectives], value - winner.log_likelihoods[-1])
        return replace(run, log_likelihoods=list(logps[0]), objectives=list(logps[1]))

    runs = list(map(shifted, outcome.runs))
    return replace(outcome, winner=shifted(winner), runs=runs, log_likelihood_error=error)


def with_parameter_count(outcome: SearchResult, context: SearchContext) -> SearchResult:
    """The outcome with only those parameters counted that the data can determine."""
    if (
        outcome.interrupted
        or outcome.unresolved
        or context.full.noisy
        or context.has_sparse_prior
        or not outcome.n_params
        or outcome.winner.is_regular
    ):
        return outcome
    return replace(outcome, n_params=count_parameters(context, outcome.winner))


def with_infinite_estimates(
    outcome: SearchResult, context: SearchContext, options: SearchOptions
) -> SearchResult:
    """The outcome with a note on any estimates that are infinite.

    They stand for probabilities or rates of 0 or 1, so the rest of the fit is an optimum on the
    boundary. If all of the data are then certain, no such rest is left.
    """
    winner, objective = outcome.winner, context.full
    unfinished = outcome.interrupted or winner.status == Status.RUNNING
    if unfinished or winner.is_regular or options.hard or objective.noisy:
        return outcome
    if not (positions := find_infinite(objective, winner.points[-1]).positions).size:
        return outcome
    note = describe_infinite(objective, positions)
    if abs(winner.log_likelihoods[-1]) < CERTAIN * objective.weight_scale:
        message = f"The model predicts every observation with certainty. {note}"
        return replace(outcome, success=False, message=message)
    return replace(outcome, message=f"{outcome.message} {note}", infinite_note=note)


def _ends(
    context: SearchContext, runs: list[Run], winner: Run
) -> tuple[np.ndarray, list[Relabelling]]:
    """Each run's last point with its labels in their usual order, and the winner's way there."""
    space, begun = context.objective.space, [run for run in runs if run.points]
    ends, found = np.full((len(runs), space.layout.size), np.nan), []
    x = np.array([run.points[-1] for run in begun])
    for rows, relabelling in usual_order(context, np.array([run.u for run in begun])):
        x[rows] = relabelling.of_values(space, x[rows])
        found += [relabelling] if rows[begun.index(winner)] else []
    ends[[bool(run.points) for run in runs]] = x
    return ends, found


def _lead(winner: Run, interrupted: bool, options: SearchOptions, fates: list[str]) -> str:
    if interrupted:
        return INTERRUPTED
    if winner.status == Status.CONVERGED:
        return f"Converged; {fates.count('best')} of {len(fates)} starts reached this optimum."
    if winner.status == Status.STALLED:
        return (
            "Stalled: the gradient is not zero, but no step raises the objective. It may have a "
            "kink or a jump here, or parameters on very different scales."
        )
    return CUT_SHORT.format(options.max_iter)


def _collapse_note(multistart: MultiStart) -> str | None:
    diagnoses = [multistart.diagnosis(run) for run in multistart.runs if run in multistart.finished]
    # The search itself tries chance peaks, which say nothing against the data.
    unbounded = [own for own in diagnoses if own.collapse and own.collapse.unbounded]
    texts = [describe(multistart.objective, diagnosis) for diagnosis in unbounded]
    if not texts or len(texts) < MANY_COLLAPSED * len(multistart.runs):
        return None
    share = f"{len(texts)} of {len(multistart.runs)}"
    return f"{share} starts collapsed and were set aside. {max(texts, key=texts.count)}"
