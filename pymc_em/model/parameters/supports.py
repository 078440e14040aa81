"""Read each parameter's support from its PyMC transform."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions import transforms
from pymc.logprob.transforms import (
    ChainedTransform,
    CircularTransform,
    LogTransform,
    SimplexTransform,
    Transform,
)
from pytensor.graph import Variable

from pymc_em.graph.freeze import Freezer
from pymc_em.graph.function import Function
from pymc_em.model.reading.domains import constant_limits, default_transform
from pymc_em.model.types.space import Layout, Support, Transformed, TransformKind
from pymc_em.model.types.variables import Quantity


def read_support(
    parameter: Quantity,
    rv: Variable,
    transform: Transform | None,
    layout: Layout,
    freezer: Freezer,
    keep_order: bool = False,
) -> Support:
    """The support of a parameter whose conditional distribution is `rv`."""
    transform = transform or default_transform(rv)
    chain = transform.transform_list if isinstance(transform, ChainedTransform) else [transform]
    order = 0
    if isinstance(last := chain[-1], transforms.Ordered) and not keep_order:
        if len(chain) == 1:
            chain = [LogTransform() if last.positive else None, last]
        elif last.positive or chain[0].ndim_supp:
            chain = []
        order, chain = 1 if last.ascending else -1, chain[:-1]
    limits = constant_limits(chain[0], rv, freezer) if len(chain) == 1 else None
    ones = np.ones(parameter.shape)
    if limits is not None:
        low, high = (limit * ones for limit in limits)
        below, above = np.isfinite(low), np.isfinite(high)
        scale = np.select(
            [below & above, below | above],
            [TransformKind.LOGIT, TransformKind.LOG],
            TransformKind.IDENTITY,
        )
        span = np.select([below & above, above], [high - low, -1.0], 1.0)
        return Support(scale, np.select([below, above], [low, high], 0.0), span, order=order)
    if len(chain) == 1 and isinstance(chain[0], SimplexTransform):
        return Support(TransformKind.SIMPLEX * ones, 0 * ones, ones)
    if len(chain) == 1 and isinstance(chain[0], transforms.CholeskyCovPacked):
        scale = 0 * ones
        scale[..., freezer.value(chain[0].diag_idxs)] = TransformKind.LOG
        return Support(scale, 0 * ones, ones)
    transformed = _through_graph(parameter, rv, transform, layout, freezer)
    kinds = isinstance(transform, CircularTransform), isinstance(last, transforms.Ordered)
    linear = isinstance(transform, transforms.ZeroSumTransform)
    return Support(TransformKind.OTHER * ones, 0 * ones, ones, transformed, 0, *kinds, linear)


def _through_graph(
    parameter: Quantity, rv: Variable, transform: Transform, layout: Layout, freezer: Freezer
) -> Transformed:
    others = layout.inputs
    x = parameter.value.type()
    forward = freezer(transform.forward(x, *rv.owner.inputs))
    u = pt.tensor(dtype="float64", shape=forward.type.shape)
    backward = freezer(transform.backward(u, *rv.owner.inputs))
    return Transformed(
        u.type.shape,
        Function([x, *others], [forward]),
        Function([u, *others], [backward]),
    )


def own_initial_value(model: pm.Model, variable: Variable, freezer: Freezer) -> np.ndarray | None:
    """The number or array that the user gave as `initval=`."""
    value = model.rvs_to_initial_values.get(variable)
    return None if value is None or isinstance(value, str) else freezer.value(value)
