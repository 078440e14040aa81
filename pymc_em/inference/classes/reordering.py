"""`reorder`: the same fit, with its components in another order."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import xarray as xr

from pymc_em.inference.fitted import Fitted, ModelLike, resolve
from pymc_em.optimize.finishing.exchange import Exchange
from pymc_em.optimize.labels.components import ComponentSet
from pymc_em.optimize.labels.relabelling import Relabelling, Symmetry
from pymc_em.optimize.thresholds import SAME_OPTIMUM
from pymc_em.results.groups import report
from pymc_em.results.stored import store_target, stored_point
from pymc_em.settings import SearchOptions

PRIORS_DIFFER = (
    " Reordered, although the priors tell the components apart; `fit(initvals=...)` from this "
    "result finds the nearest mode."
)


def reorder(
    idata: xr.DataTree, order: Any, model: ModelLike = None, *, var_name: str | None = None
) -> xr.DataTree:
    """The result with its components in another order.

    Parameters, Deterministics and latents all follow. Coefficients against a baseline class become
    those against the new baseline, and values that `fixed=` held stay with their components.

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
    with fitted.estimator.working():
        fitted.check_data()
        free = _without_fixed(fitted)
        if not free.analysis.context.symmetries and (refit := _refitted(fitted, order, var_name)):
            return refit
        maps, layout = _maps(free, order, var_name), free.analysis.layout

        def moved(x: np.ndarray) -> np.ndarray:
            for relabelling in maps:
                x = relabelling.of_values(free.analysis.space, x)
            return x

        x, analysis, settings = moved(fitted.x), fitted.analysis, {}
        if free is not fitted:
            analysis = fitted.estimator.with_target(fixed=_held(fitted, free, maps, x)).analysis
            settings["fixed"] = store_target(analysis, SearchOptions()).attrs["fixed"]

        def gain(new: np.ndarray, old: np.ndarray) -> np.ndarray:
            return analysis.model_graph.prior(new)[0] - fitted.analysis.model_graph.prior(old)[0]

        change = 0.0 if fitted.emptied.size else float(gain(x, fitted.x))
        if not analysis.space.keeps_order(x) or change == -np.inf:
            raise ValueError("The model fixes the order of its components, and rules this one out.")
        result = idata.copy(deep=True)
        result["fit_settings"].attrs.update(settings)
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
            new = moved(old) if lead else _errors(maps, free, old)
            for array, values in zip(arrays, layout.unpack(new).values()):
                array.values[...] = values
            if group == "history" and abs(change) > 1e-9:
                result[group]["objective"].data[...] += gain(new, old)
    if abs(change) > 1e-9:
        outcome = result["optimizer_result"]
        outcome["objective"] = outcome["objective"] + change
        outcome["message"] = outcome["message"].item() + PRIORS_DIFFER
    return result


def _refitted(fitted: Fitted, order: Any, var_name: str | None) -> xr.DataTree | None:
    """For states whose trade is no map of the parameters: a climb from the traded labels."""
    context, idata = fitted.analysis.context, fitted.idata
    for own in _named(context.component_sets, var_name):
        if (wanted := _order(fitted, own, [], order)) is None or context.full.noisy:
            continue
        if (wanted == np.arange(own.n_states)).all():
            return idata.copy(deep=True)
        exchange = Exchange(context, fitted.x)
        x = context.objective.space.constrain(exchange.start(own, wanted))
        refit, _ = fitted.estimator.fit(
            initvals=fitted.analysis.layout.unpack(x),
            assignment=idata["fit_settings"].attrs["assignment"],
            progressbar=False,
        )
        then, now = (float(tree["optimizer_result"]["objective"]) for tree in (idata, refit))
        x = fitted.analysis.read_point(stored_point(refit))
        if abs(now - then) < SAME_OPTIMUM and exchange.has_traded(own, wanted, x):
            return refit
    return None


def _named(component_sets: list[ComponentSet], var_name: str | None) -> list[ComponentSet]:
    return [own for own in component_sets if var_name in (None, *(v.name for v in own.labels))]


def _without_fixed(fitted: Fitted) -> Fitted:
    """The same point with nothing held, if values in `fixed=` may tell the components apart."""
    analysis, context = fitted.analysis, fitted.analysis.context
    if not analysis.target.fixed or all(map(context.interchangeable, context.component_sets)):
        return fitted
    whole = {source.name for source in analysis.model_graph.sources if source.discrete}
    kept = {name: value for name, value in analysis.target.fixed.items() if name in whole}
    estimator = fitted.estimator.with_target(fixed=kept, latent=analysis.integrated)
    return replace(fitted, estimator=estimator, analysis=estimator.analysis)


def _held(fitted: Fitted, free: Fitted, maps: list[Relabelling], x: np.ndarray) -> dict[str, Any]:
    """`fixed=` for the new order, in which each held value has moved with its component."""
    places, loose = free.analysis.space.places, np.isnan(fitted.analysis.space.fixed)
    count = loose.sum()
    for own in maps:
        loose[places] = replace(own, matrix=np.abs(own.matrix))(1.0 * loose[places]) > 0
    if loose.sum() != count:
        raise ValueError(
            "`fixed=` holds a coefficient against the baseline class, which another one cannot "
            "express. Pass an order that leaves the baseline in its place."
        )
    values = fitted.analysis.layout.unpack(np.where(loose, np.nan, x))
    return free.estimator.target.fixed | {n: v for n, v in values.items() if not np.isnan(v).all()}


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
    if not context.symmetries:
        raise ValueError(
            f"The components cannot take the order {order!r}. If the model treats them alike, "
            "list their present positions in the new order. If not, `fit(initvals=...)` climbs "
            "from a start of your own."
        )
    found = {}
    for component_set in _named(context.component_sets, var_name):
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
            f"numbers of states: {counts}."
        )
    ((name, (symmetries, wanted)),) = found.items()
    groups = np.arange(len(wanted))
    for symmetry in symmetries:
        groups[list(symmetry.states)] = symmetry.states[0]
    if (bad := np.flatnonzero(groups[wanted] != groups)).size:
        raise ValueError(
            f"States {bad[0]} and {wanted[bad[0]]} of '{name}' cannot trade places, because the "
            "model treats them differently. Pass a list that leaves them in their places."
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
            # States that cannot move count too, if the variable has an entry for each.
            for line in _lines(stored_point(fitted.idata)[name], len(wanted)):
                if np.allclose(line[states], keys, 1e-9, 0):
                    return np.argsort(line, kind="stable")
            wanted[states], varies = states[np.argsort(keys, kind="stable")], True
    return wanted if varies else None


def _lines(array: np.ndarray, length: int) -> Iterator[np.ndarray]:
    """The first line along each axis of this length."""
    for axis in np.flatnonzero(np.equal(array.shape, length)):
        yield np.moveaxis(array, axis, -1).reshape(-1, length)[0]
