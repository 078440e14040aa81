"""Take a term's graph apart into scalar steps on one row, and the rest, which no row changes.

Each tensor that depends on the row becomes an array of step numbers, with length one along the
rows. Operations that only move elements then run on those numbers as they would on data.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pytensor.tensor as pt
from pytensor.compile import ViewOp
from pytensor.gradient import disconnected_grad
from pytensor.graph import Apply, Constant, Variable
from pytensor.graph.traversal import toposort
from pytensor.tensor.basic import Alloc, Join
from pytensor.tensor.elemwise import CAReduce, DimShuffle, Elemwise
from pytensor.tensor.math import Dot
from pytensor.tensor.shape import Reshape, Shape, Shape_i, SpecifyShape

from pymc_em.graphs.function import Function, gradient
from pymc_em.graphs.numpy_ops import READS, implement_node, numpy_index
from pymc_em.kernels.program import OPERATIONS, Program, Step
from pymc_em.passes.memo import for_each_graph
from pymc_em.structure.terms import TermGraph

MOST_STEPS = 6000
"""A longer program takes many seconds to compile, and no longer fits the instruction cache."""
DEEPEST = 120


@dataclass(frozen=True)
class Expansion:
    """A program, and the functions between the term's parameters and its coefficients."""

    program: Program
    coefficients: Function
    pull_back: Function
    """Takes the gradient in the coefficients last, and gives that in each parameter."""


class _Unknown(Exception):
    """The graph has an operation with no scalar form, or is too large."""


@for_each_graph
def expand(graph: TermGraph) -> Expansion | None:
    """The term's log-probability as a program, if all that it does to a row is known."""
    expander = _Expander()
    try:
        program = expander.program(graph)
    except _Unknown:
        return None
    parameters = [parameter.value for parameter in graph.parameters]
    flat = pt.concatenate([*map(_flattened, expander.hoisted), np.zeros(1)])
    weights = flat.type()
    return Expansion(
        program,
        Function(parameters, [flat]),
        Function([*parameters, weights], gradient(flat, weights, parameters)),
    )


def _flattened(variable: Variable) -> Variable:
    flat = variable.reshape((math.prod(variable.type.shape),))
    return flat if flat.dtype == "float64" else disconnected_grad(flat.astype("float64"))


def _one_row(variable: Variable) -> tuple[int, ...]:
    shape = variable.type.shape
    if shape.count(None) > 1 or math.prod(filter(None, shape)) > MOST_STEPS:
        raise _Unknown
    return tuple(1 if length is None else length for length in shape)


class _Expander:
    def __init__(self) -> None:
        self.steps: list[Step] = []
        self.hoisted: dict[Variable, int] = {}
        """The tensors that no row changes, and where each starts among the coefficients."""
        self._numbers: dict[Step, int] = {}
        self._by_row: dict[Variable, np.ndarray] = {}
        self._lengths: set[Variable] = set()
        self._reciprocals: dict[Variable, Variable] = {}
        self._n_coefficients = 0

    def program(self, graph: TermGraph) -> Program:
        n_cells = 0
        for column in graph.columns:
            self._by_row[column] = self._leaves("cell", _one_row(column), n_cells)
            n_cells += self._by_row[column].size
        for node in toposort([graph.logp]):
            if any(variable in self._by_row for variable in node.inputs):
                if isinstance(node.op, Shape | Shape_i):
                    self._lengths.update(node.outputs)
                else:
                    self._by_row[node.outputs[0]] = self._through(node)
            elif self._lengths.intersection(node.inputs):
                if isinstance(node.op, Alloc) and node.inputs[0] not in self._lengths:
                    self._by_row[node.outputs[0]] = self._through(node)
                else:
                    self._lengths.update(node.outputs)
        steps, outputs = _pruned(self.steps, self._elements(graph.logp).ravel().tolist())
        return Program(steps, outputs, n_cells, self._n_coefficients)

    def _step(self, name: str, *inputs: int, number: float = 0) -> int:
        step = Step(name, tuple(map(int, inputs)), number)
        if name == "Reciprocal" and self.steps[inputs[0]].name == name:
            return self.steps[inputs[0]].inputs[0]
        if step not in self._numbers:
            if len(self.steps) == MOST_STEPS:
                raise _Unknown
            self._numbers[step] = len(self.steps)
            self.steps.append(step)
        return self._numbers[step]

    def _apply(self, name: str, *inputs: np.ndarray) -> np.ndarray:
        if name not in OPERATIONS and name != "lookup":
            raise _Unknown
        arrays = np.broadcast_arrays(*inputs)
        numbers = [self._step(name, *each) for each in zip(*(array.flat for array in arrays))]
        return np.reshape(numbers, arrays[0].shape)

    def _combine(self, name: str, inputs: Sequence[np.ndarray]) -> np.ndarray:
        """An associative operation on any number of inputs."""
        if len(inputs) == 1:
            return inputs[0]
        if name == "Add":
            return self._apply(name, *inputs)
        half = len(inputs) // 2
        return self._apply(name, *(self._combine(name, i) for i in (inputs[:half], inputs[half:])))

    def _leaves(self, name: str, shape: tuple[int, ...], first: int) -> np.ndarray:
        numbers = range(first, first + math.prod(shape))
        return np.reshape([self._step(name, number=number) for number in numbers], shape)

    def _constants(self, values: np.ndarray | float) -> np.ndarray:
        numbers = [self._step("constant", number=float(value)) for value in np.ravel(values)]
        return np.reshape(numbers, np.shape(values))

    def _hoist(self, variable: Variable) -> int:
        if variable in self._lengths or None in getattr(variable.type, "shape", [None]):
            raise _Unknown
        if variable not in self.hoisted:
            self.hoisted[variable] = self._n_coefficients
            self._n_coefficients += math.prod(variable.type.shape)
        return self.hoisted[variable]

    def _elements(self, variable: Variable) -> np.ndarray:
        if variable in self._by_row:
            return self._by_row[variable]
        if isinstance(variable, Constant):
            return self._constants(variable.data)
        first = self._hoist(variable)
        return self._leaves("coefficient", _one_row(variable), first)

    def _through(self, node: Apply) -> np.ndarray:
        op, first = getattr(node.op, "core_op", node.op), node.inputs[0]
        if len(node.outputs) > 1:
            raise _Unknown
        shape = _one_row(node.outputs[0])
        match op:
            case Elemwise():
                return np.broadcast_to(self._elementwise(node), shape)
            case Dot() if None not in (first.type.shape[-1], node.inputs[1].type.shape[-2]):
                a, b = map(self._elements, node.inputs)
                products = self._apply("Mul", a[..., None], b[..., None, :, :])
                return self._combine("Add", list(np.moveaxis(products, -2, 0)))
            case _ if op is not node.op:
                raise _Unknown
            case CAReduce() if op.axis and None not in [first.type.shape[a] for a in op.axis]:
                moved = np.moveaxis(self._elements(first), op.axis, range(len(op.axis)))
                return self._combine(type(op.scalar_op).__name__, list(moved.reshape(-1, *shape)))
            case DimShuffle() | Join():
                return implement_node(node)(*map(self._elements, node.inputs))
            case ViewOp() if type(op).__name__ in OPERATIONS:
                return self._apply(type(op).__name__, self._elements(first))
            case Alloc() | SpecifyShape() if node.outputs[0].type.shape[-1] is None:
                return np.broadcast_to(self._elements(first), shape)
            case Reshape() if first.type.shape[-1] is node.outputs[0].type.shape[-1] is None:
                return self._elements(first).reshape(shape)
            case _ if isinstance(op, READS) and first not in self._by_row:
                return self._lookup(node)
            case _ if isinstance(op, READS) and all(isinstance(i, Constant) for i in node.inputs[1:]):
                picked = self._elements(first)[numpy_index(op, [i.data for i in node.inputs[1:]])]
                if picked.shape == shape:
                    return picked
        raise _Unknown

    def _elementwise(self, node: Apply) -> np.ndarray:
        name, variables = type(node.op.scalar_op).__name__, node.inputs
        truths = node.outputs[0].dtype == "bool"
        if name == "Second":
            return self._elements(variables[1])
        if name == "TrueDiv" and variables[1] not in self._by_row:  # Division is far slower.
            return self._apply("Mul", self._elements(variables[0]), self._inverse(variables[1]))
        inputs = [self._elements(variable) for variable in variables]
        match name:
            case "Cast" if truths:
                return self._apply("NEQ", *inputs, self._constants(0))
            case "Cast" if "int" in node.outputs[0].dtype:
                return self._apply("Trunc", *inputs)
            case "Cast" | "Identity":
                return inputs[0]
            case "Clip":
                return self._apply("Minimum", self._apply("Maximum", *inputs[:2]), inputs[2])
            case "Add" | "Mul":
                return self._combine({"Add": "OR", "Mul": "AND"}[name] if truths else name, inputs)
            case "AND" | "OR" | "Invert" if not truths:
                raise _Unknown
        return self._apply(name, *inputs)

    def _inverse(self, variable: Variable) -> np.ndarray:
        if isinstance(variable, Constant):
            with np.errstate(divide="ignore"):
                return self._constants(1 / np.asarray(variable.data, float))
        if variable in self._lengths:
            raise _Unknown
        reciprocal = self._reciprocals.setdefault(variable, 1 / variable.astype("float64"))
        return self._elements(reciprocal)

    def _lookup(self, node: Apply) -> np.ndarray:
        """A table of coefficients, read at places that the row decides."""
        table, index = node.inputs[0], numpy_index(node.op, node.inputs[1:])
        if len(index) < table.ndim or any(getattr(i, "dtype", "bool") == "bool" for i in index):
            raise _Unknown
        fixed, moving, stride = np.array(self._hoist(table)), [], 1
        for entry, length in reversed(list(zip(index, table.type.shape))):
            if isinstance(entry, Constant):
                fixed = fixed + entry.data.astype(int) % length * stride
            else:
                place, zero = self._elements(entry), self._constants(0)
                wrapped = self._apply("Add", place, self._constants(length))
                place = self._apply("Switch", self._apply("LT", place, zero), wrapped, place)
                moving.append(self._apply("Mul", place, self._constants(stride)))
            stride *= length
        place = self._apply("Add", self._combine("Add", moving), self._constants(fixed))
        return self._apply("lookup", place)


def _pruned(steps: list[Step], outputs: list[int]) -> tuple[tuple[Step, ...], tuple[int, ...]]:
    """The steps that the outputs need, one output after another, so that few are live at once."""
    kept: list[Step] = []
    renumbered: dict[int, int] = {}

    def visit(number: int, depth: int) -> int:
        if depth > DEEPEST:
            raise _Unknown
        if number not in renumbered:
            inputs = tuple(visit(source, depth + 1) for source in steps[number].inputs)
            renumbered[number] = len(kept)
            kept.append(replace(steps[number], inputs=inputs))
        return renumbered[number]

    new_outputs = tuple(visit(output, 0) for output in outputs)
    return tuple(kept), new_outputs
