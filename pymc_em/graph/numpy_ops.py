"""NumPy forms of PyTensor operations that accept any leading batch axes.

An array may have more axes than its variable. The extra ones lead and broadcast, so one call
evaluates many parameter points. `implement` returns a function of the node's inputs; an operation
without a rule here runs through PyTensor, once per batch entry.
"""

import math
import threading
from collections.abc import Callable, Sequence
from functools import lru_cache, partial, reduce, singledispatch
from importlib import import_module
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import pytensor
import pytensor.scalar as ps
import scipy.special
from pymc.logprob.utils import CheckParameterValue
from pytensor.compile.builders import OpFromGraph
from pytensor.graph import Apply, Constant, Op
from pytensor.raise_op import CheckAndRaise
from pytensor.scan.op import Scan
from pytensor.tensor import basic, subtensor
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import CAReduce, DimShuffle, Elemwise
from pytensor.tensor.extra_ops import CumOp, SearchsortedOp
from pytensor.tensor.math import Dot
from pytensor.tensor.shape import Reshape, Shape, Shape_i, SpecifyShape
from pytensor.tensor.sort import ArgSortOp, SortOp

from pymc_em.graph.linear_algebra import matrix_function
from pymc_em.graph.loops import inner_function, scan_function
from pymc_em.graph.options import is_handled, stock_name
from pymc_em.graph.spline import Spline
from pymc_em.graph.uncompiled import uncompiled
from pymc_em.native.program import is_past_gamma_limit

Implementation = Callable[..., Any]
UNCOMPILED = pytensor.compile.Mode(linker="py", optimizer=None)
READS = (subtensor.Subtensor, subtensor.AdvancedSubtensor)
WRITES = (subtensor.IncSubtensor, subtensor.AdvancedIncSubtensor)


class RaggedError(ValueError):
    """The shape of a result depends on values, and differs within a batch."""


def rank(variable: Any) -> int:
    """The number of axes of a variable; 0 for one that is not a tensor."""
    return getattr(variable.type, "ndim", 0)


def batch_shape(value: Any, ndim: int) -> tuple[int, ...]:
    """The leading axes that `value` has beyond its variable's `ndim`."""
    shape = getattr(value, "shape", ())
    return shape[: len(shape) - ndim]


_joint_shape = lru_cache(4096)(np.broadcast_shapes)


def numpy_index(op: Op, indices: Any) -> tuple:
    """The index that a subtensor operation applies, given the values of its index inputs."""
    return tuple(subtensor.unflatten_index_variables(list(indices), op.idx_list))


def picked_axes(index: Sequence[Any]) -> tuple[list[int], int]:
    """The axes that an index does not slice, and where NumPy puts the axes of what picks them."""
    picked = [axis for axis, entry in enumerate(index) if not isinstance(entry, slice)]
    return picked, picked[0] if picked and picked[-1] - picked[0] < len(picked) else 0


def _core_shape(value: Any, ndim: int) -> tuple[int, ...]:
    shape = getattr(value, "shape", ())
    return shape[len(shape) - ndim :]


def _lift(value: Any, ndim: int, to: int) -> np.ndarray:
    """Insert axes after the batch axes, as broadcasting would before the first."""
    if to <= ndim:
        return np.asarray(value)
    return np.asarray(value)[(..., *[None] * (to - ndim), *[slice(None)] * ndim)]


def _share_batch(values: Any, ndim: int) -> list[np.ndarray]:
    """The values with the same batch axes. They are copied next, and `broadcast_to` is slow."""
    own = [batch_shape(value, ndim) for value in values]
    batch = _joint_shape(*set(own))
    return [
        value if shape == batch else np.full(batch + _core_shape(value, ndim), value)
        for value, shape in zip(values, own)
    ]


def looped(node: Any, single: Implementation) -> Implementation:
    """Apply `single`, which takes no batch axes, to each batch entry in turn."""
    ranks = [rank(variable) for variable in node.inputs]

    def run(*values: Any) -> Any:
        batch = np.broadcast_shapes(*map(batch_shape, values, ranks))
        if not batch:
            return single(*values)
        full = [
            np.broadcast_to(v, batch + _core_shape(v, r)) if batch_shape(v, r) else None
            for v, r in zip(values, ranks)
        ]
        results = [
            single(*(v if f is None else f[at] for v, f in zip(values, full)))
            for at in np.ndindex(batch)
        ]
        if len(node.outputs) == 1:
            return stacked(results, batch)
        return [stacked(part, batch) for part in zip(*results)]

    return run


def stacked(entries: Any, batch: tuple[int, ...]) -> np.ndarray:
    """The entries of a batch as one array."""
    if len(shapes := set(map(np.shape, entries))) > 1:
        raise RaggedError(f"arrays of shapes {sorted(shapes)} stand for one variable")
    return np.reshape(entries, batch + shapes.pop())


def _through_pytensor(node: Apply) -> Implementation:
    inputs = [variable.type() for variable in node.inputs]
    outputs = Apply(node.op, inputs, [variable.type() for variable in node.outputs]).outputs
    with uncompiled():
        function = pytensor.function(
            inputs,
            outputs[0] if len(outputs) == 1 else outputs,
            mode=UNCOMPILED,
            on_unused_input="ignore",
            allow_input_downcast=True,
        )
    # A compiled function keeps its storage between calls, so threads must take turns.
    lock = threading.Lock()

    def run(*values: Any) -> Any:
        with lock:
            return function(*values)

    return looped(node, run)


@singledispatch
def implement(op: Op, node: Apply) -> Implementation:
    """The NumPy function for one node of a graph."""
    return _through_pytensor(node)


def _log1mexp(x: np.ndarray) -> np.ndarray:
    return np.where(x < -math.log(2), np.log1p(-np.exp(x)), np.log(-np.expm1(x)))


def _gammaln(x: np.ndarray) -> np.ndarray:
    return scipy.special.gammaln(np.where(is_past_gamma_limit(x), np.nan, x))


def _second(like: Any, value: Any) -> np.ndarray:
    if np.shape(like) == np.shape(value):
        return value
    return np.broadcast_to(value, _joint_shape(np.shape(like), np.shape(value)))


SCALAR_FUNCTIONS: dict[str, Implementation] = {
    "Add": lambda *terms: reduce(np.add, terms),
    "Mul": lambda *factors: reduce(np.multiply, factors),
    "Clip": lambda x, low, high: np.where(x < low, low, np.where(x > high, high, x)),
    "GammaLn": _gammaln,
    "Identity": lambda x: x,
    "Log1mexp": _log1mexp,
    "Second": _second,
    "Sigmoid": scipy.special.expit,
    "Softplus": lambda x: np.maximum(x, 0) + np.log1p(np.exp(-np.abs(x))),
    "TriGamma": lambda x: scipy.special.zeta(2, x),
    "PolyGamma": scipy.special.polygamma,
}


@implement.register
def _elemwise(op: Elemwise, node: Apply) -> Implementation:
    if isinstance(op.scalar_op, ps.ScalarLoop | ps.Composite):
        return _through_pytensor(node)
    if isinstance(op.scalar_op, ps.Cast):
        return partial(np.asarray, dtype=held_dtype(node.outputs[0]))
    function = _scalar_function(op.scalar_op, node)
    if isinstance(op.scalar_op, ps.IntDiv | ps.Mod | ps.Sqr) and node.outputs[0].dtype == "bool":
        return lambda *values: function(*values).astype(bool)
    if needs_reals(node) and stock_name(op.scalar_op):
        return lambda *values: function(*(np.asarray(value, float) for value in values))
    return function


def held_dtype(variable: Any) -> str:
    """The type in which we hold a variable's values."""
    return "float64" if variable.dtype.startswith("float") else variable.dtype


def needs_reals(node: Apply) -> bool:
    """Whether the result is real and no input is. NumPy's reciprocal of the integer 2 is 0."""
    real = [variable.dtype.startswith("float") for variable in (*node.inputs, node.outputs[0])]
    return real[-1] and not any(real[:-1])


def _scalar_function(op: ps.ScalarOp, node: Apply) -> Implementation:
    name = stock_name(op)
    if len(node.inputs) == 2 and name in ("Add", "Mul"):
        return np.add if name == "Add" else np.multiply
    if name in SCALAR_FUNCTIONS:
        return SCALAR_FUNCTIONS[name]
    if isinstance(op, Spline):
        return op.impl
    if (spec := getattr(op, "nfunc_spec", None)) and spec[1] == len(node.inputs):
        module, _, function = spec[0].rpartition(".")
        return getattr(import_module(module or "numpy"), function)
    return np.vectorize(op.impl, otypes=[held_dtype(output) for output in node.outputs])


@implement.register
def _scalar(op: ps.ScalarOp, node: Apply) -> Implementation:
    return _elemwise(Elemwise(op), node)


@implement.register
def _dimshuffle(op: DimShuffle, node: Apply) -> Implementation:
    ndim, order = node.inputs[0].ndim, op.new_order
    kept = [axis for axis in order if axis != "x"]
    drop = (..., *(slice(None) if axis in kept else 0 for axis in range(ndim)))
    add = (..., *(None if axis == "x" else slice(None) for axis in order))
    if kept == list(range(ndim)):
        return lambda x: np.asarray(x)[add]
    permutation = [sorted(kept).index(axis) - len(kept) for axis in kept]

    def run(x: np.ndarray) -> np.ndarray:
        x = np.asarray(x)[drop]
        return x.transpose(*range(x.ndim - len(kept)), *permutation)[add]

    return run


REDUCTIONS = {
    "Add": np.add,
    "Mul": np.multiply,
    "Maximum": np.maximum,
    "Minimum": np.minimum,
    "AND": np.logical_and,
    "OR": np.logical_or,
}


def reduced_axes(op: CAReduce, ndim: int) -> list[int]:
    """The axes that `op` reduces. PyTensor lets a scalar be reduced along a first axis."""
    return [axis for axis in range(ndim) if op.axis is None or axis in op.axis]


def reduction(node: Apply) -> str | None:
    """The entry of `REDUCTIONS` that the node applies, unless it first cuts its input down."""
    op, (source,) = node.op, node.inputs
    name, stages = stock_name(op.scalar_op), (source.dtype, op.acc_dtype, node.outputs[0].dtype)
    if name in ("AND", "OR"):
        return name if source.dtype == "bool" else None
    widens = all(np.can_cast(*pair, "same_kind") for pair in pairwise(filter(None, stages)))
    return name if name in REDUCTIONS and widens and (name, stages[-1]) != ("Add", "bool") else None


@implement.register
def _reduce(op: CAReduce, node: Apply) -> Implementation:
    if (name := reduction(node)) is None:
        return _through_pytensor(node)
    ufunc, ndim, dtype = REDUCTIONS[name], node.inputs[0].ndim, held_dtype(node.outputs[0])
    axes = tuple(axis - ndim for axis in reduced_axes(op, ndim))
    if getattr(op, "initial", False):
        return partial(ufunc.reduce, axis=axes, initial=op.initial_value(dtype))
    return partial(ufunc.reduce, axis=axes, dtype=dtype if dtype == "float64" else None)


def failed_value(op: CheckAndRaise) -> float:
    """What a failed check gives: -inf for a log-probability, as PyMC compiles it, or else NaN."""
    return -np.inf if isinstance(op, CheckParameterValue) else np.nan


@implement.register
def _check(op: CheckAndRaise, node: Apply) -> Implementation:
    if not (isinstance(op, CheckParameterValue) or held_dtype(node.outputs[0]) == "float64"):
        return _through_pytensor(node)
    pad, failed = (..., *[None] * rank(node.outputs[0])), failed_value(op)
    return lambda x, *tests: np.where(np.asarray(reduce(np.logical_and, tests))[pad], x, failed)


@implement.register(SpecifyShape)
@implement.register(basic.ScalarFromTensor)
@implement.register(basic.TensorFromScalar)
@implement.register(pytensor.compile.ViewOp)
def _identity(op: Op, node: Apply) -> Implementation:
    return lambda x, *_: x


@implement.register
def _shape(op: Shape, node: Apply) -> Implementation:
    ndim = node.inputs[0].ndim
    return lambda x: np.array(_core_shape(x, ndim), "int64")


@implement.register
def _length(op: Shape_i, node: Apply) -> Implementation:
    axis = op.i - node.inputs[0].ndim
    return lambda x: np.int64(x.shape[axis])


@implement.register
def _reshape(op: Reshape, node: Apply) -> Implementation:
    ndim = node.inputs[0].ndim
    return lambda x, shape: np.reshape(x, (*batch_shape(x, ndim), *_lengths(shape)))


def _lengths(vector: np.ndarray) -> list[int]:
    """Lengths that were read from a batch of arrays are the same for all of them."""
    return np.asarray(vector)[(0,) * (np.ndim(vector) - 1)].tolist()


@implement.register
def _alloc(op: basic.Alloc, node: Apply) -> Implementation:
    ndim = node.inputs[0].ndim
    return lambda x, *shape: np.broadcast_to(
        _lift(x, ndim, len(shape)), (*batch_shape(x, ndim), *map(int, shape))
    )


@implement.register
def _empty(op: basic.AllocEmpty, node: Apply) -> Implementation:
    return lambda *shape: np.broadcast_to(np.zeros((), op.dtype), tuple(map(int, shape)))


@implement.register
def _arange(op: basic.ARange, node: Apply) -> Implementation:
    dtype = held_dtype(node.outputs[0])
    return looped(node, lambda *ends: np.arange(*(np.array(n).item() for n in ends), dtype=dtype))


@implement.register
def _eye(op: basic.Eye, node: Apply) -> Implementation:
    return looped(node, lambda n, m, k: np.eye(int(n), int(m), int(k), held_dtype(node.outputs[0])))


@implement.register
def _searchsorted(op: SearchsortedOp, node: Apply) -> Implementation:
    one_by_one = looped(node, lambda a, v, *order: np.searchsorted(a, v, op.side, *order))

    def search(table: np.ndarray, values: np.ndarray, *order: np.ndarray) -> np.ndarray:
        if table.size == table.shape[-1] and not order:  # One table serves the whole batch.
            batch = np.zeros(table.shape[:-1] + (1,) * node.inputs[1].ndim, int)
            return np.searchsorted(table.ravel(), values, op.side) + batch
        return one_by_one(table, values, *order)

    return search


@implement.register
def _nonzero(op: basic.Nonzero, node: Apply) -> Implementation:
    return looped(node, lambda x: np.flatnonzero(x) if len(node.outputs) == 1 else np.nonzero(x))


@implement.register
def _vector(op: basic.MakeVector, node: Apply) -> Implementation:
    dtype = held_dtype(node.outputs[0])
    return lambda *items: np.stack(_share_batch(items, 0), -1) if items else np.empty(0, dtype)


@implement.register
def _join(op: basic.Join, node: Apply) -> Implementation:
    ndim = node.outputs[0].ndim
    return lambda *parts: np.concatenate(_share_batch(parts, ndim), op.axis % ndim - ndim)


@implement.register
def _split(op: basic.Split, node: Apply) -> Implementation:
    ndim = node.inputs[0].ndim
    if len(node.outputs) == 1:
        return lambda x, sizes: x
    after = [slice(None)] * (ndim - 1 - op.axis % ndim)
    return lambda x, sizes: [
        x[(..., slice(*ends), *after)] for ends in pairwise(accumulate(_lengths(sizes), initial=0))
    ]


@implement.register
def _cumulate(op: CumOp, node: Apply) -> Implementation:
    ndim, function = node.inputs[0].ndim, np.cumsum if op.mode == "add" else np.cumprod
    return lambda x: function(x, op.axis % ndim - ndim)


@implement.register(SortOp)
@implement.register(ArgSortOp)
def _sort(op: Op, node: Apply) -> Implementation:
    ndim, function = node.inputs[0].ndim, np.sort if isinstance(op, SortOp) else np.argsort
    return lambda x: function(x, op.axis % ndim - ndim, kind=op.kind)


@implement.register
def _diagonal(op: basic.ExtractDiag, node: Apply) -> Implementation:
    ndim = node.inputs[0].ndim
    return lambda x: np.diagonal(x, op.offset, op.axis1 - ndim, op.axis2 - ndim)


def _locator(op: Op, indices: list) -> Callable[[tuple, tuple], np.ndarray]:
    """From a shape and the values of `indices` to flat positions, found once if they are fixed."""
    known: dict[tuple, np.ndarray] = {}
    fixed = all(isinstance(index, Constant) for index in indices)

    def locate(shape: tuple, values: tuple) -> np.ndarray:
        if (where := known.get(shape)) is None:
            where = np.arange(math.prod(shape)).reshape(shape)[numpy_index(op, values)]
            if fixed:
                known[shape] = where
        return where

    return locate


def _fixed_slices(op: Op, indices: list, ndim: int) -> tuple | None:
    """The index of a view under any batch axes, if it is made of constant numbers and slices."""
    plain = isinstance(op, subtensor.Subtensor | subtensor.IncSubtensor)
    if not (plain and all(isinstance(index, Constant) for index in indices)):
        return None
    index = numpy_index(op, (int(index.data) for index in indices))
    return ..., *index, *[slice(None)] * (ndim - len(index))


def _taken_axis(op: Op, indices: list, ndim: int) -> int | None:
    """The axis, counted from the end, if one array of integers is the whole index."""
    if len(indices) != 1 or not rank(indices[0]) or indices[0].dtype == "bool":
        return None
    return [isinstance(entry, slice) for entry in op.idx_list].index(False) - ndim


@implement.register(subtensor.Subtensor)
@implement.register(subtensor.AdvancedSubtensor)
def _read(op: Op, node: Apply) -> Implementation:
    ndim, ranks = node.inputs[0].ndim, [rank(index) for index in node.inputs[1:]]
    one_by_one = looped(node, lambda x, *indices: np.asarray(x)[numpy_index(op, indices)])
    basic_index, locate = isinstance(op, subtensor.Subtensor), _locator(op, node.inputs[1:])
    axis = _taken_axis(op, node.inputs[1:], ndim)
    if (fixed := _fixed_slices(op, node.inputs[1:], ndim)) is not None:
        return lambda x, *_: x[fixed]

    def run(x: np.ndarray, *indices: Any) -> np.ndarray:
        if any(map(batch_shape, indices, ranks)):
            return one_by_one(x, *indices)
        if axis is not None:
            return x.take(indices[0], axis)
        batch = batch_shape(x, ndim)
        shape = x.shape[len(batch) :]
        if basic_index or not batch:
            return x[(slice(None),) * len(batch) + numpy_index(op, indices)]
        return x.reshape(*batch, math.prod(shape)).take(locate(shape, indices), -1)

    return run


@implement.register(subtensor.IncSubtensor)
@implement.register(subtensor.AdvancedIncSubtensor)
def _write(op: Op, node: Apply) -> Implementation:
    ndim, y_ndim, *ranks = map(rank, node.inputs)
    locate = _locator(op, node.inputs[2:])
    fixed = _fixed_slices(op, node.inputs[2:], ndim)
    dtype = held_dtype(node.outputs[0])

    def run(x: np.ndarray, y: np.ndarray, *indices: Any) -> np.ndarray:
        if any(map(batch_shape, indices, ranks)):
            return looped(node, run)(x, y, *indices)
        batch = _joint_shape(batch_shape(x, ndim), batch_shape(y, y_ndim))
        shape = _core_shape(x, ndim)
        out = np.empty(batch + shape, dtype)
        out[...] = x
        if isinstance(op, subtensor.IncSubtensor):
            # Plain integers, since an index that is an array of no axes would give a copy.
            view = out[
                fixed or (*[slice(None)] * len(batch), *numpy_index(op, map(int, indices)), ...)
            ]
            y = _lift(y, y_ndim, view.ndim - len(batch))
            view[...] = y if op.set_instead_of_inc else view + y
            return out
        where = locate(shape, indices)
        y = _lift(y, y_ndim, where.ndim)
        flat = out.reshape(*batch, math.prod(shape))
        if op.set_instead_of_inc:
            flat[..., where] = y
        elif getattr(op, "ignore_duplicates", True):
            flat[..., where] += y
        elif where.size:
            offsets = np.arange(0, out.size, flat.shape[-1]).reshape(batch + (1,) * where.ndim)
            where = where + offsets
            y = y if y.shape == where.shape else np.broadcast_to(y, where.shape)
            out += np.bincount(where.ravel(), y.ravel(), out.size).reshape(out.shape).astype(dtype)
        return out

    return run


@implement.register
def _scan(op: Scan, node: Apply) -> Implementation:
    if op.info.as_while or op.info.n_untraced_sit_sot:
        return _through_pytensor(node)
    return scan_function(node, inner_function(node, implement_node))


@implement.register
def _composite(op: OpFromGraph, node: Apply) -> Implementation:
    run = inner_function(node, implement_node)
    return run if len(node.outputs) > 1 else lambda *values: run(*values)[0]


@implement.register
def _blockwise(op: Blockwise, node: Apply) -> Implementation:
    core = op._create_dummy_core_node(node.inputs)
    if function := _matrix_function(core.op):
        return function
    run, batch_ndim = implement_node(core), op.batch_ndim(node)
    ranks = [rank(variable) for variable in core.inputs]

    def broadcast(*values: np.ndarray) -> Any:
        # Settings such as sizes arrive padded with axes of length one; the core wants them bare.
        bare = [
            v.reshape(_core_shape(v, r)) if batch_shape(v, r) == (1,) * batch_ndim else v
            for v, r in zip(map(np.asarray, values), ranks)
        ]
        # A length that was read from a batch of arrays is the same for all of them.
        results = run(*(v.flat[0] if _is_one_length(v, r) else v for v, r in zip(bare, ranks)))
        padded = [
            np.reshape(r, (1,) * (out.ndim - np.ndim(r)) + np.shape(r))
            for r, out in zip([results] if len(node.outputs) == 1 else results, node.outputs)
        ]
        return padded[0] if len(padded) == 1 else padded

    return broadcast


def _is_one_length(value: np.ndarray, ndim: int) -> bool:
    return not ndim and value.dtype.kind == "i" and bool(value.size) and not np.ptp(value)


def implement_node(node: Apply) -> Implementation:
    """The NumPy function of a node's inputs."""
    op = node.op
    if not (is_handled(op) or isinstance(op, OpFromGraph | ps.ScalarOp)):
        return _through_pytensor(node)
    return _matrix_function(op) or implement(op, node)


def _matrix_function(op: Op) -> Implementation | None:
    dense = op.__module__.startswith("pytensor.tensor")
    return (
        matrix_function(op) if dense and (is_handled(op) or isinstance(op, OpFromGraph)) else None
    )


def absorbing(node: Apply) -> Implementation | None:
    """A form of `node` in which zero times anything is zero, if it is a product.

    A state of weight zero may have an infinite derivative. It must add nothing to a gradient.
    """
    if isinstance(node.op, CAReduce):  # It has a scalar op too, but its factors lie along an axis.
        return None
    op = getattr(node.op, "scalar_op", None) or getattr(node.op, "core_op", node.op)
    if isinstance(op, ps.Mul):
        return lambda *factors: reduce(
            lambda a, b: np.where((a == 0) | (b == 0), 0, a * b), factors
        )
    if isinstance(op, ps.TrueDiv):
        return lambda a, b: np.where(a == 0, 0, a / b)
    if isinstance(op, Dot):
        return lambda a, b: np.nan_to_num(a) @ np.nan_to_num(b)
    return None
