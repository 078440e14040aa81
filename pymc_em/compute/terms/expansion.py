"""Take a term's graph apart into scalar steps on one row, and the rest, which no row changes.

Each tensor that depends on the row becomes step numbers, with length one along the rows.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.compile import ViewOp
from pytensor.gradient import disconnected_grad
from pytensor.graph import Apply, Constant, Variable
from pytensor.graph.traversal import ancestors, toposort
from pytensor.tensor.basic import Alloc, Join
from pytensor.tensor.elemwise import CAReduce, DimShuffle, Elemwise
from pytensor.tensor.math import Dot
from pytensor.tensor.shape import Reshape, Shape, Shape_i, SpecifyShape

from pymc_em.graph.function import Function, gradient
from pymc_em.graph.numpy_ops import READS, numpy_index
from pymc_em.graph.options import is_handled, stock_name
from pymc_em.graph.scalarise import NoScalarFormError, Scalariser
from pymc_em.graph.simplify import simplified
from pymc_em.graph.stable import operands, single_value
from pymc_em.model.types.term import TermGraph, for_each_graph
from pymc_em.native.program import OPERATIONS, Program, Step

MOST_STEPS = 6000
"""A longer program takes many seconds to compile, and no longer fits the instruction cache."""
DEEPEST = 120
INEXACT = ("Exp", "Expm1", "Sigmoid", "Softplus", "Tanh", "Erf", "Erfc", "Erfcx", "GammaLn")
JUMPS = (ps.Floor, ps.Ceil, ps.Trunc, ps.Sign, ps.LogicalComparison)


@dataclass(frozen=True)
class Expansion:
    """A program, and the functions between the term's parameters and its coefficients."""

    program: Program
    coefficients: Function
    pull_back: Function
    """Takes the gradient in the coefficients last, and gives that in each parameter."""


@for_each_graph
def expand(graph: TermGraph) -> Expansion | None:
    """The term's log-probability as a program, if all that it does to a row is known."""
    expander = _Expander()
    try:
        program = expander.program(graph)
    except NoScalarFormError:
        return None
    parameters = [parameter.value for parameter in graph.parameters]
    flat = simplified(expander.coefficients(program))
    weights = flat.type()
    return Expansion(
        program,
        Function(parameters, [flat]),
        Function([*parameters, weights], gradient(flat, weights, parameters)),
    )


def expand_step(
    cells: list[Variable], shared: list[Variable], outputs: list[Variable]
) -> tuple[Program, Function] | None:
    """One step of a recursion as a program, and its coefficients as a function of `shared`."""
    expander = _StepExpander()
    try:
        program = expander.step(cells, outputs)
    except NoScalarFormError:
        return None
    return program, Function(shared, [expander.coefficients(program)])


def _rules_out(alternative: Variable, sign: float) -> bool:
    return single_value(alternative) == -sign * math.inf


def before_jumps(logp: Variable) -> set[Variable]:
    """The arithmetic whose last digit can decide a rounding or a comparison."""
    found: set[Variable] = set()
    for node in reversed(list(toposort([logp]))):
        op = getattr(node.op, "scalar_op", None)
        cuts = isinstance(op, ps.Cast) and "int" in node.outputs[0].dtype
        # No rounding of a product changes its sign, or whether it is finite.
        sides = map(single_value, node.inputs) if isinstance(op, ps.LogicalComparison) else ()
        if cuts or (isinstance(op, JUMPS) and {0, np.inf, -np.inf}.isdisjoint(sides)):
            found.update(node.inputs)
        elif node.outputs[0] in found and stock_name(op) not in INEXACT:
            found.update(node.inputs)
    return found


def _one_row(variable: Variable) -> tuple[int, ...]:
    shape = variable.type.shape
    if shape.count(None) > 1 or math.prod(filter(None, shape)) > MOST_STEPS:
        raise NoScalarFormError
    return tuple(1 if length is None else length for length in shape)


class _Expander(Scalariser):
    def __init__(self) -> None:
        self.steps: list[Step] = []
        self._hoisted: dict[Variable, int] = {}
        """The tensors that no row changes, and where each starts among the coefficients."""
        self._numbers: dict[Step, int] = {}
        self._by_row: dict[Variable, np.ndarray] = {}
        self._lengths: set[Variable] = set()
        self._scaled: dict[Variable, tuple[Variable, Variable]] = {}
        """For a multiple of another tensor, that tensor and the factor, which no row changes."""
        self._tables: set[Variable] = set()
        self._exact: set[Variable] = set()
        self._n_coefficients = 0

    def program(self, graph: TermGraph) -> Program:
        n_cells, self._exact = 0, before_jumps(graph.logp)
        for column in graph.columns:
            self._by_row[column] = self._leaves("cell", _one_row(column), n_cells)
            n_cells += self._by_row[column].size
        for node in toposort([graph.logp]):
            if any(variable in self._by_row for variable in node.inputs):
                if isinstance(node.op, Shape | Shape_i):
                    self._lengths.update(node.outputs)
                else:
                    self._by_row[node.outputs[0]] = self.through(node)
            elif self._lengths.intersection(node.inputs):
                if isinstance(node.op, Alloc) and node.inputs[0] not in self._lengths:
                    self._by_row[node.outputs[0]] = self.through(node)
                else:
                    self._lengths.update(node.outputs)
        steps, outputs = _pruned(self.steps, self._output(graph.logp).ravel().tolist())
        return Program(steps, outputs, n_cells, self._n_coefficients)

    def coefficients(self, program: Program) -> Variable:
        """The program's coefficients with one spare, and zero for those that it never reads."""
        read = np.zeros(self._n_coefficients, bool)
        read[[int(step.number) for step in program.steps if step.name == "coefficient"]] = True
        pieces = []
        for variable, first in self._hoisted.items():
            size = math.prod(variable.type.shape)
            if variable not in self._tables and not read[first : first + size].any():
                pieces.append(np.zeros(size))
            elif variable.dtype == "float64":
                pieces.append(variable.reshape((size,)))
            else:
                pieces.append(disconnected_grad(variable.reshape((size,)).astype("float64")))
        return pt.concatenate([*pieces, pt.constant(np.zeros(1))])

    def _output(self, logp: Variable) -> np.ndarray:
        """The log-probability, with the terms and checks that no row changes as one coefficient."""
        by_row, waiting, shift = [], [(logp, 1.0)], pt.constant(0.0, dtype="float64")
        while waiting:
            variable, sign = waiting.pop()
            smooth = variable.dtype == "float64"
            branches = operands(variable, ps.Switch)
            if variable not in self._by_row:
                shift = shift + variable if sign > 0 else shift - variable
            elif smooth and (terms := operands(variable, ps.Add)):
                waiting += [(term, sign) for term in terms]
            elif smooth and (terms := operands(variable, ps.Sub)):
                waiting += [(terms[0], sign), (terms[1], -sign)]
            elif branches and branches[0] not in self._by_row and _rules_out(branches[2], sign):
                waiting += [(branches[1], sign), (pt.switch(branches[0], 0.0, branches[2]), sign)]
            else:
                by_row.append(self.elements(variable if sign > 0 else self._scale(variable, -1.0)))
        total = self.combine("Add", [*by_row, self.elements(shift)])
        return np.broadcast_to(total, _one_row(logp))

    def _scale(self, variable: Variable, factor: Variable | float) -> Variable:
        """``variable * factor``, as one product however many factors came before."""
        factor = pt.as_tensor(factor).astype("float64")
        if variable in self._scaled:
            variable, earlier = self._scaled[variable]
            factor = earlier * factor
        product = variable * factor
        self._scaled[product] = variable, factor
        self._by_row[product] = self.apply("Mul", self._by_row[variable], self.elements(factor))
        return product

    def _step(self, name: str, *inputs: int, number: float = 0) -> int:
        step = Step(name, tuple(map(int, inputs)), number)
        if name in ("Reciprocal", "Neg") and self.steps[inputs[0]].name == name:
            return self.steps[inputs[0]].inputs[0]
        if name == "Reciprocal" and self.steps[inputs[0]].name == "Exp":
            return self._step("Exp", self._step("Neg", *self.steps[inputs[0]].inputs))
        if step not in self._numbers:
            if len(self.steps) == MOST_STEPS:
                raise NoScalarFormError
            self._numbers[step] = len(self.steps)
            self.steps.append(step)
        return self._numbers[step]

    def apply(self, name: str, *inputs: np.ndarray) -> np.ndarray:
        if name not in OPERATIONS and name != "lookup":
            raise NoScalarFormError
        arrays = np.broadcast_arrays(*inputs)
        numbers = [self._step(name, *each) for each in zip(*(array.flat for array in arrays))]
        return np.array(numbers, int).reshape(arrays[0].shape)

    def combine(self, name: str, inputs: Sequence[np.ndarray] | np.ndarray) -> np.ndarray:
        if len(inputs) == 1:
            return inputs[0]
        if name == "Add":
            return self.apply(name, *inputs)
        half = len(inputs) // 2
        return self.apply(name, *(self.combine(name, i) for i in (inputs[:half], inputs[half:])))

    def _leaves(self, name: str, shape: tuple[int, ...], first: int) -> np.ndarray:
        numbers = range(first, first + math.prod(shape))
        return np.reshape([self._step(name, number=number) for number in numbers], shape)

    def constants(self, values: Any) -> np.ndarray:
        numbers = [self._step("constant", number=float(value)) for value in np.ravel(values)]
        return np.reshape(numbers, np.shape(values))

    def _hoist(self, variable: Variable) -> int:
        if None in getattr(variable.type, "shape", [None]) or (
            self._lengths and self._lengths.intersection(ancestors([variable]))
        ):
            raise NoScalarFormError
        if variable not in self._hoisted:
            self._hoisted[variable] = self._n_coefficients
            self._n_coefficients += math.prod(variable.type.shape)
        return self._hoisted[variable]

    def elements(self, variable: Variable) -> np.ndarray:
        if variable in self._by_row:
            return self._by_row[variable]
        if isinstance(variable, Constant):
            return self.constants(variable.data)
        first = self._hoist(variable)
        return self._leaves("coefficient", _one_row(variable), first)

    def through(self, node: Apply) -> np.ndarray:
        op, first = getattr(node.op, "core_op", node.op), node.inputs[0]
        if len(node.outputs) > 1 or not is_handled(op):
            raise NoScalarFormError
        shape = _one_row(node.outputs[0])
        match op:
            case Dot() if None not in (first.type.shape[-1], node.inputs[1].type.shape[-2]):
                return super().through(node)
            case _ if op is not node.op:
                raise NoScalarFormError
            case Elemwise() | DimShuffle() | Join() | ViewOp():
                return np.broadcast_to(super().through(node), shape)
            case CAReduce() if op.axis and all(first.type.shape[a] for a in op.axis):
                return super().through(node)
            case Alloc() | SpecifyShape() if node.outputs[0].type.shape[-1] is None:
                return np.broadcast_to(self.elements(first), shape)
            case Reshape() if first.type.shape[-1] is node.outputs[0].type.shape[-1] is None:
                return self.elements(first).reshape(shape)
            case _ if isinstance(op, READS) and first not in self._by_row:
                return self._lookup(node)
            case _ if isinstance(op, READS):
                picked = self.elements(first)[numpy_index(op, map(self.known, node.inputs[1:]))]
                if picked.shape == shape:
                    return picked
        raise NoScalarFormError

    def is_exact(self, node: Apply) -> bool:
        return node.outputs[0] in self._exact

    def elementwise(self, node: Apply) -> np.ndarray:
        name, variables = stock_name(node.op.scalar_op), node.inputs
        truths, exact = node.outputs[0].dtype == "bool", self.is_exact(node)
        if name == "Second":
            return self.elements(variables[1])
        if not (truths or exact) and (product := self._as_multiple(name, variables)) is not None:
            self._scaled[node.outputs[0]] = self._scaled[product]
            return self._by_row[product]
        if name == "Log" and (logarithm := self._log_of_exp(variables[0])) is not None:
            return logarithm
        return super().elementwise(node)

    def _as_multiple(self, name: str, variables: list[Variable]) -> Variable | None:
        """The result as a multiple of one tensor, if only one input depends on the row."""
        match name, [variable in self._by_row for variable in variables]:
            case "Mul", [True, False]:
                return self._scale(*variables)
            case "Mul", [False, True]:
                return self._scale(*variables[::-1])
            case "TrueDiv", [True, False]:
                return self._scale(variables[0], 1 / variables[1].astype("float64"))
            case "TrueDiv", [False, True]:
                return self._scale(self._reciprocal(variables[1]), variables[0])
            case "Reciprocal", _ if variables[0] in self._scaled:
                return self._reciprocal(variables[0])
        return None

    def _reciprocal(self, variable: Variable) -> Variable:
        core, factor = self._scaled.get(variable, (variable, None))
        inverse = pt.reciprocal(core)
        self._by_row[inverse] = self.apply("Reciprocal", self._by_row[core])
        return inverse if factor is None else self._scale(inverse, 1 / factor)

    def _log_of_exp(self, variable: Variable) -> np.ndarray | None:
        """``log(c * exp(t))`` as ``log(c) + t``. A rate with a log link has this form."""
        if variable not in self._scaled:
            return None
        core, factor = self._scaled[variable]
        steps = [self.steps[number] for number in self._by_row[core].flat]
        if any(step.name != "Exp" for step in steps):
            return None
        powers = np.reshape([step.inputs[0] for step in steps], self._by_row[core].shape)
        return self.apply("Add", powers, self.elements(pt.log(factor)))

    def _lookup(self, node: Apply) -> np.ndarray:
        """A table of coefficients, read at places that the row decides."""
        table, index = node.inputs[0], numpy_index(node.op, node.inputs[1:])
        if len(index) < table.ndim or any(getattr(i, "dtype", "bool") == "bool" for i in index):
            raise NoScalarFormError
        self._tables.add(table)
        fixed, moving, stride = np.array(self._hoist(table)), [], 1
        for entry, length in reversed(list(zip(index, table.type.shape))):
            if isinstance(entry, Constant):
                fixed = fixed + entry.data.astype(int) % length * stride
            else:
                place, zero = self.elements(entry), self.constants(0)
                wrapped = self.apply("Add", place, self.constants(length))
                place = self.apply("Switch", self.apply("LT", place, zero), wrapped, place)
                moving.append(self.apply("Mul", place, self.constants(stride)))
            stride *= length
        place = self.apply("Add", self.combine("Add", moving), self.constants(fixed))
        return self.apply("lookup", place)


class _StepExpander(_Expander):
    """Every shape is known here, so anything that only moves elements is covered."""

    def step(self, cells: list[Variable], outputs: list[Variable]) -> Program:
        n_cells = 0
        for cell in cells:
            self._by_row[cell] = self._leaves("cell", _one_row(cell), n_cells)
            n_cells += self._by_row[cell].size
        for node in toposort(outputs):
            if any(None in getattr(output.type, "shape", [None]) for output in node.outputs):
                raise NoScalarFormError
            if any(variable in self._by_row for variable in node.inputs):
                self._exact.update(node.outputs)  # A recursion can magnify the last digit.
                found = self.through(node)
                self._by_row.update(zip(node.outputs, found if node.nout > 1 else [found]))
        numbers = [int(n) for output in outputs for n in self.elements(output).flat]
        return Program(*_pruned(self.steps, numbers), n_cells, self._n_coefficients)

    def through(self, node: Apply) -> Any:
        if isinstance(node.op, READS) and node.inputs[0] not in self._by_row:
            return self._lookup(node)
        found = Scalariser.through(self, node)
        return found if node.nout > 1 else np.broadcast_to(found, node.outputs[0].type.shape)

    def _lookup(self, node: Apply) -> np.ndarray:
        """NaN for an index out of range."""
        found, index = super()._lookup(node), numpy_index(node.op, node.inputs[1:])
        for place, length in zip(map(self.elements, index), node.inputs[0].type.shape):
            low = self.apply("GE", place, self.constants(-length))
            inside = self.apply("AND", low, self.apply("LT", place, self.constants(length)))
            found = self.apply("Switch", inside, found, self.constants(math.nan))
        return found


def _pruned(steps: list[Step], outputs: list[int]) -> tuple[tuple[Step, ...], tuple[int, ...]]:
    """The steps that the outputs need, one output after another, so that few are live at once."""
    kept: list[Step] = []
    renumbered: dict[int, int] = {}

    def visit(number: int, depth: int) -> int:
        if depth > DEEPEST:
            raise NoScalarFormError
        if number not in renumbered:
            inputs = tuple(visit(source, depth + 1) for source in steps[number].inputs)
            renumbered[number] = len(kept)
            kept.append(replace(steps[number], inputs=inputs))
        return renumbered[number]

    new_outputs = tuple(visit(output, 0) for output in outputs)
    return tuple(kept), new_outputs
