"""Copy a graph with its data as constants, every shape known and all arithmetic in 64 bits."""

from collections.abc import Iterable
from copy import copy
from functools import cache, lru_cache
from typing import Any

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pymc.logprob.utils import CheckParameterValue
from pytensor.compile import SharedVariable, ViewOp
from pytensor.compile.builders import OpFromGraph
from pytensor.gradient import DisconnectedGrad
from pytensor.graph import Apply, Constant, Variable
from pytensor.graph.traversal import ancestors, graph_inputs, toposort
from pytensor.raise_op import CheckAndRaise
from pytensor.scan.op import Scan
from pytensor.sparse.type import SparseTensorType
from pytensor.tensor import TensorConstant, TensorType
from pytensor.tensor.basic import Choose
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.exceptions import ShapeError
from pytensor.tensor.extra_ops import CumOp
from pytensor.tensor.random.type import RandomType
from pytensor.tensor.shape import Shape, Shape_i, SpecifyShape
from pytensor.typed_list.basic import MakeList
from pytensor.xtensor.type import XTensorType

from pymc_em.graph import stable
from pymc_em.graph.black_boxes import BlackBox, lacks_gradient
from pymc_em.graph.numpy_ops import implement_node
from pymc_em.graph.options import is_handled
from pymc_em.graph.running_sums import RunningSum
from pymc_em.graph.simplify import given_factor
from pymc_em.graph.spelled_out import spelled_out
from pymc_em.graph.split_scan import split_scan

PASS_ON = (SpecifyShape, CheckAndRaise, ViewOp)


class ShapeMismatchError(ValueError):
    """Arrays meet that do not broadcast, as they may after `pm.set_data`."""


def compact(array: np.ndarray) -> np.ndarray:
    """The array with each axis that was only broadcast cut back to length one."""
    return array[(..., *(slice(None) if stride else slice(1) for stride in array.strides))]


@cache
def wide_dtype(dtype: Any) -> str:
    """The 64-bit type of the same kind."""
    return {"f": "float64", "i": "int64", "u": "int64"}.get(np.dtype(dtype).kind, str(dtype))


_tensor_type = lru_cache(1024)(TensorType)


def constant(value: Any) -> TensorConstant:
    """A 64-bit constant that shares the array's memory where it can."""
    array = np.asarray(value)
    if array.dtype != wide_dtype(array.dtype):
        array = np.broadcast_to(compact(array).astype(wide_dtype(array.dtype)), array.shape)
    if array.size <= 4 and array.dtype.kind in "bif":
        return _small_constant(array.dtype, array.shape, array.tobytes())
    return TensorConstant(_tensor_type(array.dtype, array.shape), array)


@lru_cache(1024)
def _small_constant(dtype: np.dtype, shape: tuple[int, ...], data: bytes) -> TensorConstant:
    """Most constants are a few common numbers and lengths, and PyTensor is slow to make one."""
    return TensorConstant(
        _tensor_type(dtype, shape), np.frombuffer(data, dtype).reshape(shape).copy()
    )


def is_random(node: Apply) -> bool:
    """Whether the node draws random numbers."""
    return any(isinstance(variable.type, RandomType) for variable in node.outputs)


class Freezer:
    """Rebuilds graphs for the data that are in their shared variables now.

    A random variable becomes an unnamed input of the right shape, so a log-probability that only
    asks for its shape does not draw it. Without `checks`, PyMC's checks of parameters are dropped.
    """

    def __init__(self, replacements: dict[Variable, Variable] | None = None, checks: bool = True):
        self.checks = checks
        self.frozen: dict[Variable, Variable] = dict(replacements or {})

    def __call__(self, variable: Variable) -> Variable:
        if variable not in self.frozen:
            with np.errstate(all="ignore"):
                for node in list(toposort([variable], blockers=self.frozen)):
                    outputs = self._rebuild(node, [self._leaf(v) for v in node.inputs])
                    for old, new in zip(node.outputs, outputs):
                        self.frozen.setdefault(old, new)
                        self.frozen.setdefault(new, new)
        return self._leaf(variable)

    def value(self, variable: Any) -> np.ndarray | None:
        """The value of a graph of data alone; None if anything else enters it."""
        frozen = self(pt.as_tensor(variable))
        return frozen.data if isinstance(frozen, Constant) else None

    def shape(self, variable: Variable) -> tuple[int, ...]:
        return self(variable).type.shape

    def stand_in(self, value: Variable) -> Variable:
        """One for `value` that can meet graphs whose types hold other lengths, until rebuilt."""
        stand_in = pt.tensor(dtype=value.dtype, shape=(None,) * value.ndim)
        self.frozen[stand_in] = self(value)
        return stand_in

    def _leaf(self, variable: Variable) -> Variable:
        if variable not in self.frozen:
            frozen = variable
            if isinstance(variable.type, SparseTensorType):
                if isinstance(variable, SharedVariable):
                    frozen = variable.type.make_constant(variable.get_value(borrow=True))
            elif isinstance(variable.type, TensorType | XTensorType):
                if isinstance(variable, SharedVariable):
                    frozen = constant(variable.get_value(borrow=True))
                elif isinstance(variable, Constant):
                    frozen = constant(variable.data)
            self.frozen[variable] = self.frozen[frozen] = frozen
        return self.frozen[variable]

    def _rebuild(self, node: Apply, inputs: list[Variable]) -> list[Variable]:
        op = node.op
        if isinstance(op, CheckParameterValue) and not self.checks:
            return inputs[:1]
        if is_random(node) and not any(v.type.ndim == 0 for v in node.outputs if _is_tensor(v)):
            shapes = self._inferred_shapes(node, inputs)
            return [_typed(v, s)() for v, s in zip(node.outputs, shapes)]
        if is_random(node):
            return [variable.type() for variable in node.outputs]
        if isinstance(op, Shape | Shape_i) and None not in (shape := inputs[0].type.shape):
            return [constant(np.array(shape, int) if isinstance(op, Shape) else shape[op.i])]
        handled = is_handled(op)
        if handled and isinstance(op, PASS_ON) and not _matters(op, inputs):
            return inputs[:1]
        if checks := [v.owner for v in inputs if _is_late_check(v)]:
            bare = [v.owner.inputs[0] if _is_late_check(v) else v for v in inputs]
            tests = [test for check in checks for test in check.inputs[1:]]
            outputs = self._rebuild(node, bare)
            return [checks[0].op(v, *tests) if _is_tensor(v) else v for v in outputs]
        if isinstance(op, OpFromGraph):
            if (plain := stable.expanded(op, inputs)) is not None:
                return [self(plain)]
            inner = Freezer(dict(zip(op.inner_inputs, inputs)), self.checks)
            return [self(inner(output)) for output in op.inner_outputs]
        if (factor := given_factor(op, inputs)) is not None:
            return [self(factor)]
        if isinstance(op, Elemwise):
            _check_broadcast([variable.type.shape for variable in inputs])
        if isinstance(op, CumOp) and inputs[0].dtype == "bool":  # It counts, whatever its type.
            inputs = [self(inputs[0].astype("int64"))]
            node = op.make_node(*inputs)
        takes_list = isinstance(op, MakeList | Choose)
        if all(isinstance(variable, Constant) for variable in inputs) and not takes_list:
            return _evaluated(node, [variable.data for variable in inputs])
        if handled and not (_is_tensor(inputs[0]) and None in inputs[0].type.shape):
            if isinstance(op, CumOp) and op.mode == "add" and all(inputs[0].type.shape):
                if (running := RunningSum(inputs[0], op.axis)).cancels:
                    return [self(running.total)]
            scan = isinstance(op, Scan)
            if plain := split_scan(op, inputs, Freezer) if scan else spelled_out(op, inputs):
                return [self(output) for output in plain]
        if isinstance(op, Elemwise) and len(node.outputs) == 1:
            return [self._elemwise(op, inputs)]
        if isinstance(op, DimShuffle) and op.new_order == tuple(range(inputs[0].ndim)):
            return inputs
        rebuilt = _in_64_bits(node, inputs)
        if any(None in v.type.shape for v in rebuilt.outputs if _is_tensor(v)):
            shapes = self._inferred_shapes(rebuilt, rebuilt.inputs)
            pairs = zip(rebuilt.outputs, shapes)
            outputs = [v.type.clone(shape=s)() if _is_tensor(v) else v.type() for v, s in pairs]
            rebuilt = Apply(rebuilt.op, rebuilt.inputs, outputs)
        if lacks_gradient(rebuilt):
            rebuilt = BlackBox(rebuilt).make_node(*rebuilt.inputs)
        return [v.astype(wide_dtype(v.dtype)) if _is_tensor(v) else v for v in rebuilt.outputs]

    def _elemwise(self, op: Elemwise, inputs: list[Variable]) -> Variable:
        if isinstance(op.scalar_op, ps.Cast):
            op = Elemwise(ps.Cast(ps.get_scalar_type(wide_dtype(op.scalar_op.o_type.dtype))))
        shapes = [variable.type.shape for variable in inputs]
        if any(None in shape for shape in shapes):
            return op(*inputs)
        shape = np.broadcast_shapes(*shapes)
        if isinstance(op.scalar_op, ps.Second):
            result = inputs[1]
        else:
            result = stable.elemwise(op, [_uniform(variable) for variable in inputs])
        if result.type.shape == shape:
            return result
        if isinstance(result, Constant):
            return constant(np.broadcast_to(result.data, shape))
        return pt.alloc(result, *shape)

    def _inferred_shapes(self, node: Apply, inputs: list[Variable]) -> list[tuple | None]:
        """Each output's shape, with None for a length that depends on more than the data."""
        known = [v.type.shape if _is_tensor(v) else None for v in inputs]
        try:
            shapes = node.op.infer_shape(
                node, [s and tuple(map(_length, s)) if s != () else () for s in known]
            )
        except (AttributeError, NotImplementedError, ShapeError, TypeError):
            return [v.type.shape if _is_tensor(v) else None for v in node.outputs]

        def value(length: Variable) -> np.ndarray | None:
            circular = set(node.outputs).intersection(ancestors([pt.as_tensor(length)], inputs))
            return None if circular else self.value(length)

        values = [shape and list(map(value, shape)) for shape in shapes]
        return [tuple(None if n is None else int(n) for n in v or ()) for v in values]


def _in_64_bits(node: Apply, inputs: list[Variable]) -> Apply:
    """The node on 64-bit inputs, or on casts of them if it insists on its own types."""
    op = node.op
    if is_handled(op) and getattr(op, "dtype", None):
        op = copy(op)
        for name in {"dtype", "acc_dtype"}.intersection(op.__props__):
            setattr(op, name, getattr(op, name) and wide_dtype(getattr(op, name)))
    try:
        return op.make_node(*inputs)
    except (TypeError, ValueError):
        pairs = list(zip(inputs, node.inputs))
        if all(new.dtype == old.dtype for new, old in pairs if _is_tensor(old)):
            raise
        return op.make_node(
            *(new.astype(old.dtype) if _is_tensor(old) else new for new, old in pairs)
        )


def _check_broadcast(shapes: list[tuple]) -> None:
    if any(len(set(lengths) - {1, None}) > 1 for lengths in zip(*shapes)):
        listed = " and ".join(map(str, dict.fromkeys(shapes)))
        raise ShapeMismatchError(f"arrays of shapes {listed} do not broadcast")


def _length(length: int | None) -> Variable:
    return pt.lscalar() if length is None else constant(length)


def _is_tensor(variable: Variable) -> bool:
    return isinstance(variable.type, TensorType) and not isinstance(variable.type, SparseTensorType)


def _typed(variable: Variable, shape: tuple | None) -> Any:
    if not _is_tensor(variable):
        return variable.type
    return TensorType(wide_dtype(variable.dtype), tuple(shape or ()))


def _uniform(variable: Variable) -> Variable:
    """A constant that is true everywhere, or false everywhere, as one element."""
    if isinstance(variable, Constant) and variable.dtype == "bool" and variable.data.size > 1:
        flags = compact(variable.data)
        if flags.all() or not flags.any():
            return constant(flags.reshape(-1)[0].reshape((1,) * flags.ndim))
    return variable


def _matters(op: Any, inputs: list[Variable]) -> bool:
    """Whether an operation that passes its first input on does anything that we need."""
    if not isinstance(op, CheckAndRaise):
        return isinstance(op, DisconnectedGrad) and not isinstance(inputs[0], Constant)
    value, *tests = inputs
    if not isinstance(op, CheckParameterValue):
        if isinstance(value, Constant) and value.dtype == "int64" and not value.type.ndim:
            return False  # PyTensor asserts of lengths what `_check_broadcast` reports better.
        if any(isinstance(test, Constant) and not test.data for test in tests):
            raise op.exc_type(op.msg)
    return not all(isinstance(test, Constant) and test.data for test in tests)


def _is_late_check(variable: Variable) -> bool:
    """Whether it is a check of whole numbers. They have no NaN, so it moves on to their users."""
    checked = variable.owner and isinstance(variable.owner.op, CheckAndRaise)
    return bool(checked) and _is_tensor(variable) and variable.dtype != "float64"


def _evaluated(node: Apply, values: list[Any]) -> list[Variable]:
    elementwise = isinstance(node.op, Elemwise)
    results = implement_node(node)(*(map(compact, values) if elementwise else values))
    results = [results] if len(node.outputs) == 1 else results
    if elementwise:
        shape = np.broadcast_shapes(*map(np.shape, values))
        results = [np.broadcast_to(result, shape) for result in results]
    return [
        constant(np.asarray(result, "bool" if v.dtype == "bool" else wide_dtype(v.dtype)))
        if _is_tensor(v)
        else v.type.make_constant(result)
        for v, result in zip(node.outputs, results)
    ]


def free_inputs(graphs: Iterable[Variable]) -> set[Variable]:
    """The inputs of the graphs that are no constants."""
    return {v for v in graph_inputs(graphs) if not isinstance(v, Constant)}
