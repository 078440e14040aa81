"""Take the operations of a graph apart into steps on single numbers.

A tensor becomes an array of step numbers. Operations that only move elements then run on those
numbers as they would on data.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

import numpy as np
from pytensor.compile import ViewOp
from pytensor.graph import Apply, Constant, Op, Variable
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor import basic
from pytensor.tensor.elemwise import CAReduce, DimShuffle, Elemwise
from pytensor.tensor.extra_ops import CumOp
from pytensor.tensor.math import Dot
from pytensor.tensor.shape import Reshape, SpecifyShape

from pymc_em.graph.numpy_ops import (
    READS,
    WRITES,
    failed_value,
    implement_node,
    numpy_index,
    reduced_axes,
    reduction,
)
from pymc_em.graph.options import is_handled, stock_name
from pymc_em.graph.stable import single_value

MOVES = (DimShuffle, basic.Alloc, basic.ExtractDiag, Reshape, basic.Split, *READS)
"""They pick from their first input, as the others say."""


class NoScalarFormError(Exception):
    """The graph has an operation with no scalar form, or is too large."""


class Scalariser(ABC):
    """The rules for tensors whose every element has a step."""

    @abstractmethod
    def apply(self, name: str, *inputs: np.ndarray) -> np.ndarray:
        """A step for each element of the inputs, which broadcast."""

    @abstractmethod
    def constants(self, values: Any) -> np.ndarray: ...

    @abstractmethod
    def elements(self, variable: Variable) -> np.ndarray: ...

    @abstractmethod
    def combine(self, name: str, inputs: Sequence[np.ndarray] | np.ndarray) -> np.ndarray:
        """An associative operation on any number of inputs."""

    def known(self, variable: Variable) -> Any:
        """The value of an index or a shape."""
        if not isinstance(variable, Constant):
            raise NoScalarFormError
        return variable.data

    def through(self, node: Apply) -> Any:
        """The steps of the node's output, or a list of those if it has several."""
        op, (first, *rest) = getattr(node.op, "core_op", node.op), node.inputs
        if not is_handled(op):
            raise NoScalarFormError
        if rule := MATRIX_RULES.get(stock_name(op)):
            return rule(self, op, *map(self.elements, node.inputs))
        match op:
            case Dot():
                return self.product(*map(self.elements, node.inputs))
            case _ if isinstance(op, MOVES):
                return implement_node(node)(self.elements(first), *map(self.known, rest))
            case _ if op is not node.op:
                raise NoScalarFormError
            case Elemwise() if node.nout == 1:
                return self.elementwise(node)
            case CAReduce():
                axes, elements = reduced_axes(op, first.ndim), self.elements(first)
                moved = np.moveaxis(elements, axes, range(len(axes)))
                if elements.size and (name := reduction(node)):
                    return self.combine(name, moved.reshape(-1, *moved.shape[len(axes) :]))
            case basic.Join() | basic.MakeVector():
                return implement_node(node)(*map(self.elements, node.inputs))
            case basic.ScalarFromTensor() | basic.TensorFromScalar() | SpecifyShape():
                return self.elements(first)
            case ViewOp():
                return self.apply(type(op).__name__, self.elements(first))
            case CheckAndRaise() if first.dtype == "float64":
                passed = self.combine("AND", list(map(self.elements, rest)))
                failed = self.constants(failed_value(op))
                return self.apply("Switch", passed, self.elements(first), failed)
            case CumOp():
                lines = np.moveaxis(self.elements(first), op.axis, 0).copy()
                for i in range(1, len(lines)):
                    lines[i] = self.apply(op.mode.title(), lines[i - 1], lines[i])
                return np.moveaxis(lines, 0, op.axis)
            case _ if isinstance(op, WRITES):
                return self._written(node)
        raise NoScalarFormError

    def is_exact(self, node: Apply) -> bool:
        """Whether a product or a power must round as NumPy's does."""
        return True

    def elementwise(self, node: Apply) -> np.ndarray:
        name, dtype = stock_name(node.op.scalar_op), node.outputs[0].dtype
        inputs, truths = [self.elements(variable) for variable in node.inputs], dtype == "bool"
        match name:
            case "Second":
                return np.broadcast_arrays(*inputs)[1]
            case "Cast" if truths:
                return self.apply("NEQ", *inputs, self.constants(0))
            case "Cast" if "int" in dtype:
                return self.apply("Trunc", *inputs)
            case "Cast" | "Identity":
                return inputs[0]
            case "Clip":
                x, low, high = inputs
                capped = self.apply("Switch", self.apply("GT", x, high), high, x)
                return self.apply("Switch", self.apply("LT", x, low), low, capped)
            case "Mul" | "Pow" if self.is_exact(node) and not truths:
                return reduce(partial(self.apply, f"Rounded{name}"), inputs)
            case "Add" | "Mul":
                return self.combine({"Add": "OR", "Mul": "AND"}[name] if truths else name, inputs)
            case "AND" | "OR" | "Invert" if not truths:
                raise NoScalarFormError
            case "IntDiv" | "Mod" if dtype == "int64" and single_value(node.inputs[1]):
                times = self.apply("Floor", self.apply("TrueDiv", *inputs))
                return times if name == "IntDiv" else self._less(inputs[0], times, inputs[1])
        return self.apply(name, *inputs)

    def _written(self, node: Apply) -> np.ndarray:
        base, update, *indices = node.inputs
        result = self.elements(base).copy()
        every = np.arange(result.size).reshape(result.shape)
        written = every[numpy_index(node.op, map(self.known, indices))]
        new = np.broadcast_to(self.elements(update), np.shape(written)).ravel()
        places = np.ravel(written)
        while places.size and not node.op.set_instead_of_inc:
            own, first = np.unique(places, return_index=True)
            result.flat[own] = self.apply("Add", result.flat[own], new[first])
            places, new = np.delete(places, first), np.delete(new, first)
        result.flat[places] = new
        return result

    def _less(self, total: np.ndarray, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return self.apply("MulAdd", self.apply("Neg", a), b, total)

    def product(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        """Of two stacks of matrices."""
        if not a.shape[-1]:
            raise NoScalarFormError
        products = self.apply("Mul", a[..., None], b[..., None, :, :])
        return self.combine("Add", np.moveaxis(products, -2, 0))

    def _cholesky(self, op: Op, matrix: np.ndarray) -> np.ndarray:
        return self.lower_factor(matrix) if op.lower else self.lower_factor(matrix.mT).mT

    def lower_factor(self, matrix: np.ndarray) -> np.ndarray:
        """Cholesky's, from the lower triangle; NaN unless the matrix is positive definite."""
        rest, factor = matrix.copy(), np.full(matrix.shape, self.constants(0))
        for j in range(size := matrix.shape[-1]):
            factor[..., j, j] = root = self.apply("Sqrt", rest[..., j, j])
            factor[..., j + 1 :, j] = self.apply("TrueDiv", rest[..., j + 1 :, j], root[..., None])
            rows, columns = np.add(np.tril_indices(size - j - 1), j + 1)
            column = factor[..., j]
            terms = self.apply("Neg", column)[..., rows], column[..., columns]
            rest[..., rows, columns] = self.apply("MulAdd", *terms, rest[..., rows, columns])
        # A pivot that is not positive spoils all that follow.
        valid = self.apply("GT", factor[..., -1:, -1:], self.constants(0))
        return self.apply("Switch", valid, factor, self.constants(np.nan))

    def substituted(self, lower: np.ndarray, right: np.ndarray, unit: bool = False) -> np.ndarray:
        """The solution for a lower triangle, and a matrix on the right."""
        found = np.broadcast_arrays(right, lower[..., :1])[0].copy()
        for j in range(lower.shape[-1]):
            if not unit:
                found[..., j, :] = self.apply("TrueDiv", found[..., j, :], lower[..., j, j, None])
            found[..., j + 1 :, :] = self._less(
                found[..., j + 1 :, :], lower[..., j + 1 :, j, None], found[..., j, None, :]
            )
        return found

    def _solve_triangular(self, op: Op, matrix: np.ndarray, right: np.ndarray) -> np.ndarray:
        flip, right = slice(None, None, 1 if op.lower else -1), _as_matrix(op, right)
        found = self.substituted(matrix[..., flip, flip], right[..., flip, :], op.unit_diagonal)
        return found[..., flip, :] if op.b_ndim == 2 else found[..., flip, 0]

    def _solved(self, matrix: np.ndarray, right: np.ndarray) -> np.ndarray:
        """Gauss's elimination, with the largest entry of each column as its pivot."""
        size, batch = matrix.shape[-1], np.broadcast_shapes(matrix.shape[:-2], right.shape[:-2])
        sides = [np.broadcast_to(side, batch + side.shape[-2:]) for side in (matrix, right)]
        both = np.concatenate(sides, -1)
        for j in range(size - 1):
            for i in range(j + 1, size):
                pair = both[..., [j, i], j:]
                sizes = self.apply("Abs", pair[..., :1])
                larger = self.apply("GT", sizes[..., 1:, :], sizes[..., :1, :])
                both[..., [j, i], j:] = self.apply("Switch", larger, pair[..., ::-1, :], pair)
            ratios = self.apply("TrueDiv", both[..., j + 1 :, j, None], both[..., j, j, None, None])
            both[..., j + 1 :, j + 1 :] = self._less(
                both[..., j + 1 :, j + 1 :], ratios, both[..., j, None, j + 1 :]
            )
        upper, right = both[..., ::-1, size - 1 :: -1], both[..., ::-1, size:]
        return self.substituted(upper, right)[..., ::-1, :]

    def _solve(self, op: Op, matrix: np.ndarray, right: np.ndarray) -> np.ndarray:
        if op.assume_a != "gen":
            raise NoScalarFormError
        found = self._solved(matrix, _as_matrix(op, right))
        return found if op.b_ndim == 2 else found[..., 0]

    def _inverse(self, op: Op, matrix: np.ndarray) -> np.ndarray:
        return self._solved(matrix, self.constants(np.eye(matrix.shape[-1])))


def _as_matrix(op: Op, right: np.ndarray) -> np.ndarray:
    return right if op.b_ndim == 2 else right[..., None]


MATRIX_RULES: dict[str, Any] = {
    "Cholesky": Scalariser._cholesky,
    "SolveTriangular": Scalariser._solve_triangular,
    "Solve": Scalariser._solve,
    "MatrixInverse": Scalariser._inverse,
}
