"""`sample`: NUTS on the model's posterior, started and tuned from the fit."""

import warnings
from collections.abc import Collection
from typing import Any

import numpy as np
import pymc as pm
import pytensor
import xarray as xr
from pymc.stats.convergence import log_warnings, run_convergence_checks

from pymc_em.analysis import Analysis
from pymc_em.em import EM
from pymc_em.errors import UnsupportedModelError
from pymc_em.inference.fitted import Fitted, ModelLike, resolve
from pymc_em.inference.jacobian import jacobian_blueprint
from pymc_em.mcmc.initvals import make_initvals
from pymc_em.mcmc.marginal import has_graph
from pymc_em.mcmc.modes import Mode, mode_of_fit
from pymc_em.mcmc.rivals import ModeWarning, unvisited_mass
from pymc_em.mcmc.target import NAME, Density, graph_model, stepwise_model
from pymc_em.mcmc.whitening import whiten
from pymc_em.results.latents import unit_log_likelihood
from pymc_em.results.tree import draws_dataset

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
    """
    if refused := [name for name in NOT_PASSED_ON if name in sample_kwargs]:
        raise ValueError(
            f"sample does not take `{refused[0]}`, because it sets up the sampler and its output "
            "itself. Use pm.sample(initvals=pymc_em.make_initvals(idata), ...) for that."
        )
    rng = np.random.default_rng(random_seed)
    if idata is None:
        model = model if isinstance(model, EM) else EM(model)
        idata = model.fit(random_seed=rng, progressbar=progressbar)
    fitted = resolve(idata, model, objective="map")
    _check_names(fitted.em.model, var_names)
    options = {"draws": draws, "tune": tune, "chains": chains, "progressbar": progressbar}
    options |= {"random_seed": rng.spawn(1)[0], **sample_kwargs}
    with fitted.em.working():
        fitted.check_data()
        if (joint := _joint_analysis(fitted)) is None:
            return _sample_latents_too(fitted, options | {"var_names": var_names}, rng)
        mode = mode_of_fit(fitted)
        blueprint = jacobian_blueprint(joint)
        whitening = whiten(mode, fitted.analysis, blueprint.space)
        _tune_for(mode, joint is not fitted.analysis, options, rng)

    idata_kwargs = dict(options.pop("idata_kwargs", None) or {})
    by_unit = idata_kwargs.pop("log_likelihood", False)
    check = options.pop("compute_convergence_checks", True)
    options |= {"compute_convergence_checks": False, "idata_kwargs": idata_kwargs}
    # Every sampler jitters its start by up to one unit, which here is a standard deviation.
    if _worth_compiling(joint, options):
        raw = pm.sample(model=graph_model(whitening, blueprint, joint.landscape.problem), **options)
    else:
        density = Density(whitening, blueprint.space, blueprint.prior, joint.e_step)
        raw = _run_uncompiled(stepwise_model(density), options)

    with fitted.em.working():
        groups = {
            n: idata[n].to_dataset() for n in ("observed_data", "constant_data") if n in idata
        }
        for name in [name for name in raw.children if name.endswith("sample_stats")]:
            groups[name] = raw[name].to_dataset()
        x = {}
        for name in [name for name in ("posterior", "warmup_posterior") if name in raw.children]:
            x[name] = blueprint.space.natural(whitening(raw[name][NAME].values))
            kept = draws_dataset(joint, x[name], var_names).assign_attrs(raw[name].attrs)
            groups[name] = kept[[n for n in kept if var_names is None or n in var_names]]
        parameters = _parameters(fitted.analysis, joint, x["posterior"])
        if by_unit:
            groups["log_likelihood"] = _log_likelihood(fitted.analysis, parameters)
        mcmc = xr.DataTree.from_dict(groups)
        if check and not options.get("quiet"):
            log_warnings(run_convergence_checks(mcmc, fitted.em.model))
        missed = unvisited_mass(fitted, mode, np.concatenate(parameters))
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


def _check_names(model: pm.Model, var_names: Collection[str] | None) -> None:
    if unknown := [name for name in var_names or () if name not in model.named_vars]:
        raise ValueError(f"var_names has '{unknown[0]}', which is not a variable of the model.")


def _joint_analysis(fitted: Fitted) -> Analysis | None:
    """The model with its continuous latents as parameters; None if the rest have no exact sum."""
    target, analysis = fitted.em.target, fitted.analysis
    if target.latent or target.e_step:
        try:
            analysis = EM(fitted.em.model, **vars(target) | {"latent": [], "e_step": None}).analysis
        except UnsupportedModelError:
            return None
    return None if getattr(analysis.e_step, "sampled", False) else analysis


def _sample_latents_too(fitted: Fitted, options: dict, rng: np.random.Generator) -> xr.DataTree:
    """Where latents cannot be summed out, PyMC's own samplers draw them, from the same start."""
    if fitted.em.target.fixed or fitted.em.target.freq_weights is not None:
        raise UnsupportedModelError(
            "This model's latents cannot be summed out exactly, so PyMC has to sample them, and it "
            "knows nothing of `fixed` or `freq_weights`. Write those into the model, and fit again."
        )
    starts = make_initvals(fitted.idata, options["chains"], model=fitted.em, random_seed=rng)
    return pm.sample(model=fitted.em.model, **{"init": "adapt_diag", "initvals": starts} | options)


def _tune_for(mode: Mode, has_latents: bool, options: dict, rng: np.random.Generator) -> None:
    """Tune for longer, and take shorter steps, where the curvature at the mode is a poor guide."""
    easy = not has_latents and mode.misfit(rng) < NEARLY_GAUSSIAN
    if options["tune"] is None:
        options["tune"] = 200 if easy else 1000
    options["nuts"] = dict(options.get("nuts", {}))
    if "target_accept" not in options["nuts"]:
        options.setdefault("target_accept", 0.8 if easy else 0.9)


def _worth_compiling(joint: Analysis, options: dict) -> bool:
    asked = options.get("backend") or options.get("compile_kwargs")
    asked = asked or options.get("nuts_sampler") not in (None, "pymc")
    if not has_graph(joint.landscape.problem):
        return False
    iterations = options["chains"] * (options["tune"] + options["draws"])
    return bool(asked) or (iterations > SHORT_RUN and joint.landscape.work < LARGE_PROBLEM)


def _run_uncompiled(target: pm.Model, options: dict) -> xr.DataTree:
    options = options | {"nuts_sampler": options.get("nuts_sampler") or "pymc"}
    with pytensor.config.change_flags(cxx="", mode="FAST_COMPILE"):
        return pm.sample(model=target, **options)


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
