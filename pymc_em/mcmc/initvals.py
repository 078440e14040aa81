"""`make_initvals`: starting values for `pm.sample`."""

from typing import Any, overload

import numpy as np
import xarray as xr

from pymc_em.analysis import Analysis
from pymc_em.inference.fitted import INSTEAD_OF_MCMC, Fitted, ModelLike, require_in_memory
from pymc_em.mcmc.modes import Mode, mode_of_fit, with_priors
from pymc_em.model.types.space import ParameterSpace, Point, TransformKind
from pymc_em.optimize.solvers import boundary
from pymc_em.results.latents import latent_dataset
from pymc_em.settings import check_count

FAR = 5.0
"""A logarithm or a logit this far from the mode's has run to a boundary."""
MARGIN = 1e-8


@overload
def make_initvals(
    idata: xr.DataTree, chains: None = None, *, model: ModelLike = None, random_seed: Any = None
) -> Point: ...
@overload
def make_initvals(
    idata: xr.DataTree, chains: int, *, model: ModelLike = None, random_seed: Any = None
) -> list[Point]: ...
def make_initvals(
    idata: xr.DataTree,
    chains: int | None = None,
    *,
    model: ModelLike = None,
    random_seed: Any = None,
) -> Point | list[Point]:
    """Starting values for ``pm.sample(initvals=...)``, with the latents included.

    Labels take their likeliest states and continuous latents their means, given the parameters.

    Parameters
    ----------
    idata : xarray.DataTree
        A result of `fit`.
    chains : int, optional
        By default there is one start, at the estimate. If that is on a boundary or the priors are
        far from it, the start is the mode of the sampler's density instead. With `chains`, there
        is one start for each, spread about that mode as the posterior is.
    model : pm.Model or EM, optional
        By default, the model on the context stack.
    random_seed : int or Generator, optional

    Returns
    -------
    dict, or list of dict

    Examples
    --------
    >>> with pm.Model() as model:
    ...     _ = pm.Normal("y", pm.Flat("mu"), 1, observed=[1, 2, 2, 3])
    >>> idata = pymc_em.fit(model, random_seed=0, progressbar=False)
    >>> round(float(pymc_em.make_initvals(idata, model=model)["mu"]), 2)
    2.0
    """
    if chains is not None:
        check_count("chains", chains)
    fitted = with_priors(idata, model)
    require_in_memory(fitted.analysis, "make_initvals", INSTEAD_OF_MCMC)
    with fitted.estimator.working():
        mode = mode_of_fit(fitted)
        if chains is None:
            return _with_latents(fitted.analysis, _inner_optimum(fitted, mode))
        rng = np.random.default_rng(random_seed)
        return [_with_latents(fitted.analysis, x) for x in _spread(mode, chains, rng)]


def _plausible_fall(mode: Mode) -> float:
    """Nearly all draws of a Gaussian lie within this many nats of its mode."""
    half = mode.objective.space.n_free / 2
    return half + 3 * half**0.5 + 2


def _inner_optimum(fitted: Fitted, mode: Mode) -> np.ndarray:
    space = mode.objective.space
    moved = np.abs(space.unconstrain(fitted.x) - mode.u)[space.scale != TransformKind.IDENTITY]
    fall = mode.logp - mode.objective.values(fitted.x[None])[0]
    suits = (moved < FAR).all() and fall < _plausible_fall(mode)
    return fitted.x if suits else space.constrain(mode.u)


def _spread(mode: Mode, count: int, rng: np.random.Generator) -> np.ndarray:
    """Draws from the Gaussian at the mode, pulled in where the posterior falls away faster."""
    q = rng.normal(size=(count, len(mode.root)))
    for _ in range(30):
        if not (outside := ~(mode.falls(q) < _plausible_fall(mode))).any():
            break
        q[outside] *= 0.7
    return mode.objective.space.constrain(mode.at(q))


def _with_latents(analysis: Analysis, x: np.ndarray) -> Point:
    analysis = analysis.with_leaves or analysis
    model, values = analysis.model, analysis.layout.unpack(_inside(analysis.space, x))
    # Hard assignments are likeliest together, which labels chosen one by one need not be.
    only_labels = len(analysis.problem.labels) == len(analysis.problem.latents)
    latents = latent_dataset(analysis, analysis.posterior(x, hard=only_labels), x)
    for source in analysis.model_graph.sources:
        names = [f"{source.name}_{suffix}" for suffix in ("mode", "mean")]
        if known := [latents[name].values for name in names if name in latents]:
            value = np.round(known[0]) if source.discrete else known[0]
            if source.missing is None:
                values[source.name] = value
            else:
                values[f"{source.name}_unobserved"] = value[source.missing]
    return {
        rv.name: np.array(values[rv.name], rv.dtype)
        for rv in model.free_RVs
        if rv.name in values and np.isfinite(values[rv.name]).all()
    }


def _inside(space: ParameterSpace, x: np.ndarray) -> np.ndarray:
    """`x` with any probability that was fixed at 0 or 1 moved to where PyMC can transform it."""
    free = ParameterSpace(space.layout, space.supports, np.full(len(x), np.nan))
    u = free.unconstrain(x)
    gap = boundary.distance(free, u)
    if (gap > MARGIN / 10).all():
        return x.copy()
    return free.constrain(u + boundary.inward(free, u) * np.log(np.maximum(MARGIN / gap, 1)))
