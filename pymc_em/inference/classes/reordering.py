"""`reorder`: the same fit, with its components in another order."""

from typing import Any

import numpy as np
import xarray as xr

from pymc_em.inference.fitted import Fitted, ModelLike, resolve
from pymc_em.optimize.labels.components import ComponentSet
from pymc_em.optimize.labels.relabelling import Relabelling, Symmetry
from pymc_em.results.groups import report

PRIORS_DIFFER = (
    " Reordered, although the priors tell the components apart; `fit(initvals=...)` from this "
    "result finds the nearest mode."
)


def reorder(
    idata: xr.DataTree, order: Any, model: ModelLike = None, *, var_name: str | None = None
) -> xr.DataTree:
    """The result with its components in another order.

    Parameters, Deterministics and latents all follow. Coefficients against a baseline class become
    those against the new baseline.

    Parameters
    ----------
    idata : xarray.DataTree
        The result of a fit. It is not changed.
    order : list of int, str or xarray.DataArray
        The components' present positions, in their new order. Or what to sort them by, rising: a
        variable of `posterior`, of which each component's first element counts, or a DataArray with
        a number for each component.
    model : pm.Model or EM, optional
        By default, the model on the context stack.
    var_name : str, optional
        The label whose states to reorder, if several could be meant.

    Returns
    -------
    xarray.DataTree

    Examples
    --------
    >>> y = np.r_[np.linspace(-1, 1, 30), np.linspace(9, 11, 10)]
    >>> with pm.Model():
    ...     w, mu = pm.Dirichlet("w", np.ones(2)), pm.Normal("mu", 5, 5, shape=2)
    ...     _ = pm.NormalMixture("y", w, mu, 1, observed=y)
    ...     idata = pymc_em.reorder(pymc_em.fit(random_seed=0, progressbar=False), "w")
    >>> idata.posterior["w"].values.round(2).ravel().tolist()
    [0.25, 0.75]
    """
    fitted = resolve(idata, model)
    analysis, space, layout = fitted.analysis, fitted.analysis.space, fitted.analysis.layout
    with fitted.estimator.working():
        fitted.check_data()
        maps = _maps(fitted, order, var_name)

        def moved(x: np.ndarray) -> np.ndarray:
            for relabelling in maps:
                x = relabelling.of_values(space, x)
            return x

        x, prior = moved(fitted.x), analysis.model_graph.prior
        change = 0.0 if fitted.emptied.size else float(prior(x)[0] - prior(fitted.x)[0])
        if not space.keeps_order(x) or change == -np.inf:
            raise ValueError("The model fixes the order of its components, and rules this one out.")
        result = idata.copy(deep=True)
        names = {str(n) for g in ("posterior", "latent_posterior") if g in idata for n in idata[g]}
        groups = report(analysis, x, fitted.hard, names)[0]
        for group in {"posterior", "latent_posterior"} & set(idata.children):
            for name in map(str, set(idata[group].data_vars) & set(groups[group])):
                result[group][name].data = groups[group][name].data
        for group in {"history", "starts", "mcse"} & set(idata.children):
            # A name that the group uses itself has gained an underscore there.
            arrays = list(result[group].data_vars.values())[: len(layout.slices)]
            lead = arrays[0].shape[:1] if group != "mcse" else ()
            old = np.concatenate([array.values.reshape(*lead, -1) for array in arrays], -1)
            new = moved(old) if lead else _errors(maps, fitted, old)
            for array, values in zip(arrays, layout.unpack(new).values()):
                array.values[...] = values
            if group == "history" and abs(change) > 1e-9:
                result[group]["objective"].data[...] += prior(new)[0] - prior(old)[0]
    if abs(change) > 1e-9:
        outcome = result["optimizer_result"]
        outcome["objective"] = outcome["objective"] + change
        outcome["message"] = outcome["message"].item() + PRIORS_DIFFER
    return result


def _errors(maps: list[Relabelling], fitted: Fitted, errors: np.ndarray) -> np.ndarray:
    """Monte Carlo errors move with their values. Those of a difference are taken as independent."""
    places, errors = fitted.analysis.space.places, errors.copy()
    for own in maps:
        errors[places] = (
            Relabelling(own.indices, own.mixed, own.matrix**2)(errors[places] ** 2) ** 0.5
        )
    return errors


def _maps(fitted: Fitted, order: Any, var_name: str | None) -> list[Relabelling]:
    context = fitted.analysis.context
    component_sets = [
        f for f in context.component_sets if var_name in (None, *(v.name for v in f.labels))
    ]
    found = {}
    for component_set in component_sets:
        symmetries = [own for own in context.symmetries if own.component_set is component_set]
        wanted = _order(fitted, component_set, symmetries, order) if symmetries else None
        if wanted is not None:
            found[component_set.name] = symmetries, wanted
    if len(found) > 1:
        raise ValueError(f"The order fits several labels: pass one of {[*found]} as `var_name`.")
    if not found:
        counts = {s.component_set.name: s.component_set.n_states for s in context.symmetries}
        raise ValueError(
            "order must list each component's position once, or name a variable that differs "
            f"between them, but it is {order!r}. Labels whose states can trade places, and their "
            f"numbers of states: {counts or 'none'}."
        )
    ((name, (symmetries, wanted)),) = found.items()
    groups = np.arange(len(wanted))
    for symmetry in symmetries:
        groups[list(symmetry.states)] = symmetry.states[0]
    if (bad := np.flatnonzero(groups[wanted] != groups)).size:
        raise ValueError(
            f"States {bad[0]} and {wanted[bad[0]]} of '{name}' cannot trade places, because the "
            "model or `fixed=` treats them differently."
        )
    return [s.to_order(np.searchsorted(s.states, wanted[list(s.states)])) for s in symmetries]


def _order(
    fitted: Fitted, component_set: ComponentSet, symmetries: list[Symmetry], order: Any
) -> np.ndarray | None:
    """The states in their new order; None if `order` is not about this component set."""
    wanted = np.arange(component_set.n_states)
    if isinstance(order, xr.DataArray):
        return (
            np.argsort(order.values.ravel(), kind="stable") if order.size == len(wanted) else None
        )
    if not isinstance(
        name := getattr(order, "name", None) if hasattr(order, "owner") else order, str
    ):
        given = np.asarray(order)
        return given if given.dtype.kind in "iu" and sorted(given.ravel()) == [*wanted] else None
    if name not in fitted.idata["posterior"].data_vars:
        raise ValueError(f"order is '{name}', which is not a variable of `posterior`.")
    varies = False
    for symmetry in symmetries:
        # Put each state first in turn: the first element that they all change is its own.
        x = np.stack([s.of_values(fitted.analysis.space, fitted.x) for s in symmetry.with_first])
        values = fitted.analysis.model_graph.elements_of(name)(x)
        changed = (~np.isclose(values, values[0], 1e-9, 0)).sum(0)
        if changed.any():
            keys, states = values[:, np.argmax(changed == changed.max())], np.array(symmetry.states)
            wanted[states], varies = states[np.argsort(keys, kind="stable")], True
    return wanted if varies else None
