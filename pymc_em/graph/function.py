"""Run a PyTensor graph as straight-line NumPy, with no compiler to wait for."""

from collections.abc import Callable, Sequence
from copy import copy
from functools import cached_property
from typing import Any

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.compile import ViewOp
from pytensor.compile.builders import OpFromGraph
from pytensor.graph import Apply, Constant, Variable
from pytensor.graph.traversal import toposort
from pytensor.tensor.basic import Alloc
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.math import Sum
from pytensor.tensor.shape import Shape, SpecifyShape

from pymc_em.graph.numpy_ops import READS, WRITES, RaggedError, absorbing, implement_node, looped
from pymc_em.graph.options import is_handled
from pymc_em.graph.tape import Recorder, Tape, record

IDLE = {ps.Add: (0, 2), ps.Mul: (1, 2), ps.Sub: (0, 1), ps.TrueDiv: (1, 1)}
"""The number that leaves the other input as it is, and on how many sides that input may stand."""


class Function:
    """A callable graph whose inputs may carry leading batch axes, which broadcast.

    An output has only the batch axes of the inputs that it depends on.
    """

    def __init__(self, inputs: Sequence[Variable], outputs: Sequence[Variable]):
        self.inputs, self.outputs = list(inputs), list(outputs)
        self._parts: dict[tuple[int, ...], Function] = {}

    def __call__(self, *values: Any) -> list[np.ndarray]:
        return self._run(self._plain, values)

    def absorbing(self, *values: Any) -> list[np.ndarray]:
        """Evaluate with zero times infinity taken as zero."""
        return self._run(self._absorbing, values)

    def _run(self, run: Callable[..., list], values: tuple) -> list[np.ndarray]:
        with np.errstate(all="ignore"):
            try:
                return run(*values)
            except RaggedError:
                if len(self.outputs) > 1:
                    return looped(self, run)(*values)
                return [looped(self, lambda *entry: run(*entry)[0])(*values)]

    def only(self, positions: tuple[int, ...]) -> "Function":
        """The function for some of the outputs, which skips the steps that they do not need."""
        if positions not in self._parts:
            part = Function(self.inputs, [self.outputs[i] for i in positions])
            part._program = copy(self._program)
            part._program.results = [self._program.results[i] for i in positions]
            self._parts[positions] = part
        return self._parts[positions]

    def tape(self, places: Sequence[np.ndarray], data: Sequence[np.ndarray] = ()) -> Tape | None:
        """The function of a flat vector that holds the first inputs at `places`, if it is small."""
        size = max((own.max(initial=-1) for own in places), default=-1) + 1
        return record(size, lambda recorder: self.recorded(recorder, places, data))

    def recorded(
        self, recorder: Recorder, steps: Sequence[np.ndarray], data: Sequence[np.ndarray] = ()
    ) -> np.ndarray:
        """The steps of the outputs, from those of the first inputs and the values of the rest."""
        moving, fixed = self.inputs[: len(steps)], self.inputs[len(steps) :]
        return recorder.graph(self.outputs, dict(zip(moving, steps)), dict(zip(fixed, data)))

    def __reduce__(self) -> tuple:
        return Function, (self.inputs, self.outputs)

    @cached_property
    def _program(self) -> "_Program":
        return _Program(self.inputs, self.outputs)

    @cached_property
    def _plain(self) -> Callable[..., list[np.ndarray]]:
        return self._program.build(implement_node)

    @cached_property
    def _absorbing(self) -> Callable[..., list[np.ndarray]]:
        return self._program.build(lambda node: absorbing(node) or implement_node(node))


def gradient(output: Variable, weights: Variable, wrt: Sequence[Variable]) -> list[Variable]:
    """PyTensor's gradient of ``sum(weights * output)``."""
    return pt.grad(
        None,
        list(wrt),
        known_grads={output: weights},
        disconnected_inputs="ignore",
        return_disconnected="zero",
    )


class _Program:
    """The steps of a graph, with constants folded and repeated work merged."""

    def __init__(self, inputs: list[Variable], outputs: list[Variable]):
        self.arguments = [f"a{position}" for position in range(len(inputs))]
        self.constants: dict[str, Any] = {}
        self.steps: list[tuple[Apply, list[str], list[str]]] = []
        self._known: dict[Any, list[str]] = {}
        self._unfilled: dict[str, str] = {}
        self._shuffled: dict[str, tuple[Variable, str, tuple]] = {}
        with np.errstate(all="ignore"):
            self.results = self._trace(outputs, dict(zip(inputs, self.arguments)))

    def _constant(self, value: Any) -> str:
        small = isinstance(value, np.ndarray | np.generic) and value.size <= 64
        if getattr(value, "dtype", None) == np.float32:
            value = value.astype(float)
        key = (value.dtype, value.shape, value.tobytes()) if small else id(value)
        name = self._known.setdefault(key, [f"c{len(self.constants)}"])[0]
        self.constants.setdefault(name, value)
        return name

    def _trace(self, outputs: Sequence[Variable], names: dict[Variable, str]) -> list[str]:
        def name(variable: Variable) -> str:
            if variable not in names:
                if not isinstance(variable, Constant):
                    raise ValueError(f"{variable} is not among the function's inputs")
                names[variable] = self._constant(variable.data)
            return names[variable]

        for node in list(toposort(outputs, blockers=list(names))):
            names.update(zip(node.outputs, self._step(node, [name(v) for v in node.inputs])))
        return [name(variable) for variable in outputs]

    def _step(self, node: Apply, arguments: list[str]) -> list[str]:
        op = node.op
        if isinstance(op, OpFromGraph):
            return self._trace(op.inner_outputs, dict(zip(op.inner_inputs, arguments)))
        if isinstance(op, Shape) and None not in node.inputs[0].type.shape:
            return [self._constant(np.array(node.inputs[0].type.shape, "int64"))]
        if isinstance(op, ViewOp | SpecifyShape) and is_handled(op):
            return arguments[:1]
        if isinstance(op, Alloc | Sum) and node.inputs[0].type == node.outputs[0].type:
            if None not in node.outputs[0].type.shape:
                return arguments[:1]
        if isinstance(op, DimShuffle):
            return self._shuffle(node, arguments[0])
        if isinstance(op, Elemwise):
            if (unchanged := self._passed_on(node, arguments)) is not None:
                return [unchanged]
            arguments = self._without_fills(node, arguments)
            if isinstance(op.scalar_op, ps.Second) and None not in node.outputs[0].type.shape:
                model = self._constant(np.broadcast_to(False, node.outputs[0].type.shape))
                arguments = [model, arguments[1]]
        return self._record(node, arguments)

    def _passed_on(self, node: Apply, arguments: list[str]) -> str | None:
        """The input that is the result. Gradients are full of idle fills, zeros and ones."""
        op, kind = node.op.scalar_op, node.outputs[0].type
        if isinstance(op, ps.Second) and None not in kind.shape and node.inputs[1].type == kind:
            return arguments[1]
        if type(op) in IDLE and len(arguments) == 2:
            idle, n_sides = IDLE[type(op)]
            for variable, own, other in zip(node.inputs[:n_sides], arguments, arguments[::-1]):
                value = self.constants.get(other, np.nan)
                if variable.type == kind and np.size(value) <= 64 and np.all(value == idle):
                    return own
        return None

    def _shuffle(self, node: Apply, argument: str) -> list[str]:
        """A run of changes to the axes is one change, or none."""
        source, order = node.inputs[0], node.op.new_order
        if argument in self._shuffled:
            source, argument, earlier = self._shuffled[argument]
            order = tuple("x" if axis == "x" else earlier[axis] for axis in order)
            if order == tuple(range(source.ndim)):
                return [argument]
            merged = DimShuffle(input_ndim=source.ndim, new_order=order)
            node = Apply(merged, [source], [node.outputs[0].type()])
        results = self._record(node, [argument])
        self._shuffled[results[0]] = source, argument, order
        return results

    def _record(self, node: Apply, arguments: list[str]) -> list[str]:
        op = node.op
        key = (op, *arguments)
        if key not in self._known:
            if all(argument in self.constants for argument in arguments):
                values = implement_node(node)(*(self.constants[a] for a in arguments))
                values = [values] if len(node.outputs) == 1 else values
                self._known[key] = [self._constant(value) for value in values]
            else:
                results = [f"v{len(self.steps)}_{i}" for i in range(len(node.outputs))]
                self.steps.append((node, arguments, results))
                self._known[key] = results
                if isinstance(op, Elemwise) and isinstance(op.scalar_op, ps.Second):
                    self._unfilled[results[0]] = arguments[1]
        return self._known[key]

    def _without_fills(self, node: Apply, arguments: list[str]) -> list[str]:
        """Gradients broadcast their zeros and ones; skip that where another input has the shape."""
        pattern = node.outputs[0].type.broadcastable
        shaped = any(
            variable.type.broadcastable == pattern and argument not in self._unfilled
            for variable, argument in zip(node.inputs, arguments)
        )
        return [self._unfilled.get(a, a) for a in arguments] if shaped else arguments

    def _with_known_indices(self, node: Apply, arguments: list[str]) -> Apply:
        """The node with its folded indices as constants, so that their places are found once."""
        if not isinstance(node.op, READS + WRITES):
            return node
        inputs = [
            v.type.make_constant(self.constants[a])
            if a in self.constants and v.owner and v.type.dtype.startswith("int")
            else v
            for v, a in zip(node.inputs, arguments)
        ]
        return Apply(node.op, inputs, [variable.type() for variable in node.outputs])

    def build(self, implement: Callable[[Apply], Callable]) -> Callable[..., list[np.ndarray]]:
        namespace, needed = dict(self.constants), set(self.results)
        lines = [f"return [{', '.join(self.results)}]"]
        for position, (node, arguments, results) in reversed(list(enumerate(self.steps))):
            if needed.isdisjoint(results):
                continue
            if last_used := sorted({a for a in arguments if a[0] == "v"} - needed):
                lines.append(f"del {', '.join(last_used)}")
            needed.update(arguments)
            namespace[f"f{position}"] = implement(self._with_known_indices(node, arguments))
            lines.append(f"{', '.join(results)} = f{position}({', '.join(arguments)})")
        lines.append(f"def run({', '.join(self.arguments)}):")
        exec("\n    ".join(reversed(lines)), namespace)
        return namespace["run"]
