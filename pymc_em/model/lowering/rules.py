"""How a request for elements passes through each kind of operation."""

from copy import copy
from dataclasses import replace
from functools import reduce, singledispatch

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.compile import ViewOp
from pytensor.graph import Apply, Constant, Op, Variable
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor import basic
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import CAReduce, DimShuffle, Elemwise
from pytensor.tensor.extra_ops import CumOp
from pytensor.tensor.math import All, Dot, Sum
from pytensor.tensor.shape import Reshape
from pytensor.tensor.sort import ArgSortOp, SortOp

from pymc_em.graph import stable
from pymc_em.graph.freeze import Freezer, constant
from pymc_em.graph.linear_algebra import solved_for_columns
from pymc_em.graph.numpy_ops import (
    READS,
    REDUCTIONS,
    WRITES,
    failed_value,
    implement_node,
    numpy_index,
    picked_axes,
    reduced_axes,
    reduction,
)
from pymc_em.graph.options import is_handled, stock_name
from pymc_em.model.lowering.values import (
    ZERO,
    IndexRequest,
    Lowering,
    Value,
    depth,
    gather,
    lengths,
    narrowed,
    new_axes,
    padded,
)
from pymc_em.model.types.ranges import ranks

PLAIN_OPS = (Elemwise, DimShuffle, basic.Alloc, CheckAndRaise, *READS)
"""Operations that cost nothing to pass through, even in a table."""


class NoRule(Exception):
    """The operation cannot be taken apart by element."""


@singledispatch
def lower(op: Op, node: Apply, out: Variable, request: IndexRequest, lowerer: Lowering) -> Value:
    """The lowered value of the requested elements of `out`, an output of `node`."""
    raise NoRule


def _arrays(values: list[Value]) -> bool:
    return all(isinstance(value, np.ndarray) for value in values)


def _apply(op: Elemwise, values: list[Value], request: IndexRequest, lowerer: Lowering) -> Value:
    if _arrays(values):
        # Mixing nodes with rows would store a table that is cheap to work out in blocks.
        spans = [(value.shape[-2] > 1, value.shape[-1] > 1) for value in values]
        if request.as_index or (True, True) in spans or not all(map(any, zip(*spans))):
            node = op.make_node(*(pt.scalar(dtype=str(value.dtype)) for value in values))
            return narrowed(constant(implement_node(node)(*values)).data)
    ndim = depth(*values)
    result = stable.elemwise(op, [lowerer.columns.graph(value, ndim) for value in values])
    if isinstance(result, Constant):
        return result.data
    return lowerer.columns.arrays.get(result, result)


@lower.register(Elemwise)
def _elemwise(
    op: Elemwise, node: Apply, out: Variable, request: IndexRequest, lowerer: Lowering
) -> Value:
    if len(node.outputs) > 1:
        raise NoRule
    if isinstance(op.scalar_op, ps.Switch) and isinstance(test := node.inputs[0], Constant):
        chosen = lowerer.lower(test, replace(request, as_index=True)).astype(bool, copy=False)
        if chosen.all() or not chosen.any():
            return lowerer.lower(node.inputs[1 if chosen.all() else 2], request)
        values = [chosen, *(lowerer.lower(branch, request) for branch in node.inputs[1:])]
    else:
        values = [lowerer.lower(variable, request) for variable in node.inputs]
    if lowerer.tracing and not request.as_index:
        return values[0]
    return _apply(op, values, request, lowerer)


@lower.register(ViewOp)
@lower.register(basic.Alloc)
@lower.register(basic.ScalarFromTensor)
@lower.register(basic.TensorFromScalar)
def _same(op: Op, node: Apply, out: Variable, request: IndexRequest, lowerer: Lowering) -> Value:
    value = lowerer.lower(node.inputs[0], request)
    return op(value) if isinstance(op, ViewOp) and isinstance(value, Variable) else value


@lower.register(DimShuffle)
def _shuffle(
    op: DimShuffle, node: Apply, out: Variable, request: IndexRequest, lowerer: Lowering
) -> Value:
    index = dict(zip(op.new_order, request.index))
    source = node.inputs[0]
    return lowerer.lower(source, request.at(index.get(axis, ZERO) for axis in range(source.ndim)))


@lower.register(Reshape)
def _reshape(
    op: Reshape, node: Apply, out: Variable, request: IndexRequest, lowerer: Lowering
) -> Value:
    source = node.inputs[0]
    index = [ZERO] * source.ndim
    old = [(axis, n) for axis, n in enumerate(source.type.shape) if n != 1]
    new = [(i, n) for i, n in zip(request.index, out.type.shape) if n != 1]
    for end in (0, -1):
        while old and new and old[end][1] == new[end][1]:
            index[old.pop(end)[0]] = new.pop(end)[0]
    if old:
        flat = np.ravel_multi_index(*zip(*new))
        for (axis, _), part in zip(old, np.unravel_index(flat, [n for _, n in old])):
            index[axis] = narrowed(np.asarray(part))
    return lowerer.lower(source, request.at(index))


@lower.register(basic.ExtractDiag)
def _diagonal(
    op: basic.ExtractDiag, node: Apply, out: Variable, request: IndexRequest, lowerer: Lowering
) -> Value:
    *index, along = request.index
    for axis, shift in sorted([(op.axis1, max(-op.offset, 0)), (op.axis2, max(op.offset, 0))]):
        index.insert(axis, along + shift if shift else along)
    return lowerer.lower(node.inputs[0], request.at(index))


def _known(entry: Variable | None) -> np.ndarray | None:
    if entry is not None and not isinstance(entry, Constant):
        raise NoRule
    return None if entry is None else entry.data


@lower.register(READS[0])
@lower.register(READS[1])
def _read(op: Op, node: Apply, out: Variable, request: IndexRequest, lowerer: Lowering) -> Value:
    source, index = node.inputs[0], read_index(node, request, lowerer)
    if _arrays(index):
        return lowerer.lower(source, request.at(index))
    if lowerer.latent_in(source):
        raise NoRule
    return lowerer.columns.take(source, tuple(index))


def read_index(node: Apply, request: IndexRequest, lowerer: Lowering) -> list[Value]:
    """Where in its source a read finds the requested elements."""
    source, out = node.inputs[0], node.outputs[0]
    entries: list[Variable | slice] = []
    for entry in numpy_index(node.op, node.inputs[1:]):
        is_mask = not isinstance(entry, slice) and entry.dtype == "bool"
        entries += map(constant, np.asarray(_known(entry)).nonzero()) if is_mask else [entry]
    entries += [slice(None)] * (source.ndim - len(entries))
    picked, start = picked_axes(entries)
    width = out.ndim - (len(entries) - len(picked))
    shared = replace(request.at(request.index[start : start + width]), as_index=True)
    sliced = iter(request.index[:start] + request.index[start + width :])
    index = []
    for entry, length in zip(entries, source.type.shape):
        if isinstance(entry, slice):
            first, _, step = slice(*map(_known, (entry.start, entry.stop, entry.step))).indices(
                length
            )
            index.append(next(sliced) if (first, step) == (0, 1) else first + step * next(sliced))
        else:
            index.append(_in_range(lowerer.lower(entry, shared), length, request, source))
    return index


def _in_range(index: Value, length: int, request: IndexRequest, source: Variable) -> Value:
    if isinstance(index, Variable):
        return index
    index = index.astype("int64", copy=False)
    if index.min() >= 0 and index.max() < length:
        return index
    outside = (index < -length) | (index >= length)
    if (wrong := outside if request.live is None else outside & request.live).any():
        place = tuple(np.argwhere(wrong)[0])
        row = f" at row {place[-1]}" if wrong.shape[-1] > 1 else ""
        raise ValueError(
            f"The index {np.broadcast_to(index, wrong.shape)[place]}{row} is out of range for "
            f"'{source.name or source}', whose axis has length {length}."
        )
    return index % length


@lower.register(WRITES[0])
@lower.register(WRITES[1])
def _write(op: Op, node: Apply, out: Variable, request: IndexRequest, lowerer: Lowering) -> Value:
    base, update = node.inputs[:2]
    shape = out.type.shape
    targets = np.arange(np.prod(shape)).reshape(shape)[
        numpy_index(op, map(_known, node.inputs[2:]))
    ]
    flat = np.ravel(targets)
    # Each element of the result takes its updates from a row of this table.
    turn = ranks(flat)
    if op.set_instead_of_inc or getattr(op, "ignore_duplicates", False):
        turn[:] = 0
    origins = np.full((turn.max(initial=0) + 1, int(np.prod(shape))), -1)
    origins[turn, flat] = np.arange(flat.size)
    turns = new_axes(origins.shape[:1], request.depth) if len(origins) > 1 else (ZERO,)
    origin = gather(origins.reshape(-1, *shape), (*turns, *request.index))
    written = origin >= 0
    if not written.any():
        return lowerer.lower(base, request)
    origin = np.where(written, origin, origin.max())
    place = map(narrowed, np.unravel_index(origin, np.shape(targets))) if np.ndim(targets) else ()
    new = lowerer.lower(update, request.only(written).at(place))
    if op.set_instead_of_inc:
        old = {} if written.all() else {0: lowerer.lower(base, request.only(~written))}
        return new if lowerer.tracing else lowerer.columns.select(written, {1: new} | old)
    old_value = lowerer.lower(base, request)
    if lowerer.tracing:
        return new
    added = lowerer.columns.select(written, {1: new, 0: ZERO})
    return _apply(
        pt.add, [old_value, added.sum(0) if len(origins) > 1 else added], request, lowerer
    )


@lower.register(basic.Join)
@lower.register(basic.MakeVector)
def _join(op: Op, node: Apply, out: Variable, request: IndexRequest, lowerer: Lowering) -> Value:
    axis = getattr(op, "axis", 0) % out.ndim
    sizes = [part.type.shape[axis] if part.ndim else 1 for part in node.inputs]
    starts = np.cumsum([0, *sizes])
    along = request.index[axis]
    which = narrowed(np.searchsorted(starts, along, "right") - 1)
    options = {}
    for k in np.unique(which):
        index = list(request.index)
        index[axis] = narrowed(np.clip(along - starts[k], 0, sizes[k] - 1))
        inner = request.only(which == k) if sizes[k] > 1 or which.shape[-1] > 1 else request
        options[k] = lowerer.lower(node.inputs[k], inner.at(index))
    return lowerer.columns.select(which, options)


@lower.register(basic.Split)
def _split(
    op: basic.Split, node: Apply, out: Variable, request: IndexRequest, lowerer: Lowering
) -> Value:
    axis, index = op.axis % out.ndim, list(request.index)
    if start := sum(part.type.shape[axis] for part in node.outputs[: out.index]):
        index[axis] = index[axis] + start
    return lowerer.lower(node.inputs[0], request.at(index))


@lower.register(CAReduce)
def _reduce(
    op: CAReduce, node: Apply, out: Variable, request: IndexRequest, lowerer: Lowering
) -> Value:
    source = node.inputs[0]
    axes = reduced_axes(op, source.ndim)
    sizes = tuple(source.type.shape[axis] for axis in axes)
    if 0 in sizes or reduction(node) is None:
        raise NoRule
    fresh, rest = dict(zip(axes, new_axes(sizes, request.depth))), iter(request.index)
    inner = request.at(fresh[axis] if axis in fresh else next(rest) for axis in range(source.ndim))
    return reduced(op, lowerer.lower(source, inner), sizes, request.depth)


def reduced(op: CAReduce, value: Value, sizes: tuple[int, ...], kept: int) -> Value:
    """Reduce the leading axes of a value, which stand for axes of these sizes."""
    value, leading = padded(value, kept + len(sizes)), tuple(range(len(sizes)))
    repeats = int(np.prod([n for n, actual in zip(sizes, lengths(value)) if actual == 1]))
    if isinstance(value, Variable):
        value = op.clone(axis=leading)(value)
    else:
        value = REDUCTIONS[type(op.scalar_op).__name__].reduce(value, leading)
    if repeats > 1 and isinstance(op.scalar_op, ps.Add | ps.Mul):
        return value * repeats if isinstance(op.scalar_op, ps.Add) else value**repeats
    return value


@lower.register(CumOp)
@lower.register(SortOp)
@lower.register(ArgSortOp)
def _along_axis(
    op: Op, node: Apply, out: Variable, request: IndexRequest, lowerer: Lowering
) -> Value:
    axis = op.axis % out.ndim
    length, index = out.type.shape[axis], list(request.index)
    if length in lowerer.row_lengths and not lowerer.latent_in(out):
        raise NoRule
    wanted, (index[axis],) = index[axis], new_axes((length,), request.depth)
    value = lowerer.lower(node.inputs[0], request.at(index))
    if lowerer.tracing:
        return ZERO
    whole = filled(value, (length,), request.depth, lowerer)
    leading = copy(op)
    leading.axis = 0
    result = pt.specify_shape(leading(whole), whole.type.shape)
    return lowerer.columns.take(result, (wanted,), request.depth)


def filled(value: Value, sizes: tuple[int, ...], kept: int, lowerer: Lowering) -> Variable:
    """The value as a graph whose leading axes have these sizes, even where it is constant."""
    graph = lowerer.columns.graph(value, kept + len(sizes))
    if graph.type.shape[: len(sizes)] == sizes:
        return graph
    return graph + np.zeros(sizes + (1,) * kept, graph.dtype)


@lower.register(CheckAndRaise)
def _check(
    op: CheckAndRaise, node: Apply, out: Variable, request: IndexRequest, lowerer: Lowering
) -> Value:
    """PyMC checks all rows at once. Each row answers for itself here, or all would be one unit."""
    value, tests = lowerer.lower(node.inputs[0], request), []
    for test in _conditions(node.inputs[1:]):
        extra = max(test.ndim - out.ndim, 0)
        pairs = zip(test.type.shape[: test.ndim - extra][::-1], out.type.shape[::-1])
        by_row = not lowerer.is_table(test) and all(n in (1, length) for n, length in pairs)
        axes = tuple(range(test.ndim - extra if by_row else 0, test.ndim))
        tests.append(lowerer.lower(test.all(axes) if axes else test, request))
    if lowerer.tracing:
        return value
    passed = reduce(lambda a, b: _apply(pt.and_, [a, b], request, lowerer), tests)
    return _apply(pt.switch, [passed, value, np.full((1, 1), failed_value(op))], request, lowerer)


def _conditions(tests: list[Variable]) -> list[Variable]:
    found = []
    for test in tests:
        op = test.owner and test.owner.op
        wrappers = All | basic.MakeVector | basic.ScalarFromTensor
        joins = isinstance(op, wrappers) or (test.ndim == 0 and stable.operands(test, ps.AND))
        if joins and not (isinstance(op, All) and test.ndim):
            found += _conditions(test.owner.inputs)
        else:
            found.append(pt.as_tensor(test).astype(bool))
    return found


@lower.register(Dot)
def _dot(op: Dot, node: Apply, out: Variable, request: IndexRequest, lowerer: Lowering) -> Value:
    return _product(node.inputs[0], node.inputs[1], request, lowerer)


def _product(a: Variable, b: Variable, request: IndexRequest, lowerer: Lowering) -> Value:
    *batch, i, j = request.index
    if not (length := a.type.shape[-1]):
        raise NoRule
    (along,) = new_axes((length,), request.depth)
    inner = request
    # A design matrix of zeros and ones reads few of the latents that it multiplies.
    for design, other, line in ((a, b, i), (b, a, j)):
        if isinstance(design, Constant) and lowerer.latent_in(other):
            used = (design.data if design is a else design.data.mT) != 0
            if (most := max(used.sum(-1).max(), 1)) < length:
                length, lines = int(most), (*batch[len(batch) + 2 - design.ndim :], line)
                order = np.argsort(~used, -1, kind="stable")[..., :length]
                along = gather(order, (*lines, *new_axes((length,), request.depth)))
                inner = request.only(gather(used, (*lines, along)))
    left = lowerer.lower(a, inner.at([*batch, i, along]))
    right = lowerer.lower(b, inner.at([*batch, along, j]))
    if lowerer.tracing and not request.as_index:
        return ZERO
    if _arrays([left, right]) and request.as_index:
        return reduced(Sum(axis=None), left * right, (length,), request.depth)
    return lowerer.columns.contract(left, right, request.depth + 1, length)


def _takes_inverse(core: Op, node: Apply, lowerer: Lowering) -> bool:
    """Whether it solves a system whose inverse is the better way to its elements."""
    match stock_name(core):
        case "SolveTriangular" if is_handled(core):
            return core.b_ndim == 1 or not isinstance(node.inputs[1], Constant)
        case "Solve" | "CholeskySolve":
            return bool(lowerer.latent_in(node.inputs[1]) and not lowerer.latent_in(node.inputs[0]))
    return False


@lower.register(Blockwise)
def _blockwise(
    op: Blockwise, node: Apply, out: Variable, request: IndexRequest, lowerer: Lowering
) -> Value:
    core, n_batch = op.core_op, op.batch_ndim(node)
    batch, wanted = list(request.index[:n_batch]), request.index[n_batch:]
    if isinstance(core, Dot):
        return _product(node.inputs[0], node.inputs[1], request, lowerer)
    if _takes_inverse(core, node, lowerer):
        # One inverse serves every row, and leaves the result plainly linear in the right side.
        matrix, right = node.inputs
        inverse = Freezer()(solved_for_columns(core, matrix, np.eye(matrix.type.shape[-1])))
        if core.b_ndim == 1:
            return _product(inverse, right[..., None], request.at([*request.index, ZERO]), lowerer)
        return _product(inverse, right, request, lowerer)
    shapes = [variable.type.shape[n_batch:] for variable in node.inputs]
    if not lowerer.latent_in(out) and any(lowerer.row_lengths & set(shape) for shape in shapes):
        raise NoRule
    kept = depth(*batch, request.live)
    values = [
        lowerer.lower(variable, request.at([*batch, *new_axes(shape, kept)]))
        for variable, shape in zip(node.inputs, shapes)
    ]
    if lowerer.tracing:
        return ZERO
    graphs = [filled(value, shape, kept, lowerer) for value, shape in zip(values, shapes)]
    graphs, kinds = lowerer.columns.by_kind(graphs)
    inputs = [
        graph.dimshuffle(*range(len(shape), len(shape) + kept), *range(len(shape)))
        for graph, shape in zip(graphs, shapes)
    ]
    result = op.make_node(*inputs).outputs[out.index]
    core_shape = out.type.shape[n_batch:]
    result = pt.specify_shape(result, result.type.shape[:kept] + core_shape)
    result = result.dimshuffle(*range(kept, result.ndim), *range(kept))
    if kinds is None:
        return lowerer.columns.take(result, wanted, kept)
    if any(index.shape[-1] > 1 for index in wanted):
        return lowerer.columns.take(result[..., kinds], wanted, kept)
    return lowerer.columns.take(result, wanted, kept)[..., kinds]
