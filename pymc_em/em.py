"""`EM` and `fit`: the way in."""

import os
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pymc as pm
import xarray as xr

from pymc_em.analysis import Analysis
from pymc_em.estep.contract import Evaluation
from pymc_em.estimator import Estimator
from pymc_em.model.parameters.labelled import by_position
from pymc_em.model.parameters.points import by_name
from pymc_em.model.types.space import Point
from pymc_em.results.description import describe_analysis
from pymc_em.results.estimated import with_error
from pymc_em.results.groups import report_units
from pymc_em.settings import MAX_ITER, TOL, ModelOptions, SearchOptions, names_of


@dataclass(frozen=True, eq=False)
class EStepResult:
    """The outcome of `EM.e_step`."""

    _analysis: Analysis
    _x: np.ndarray
    _evaluation: Evaluation
    _hard: bool
    log_likelihood: float
    """The marginal log-likelihood at the E-step's point."""

    @cached_property
    @np.errstate(all="ignore")
    def latents(self) -> xr.Dataset:
        """The latents given the data, laid out as the `latent_posterior` group is."""
        return report_units(self._analysis, self._x, self._hard)[0]

    def __repr__(self) -> str:
        return f"EStepResult(log_likelihood={self.log_likelihood!r})"


class EM:
    """A model analysed once, to fit many times or to follow step by step.

    Parameters
    ----------
    model : pm.Model, optional
        By default, the model on the context stack. It is never changed.
    objective : {"map", "mle"}
        Whether the parameters' priors count. No Jacobian terms are added.
    latent : list of names or variables, optional
        The continuous variables to integrate out. By default, those whose spread a free variable
        governs, those with a value for each row or step, and those that no data depend on.
    potentials : dict, optional
        "likelihood" or "prior", by the name of a Potential. By default the graph decides.
    e_step : {None, "laplace", "sampled"}
        "laplace" is the plain Laplace approximation over the continuous latents, as in TMB.
        "sampled" draws the continuous latents, and the labels unless all of them have an exact sum.
    data : dict, optional
        The full data by the name of each `pm.Data`, for a model written on a few rows: memory maps,
        Dask, Zarr or xarray arrays. They are read in blocks, and per-unit results are lazy.
    fixed : dict, optional
        Values to hold constant. NaN entries stay free. A Series or a DataArray is matched to the
        model's coords by its labels.
    freq_weights : array, optional
        One non-negative number for each unit; a weight of 3 equals three copies.
    backend : {None, "numba", "c", "jax"}
        What runs the model's graphs. None needs no compiler, and so answers soonest. "jax" keeps
        the data on JAX's device and goes over them there.
    compile_kwargs : dict, optional
        Passed to PyTensor when it compiles, as in `pm.sample`. Its "mode" may replace `backend`.
    executor : int or distributed.Client, optional
        The number of threads, by default one for each core, or a client whose workers do the fit.

    Examples
    --------
    >>> y = [-2.2, -2.0, -1.8, 2.8, 3.0, 3.2]
    >>> with pm.Model() as model:
    ...     mu = pm.Normal("mu", 0, 10, shape=2)
    ...     _ = pm.NormalMixture("y", [0.5, 0.5], mu, 1, observed=y)
    >>> em = pymc_em.EM(model, objective="mle")
    >>> e = em.e_step({"mu": [-1.0, 1.0]})
    >>> em.m_step(e)["mu"].round(1)
    array([-2. ,  2.9])
    >>> em.fit(random_seed=0, progressbar=False).posterior["mu"].values.ravel().round(1)
    array([-2.,  3.])
    """

    def __init__(
        self,
        model: pm.Model | None = None,
        *,
        objective: str = "map",
        latent: Sequence[Any] | None = None,
        potentials: Mapping[Any, str] | None = None,
        e_step: str | None = None,
        data: Mapping[str, Any] | None = None,
        fixed: Mapping[Any, Any] | None = None,
        freq_weights: Any = None,
        backend: str | None = None,
        compile_kwargs: Mapping[str, Any] | None = None,
        executor: Any = None,
    ):
        self.model = pm.modelcontext(model)
        names = None if latent is None else names_of(latent)
        held, weights = deepcopy((by_position("fixed", fixed, self.model), freq_weights))
        target = ModelOptions(objective, names, e_step, held, weights, by_name(potentials))
        self._estimator = Estimator(self.model, target, data, backend, compile_kwargs, executor)

    def __repr__(self) -> str:
        with self._estimator.working():
            return describe_analysis(self._estimator.analysis)

    def fit(
        self,
        *,
        initvals: Mapping[Any, Any] | xr.DataTree | None = None,
        n_starts: int | None = None,
        max_iter: int = MAX_ITER,
        tol: float = TOL,
        accelerate: bool = True,
        assignment: str = "soft",
        checkpoint: Any = None,
        random_seed: Any = None,
        progressbar: bool = True,
        var_names: Collection[str] | None = None,
        callback: Callable[..., Any] | None = None,
    ) -> xr.DataTree:
        """Search for the best proper optimum.

        Parameters
        ----------
        initvals : dict or an earlier result, optional
            If it covers every free parameter, it is the only start unless `n_starts` asks for more.
        n_starts : int, optional
            By default the search adapts to the problem.
        max_iter : int
            The most iterations for each start.
        tol : float
            Stop once the last gain and the projected remaining gain are below this many nats.
            Zero runs exactly `max_iter` iterations.
        accelerate : bool
            False makes each iteration one plain E-step and one full M-step.
        assignment : {"soft", "hard"}
            "hard" gives each unit wholly to its best state.
        checkpoint : path, optional
            A file to save progress to. If it exists, the search that it holds goes on, with the
            starts and the seed that it began with.
        random_seed : int or Generator, optional
            One seed gives one result.
        progressbar : bool
            Whether to show the search as it goes.
        var_names : list of str, optional
            The deterministics, latents and observed variables to report. Parameters always are.
            An empty list leaves out every per-unit output.
        callback : callable, optional
            Called as ``callback(point, objective, iteration)`` after each iteration of each
            start. It may raise KeyboardInterrupt to stop.

        Returns
        -------
        xarray.DataTree
            The estimate in `posterior`, the latents in `latent_posterior`, and the outcome in
            `optimizer_result`. After Ctrl-C it holds the best point so far, with `success` False.

        Warns
        -----
        ConvergenceWarning
            If `success` is False.
        UncertaintyWarning
            If some parameters have no finite estimate.

        Raises
        ------
        DegenerateFitError
            If no start ends at a proper optimum.
        """
        options = {name: value for name, value in locals().items() if name != "self"}
        idata, raised = self._estimator.fit(**options, may_stop_early=True)
        reissue(raised)
        return idata

    def _read(self, analysis: Analysis, point: Mapping[Any, Any]) -> np.ndarray:
        return analysis.read_point(by_position("point", point, self.model))

    def log_likelihood(self, point: Mapping[Any, Any]) -> float:
        """The log-likelihood at `point`, with the latents summed or integrated out."""
        analysis = self._estimator.analysis
        with self._estimator.working():
            return with_error(*analysis.marginal.log_likelihood(self._read(analysis, point)))

    def e_step(self, point: Mapping[Any, Any], assignment: str = "soft") -> EStepResult:
        """The latents given the data and `point`."""
        analysis, hard = self._estimator.analysis, SearchOptions(assignment=assignment).hard
        with self._estimator.working():
            x = self._read(analysis, point)
            found = analysis.objective.marginal.evaluate(x[None], hard)
            # A hard E-step sees only the best labels.
            marginal = analysis.objective.marginal
            value = marginal.log_likelihood(x) if hard else marginal.completed(found)
        return EStepResult(analysis, x, found, hard, with_error(*value))

    def Q(self, e: EStepResult, point: Mapping[Any, Any]) -> float:
        """The expected complete-data log-probability at `point`, with the priors under "map"."""
        with self._estimator.working():
            x = self._read(e._analysis, point)[None]
            return float(e._evaluation.q(x)[0][0] + e._analysis.model_graph.prior(x)[0][0])

    def lower_bound(self, e: EStepResult, point: Mapping[Any, Any]) -> float:
        """Q plus the latents' entropy: Jensen's bound on the objective, tight at `e`'s point."""
        with self._estimator.working():
            entropy = e._evaluation.log_likelihood[0] - e._evaluation.q(e._x[None])[0][0]
        return self.Q(e, point) + float(entropy)

    def m_step(self, e: EStepResult) -> Point:
        """The point that maximises Q."""
        with self._estimator.working():
            objective = e._analysis.objective
            u = objective.space.unconstrain(e._x)[None]
            u = objective.m_step.maximise(
                objective.penalized(e._evaluation.q), u, 1e-11 * objective.weight_scale
            )
            return objective.space.layout.unpack(objective.space.constrain(u[0]))


def fit(
    model: pm.Model | None = None,
    *,
    objective: str = "map",
    latent: Sequence[Any] | None = None,
    potentials: Mapping[Any, str] | None = None,
    e_step: str | None = None,
    data: Mapping[str, Any] | None = None,
    fixed: Mapping[Any, Any] | None = None,
    freq_weights: Any = None,
    backend: str | None = None,
    compile_kwargs: Mapping[str, Any] | None = None,
    executor: Any = None,
    initvals: Mapping[Any, Any] | xr.DataTree | None = None,
    n_starts: int | None = None,
    max_iter: int = MAX_ITER,
    tol: float = TOL,
    accelerate: bool = True,
    assignment: str = "soft",
    checkpoint: Any = None,
    random_seed: Any = None,
    progressbar: bool = True,
    var_names: Collection[str] | None = None,
    callback: Callable[..., Any] | None = None,
) -> xr.DataTree:
    """Fit a model by expectation-maximisation. This is ``EM(model, ...).fit(...)``.

    Parameters
    ----------
    model : pm.Model, optional
        By default, the model on the context stack. It is never changed.
    objective, latent, potentials, e_step, data, fixed, freq_weights
        What to fit, as for `EM`.
    backend, compile_kwargs, executor
        Where to run, as for `EM`.
    initvals, n_starts, max_iter, tol, accelerate, assignment, checkpoint, random_seed
        How to search, as for `EM.fit`.
    progressbar, var_names, callback
        What to show and report, as for `EM.fit`.

    Returns
    -------
    xarray.DataTree
        The estimate in `posterior`, the latents in `latent_posterior`, and the outcome in
        `optimizer_result`.

    Examples
    --------
    >>> y = [-2.2, -2.0, -1.8, 2.8, 3.0, 3.2]
    >>> with pm.Model():
    ...     mu = pm.Normal("mu", 0, 10, shape=2)
    ...     _ = pm.NormalMixture("y", [0.5, 0.5], mu, 1, observed=y)
    ...     idata = pymc_em.fit(objective="mle", random_seed=0, progressbar=False)
    >>> idata.posterior["mu"].values.ravel().round(2)
    array([-2.,  3.])
    """
    what, how = split_options(dict(locals()))
    return EM(how.pop("model"), **what).fit(**how)


def split_options(options: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The keyword arguments of `fit`, as those of `EM` and those of `EM.fit`."""
    names = EM.__init__.__kwdefaults__ or {}
    what = {name: value for name, value in options.items() if name in names}
    return what, {name: value for name, value in options.items() if name not in names}


def estimator_of(model: pm.Model | EM | Estimator | None, **options: Any) -> Estimator:
    """That of an `EM`, which keeps its settings, or of ``EM(model, **options)``."""
    if isinstance(model, Estimator):
        return model
    return (model if isinstance(model, EM) else EM(model, **options))._estimator


def reissue(raised: Sequence[Warning]) -> None:
    """Give a fit's warnings, as from the user's own line."""
    for warning in raised:
        warnings.warn(warning, skip_file_prefixes=(os.path.dirname(__file__),))
