"""Make the label inside a mixture explicit, so that it is a latent like any other."""

from dataclasses import dataclass

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.censored import CensoredRV
from pymc.distributions.dist_math import check_parameters
from pymc.distributions.mixture import MixtureRV
from pymc.distributions.truncated import TruncatedRV
from pytensor.graph import Variable
from pytensor.tensor.random.op import RandomVariable

from pymc_em.graphs.freeze import Freezer, constant
from pymc_em.structure.states import unrestricted

Bounds = tuple[tuple[Variable, Variable], ...]


@dataclass(frozen=True)
class Unmixed:
    """log p(value, labels), as the label's share at each level of nesting and the density."""

    choices: list[Variable]
    density: Variable


def support_ndim(rv: Variable) -> int:
    """How many trailing axes of `rv` make up one draw."""
    return rv.owner.op.ndim_supp or 0


def component_counts(rv: Variable, freezer: Freezer) -> list[int]:
    """The number of components at each level of nesting; empty if `rv` is no mixture."""
    op = rv.owner.op
    if isinstance(op, CensoredRV | TruncatedRV):
        return component_counts(unrestricted(rv), freezer)
    if not isinstance(op, MixtureRV):
        return []
    _, weights, *components = rv.owner.inputs
    inner = [component_counts(component, freezer) for component in components]
    deeper = [max(c[d] for c in inner if d < len(c)) for d in range(max(map(len, inner)))]
    return [freezer.shape(weights)[-1], *deeper]


def density(rv: Variable, value: Variable, censoring: Bounds = ()) -> Variable:
    """PyMC's own log-probability of each draw in `value`."""
    for lower, upper in reversed(censoring):
        rv = pm.Censored.dist(rv, lower, upper)
    return pm.logp(rv, value, warn_rvs=False)


def unmix(
    rv: Variable, value: Variable, labels: list[Variable], freezer: Freezer, censoring: Bounds = ()
) -> Unmixed:
    """The complete-data log-probability of `rv`, given one label for each level of nesting."""
    if not component_counts(rv, freezer):
        # A component with nothing to choose takes the first state of each deeper label.
        unused = [pt.switch(pt.eq(label, 0), 0.0, -np.inf) for label in labels]
        return Unmixed(unused, density(rv, value, censoring))
    op, inputs = rv.owner.op, rv.owner.inputs
    if isinstance(op, CensoredRV):
        return unmix(inputs[0], value, labels, freezer, (*censoring, (inputs[1], inputs[2])))
    if isinstance(op, TruncatedRV):
        base = unrestricted(rv)
        inner = unmix(base, value, labels, freezer, censoring)
        cut = density(rv, value, censoring) - density(base, value, censoring)
        return Unmixed(inner.choices, inner.density + cut)

    _, weights, *components = inputs
    label, *deeper = labels
    n_components = freezer.shape(weights)[-1]
    batched = components[0] if len(components) == 1 else _restacked(components, freezer)
    if batched is None:
        parts = [unmix(component, value, deeper, freezer, censoring) for component in components]
        columns = zip(*([*part.choices, part.density] for part in parts))
        tables = [pt.stack(pt.broadcast_arrays(*map(freezer, c)), axis=-1) for c in columns]
    else:
        part = unmix(
            batched,
            pt.expand_dims(value, -1 - support_ndim(rv)),
            [inner[..., None] for inner in deeper],
            freezer,
            tuple((lower[..., None], upper[..., None]) for lower, upper in censoring),
        )
        tables = [*part.choices, part.density]
    chosen = pt.minimum(label, n_components - 1)
    share = check_parameters(
        pt.switch(pt.eq(label, chosen), pt.log(pick(freezer(weights), chosen)), -np.inf),
        pt.abs(weights.sum(-1) - 1) < 1e-5,
        msg="the weights sum to 1",
    )
    *choices, picked = (pick(freezer(table), chosen) for table in tables)
    return Unmixed([share, *choices], picked)


def pick(table: Variable, label: Variable) -> Variable:
    """``table[..., label]`` elementwise. The table's shape must be known."""
    *batch, n_states = table.type.shape
    if n_states == 1:
        return table[..., 0]
    grid = [constant(axis) for axis in np.indices(batch, sparse=True)]
    return table[(*grid, label)]


def _restacked(components: list[Variable], freezer: Freezer) -> Variable | None:
    """A list of components of one family as one batched variable, whose graph is shorter."""
    op = components[0].owner.op
    if not isinstance(op, RandomVariable) or any(c.owner.op != op for c in components):
        return None
    stacked = []
    for ndim, *group in zip(op.ndims_params, *(op.dist_params(c.owner) for c in components)):
        group = [freezer(parameter) for parameter in group]
        if len({p.type.shape[p.ndim - ndim :] for p in group}) > 1:
            return None
        stacked.append(pt.stack(pt.broadcast_arrays(*group), axis=-1 - ndim))
    return op.make_node(components[0].owner.inputs[0], None, *stacked).default_output()
