"""`sample`: NUTS on the model's posterior, started and tuned from the fit."""

import warnings
from collections.abc import Collection
from typing import Any

import numpy as np
import pymc as pm
import xarray as xr
from pymc.stats.convergence import log_warnings, run_convergence_checks

from pymc_em.analysis import Analysis
from pymc_em.em import estimator_of, reissue
from pymc_em.errors import ModeWarning, UnsupportedModelError
from pymc_em.graph.uncompiled import python_mode, quiet_object_mode
from pymc_em.inference.fitted import INSTEAD_OF_MCMC, Fitted, ModelLike, require_in_memory
from pymc_em.mcmc.initvals import make_initvals
from pymc_em.mcmc.marginal import has_graph
from pymc_em.mcmc.modes import with_priors
from pymc_em.mcmc.rivals import unvisited_mass
from pymc_em.mcmc.target import NAME, Whitened
from pymc_em.results.groups import draws_dataset
from pymc_em.results.latents import unit_log_likelihood
from pymc_em.settings import chosen_names

NEARLY_GAUSSIAN = 0.2
"""The greatest `Mode.misfit` for which a short tuning is enough."""
SHORT_RUN = 1000
"""Up to this many iterations in all, the E-step is done before a compiler would be."""
LARGE_PROBLEM = 300_000
"""With this many log-probabilities in a pass, the E-step's kernels beat the compiled graph."""
NOT_PASSED_ON = ("initvals", "step", "trace", "return_inferencedata")


def sample(
    idata: xr.DataTree | None = None,
    *,
    model: ModelLike = None,
    draws: int = 1000,
    tune: int | None = None,
    chains: int = 4,
    random_seed: Any = None,
    progressbar: bool = True,
    var_names: Collection[str] | None = None,
    **sample_kwargs: Any,
) -> xr.DataTree:
    """Draw from the model's posterior with NUTS, starting at the EM optimum.

    Discrete latents are summed out, and continuous ones are drawn with the parameters. The priors
    count whatever objective the fit used; its `fixed` values and weights are kept.

    Parameters
    ----------
    idata : xarray.DataTree, optional
        A result of `fit`. By default the model is fitted first.
    model : pm.Model or EM, optional
        By default, the model on the context stack.
    draws, chains : int
        As in `pm.sample`.
    tune : int, optional
        By default 200 where the mode is close to Gaussian, and 1,000 elsewhere.
    random_seed, progressbar, var_names
        As in `pm.sample`.
    **sample_kwargs
        For `pm.sample`: `cores`, `target_accept`, `nuts_sampler`, `backend` and so on.
        ``idata_kwargs={"log_likelihood": True}`` adds each unit's marginal log-likelihood.

    Returns
    -------
    xarray.DataTree
        As from `pm.sample`, with the fit's label order.

    Warns
    -----
    ModeWarning
        If the fit found another optimum of comparable mass that the chains did not visit.

    Examples
    --------
    >>> with pm.Model() as model:
    ...     _ = pm.Normal("y", pm.Flat("mu"), 1, observed=[1, 2, 2, 3])
    >>> idata = pymc_em.fit(model, random_seed=0, progressbar=False)
    >>> few = {"draws": 5, "tune": 5, "chains": 1, "random_seed": 0, "progressbar": False}
    >>> pymc_em.sample(idata, model=model, **few).posterior["mu"].shape
    (1, 5)
    """
    if refused := [name for name in NOT_PASSED_ON if name in sample_kwargs]:
        raise ValueError(
            f"sample does not take `{refused[0]}`, because it sets up the sampler and its output "
            "itself. Use pm.sample(initvals=pymc_em.make_initvals(idata), ...) for that."
        )
    rng = np.random.default_rng(random_seed)
    if idata is None:
        model = estimator_of(model)
        idata, raised = model.fit(random_seed=rng, progressbar=progressbar)
        reissue(raised)
    fitted = with_priors(idata, model)
    require_in_memory(fitted.analysis, "sample", INSTEAD_OF_MCMC)
    if var_names is not None:
        var_names = chosen_names(var_names, fitted.analysis.model.named_vars)
    options: dict[str, Any] = {
        "draws": draws,
        "tune": tune,
        "chains": chains,
        "progressbar": progressbar,
    }
    options |= {"random_seed": rng.spawn(1)[0], **sample_kwargs}
    with fitted.estimator.working():
        fitted.check_data()
        if target := Whitened.of(fitted):
            options |= _tuning(target, options, rng)
    if target is None:
        return _sample_latents_too(fitted, options | {"var_names": var_names}, rng)

    idata_kwargs = dict(options.get("idata_kwargs") or {})
    by_unit = idata_kwargs.pop("log_likelihood", False)
    unchecked = {"compute_convergence_checks": False, "idata_kwargs": idata_kwargs}
    raw = _run_nuts(target, options | unchecked)
    with fitted.estimator.working():
        mcmc = _in_model_terms(raw, target, idata, var_names)
        x = _parameters(
            fitted.analysis, target.joint, target.constrain(np.asarray(raw["posterior"][NAME]))
        )
        if by_unit:
            mcmc["log_likelihood"] = xr.DataTree(_log_likelihood(fitted.analysis, x))
        if options.get("compute_convergence_checks", True) and not options.get("quiet"):
            log_warnings(run_convergence_checks(mcmc, fitted.analysis.model))
        missed = unvisited_mass(fitted, target.mode, np.concatenate(x))
    if missed:
        warnings.warn(
            f"The fit found other optima with roughly {missed / (1 + missed):.0%} of the posterior "
            "mass, and the chains did not visit them, so these draws describe only a part of the "
            "posterior. The result's `starts` group has those optima; to sample one, pass it to "
            "`fit` as `initvals`.",
            ModeWarning,
            stacklevel=2,
        )
    return mcmc


def _sample_latents_too(fitted: Fitted, options: dict, rng: np.random.Generator) -> xr.DataTree:
    """Where latents cannot be summed out, PyMC's own samplers draw them, from the same start."""
    if fitted.estimator.target.fixed or fitted.estimator.target.freq_weights is not None:
        raise UnsupportedModelError(
            "This model's latents cannot be summed out exactly, so PyMC has to sample them, and it "
            "knows nothing of `fixed` or `freq_weights`. Write those into the model, and fit again."
        )
    starts = make_initvals(fitted.idata, options["chains"], model=fitted.estimator, random_seed=rng)
    return pm.sample(
        model=fitted.analysis.model, **{"init": "adapt_diag", "initvals": starts} | options
    )


def _tuning(target: Whitened, options: dict, rng: np.random.Generator) -> dict[str, Any]:
    """Tune for longer, and take shorter steps, where the curvature at the mode is a poor guide."""
    easy = not target.whitening.spreads.size and target.mode.misfit(rng) < NEARLY_GAUSSIAN
    nuts = dict(options.get("nuts", {}))
    if "target_accept" not in options:
        nuts.setdefault("target_accept", 0.8 if easy else 0.9)
    tune = (200 if easy else 1000) if options["tune"] is None else options["tune"]
    return {"tune": tune, "nuts": nuts}


def _run_nuts(target: Whitened, options: dict) -> xr.DataTree:
    """Every sampler jitters its start by up to one unit, which here is a standard deviation."""
    sampler, problem = options.get("nuts_sampler"), target.problem
    asked = options.get("backend") or options.get("compile_kwargs") or sampler not in (None, "pymc")
    long = options["chains"] * (options["tune"] + options["draws"]) > SHORT_RUN
    small = sum(term.n_rows * term.n_nodes for term in problem.terms) < LARGE_PROBLEM
    if has_graph(problem) and (asked or (long and small)):
        return pm.sample(model=target.graph_model(), **options)
    if options.get("backend") == "jax" or sampler not in (None, "pymc", "nutpie"):
        raise ValueError(
            "JAX cannot run the E-step that sums this model's latents out. Leave out `backend` "
            "and `nuts_sampler`, or use nutpie."
        )
    if asked:
        with quiet_object_mode:
            return pm.sample(model=target.stepwise_model(), **options)
    with python_mode:
        return pm.sample(model=target.stepwise_model(), **options | {"nuts_sampler": "pymc"})


def _in_model_terms(
    raw: xr.DataTree, target: Whitened, idata: xr.DataTree, var_names: list[str] | None
) -> xr.DataTree:
    groups = {}
    for name in raw.children:
        if name in ("posterior", "warmup_posterior"):
            draws = draws_dataset(
                target.joint, target.constrain(np.asarray(raw[name][NAME])), var_names
            )
            kept = [variable for variable in draws if var_names is None or variable in var_names]
            groups[name] = draws[kept].assign_attrs(raw[name].attrs)
        elif name.endswith("sample_stats"):
            groups[name] = raw[name].to_dataset()
    names = [name for name in ("observed_data", "constant_data") if name in idata]
    data = {name: idata[name].to_dataset().copy(deep=True) for name in names}
    return xr.DataTree.from_dict(groups | data)


def _parameters(marginal: Analysis, joint: Analysis, x: np.ndarray) -> np.ndarray:
    """`x` without the continuous latents."""
    slices = joint.layout.slices
    return np.concatenate([x[..., slices[name]] for name in marginal.layout.parameters], -1)


def _log_likelihood(analysis: Analysis, x: np.ndarray) -> xr.Dataset:
    chains = [
        xr.concat([unit_log_likelihood(analysis, analysis.posterior(p)) for p in chain], "draw")
        for chain in x
    ]
    coords = {"chain": np.arange(x.shape[0]), "draw": np.arange(x.shape[1])}
    return xr.concat(chains, "chain").assign_coords(coords)
