"""Undo PyMC's round trip from a Cholesky factor to a covariance and back, which loses digits."""

import numpy as np
import pytensor.tensor as pt
from pytensor.graph import Constant, Op, Variable
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.math import Dot
from pytensor.tensor.subtensor import AdvancedIncSubtensor

from pymc_em.graphs.numpy_ops import numpy_index


def given_factor(op: Op, inputs: list[Variable]) -> Variable | None:
    """L with a positive diagonal, if `op` factors L L' for a matrix L that is plainly lower."""
    core = getattr(op, "core_op", op)
    if type(core).__name__ != "Cholesky" or not core.lower:
        return None
    node = inputs[0].owner
    while node and isinstance(node.op, DimShuffle) and node.op.is_left_expand_dims:
        node = node.inputs[0].owner
    if not node or not isinstance(getattr(node.op, "core_op", node.op), Dot):
        return None
    factor, turned = node.inputs
    turn = turned.owner and turned.owner.inputs == [factor] and turned.owner.op
    if not (isinstance(turn, DimShuffle) and turn.new_order == (1, 0) and _is_lower(factor)):
        return None
    signs = pt.switch(pt.diagonal(factor) < 0, -1.0, 1.0)
    return pt.atleast_Nd(factor * signs, n=inputs[0].ndim)


def _is_lower(matrix: Variable) -> bool:
    node, shape = matrix.owner, matrix.type.shape
    if not node or not isinstance(node.op, AdvancedIncSubtensor) or shape[0] != shape[1]:
        return False
    base, _, *index = node.inputs
    if not all(isinstance(variable, Constant) for variable in (base, *index)):
        return False
    filled = base.data != 0
    filled[numpy_index(node.op, [variable.data for variable in index])] = True
    return not np.triu(filled, 1).any()
