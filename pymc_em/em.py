"""`EM` and `fit`: the way in."""

import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial, wraps
from typing import Any, cast

import numpy as np
import pymc as pm
import xarray as xr
from pytensor.compile import SharedVariable
from pytensor.graph.traversal import graph_inputs

from pymc_em.analysis import Analysis
from pymc_em.errors import CollapseWarning, ConvergenceWarning
from pymc_em.estep.choose import choose_e_step
from pymc_em.mstep.surrogate import Surrogate
from pymc_em.results.description import describe_analysis
from pymc_em.results.latents import latent_dataset
from pymc_em.results.progress import progress_bar
from pymc_em.results.stored import stored_point
from pymc_em.results.tree import build_tree
from pymc_em.scale.executor import Executor
from pymc_em.search.climb import Run
from pymc_em.search.outcome import search
from pymc_em.settings import MAX_ITER, TOL, Effort, Target
from pymc_em.structure.points import by_name, read_values
from pymc_em.structure.space import Point
from pymc_em.threads import using_threads

quietly = np.errstate(all="ignore")
"""Impossible states and collapsing starts overflow by design, and are dealt with where they do."""


def _working[F: Callable[..., Any]](method: F) -> F:
    @wraps(method)
    def wrapped(self: "EM", *args: Any, **kwargs: Any) -> Any:
        with self.working():
            return method(self, *args, **kwargs)

    return cast(F, wrapped)


@dataclass(frozen=True, eq=False)
class EStepResult:
    """The outcome of `EM.e_step`."""

    _analysis: Analysis
    _x: np.ndarray
    _surrogate: Surrogate
    _hard: bool
    log_likelihood: float
    """The marginal log-likelihood at the E-step's point."""

    @cached_property
    @quietly
    def latents(self) -> xr.Dataset:
        """The latents given the data, laid out as the `latent_posterior` group is."""
        return latent_dataset(self._analysis, self._analysis.posterior(self._x, self._hard))

    def __repr__(self) -> str:
        return f"EStepResult(log_likelihood={self.log_likelihood:.6f})"


class EM:
    """A model analysed once, to fit many times or to follow step by step.

    Parameters
    ----------
    model : pm.Model, optional
        By default, the model on the context stack. It is never changed.
    objective : {"map", "mle"}
        Whether the parameters' priors count. No Jacobian terms are added.
    latent : list of names or variables, optional
        The continuous variables to integrate out. By default, those with a value for each row,
        time step or group.
    e_step : {None, "sampled"}
        "sampled" forces stochastic approximation EM.
    fixed : dict, optional
        Values to hold constant. NaN entries stay free.
    freq_weights : array, optional
        One non-negative number for each unit; a weight of 3 equals three copies.
    """

    def __init__(
        self,
        model: pm.Model | None = None,
        *,
        objective: str = "map",
        latent: Sequence[Any] | None = None,
        e_step: str | None = None,
        data: Mapping[str, Any] | None = None,
        fixed: Mapping[Any, Any] | None = None,
        freq_weights: Any = None,
        backend: str | None = None,
        compile_kwargs: Mapping[str, Any] | None = None,
        executor: Any = None,
    ):
        self.model = pm.modelcontext(model)
        listed = (
            latent if isinstance(latent, Collection) and not isinstance(latent, str) else [latent]
        )
        names = None if latent is None else tuple(getattr(v, "name", v) for v in listed)
        self.target = Target(objective, names, e_step, by_name(fixed), freq_weights)
        self.executor = Executor.of(executor)
        roots = [*self.model.named_vars.values(), *self.model.rvs_to_values.values()]
        self._shared = [
            v for v in graph_inputs(roots) if isinstance(v, SharedVariable) and hasattr(v, "ndim")
        ]
        self._analyse()

    @contextmanager
    def working(self) -> Iterator[None]:
        """The setting in which `analysis` may be used: this fit's threads, and no warnings."""
        with np.errstate(all="ignore"), using_threads(self.executor.threads):
            yield

    def _held_data(self) -> list[np.ndarray]:
        return [variable.container.storage[0] for variable in self._shared]

    @_working
    def _analyse(self) -> None:
        make_e_step = partial(choose_e_step, method=self.target.e_step)
        self._analysis = Analysis(self.model, self.target, make_e_step)
        self._analysed_data = self._held_data()

    @property
    def analysis(self) -> Analysis:
        """The model's structure, read again if `pm.set_data` has changed the data."""
        if any(now is not then for now, then in zip(self._held_data(), self._analysed_data)):
            self._analyse()
        return self._analysis

    @_working
    def __repr__(self) -> str:
        return describe_analysis(self.analysis)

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
        random_seed : int or Generator, optional
            One seed gives one result.
        progressbar : bool
            Whether to show the search as it goes.
        var_names : list of str, optional
            The deterministics, latents and observed variables to report. Parameters always are.
        callback : callable, optional
            Called as ``callback(point, objective, iteration)`` after each iteration of each
            start. It may raise KeyboardInterrupt to stop.

        Returns
        -------
        xarray.DataTree

        Raises
        ------
        DegenerateFitError
            If no start ends at a proper optimum.
        """
        effort = Effort(n_starts, max_iter, tol, accelerate, assignment)
        analysis = self.analysis
        given = self._read_initvals(initvals)
        with self.working(), progress_bar(progressbar) as show:

            def observe(run: Run) -> None:
                show(run)
                if callback:
                    callback(
                        analysis.layout.unpack(run.points[-1].copy()), run.objective, run.n_iter
                    )

            rng = np.random.default_rng(random_seed)
            outcome = search(analysis.terrain, effort, given, rng, observe)
            idata = build_tree(analysis, outcome, effort, var_names)
        if not outcome.success and tol > 0:
            warnings.warn(outcome.message, ConvergenceWarning, stacklevel=2)
        if outcome.collapse_note:
            warnings.warn(outcome.collapse_note, CollapseWarning, stacklevel=2)
        return idata

    def _read_initvals(self, initvals: Mapping[Any, Any] | xr.DataTree | None) -> np.ndarray:
        layout, supports = self.analysis.layout, self.analysis.space.supports
        if isinstance(initvals, xr.DataTree):
            initvals = {n: v for n, v in stored_point(initvals).items() if n in layout.parameters}
        return read_values("initvals", initvals or {}, layout, supports)

    @_working
    def log_likelihood(self, point: Mapping[Any, Any]) -> float:
        """The log-likelihood at `point`, with the latents summed or integrated out."""
        analysis = self.analysis
        return float(analysis.e_step.expect(analysis.read_point(point)[None]).log_likelihood[0])

    @_working
    def e_step(self, point: Mapping[Any, Any], assignment: str = "soft") -> EStepResult:
        """The latents given the data and `point`."""
        analysis, hard = self.analysis, Effort(assignment=assignment).hard
        x = analysis.read_point(point)
        surrogate = analysis.landscape.expect(x[None], hard)[0]
        height = self.log_likelihood(point) if hard else surrogate.expectation.log_likelihood[0]
        return EStepResult(analysis, x, surrogate, hard, float(height))

    @_working
    def Q(self, e: EStepResult, point: Mapping[Any, Any]) -> float:
        """The expected complete-data log-probability at `point`, with the priors under "map"."""
        x = e._analysis.read_point(point)[None]
        return float(e._surrogate.expectation.q(x)[0][0] + e._analysis.blueprint.prior(x)[0][0])

    @_working
    def lower_bound(self, e: EStepResult, point: Mapping[Any, Any]) -> float:
        """Q plus the latents' entropy: Jensen's bound on the objective, tight at `e`'s point."""
        expectation = e._surrogate.expectation
        entropy = expectation.log_likelihood[0] - expectation.q(e._x[None])[0][0]
        return self.Q(e, point) + float(entropy)

    @_working
    def m_step(self, e: EStepResult) -> Point:
        """The point that maximises Q."""
        landscape = e._analysis.landscape
        u = landscape.space.unconstrained(e._x)[None]
        u = landscape.m_step.maximise(e._surrogate, u, 1e-11 * landscape.nat)
        return landscape.space.layout.unpack(landscape.space.natural(u[0]))


def fit(model: pm.Model | None = None, **options: Any) -> xr.DataTree:
    """Fit a model by expectation-maximisation.

    This is ``EM(model, ...).fit(...)``, and takes the keyword arguments of both `EM` and `EM.fit`.
    """
    what = {name: options.pop(name) for name in EM.__init__.__kwdefaults__ or () if name in options}
    return EM(model, **what).fit(**options)
