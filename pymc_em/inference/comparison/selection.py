"""`select`: fit each candidate, and choose by a criterion or by held-out likelihood."""

import warnings
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pymc as pm
import xarray as xr

from pymc_em.compute.executor import Executor
from pymc_em.em import estimator_of, split_options
from pymc_em.errors import DegenerateFitError
from pymc_em.estimator import Estimator
from pymc_em.graph.uncompiled import no_stack_traces
from pymc_em.inference.comparison.criteria import (
    CRITERIA,
    check_size,
    criteria_table,
    index_of,
    warn_of_other_data,
)
from pymc_em.inference.draws import spawn_seeds, tracked
from pymc_em.inference.fitted import require_in_memory
from pymc_em.inference.refit import in_chunks, refit_each
from pymc_em.inference.resampling import held_out
from pymc_em.model.reading.potentials import require_decided
from pymc_em.settings import SearchOptions, check_choice, check_count


@dataclass(frozen=True, eq=False)
class Selection:
    """The outcome of `select`.

    Examples
    --------
    >>> def build(sigma):
    ...     with pm.Model() as model:
    ...         pm.Normal("y", pm.Flat("mu"), sigma, observed=[1, 2, 2, 3])
    ...     return model
    >>> selection = pymc_em.select(build, [0.1, 1, 10], progressbar=False)
    >>> selection.table["bic"].round(1).to_dict()
    {0.1: 190.3, 1.0: 10.7, 10.0: 27.2}
    """

    best: Any
    """The candidate with the smallest criterion."""
    table: pd.DataFrame
    """One row for each candidate, in the order given."""
    fits: dict[Any, xr.DataTree]
    """The result of each candidate that has a proper optimum."""
    criterion: str

    def __repr__(self) -> str:
        lines = [f"Best by {self.criterion}: {self.best}"]
        lines.append(self.table.drop(columns="message").round(2).to_string())
        failed = self.table["message"][self.table[self.criterion].isna()]
        return "\n".join(lines + [f"{name}: {message}" for name, message in failed.items()])


def select(
    build: Callable[[Any], pm.Model],
    candidates: Iterable[Hashable],
    criterion: str = "bic",
    *,
    folds: int = 5,
    n: float | None = None,
    random_seed: Any = None,
    progressbar: bool = True,
    **fit_kwargs: Any,
) -> Selection:
    """Fit a model for each candidate, and pick the best.

    Parameters
    ----------
    build : callable
        ``build(candidate)`` returns a model. All must be of the same data.
    candidates : iterable
        Numbers of components, or any other hashable values.
    criterion : {"bic", "aic", "abic", "icl", "cv"}
        "cv" is minus twice the log-likelihood of held-out units, summed over the folds.
    folds : int
        How many, under "cv". Every candidate gets the same ones.
    n : float, optional
        The sample size in the penalties. By default, the smallest of the candidates' own.
    random_seed : int or Generator, optional
    progressbar : bool
    **fit_kwargs
        As for `fit`. With a Dask client as `executor`, its workers share the candidates.

    Returns
    -------
    Selection
        A candidate with no proper optimum has a row of NaN, with the cause in ``message``.

    Raises
    ------
    DegenerateFitError
        If no candidate has a proper optimum.

    Examples
    --------
    >>> def build(sigma):
    ...     with pm.Model() as model:
    ...         pm.Normal("y", pm.Flat("mu"), sigma, observed=[1, 2, 2, 3])
    ...     return model
    >>> selection = pymc_em.select(build, [0.1, 1, 10], progressbar=False)
    >>> selection.best
    1
    """
    check_choice("criterion", criterion, *CRITERIA, "cv")
    check_count("folds", folds, 2)
    check_size(n)
    with no_stack_traces:
        models = {candidate: _built(build, candidate) for candidate in dict.fromkeys(candidates)}
    if not models:
        raise ValueError("candidates is empty, so there is nothing to select from.")
    (seed,) = spawn_seeds(np.random.default_rng(random_seed), 1)
    seed = int(random_seed) if isinstance(random_seed, int | np.integer) else seed
    what, how = split_options(fit_kwargs)
    if how.get("checkpoint") is not None:
        raise ValueError("A checkpoint holds one fit. Fit each candidate yourself, and `compare`.")
    executor = Executor.of(what.get("executor"))
    if what.get("data") is not None or how.get("callback"):
        executor = Executor(threads=1)  # Each fit goes to the data, and calls back from here.
    elif executor.client is not None:
        what["executor"] = 1
    results = executor.map(_Trial(what, how, seed, folds * (criterion == "cv")), models.values())
    trials = dict(zip(models, tracked(results, len(models), "Candidates", progressbar)))
    return _selection(trials, criterion, n)


class _Tried(NamedTuple):
    idata: xr.DataTree | None
    row: dict[str, Any]
    cautions: tuple[Warning, ...] = ()
    unit_counts: frozenset[int] = frozenset()


@dataclass(frozen=True)
class _Trial:
    """Fits one candidate, wherever it is sent."""

    what: dict[str, Any]
    how: dict[str, Any]
    seed: int
    n_folds: int

    def __call__(self, model: pm.Model) -> _Tried:
        estimator = estimator_of(model, **self.what)
        require_decided(estimator.analysis.model_graph.potentials, "select")
        units = estimator.analysis.problem.units
        if self.n_folds:
            require_in_memory(estimator.analysis, 'criterion="cv"')
        folds = held_out(units, self.n_folds, self.seed) if self.n_folds else None
        try:
            idata, cautions = estimator.fit(random_seed=self.seed, progressbar=False, **self.how)
        except DegenerateFitError as error:
            return _Tried(None, {"success": False, "message": str(error)})
        result = idata["optimizer_result"]
        row = {name: result[name].item() for name in ("success", "message")}
        if folds is None:
            return _Tried(idata, row, tuple(cautions))
        with estimator.working():
            row["cv"] = -2 * self._held_out_score(estimator, folds)
        if np.isnan(row["cv"]):
            row["message"] = "Without the units of one fold, there is no proper optimum."
        counts = frozenset(len(units.weights[part.units]) for part in units.parts if part.counted)
        return _Tried(idata, row, tuple(cautions), counts)

    def _held_out_score(self, estimator: Estimator, folds: np.ndarray) -> float:
        analysis = estimator.analysis
        options = SearchOptions(
            **{f.name: self.how[f.name] for f in fields(SearchOptions) if f.name in self.how}
        )
        problem, total = analysis.problem, 0.0
        for chunk in in_chunks(analysis.context, list(folds)):
            training = [problem.with_weights(problem.units.weights - held) for held in chunk]
            rngs = [np.random.default_rng(self.seed) for _ in chunk]
            # The search starts afresh: the whole fit has seen the held-out units.
            for held, run in zip(chunk, refit_each(analysis.context, training, options, rngs)):
                if run is None:
                    return np.nan
                # Just inside the support, one answer that training never saw does not decide all.
                x = analysis.space.constrain(analysis.space.unconstrain(run.points[-1]))
                marginal = analysis.make_marginal(problem.with_weights(held).without_idle_units())
                total += marginal.evaluate(x[None]).log_likelihood[0]
        return float(total)


def _selection(trials: dict[Any, _Tried], criterion: str, n: float | None) -> Selection:
    rows = [trial.row for trial in trials.values()]
    fits = {name: trial.idata for name, trial in trials.items() if trial.idata is not None}
    table = criteria_table(fits, n) if fits else pd.DataFrame(columns=[*CRITERIA])
    table.index = pd.Index([at for at, name in enumerate(trials) if name in fits])
    outcomes = pd.DataFrame(rows, columns=[*["cv"] * (criterion == "cv"), "success", "message"])
    table = table.reindex(outcomes.index).join(outcomes).set_axis(index_of(trials, "candidate"))
    if table[criterion].isna().all():
        first = next(iter(trials))
        message = f"No candidate has a proper optimum. For {first}: {rows[0]['message']}"
        raise DegenerateFitError(message)
    if len({trial.unit_counts for trial in trials.values() if trial.idata is not None}) > 1:
        raise ValueError(
            "The candidates split the data into different units, so they cannot hold out the "
            "same rows. Give each the same latents, even if a label then has a single state."
        )
    warn_of_other_data(fits, stacklevel=4)
    best = list(trials)[np.nanargmin(table[criterion].to_numpy())]
    for caution in trials[best].cautions:
        warnings.warn(f"For {best}: {caution}", type(caution), stacklevel=3)
    return Selection(best, table, fits, criterion)


def _built(build: Callable[[Any], pm.Model], candidate: Any) -> pm.Model:
    model = build(candidate)
    if not isinstance(model, pm.Model):
        raise ValueError(f"build({candidate!r}) must return a pm.Model, not {model!r}.")
    return model
