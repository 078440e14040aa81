"""Run a long `Scan` as machine code. In NumPy each step costs microseconds for each operation."""

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import pytensor.scalar as ps
from pytensor.graph import Apply, Variable
from pytensor.graph.traversal import toposort
from pytensor.scan.op import Scan
from pytensor.tensor import TensorType

from pymc_em.compute.kernels.scan_code import Tap, machine_code
from pymc_em.compute.terms.expansion import expand_step
from pymc_em.graph.freeze import Freezer, wide_dtype
from pymc_em.graph.function import Function
from pymc_em.graph.loops import BY_ROW, scan_function
from pymc_em.graph.numpy_ops import batch_shape, held_dtype, implement, rank

FEWEST_STEPS = 32
"""From this length on, the passes of one fit repay compiling.

Shapes alone decide, and not the time spent so far, so that a seed gives the same digits each time.
"""

in_numpy = implement.dispatch(Scan)


@implement.register
def _scan(op: Scan, node: Apply) -> Callable[..., Any]:
    dense = all(isinstance(v.type, TensorType | ps.ScalarType) for v in node.inputs)
    if op.info.as_while or op.info.n_untraced_sit_sot or not dense:
        return in_numpy(op, node)
    plain = scan_function(node, Function(op.inner_inputs, op.inner_outputs))
    ranks = list(map(rank, node.inputs))
    for_shapes = cache(lambda count, shapes: compiled(node, count, shapes) or plain)

    def run(*values: Any) -> Any:
        if np.ndim(values[0]) or values[0] < FEWEST_STEPS:
            return plain(*values)
        shapes = tuple(np.shape(v)[np.ndim(v) - r :] for v, r in zip(values, ranks))
        return for_shapes(int(values[0]), shapes)(*values)

    def by_row(*values: Any) -> Any:
        """With the rows as a batch axis, one short piece of code serves any number of them."""
        found = run(*(np.moveaxis(v, -1, -r)[..., None] if r else v for v, r in zip(values, ranks)))
        pairs = zip([found] if len(node.outputs) == 1 else found, node.outputs)
        results = [np.moveaxis(array[..., 0], -output.ndim, -1) for array, output in pairs]
        return results[0] if len(results) == 1 else results

    def any_length(*values: Any) -> Any:
        return (plain if values[0] < FEWEST_STEPS else by_row)(*values)

    return any_length if (op.name or "").endswith(BY_ROW) else run


def compiled(
    node: Apply, count: int, shapes: tuple[tuple[int, ...], ...]
) -> Callable[..., Any] | None:
    """The scan for inputs of these shapes; None if a step has no scalar form, or is too wide."""
    op, info = node.op, node.op.info
    written = [*info.mit_mot_out_slices, *[(0,)] * (info.n_mit_sot + info.n_sit_sot)]
    given = list(shapes[1 : 1 + info.n_seqs + len(written)])
    taps = [(0,)] * info.n_seqs + list(info.tap_array)
    reads = [(i, tap - min(0, *own)) for i, own in enumerate(taps) for tap in own]
    writes = [(i, t - min(0, *taps[i])) for i, own in enumerate(written, info.n_seqs) for t in own]
    if any(not 0 <= offset <= given[i][0] - count for i, offset in reads + writes):
        return None

    inner = [given[i][1:] for i, _ in reads] + list(op.outer_non_seqs(shapes))
    inputs = list(map(_placeholder, op.inner_inputs, inner))
    outputs = list(map(Freezer(dict(zip(op.inner_inputs, inputs))), op.inner_outputs))
    made = [(count, *output.type.shape) for output in outputs[len(writes) :]]
    if any(output.type.shape != given[i][1:] for output, (i, _) in zip(outputs, writes)):
        return None
    expansion = expand_step(inputs[: len(reads)], inputs[len(reads) :], outputs)
    # NumPy takes a wide step in few calls, while the time to compile grows with its width.
    if not expansion or len(expansion[0].steps) > count * len(list(toposort(outputs))):
        return None

    (program, coefficients), arrays = expansion, given + made
    writes += [(i, 0) for i in range(len(given), len(arrays))]
    code = machine_code(
        program,
        *(tuple(Tap(i, t, math.prod(arrays[i][1:])) for i, t in part) for part in (reads, writes)),
    )

    def run(*values: Any) -> Any:
        batch = np.broadcast_shapes(*map(batch_shape, values, map(len, shapes)))

        def laid_out(value: Any, ndim: int, shared: bool = True) -> tuple[np.ndarray, int]:
            core = np.shape(value)[np.ndim(value) - ndim :]
            if shared and np.ndim(value) == ndim:
                return np.ascontiguousarray(value, float), 0
            return np.array(np.broadcast_to(value, batch + core), float, order="C"), math.prod(core)

        held = [laid_out(values[1 + i], len(s), i < info.n_seqs) for i, s in enumerate(given)]
        held += [(np.empty(batch + shape), math.prod(shape)) for shape in made]
        held.append(laid_out(coefficients(*op.outer_non_seqs(values))[0], 1))
        table = np.array([(array.ctypes.data, stride) for array, stride in held], "int64")
        code(math.prod(batch), count, table.ctypes.data)
        pairs = zip(held[info.n_seqs :], node.outputs)
        results = [array.astype(held_dtype(output), copy=False) for (array, _), output in pairs]
        return results[0] if len(results) == 1 else results

    return run


def _placeholder(inner: Variable, shape: tuple[int, ...]) -> Variable:
    if isinstance(inner.type, ps.ScalarType):
        return inner.type()
    return TensorType(wide_dtype(inner.dtype), shape)()
