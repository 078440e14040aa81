"""Shorten a graph before it is differentiated. On small arrays, time goes by the steps taken."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.gradient import disconnected_grad
from pytensor.graph import Apply, Constant, Op, Variable
from pytensor.graph.traversal import toposort
from pytensor.scalar import Add, LogicalComparison, Mul, ScalarConstant
from pytensor.tensor import TensorConstant, TensorType
from pytensor.tensor.basic import ExtractDiag, Join
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.math import Dot

from pymc_em.graph.numpy_ops import READS, WRITES, implement_node

LARGEST = 50_000
"""Larger arrays are left alone."""
LEAST_MOVES = 8


def simplified(output: Variable) -> Variable:
    """The same function with repeats merged, long runs of moves as one, and no idle Cholesky."""
    simplifier = _Simplifier()
    return simplifier.gathered(simplifier.rebuilt(output))


def given_factor(op: Op, inputs: list[Variable]) -> Variable | None:
    """L with a positive diagonal, if `op` factors ``L @ L.mT`` for one L that is plainly lower.

    A stack waits for `simplified`, by when its labels have picked from it.
    """
    if not _is_cholesky(op) or not all(inputs[0].type.broadcastable[:-2]):
        return None
    factor = simplified(Apply(op, inputs, [inputs[0].type()]).outputs[0])
    return None if _is_cholesky(factor.owner.op) else factor


def _is_cholesky(op: Op) -> bool:
    core = getattr(op, "core_op", op)
    return type(core).__name__ == "Cholesky" and core.lower


@dataclass(frozen=True)
class _Moved:
    """A tensor whose elements are all copied from `sources`, by these `nodes`."""

    places: np.ndarray
    """Positions among the elements of every source so far."""
    sources: frozenset[Variable]
    nodes: frozenset[Apply] = frozenset()


class _Simplifier:
    def __init__(self) -> None:
        self._new: dict[Variable, Variable] = {}
        self._made: dict[Any, Sequence[Variable]] = {}
        self._moved: dict[Variable, _Moved] = {}
        self._roots: dict[Variable, Variable] = {}
        self._starts: dict[Variable, int] = {}
        self._n_elements = 0

    def rebuilt(self, output: Variable) -> Variable:
        for node in toposort([output]):
            inputs = [self._new[v] if v in self._new else self._leaf(v) for v in node.inputs]
            self._new.update(zip(node.outputs, self._node(node, inputs)))
        return self._new.get(output, output)

    def _leaf(self, variable: Variable) -> Variable:
        if isinstance(variable, TensorConstant | ScalarConstant) and variable.data.size <= LARGEST:
            return self._made.setdefault((variable.type, variable.data.tobytes()), [variable])[0]
        return variable

    def _node(self, node: Apply, inputs: list[Variable]) -> Sequence[Variable]:
        key = node.op, *inputs
        if key not in self._made:
            self._made[key] = self._without_cholesky(node, inputs) or self._copy(node, inputs)
            if isinstance(getattr(node.op, "core_op", node.op), Dot) and _is_square(*inputs):
                self._roots[self._made[key][0]] = inputs[0]
        return self._made[key]

    def _copy(self, node: Apply, inputs: list[Variable]) -> list[Variable]:
        n_moved = _moved_inputs(node, inputs)
        if not n_moved:
            inputs = [self.gathered(variable) for variable in inputs]
        if isinstance(getattr(node.op, "scalar_op", None), LogicalComparison):
            # PyTensor would send a gradient of zeros back through all that a check looks at.
            inputs = [v if v.owner is None else disconnected_grad(v) for v in inputs]
        new = Apply(node.op, inputs, [variable.type() for variable in node.outputs])
        if n_moved:
            parts = [self._origin(variable) for variable in inputs[:n_moved]]
            values = [part.places for part in parts] + [v.data for v in inputs[n_moved:]]
            self._moved[new.outputs[0]] = _Moved(
                np.asarray(implement_node(new)(*values), int),
                frozenset().union(*(part.sources for part in parts)),
                frozenset([new]).union(*(part.nodes for part in parts)),
            )
        return new.outputs

    def _origin(self, variable: Variable) -> _Moved:
        if variable not in self._moved:
            first = self._starts[variable] = self._n_elements
            self._n_elements += math.prod(variable.type.shape)
            places = np.arange(first, self._n_elements).reshape(variable.type.shape)
            self._moved[variable] = _Moved(places, frozenset([variable]))
        return self._moved[variable]

    def _gather(self, moved: _Moved) -> tuple[list[Variable], np.ndarray]:
        """The sources in order, and the positions among their elements alone."""
        sources = sorted(moved.sources, key=self._starts.__getitem__)
        owned = np.concatenate([self._moved[source].places.ravel() for source in sources])
        return sources, np.searchsorted(owned, moved.places)

    def gathered(self, variable: Variable) -> Variable:
        """The variable as one gather, if that takes far fewer steps."""
        moved = self._moved.get(variable)
        if not moved or len(moved.nodes) < max(LEAST_MOVES, 2 * len(moved.sources)):
            return variable
        if variable not in self._made:
            sources, places = self._gather(moved)
            lines = [v if v.ndim == 1 else v.reshape((math.prod(v.type.shape),)) for v in sources]
            self._made[variable] = [pt.concatenate(lines)[places]]
        return self._made[variable][0]

    def _without_cholesky(self, node: Apply, inputs: list[Variable]) -> list[Variable] | None:
        """PyMC squares a Cholesky factor only to factor it again, which also costs digits."""
        root = self._root(inputs[0]) if _is_cholesky(node.op) else None
        if root is None or root.type != node.outputs[0].type or None in root.type.shape:
            return None
        if np.triu(self._may_be_nonzero(root), 1).any():
            return None
        root = self.gathered(root)
        return [root * disconnected_grad(pt.sign(pt.diagonal(root, 0, -2, -1)[..., None, :]))]

    def _may_be_nonzero(self, variable: Variable) -> np.ndarray:
        if isinstance(variable, Constant):
            return variable.data != 0
        if (moved := self._moved.get(variable)) and moved.nodes:
            sources, places = self._gather(moved)
            flags = [np.broadcast_to(self._may_be_nonzero(v), v.type.shape) for v in sources]
            return np.concatenate(flags, axis=None)[places]
        op = variable.owner and getattr(variable.owner.op, "scalar_op", None)
        if variable.ndim > 1 and isinstance(op, Add | Mul):
            join = np.logical_or if isinstance(op, Add) else np.logical_and
            return reduce(join, map(self._may_be_nonzero, variable.owner.inputs))
        return np.ones([length or 1 for length in variable.type.shape], bool)

    def _root(self, variable: Variable) -> Variable | None:
        """L, if the variable is ``L @ L.mT`` or a stack of such products."""
        order: Sequence[int | str] = range(variable.ndim)
        while variable.owner and isinstance(op := variable.owner.op, DimShuffle):
            order = [axis if isinstance(axis, str) else op.new_order[axis] for axis in order]
            variable = variable.owner.inputs[0]
        node, rank = variable.owner, variable.ndim
        if node is None or list(order[-2:]) != [rank - 2, rank - 1]:
            return None
        if isinstance(node.op, Join) and node.op.axis % rank < rank - 2:
            roots = [root for part in node.inputs if (root := self._root(part)) is not None]
            root = self._node(node, roots)[0] if len(roots) == len(node.inputs) else None
        else:
            root = self._roots.get(variable)
        if root is None or list(order) == list(range(rank)):
            return root
        return self._node(root.dimshuffle(order).owner, [root])[0]


def _moved_inputs(node: Apply, inputs: list[Variable]) -> int:
    """How many of the first inputs the node only copies elements from."""
    op = node.op
    if isinstance(op, Join):
        count = len(inputs)
    elif isinstance(op, WRITES) and op.set_instead_of_inc:
        count = 2
    else:
        count = int(isinstance(op, (DimShuffle, ExtractDiag, *READS)))
    small = all(map(_is_small, [*inputs[:count], *node.outputs]))
    return count if count and small and all(isinstance(v, Constant) for v in inputs[count:]) else 0


def _is_square(left: Variable, right: Variable) -> bool:
    """Whether these are a square matrix and its transpose."""
    flip = right.owner and right.owner.op
    transposed = isinstance(flip, DimShuffle) and flip.is_matrix_transpose
    return transposed and right.owner.inputs[0] is left and left.type == right.type


def _is_small(variable: Variable) -> bool:
    known = isinstance(variable.type, TensorType) and None not in variable.type.shape
    return known and variable.dtype == "float64" and 0 < math.prod(variable.type.shape) <= LARGEST
