"""Spell rarer operations in plain ones, which can be taken apart by element and run in batches."""

from functools import singledispatch

import numpy as np
import pytensor.sparse.math as sparse
import pytensor.tensor as pt
from pymc.distributions.dist_math import SplineWrapper
from pytensor.compile import ViewOp
from pytensor.conditional.op import IfElse
from pytensor.graph import Constant, Op, Variable
from pytensor.graph.basic import equal_computations
from pytensor.tensor import basic, extra_ops
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.math import Argmax
from pytensor.tensor.reshape import JoinDims, SplitDims
from pytensor.tensor.shape import Reshape
from pytensor.typed_list.basic import MakeList

from pymc_em.graph.numpy_ops import READS, WRITES, numpy_index
from pymc_em.graph.spline import Spline

SHORT_TABLE = 16


@singledispatch
def spelled_out(op: Op, inputs: list[Variable]) -> list[Variable] | None:
    """The outputs of `op` in plain operations, if possible. The first input's shape is known."""
    return None


@spelled_out.register
def _list(op: MakeList, inputs: list[Variable]) -> list[Variable]:
    return [pt.stack(pt.broadcast_arrays(*inputs))]


@spelled_out.register
def _spline(op: SplineWrapper, inputs: list[Variable]) -> list[Variable]:
    return [Elemwise(Spline(op.spline))(inputs[0].astype("float64"))]


@spelled_out.register
def _choose(op: basic.Choose, inputs: list[Variable]) -> list[Variable]:
    which, options = inputs
    count, *shape = options.type.shape
    which = {"raise": which, "wrap": which % count, "clip": which.clip(0, count - 1)}[op.mode]
    return [options[(which, *np.indices(shape, sparse=True))]]


@spelled_out.register
def _batched(op: Blockwise, inputs: list[Variable]) -> list[Variable] | None:
    """Views, the reshapes that `pt.einsum` makes, and the scalar indices of `pt.interp`."""
    core, (array, *others) = op.core_op, inputs
    batch = array.type.shape[: array.ndim - len(op.inputs_sig[0])]
    if isinstance(core, ViewOp):
        return [core(array)]
    if isinstance(core, Reshape) and isinstance(others[0], Constant):
        return [array.reshape((*batch, *others[0].data[(0,) * len(batch)].tolist()))]
    if not isinstance(core, READS[0]) or any(isinstance(at, slice) for at in core.idx_list):
        return None
    if set(batch) <= {1}:
        return [array.squeeze(tuple(range(len(batch))))[*others]]
    return [array[*np.indices(batch, sparse=True), *others]]


@spelled_out.register
def _search(op: extra_ops.SearchsortedOp, inputs: list[Variable]) -> list[Variable] | None:
    table, values, *order = inputs
    if order or table.type.shape[0] > SHORT_TABLE:
        return None
    return [(pt.lt if op.side == "left" else pt.le)(table, values[..., None]).sum(-1)]


@spelled_out.register
def _if_else(op: IfElse, inputs: list[Variable]) -> list[Variable] | None:
    test, *branches = inputs
    pairs = list(zip(branches[: op.n_outs], branches[op.n_outs :]))
    alike = all(a.type.shape == b.type.shape for a, b in pairs)
    return [pt.switch(test, a, b) for a, b in pairs] if alike else None


@spelled_out.register
def _repeat(op: extra_ops.Repeat, inputs: list[Variable]) -> list[Variable] | None:
    array, counts = inputs
    if not isinstance(counts, Constant):
        return None
    return [array.take(np.arange(array.type.shape[op.axis]).repeat(counts.data), op.axis)]


@spelled_out.register
def _join_dims(op: JoinDims, inputs: list[Variable]) -> list[Variable]:
    shape, start, stop = inputs[0].type.shape, op.start_axis, op.start_axis + op.n_axes
    return [inputs[0].reshape((*shape[:start], int(np.prod(shape[start:stop])), *shape[stop:]))]


@spelled_out.register
def _split_dims(op: SplitDims, inputs: list[Variable]) -> list[Variable] | None:
    array, lengths = inputs
    if not isinstance(lengths, Constant):
        return None
    shape = array.type.shape
    return [array.reshape((*shape[: op.axis], *lengths.data.tolist(), *shape[op.axis + 1 :]))]


@spelled_out.register
def _argmax(op: Argmax, inputs: list[Variable]) -> list[Variable]:
    (array,) = inputs
    axes = tuple(range(array.ndim)) if op.axis is None else op.axis
    shape = [length if axis in axes else 1 for axis, length in enumerate(array.type.shape)]
    positions = np.arange(np.prod(shape)).reshape(shape)
    is_top = pt.eq(array, array.max(axes, keepdims=True)) | pt.isnan(array)
    return [pt.switch(is_top, positions, positions.max()).min(axes)]


@spelled_out.register(sparse.Dot)
@spelled_out.register(sparse.StructuredDot)
def _sparse_dot(op: Op, inputs: list[Variable]) -> list[Variable] | None:
    """A constant sparse matrix picks a few entries for each row, and weighs them."""
    left, right = inputs
    for design, dense, flip in ((left, right, False), (right, left, True)):
        if isinstance(design, Constant) and hasattr(design.data, "tocsr"):
            matrix = (design.data.T if flip else design.data).tocsr()
            counts = np.diff(matrix.indptr)[:, None]
            if not 0 < counts.max() * len(counts) < 100 * (matrix.nnz + len(counts)):
                return None
            present = np.arange(counts.max()) < counts
            entries = matrix.indptr[:-1, None] + np.arange(counts.max()) * present
            entries = entries.clip(max=matrix.nnz - 1)
            picked = (dense.T if flip else dense)[matrix.indices[entries]]
            weights = np.expand_dims(matrix.data[entries] * present, tuple(range(2, picked.ndim)))
            product = (weights * picked).sum(1)
            return [product.T if flip else product]
    return None


@spelled_out.register(WRITES[0])
@spelled_out.register(WRITES[1])
def _write(op: Op, inputs: list[Variable]) -> list[Variable] | None:
    """Writing to places that the data do not decide is a switch."""
    base, update, *indices = inputs
    if all(isinstance(index, Constant) for index in indices):
        return _without_repeats(op, base, update, indices)
    index = numpy_index(op, indices)
    if len(index) == base.ndim == 2 and (rows := _every_row(index, base.type.shape)) is not None:
        where = pt.eq(index[1 - rows][:, None] % (n := base.type.shape[1 - rows]), np.arange(n))
        where, update = (where.T, update) if rows else (where, pt.atleast_1d(update)[:, None])
    elif (where := _places(index, base.type.shape)) is None:
        return _last_writes(op, base, update, index)
    elif (spread := _everywhere(update, op, indices, base)) is None:
        return _last_writes(op, base, update, index)
    else:
        update = spread
    new = update if op.set_instead_of_inc else base + update
    return [pt.switch(where, new, base).astype(base.dtype)]


def _last_counts(op: Op) -> bool:
    """Whether only the last write to a place counts. PyTensor's gradient counts them all."""
    return isinstance(op, WRITES[1]) and (op.set_instead_of_inc or op.ignore_duplicates)


def _last_writes(op: Op, base: Variable, update: Variable, index: tuple) -> list[Variable] | None:
    """Each place reads the last of the writes to it."""
    if not _last_counts(op) or base.dtype != "float64":
        return None
    target = pt.full(base.type.shape, -1, "int64")[index]
    if not all(shape := target.type.shape):
        return None
    last = target.set(np.arange(np.prod(shape)).reshape(shape))
    new = pt.broadcast_to(update, shape).ravel()[last]
    return [pt.switch(last < 0, base, new if op.set_instead_of_inc else base + new)]


def _without_repeats(
    op: Op, base: Variable, update: Variable, indices: list[Variable]
) -> list[Variable] | None:
    """The write with each of its known places once."""
    if not _last_counts(op):
        return None
    places = np.arange(np.prod(base.type.shape)).reshape(base.type.shape)
    places = places[numpy_index(op, [index.data for index in indices])]
    if np.bincount(places.ravel()).max(initial=0) < 2:
        return None
    distinct, from_end = np.unique(places.ravel()[::-1], return_index=True)
    last = pt.broadcast_to(update, places.shape).ravel()[places.size - 1 - from_end]
    target = base.ravel()[distinct]
    return [(target.set if op.set_instead_of_inc else target.inc)(last).reshape(base.type.shape)]


def _every_row(index: tuple, shape: tuple[int, ...]) -> int | None:
    """The axis that the index runs along, if it picks one place on the other for each step."""
    if all(getattr(entry, "ndim", 0) == 1 and entry.dtype != "bool" for entry in index):
        for axis, entry in enumerate(index):
            if isinstance(entry, Constant) and np.array_equal(entry.data, np.arange(shape[axis])):
                return axis
    return None


def _places(index: tuple, shape: tuple[int, ...]) -> Variable | None:
    """The flags of the places that masks, plain slices and scalars select."""
    node = getattr(index[0], "owner", None)
    if node and isinstance(node.op, basic.Nonzero) and list(index) == node.outputs:
        index = (pt.neq(node.inputs[0], 0),)
    if sum(getattr(entry, "ndim", 0) > 0 for entry in index) > 1:
        return None
    where, axis = pt.as_tensor(np.array(True)), 0
    for entry in index:
        steps = np.arange(length := shape[axis])
        if isinstance(entry, slice) and entry.step is None:
            start, stop = (
                default if end is None else pt.switch(pt.lt(end, 0), pt.add(end, length), end)
                for end, default in ((entry.start, 0), (entry.stop, length))
            )
            flags = pt.ge(steps, start) & pt.lt(steps, stop)
        elif isinstance(entry, slice) or (getattr(entry, "ndim", 0) > 0 and entry.dtype != "bool"):
            return None
        else:
            flags = entry if entry.dtype == "bool" else pt.eq(steps, pt.mod(entry, length))
        axis += flags.ndim
        where &= pt.shape_padright(flags, len(shape) - axis)
    return where


def _everywhere(
    update: Variable, op: Op, indices: list[Variable], base: Variable
) -> Variable | None:
    """An array that broadcasts to `base`, and equals `update` at the places written."""
    if all(length == 1 for length in update.type.shape):
        return update.squeeze()
    if (node := update.owner) is None:
        return None
    if isinstance(node.op, READS) and node.inputs[0].type.shape == base.type.shape:
        same = node.op.idx_list == op.idx_list and equal_computations(node.inputs[1:], indices)
        return node.inputs[0] if same else None
    if isinstance(node.op, basic.Alloc) or (
        isinstance(node.op, DimShuffle) and node.op.is_left_expand_dims
    ):
        return _everywhere(node.inputs[0], op, indices, base)
    if isinstance(node.op, Elemwise):
        parts = [_everywhere(part, op, indices, base) for part in node.inputs]
        return None if any(part is None for part in parts) else node.op(*parts)
    return None
