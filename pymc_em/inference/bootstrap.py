"""The spread of the estimate over resampled or simulated data."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import numpy as np
import xarray as xr

from pymc_em.errors import DegenerateFitError, UncertaintyWarning
from pymc_em.inference.curvature import UNIDENTIFIED
from pymc_em.inference.draws import draws_tree, spawn_seeds, tracked
from pymc_em.inference.fitted import Fitted, ModelLike, require_in_memory, resolve
from pymc_em.inference.latent_draws import wanted_latents
from pymc_em.inference.refit import in_chunks, refit_each
from pymc_em.inference.replicas import Replica
from pymc_em.inference.resampling import resampled, too_few_to_resample
from pymc_em.inference.simulation import Simulator
from pymc_em.inference.uncertainty.scalars import Parameters
from pymc_em.inference.uncertainty.standard_errors import explain
from pymc_em.model.problem import Problem
from pymc_em.optimize.context import SearchContext
from pymc_em.optimize.em_objective import EMObjective
from pymc_em.optimize.labels.ordering import align
from pymc_em.settings import SearchOptions, check_choice, check_count

type Sampler = Callable[[np.random.Generator], Problem | EMObjective]

LONE_TOL = 1e-4
"""In nats, which leaves a replicate within 0.015 standard errors of its optimum."""


def bootstrap(
    idata: xr.DataTree,
    draws: int = 200,
    model: ModelLike = None,
    *,
    method: str | None = None,
    n_starts: int = 1,
    var_names: Sequence[Any] | None = None,
    random_seed: Any = None,
    progressbar: bool = True,
) -> xr.DataTree:
    """Fit again to many replicates of the data.

    Parameters
    ----------
    idata : xarray.DataTree
        The result of a fit.
    draws : int
        How many replicates.
    model : pm.Model or EM, optional
        By default, the model on the context stack. An `EM` brings its `executor`.
    method : {None, "units", "parametric"}
        "units" resamples rows, groups or sequences. "parametric" simulates from the estimate, and
        is the default for fewer than ten sequences or groups.
    n_starts : int
        For each replicate. The first is the estimate. If they all fail, a full search follows.
    var_names : list of names or variables, optional
        The latents to draw, each given its draw of the parameters and the data. By default, those
        of groups and fields, and not those of single rows or steps.
    random_seed : int or Generator, optional
    progressbar : bool

    Returns
    -------
    xarray.DataTree
        The estimates as one chain in ``posterior``, in the fit's label order. Replicates with no
        proper optimum are left out, and counted in the attribute ``n_failed`` and in a warning.

    Examples
    --------
    >>> with pm.Model() as model:
    ...     _ = pm.Normal("y", pm.Flat("mu"), 1, observed=[1, 2, 2, 3])
    >>> idata = pymc_em.fit(model, random_seed=0, progressbar=False)
    >>> draws = pymc_em.bootstrap(idata, 5, model, random_seed=0, progressbar=False)
    >>> draws.posterior["mu"].shape
    (1, 5)
    """
    check_count("draws", draws)
    check_choice("method", method, None, "units", "parametric")
    fitted = resolve(idata, model)
    latents, rng = wanted_latents(fitted, var_names), np.random.default_rng(random_seed)
    require_in_memory(fitted.analysis, "bootstrap")
    options = SearchOptions(n_starts, assignment="hard" if fitted.hard else "soft")
    options = replace(options, tol=LONE_TOL) if n_starts == 1 else options
    seeds = spawn_seeds(rng, draws)
    with fitted.estimator.working():
        fitted.check_data()
        few = too_few_to_resample(fitted.analysis.problem)
        method = method or ("parametric" if few else "units")
        context = fitted.analysis.context
        job = _Replicate(context, _sampler(fitted, method), fitted.x, options)
        chunks = fitted.estimator.executor.map(job, in_chunks(context, seeds))
        found = tracked(chain.from_iterable(chunks), draws, "Bootstrap", progressbar)
        kept = [x for x in found if x is not None]
        if not kept:
            raise DegenerateFitError(f"None of the {draws} replicates has a proper optimum.")
        x, n_failed = align(context, np.array(kept), fitted.x)[0], draws - len(kept)
        note = _note(fitted, n_failed, draws)
        tree = draws_tree(fitted, x, latents, rng, method=method, n_failed=n_failed, note=note)
    if note:
        warnings.warn(note, UncertaintyWarning, stacklevel=2)
    return tree


@dataclass(frozen=True, eq=False)
class _Resampled:
    whole: Problem

    def __call__(self, rng: np.random.Generator) -> Problem:
        return self.whole.with_weights(resampled(self.whole.units, rng))


@dataclass(frozen=True, eq=False)
class _Simulated:
    simulator: Simulator
    replica: Replica

    def __call__(self, rng: np.random.Generator) -> Problem | EMObjective:
        return self.replica(self.replica.simulate(self.simulator, rng))


@dataclass(frozen=True, eq=False)
class _Replicate:
    context: SearchContext
    sampler: Sampler
    estimate: np.ndarray
    options: SearchOptions

    def __call__(self, seeds: Sequence[int]) -> list[np.ndarray | None]:
        rngs = list(map(np.random.default_rng, seeds))
        datasets = list(map(self.sampler, rngs))
        runs = refit_each(self.context, datasets, self.options, rngs, self.estimate)
        return [run.points[-1] if run else None for run in runs]


def _sampler(fitted: Fitted, method: str) -> Sampler:
    analysis = fitted.analysis
    if method == "parametric":
        return _Simulated(Simulator.of(analysis, fitted.x), Replica.of(analysis))
    units = analysis.problem.units
    if all(np.count_nonzero(units.weights[part.units]) < 2 for part in units.parts):
        raise ValueError(
            "Each observed variable is a single unit, which every resample would repeat. Use "
            "method='parametric'."
        )
    return _Resampled(analysis.problem)


def _note(fitted: Fitted, n_failed: int, draws: int) -> str:
    notes = []
    if n_failed:
        notes.append(f"{n_failed} of {draws} replicates had no proper optimum, and are left out.")
    if not fitted.hard:
        if lost := explain(fitted, Parameters(fitted.curvature()).reasons, [UNIDENTIFIED]):
            notes.append(f"The spread of some draws is no measure of their uncertainty. {lost}")
    return " ".join(notes)
