"""Take the logarithms of densities that were added, as in ``log(w * p + (1 - w) * q)``."""

from collections.abc import Callable, Iterator

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.graph import Constant, Variable
from pytensor.graph.traversal import ancestors
from pytensor.scalar.math import Sigmoid, Softplus
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.math import Dot, Sum

from pymc_em.graph.freeze import Freezer, free_inputs
from pymc_em.graph.numpy_ops import READS
from pymc_em.graph.stable import operands, single_value

type Limit = Callable[[Variable], float]
"""For an input of the graph: its upper bound, or NaN if it may be negative."""


def log_terms(total: Variable, limit: Limit) -> Variable | None:
    """The logarithms of the terms along their last axis, if none of them can be negative."""
    if not (inner := operands(total, ps.Log)) or not (terms := _terms(inner[0], Freezer())):
        return None
    powers = [v for v in ancestors(terms) if operands(v, ps.Exp) and free_inputs([v])]
    has_rows = any(set(total.type.shape) - {1} <= set(power.type.shape) for power in powers)
    if not has_rows or np.isnan([_upper_bound(term, limit) for term in terms]).any():
        return None
    if len(terms) == 1:
        return Freezer()(_log(terms[0]))
    shape = (*total.type.shape, 1)
    return Freezer()(pt.concatenate([pt.broadcast_to(_log(term), shape) for term in terms], -1))


def _terms(total: Variable, freezer: Freezer) -> list[Variable]:
    """Arrays with one more axis, along which they add up to the `total`."""
    if operands(total, ps.Add):
        return [freezer(addend[..., None]) for addend in _addends(total)]
    if not (node := total.owner):
        return []
    if isinstance(node.op, Sum) and len(axes := node.op.axis or ()) == 1:
        return [freezer(pt.moveaxis(node.inputs[0], min(axes), -1))]
    if isinstance(node.op, DimShuffle) and (product := node.inputs[0].owner) and total.ndim == 1:
        op, shape = getattr(product.op, "core_op", product.op), product.outputs[0].type.shape
        if isinstance(op, Dot) and shape == (*total.type.shape, 1):
            return [freezer(product.inputs[0] * product.inputs[1].T)]
    return []


def _addends(total: Variable) -> Iterator[Variable]:
    for part in operands(total, ps.Add) or ():
        if operands(part, ps.Add):
            yield from _addends(part)
        elif single_value(part) != 0:  # Python's `sum` begins with a zero.
            yield part


def _log(variable: Variable) -> Variable:
    """As a sum over the factors, so that the weights stand apart and no density underflows."""
    if factors := operands(variable, ps.Mul):
        return pt.add(*map(_log, factors))
    if ratio := operands(variable, ps.TrueDiv):
        return _log(ratio[0]) - _log(ratio[1])
    if variable.owner and isinstance(variable.owner.op, DimShuffle):
        return _log(variable.owner.inputs[0]).dimshuffle(variable.owner.op.new_order)
    if variable.owner and isinstance(variable.owner.op, READS):
        whole, *indices = variable.owner.inputs
        return variable.owner.op(_log(whole), *indices)
    return (operands(variable, ps.Exp) or [pt.log(variable.astype("float64"))])[0]


def _upper_bound(variable: Variable, limit: Limit) -> float:
    """NaN unless the graph shows that no factor of the variable is negative."""
    if isinstance(variable, Constant):
        return float(np.max(variable.data)) if np.min(variable.data) >= 0 else np.nan
    if not (node := variable.owner):
        return limit(variable)
    if operands(variable, (ps.Exp, ps.Sqr, ps.Sqrt, ps.Abs, Softplus)):
        return np.inf
    if operands(variable, Sigmoid):
        return 1.0
    if isinstance(node.op, (DimShuffle, *READS)):
        return _upper_bound(node.inputs[0], limit)
    if (pair := operands(variable, ps.Sub)) and single_value(pair[0]) == 1:
        return 1.0 if _upper_bound(pair[1], limit) <= 1 else np.nan
    if ratio := operands(variable, ps.TrueDiv):  # The divisor makes a density integrate to one.
        return np.inf + _upper_bound(ratio[0], limit)
    if operands(variable, ps.Add) and any(operands(v, ps.Exp) for v in ancestors([variable])):
        return np.nan  # A sum of densities inside a term might underflow.
    if parts := operands(variable, (ps.Mul, ps.Add)):
        return np.inf + sum(_upper_bound(part, limit) for part in parts)
    return np.nan
