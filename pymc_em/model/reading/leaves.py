"""Latents that no data depend on. They need no integral: each adds its mass, in closed form."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.logprob.abstract import _logprob
from pymc.logprob.basic import logccdf
from pytensor.graph import Variable
from pytensor.graph.traversal import ancestors
from pytensor.tensor.random.op import RandomVariable

from pymc_em.errors import UnsupportedModelError
from pymc_em.graph.freeze import Freezer
from pymc_em.model.reading.domains import constant_limits, default_transform
from pymc_em.model.reading.mixtures import with_inputs
from pymc_em.model.types.variables import ModelVariable


class WithinRV(RandomVariable):
    """The event that a draw of the first input lies between the other two."""

    name, signature, dtype = "within", "(),(),()->()", "float64"


@_logprob.register(WithinRV)
def _log_mass(op: WithinRV, values: Any, *inputs: Variable, **_: Any) -> Variable:
    rv, low, high = inputs[2:]
    least, most = (np.asarray(Freezer().value(limit)) for limit in (low, high))
    has_low, has_high = np.isfinite(least), np.isfinite(most)
    # An infinite limit would leave NaN in the gradient of the branch that is not taken.
    low, high = np.where(has_low, least, most), np.where(has_high, most, least)
    above, below = logccdf(rv, low, warn_rvs=False), pm.logcdf(rv, high, warn_rvs=False)
    one_sided = pt.switch(has_low, above, below)
    if not (both := has_low & has_high).any():
        return one_sided
    # The difference is taken in the nearer tail, which keeps its digits.
    beyond = pt.switch(
        above < below, logccdf(rv, high, warn_rvs=False), pm.logcdf(rv, low, warn_rvs=False)
    )
    tail = pt.minimum(above, below)
    return pt.switch(both, tail + pt.log1mexp(pt.switch(both, beyond - tail, -1.0)), one_sided)


def censoring_limits(model: pm.Model, source: ModelVariable, freezer: Freezer) -> tuple | None:
    """The limits that a transform sets, if they cut off some of the distribution."""
    rv, transform = source.rv, model.rvs_to_transforms.get(source.handle)
    if transform is None:
        return None
    default = default_transform(rv)
    if (limits := constant_limits(transform, rv, freezer)) is None:
        is_constant = set(model.free_RVs).isdisjoint(ancestors(rv.owner.inputs))
        if is_constant or type(transform) is type(default):
            return None
        raise UnsupportedModelError(
            f"No data depend on '{source.name}', so it adds the probability of lying where its "
            f"{type(transform).__name__} allows, and that has no closed form. Bound it by a "
            "`default_transform` with constant limits, or remove it from the model."
        )
    low, high = constant_limits(default, rv, freezer) or (-np.inf, np.inf)
    cuts = limits[0] > low, limits[1] < high
    if not np.any(cuts[0] | cuts[1]):
        return None
    return np.where(cuts[0], limits[0], -np.inf), np.where(cuts[1], limits[1], np.inf)


def inputs_of(sources: Collection[ModelVariable]) -> list[Variable]:
    """What the distributions of these sources read."""
    return [variable for source in sources for variable in source.rv.owner.inputs]


def read_by(graphs: Sequence[Variable], sources: Collection[ModelVariable]) -> set[str]:
    """The sources that the graphs read directly."""
    found = set(ancestors(graphs, blockers=[source.handle for source in sources]))
    return {source.name for source in sources if source.handle in found}


def without_leaves(
    model: pm.Model,
    sources: Sequence[ModelVariable],
    integrated: Collection[str],
    fixed: Collection[str],
    freezer: Freezer,
) -> list[ModelVariable]:
    """The sources less the unbounded leaves, with a `WithinRV` for each bounded one."""
    continuous = {s.name for s in sources if s.name in integrated and not s.discrete}
    if not continuous:
        return list(sources)
    kept, read = [], read_by(model.potentials, sources)
    for source in reversed(sources):
        if source.name in continuous - read:
            if (limits := censoring_limits(model, source, freezer)) is None:
                continue
            source = _censored(source, limits)
        elif source.discrete and source.data is None and source.name not in {*read, *fixed}:
            if any(v.name in continuous - read for v in ancestors([source.rv])):
                continue  # It would keep a parent that may be a leaf, for a sum that is one.
        kept.append(source)
        read |= read_by(source.rv.owner.inputs, sources)
    return kept[::-1]


def _censored(source: ModelVariable, limits: tuple) -> ModelVariable:
    twin = with_inputs(source.rv, source.rv.owner.inputs)
    bounds = (np.broadcast_to(limit, source.shape) for limit in limits)
    event = WithinRV()(twin, *bounds, rng=pt.random.shared_rng(seed=0), return_next_rng=True)[1]
    try:
        _log_mass(event.owner.op, (), *event.owner.inputs)
    except NotImplementedError:  # With no distribution function, the mass takes an integral.
        return source
    return replace(source, rv=event)
