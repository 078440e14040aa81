"""`relabel`: undo label switching in MCMC draws."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import xarray as xr
from pymc.util import is_transformed_name
from pytensor.graph.traversal import ancestors

from pymc_em.graph.freeze import Freezer, constant, wide_dtype
from pymc_em.graph.function import Function
from pymc_em.inference.draws import packed_draws
from pymc_em.inference.fitted import Fitted, ModelLike
from pymc_em.mcmc.modes import with_priors
from pymc_em.model.types.variables import Latent
from pymc_em.optimize.labels.ordering import align


def relabel(mcmc: xr.DataTree, idata: xr.DataTree, model: ModelLike = None) -> xr.DataTree:
    """The draws with their components in the order of the fit.

    Parameters, sampled labels and Deterministics all move together. Only components that the
    posterior cannot tell apart are moved, so a model whose priors differ between components, or
    order them, is left alone.

    Parameters
    ----------
    mcmc : xarray.DataTree
        From `pm.sample` or `sample`. It is not changed.
    idata : xarray.DataTree
        A result of `fit`.
    model : pm.Model or EM, optional
        By default, the model on the context stack.

    Returns
    -------
    xarray.DataTree
        A copy of `mcmc` with a new `posterior`.

    Examples
    --------
    >>> from arviz_base import from_dict
    >>> y = [-2.2, -2.0, -1.8, 2.8, 3.0, 3.2]
    >>> with pm.Model() as model:
    ...     mu = pm.Normal("mu", 0, 10, shape=2)
    ...     _ = pm.NormalMixture("y", [0.5, 0.5], mu, 1, observed=y)
    >>> idata = pymc_em.fit(model, random_seed=0, progressbar=False)
    >>> mcmc = from_dict({"posterior": {"mu": np.array([[[-2.1, 3.1], [2.9, -1.9]]])}})
    >>> pymc_em.relabel(mcmc, idata, model).posterior["mu"].values[0]
    array([[-2.1,  3.1],
           [-1.9,  2.9]])
    """
    fitted = with_priors(idata, model)
    with fitted.estimator.working():
        posterior = relabelled(fitted, mcmc)
    result = mcmc.copy(deep=True)
    result["posterior"] = xr.DataTree(posterior.copy(deep=True))
    return result


def posterior_of(mcmc: xr.DataTree) -> xr.Dataset:
    """The `posterior` group, with chain and draw first."""
    if not isinstance(mcmc, xr.DataTree) or "posterior" not in mcmc.children:
        raise ValueError("mcmc must be a result of pm.sample, with a `posterior` group.")
    if "optimizer_result" in mcmc.children:
        raise ValueError("mcmc is a fit, and not MCMC draws: check the order of the arguments.")
    return mcmc["posterior"].to_dataset().transpose("chain", "draw", ...)


def relabelled(fitted: Fitted, mcmc: xr.DataTree) -> xr.Dataset:
    """The posterior under whichever relabellings keep the objective of `fitted`."""
    analysis, posterior = fitted.analysis, posterior_of(mcmc)
    x = packed_draws(analysis, posterior)
    moved, orders = align(analysis.context, np.concatenate(x), fitted.x)
    if all((order == np.sort(order)).all() for _, order in orders):
        return posterior
    values = analysis.layout.unpack(moved.reshape(x.shape))
    for symmetry, order in orders:
        for label in symmetry.component_set.labels:
            for name in {label.name, f"{label.name}_unobserved"} & set(posterior):
                drawn = values.get(name, posterior[name].values)
                values[name] = _renamed(drawn, label, symmetry.states, order)
    # The sampler's own coordinates would keep the old order.
    posterior = posterior.drop_vars([name for name in posterior if is_transformed_name(str(name))])
    posterior = _replaced(posterior, values)
    return _replaced(posterior, _deterministics(analysis.model, posterior))


def _renamed(
    drawn: np.ndarray, label: Latent, positions: tuple[int, ...], order: np.ndarray
) -> np.ndarray:
    """Sampled labels after each draw's state `order[draw, place]` has moved to `place`."""
    states = np.asarray(label.states)[list(positions)]
    old = (drawn.argmax(-1) if label.one_hot else drawn).reshape(len(order), -1)
    new = old.copy()
    for place, state in enumerate(states):
        new[old == states[order[:, [place]]]] = state
    return (np.eye(label.n_states, dtype=int)[new] if label.one_hot else new).reshape(drawn.shape)


def _replaced(posterior: xr.Dataset, values: dict[str, np.ndarray]) -> xr.Dataset:
    kept = {name: posterior[name] for name in values if name in posterior}
    return posterior.assign(
        {name: old.copy(data=values[name].astype(old.dtype)) for name, old in kept.items()}
    )


def _deterministics(model: pm.Model, posterior: xr.Dataset) -> dict[str, np.ndarray]:
    """Those among the draws, computed again from the free variables."""
    drawn = [rv for rv in model.free_RVs if rv.name in posterior]
    inputs = [
        pt.tensor(dtype=wide_dtype(v.dtype), shape=posterior[v.name].shape[2:]) for v in drawn
    ]
    freezer = Freezer(dict(zip(drawn, inputs)))
    for rv in model.observed_RVs:
        freezer.frozen[rv] = constant(freezer.value(model.rvs_to_values[rv]))
    values = {}
    for variable in [v for v in model.deterministics if v.name in posterior]:
        needs = set(ancestors([variable], blockers=model.basic_RVs)) & set(model.free_RVs)
        if absent := sorted(rv.name for rv in needs - set(drawn)):
            raise ValueError(
                f"'{variable.name}' cannot be relabelled, because the draws lack '{absent[0]}', "
                "which it depends on. Drop the first from the draws, or sample both."
            )
        (value,) = Function(inputs, [freezer(variable)])(*(posterior[v.name].values for v in drawn))
        values[variable.name] = np.broadcast_to(value, posterior[variable.name].shape)
    return values
