"""Read a Markov chain that is written as a `scan` in a `CustomDist`."""

from dataclasses import dataclass

import numpy as np
import pymc as pm
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.graph import Apply, Variable
from pytensor.graph.replace import _vectorize_node
from pytensor.graph.traversal import ancestors, toposort
from pytensor.scan.op import Scan
from pytensor.tensor.basic import Join, ScalarFromTensor, TensorFromScalar
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.shape import SpecifyShape

from pymc_em.graphs.freeze import Freezer, constant, is_random, wide_dtype
from pymc_em.graphs.numpy_ops import READS, numpy_index
from pymc_em.graphs.stable import operands


@dataclass(frozen=True)
class ScanChain:
    """A scan whose step draws the next state from the earlier ones."""

    node: Apply
    draw: Variable
    """The random variable inside the step."""
    lags: dict[Variable, int]
    """The step's inputs that hold earlier states, and how far back each lies."""
    initial: Variable
    """The states before the first step, with time on the first axis."""
    head: Variable | None
    """Those states again, if they are drawn in the same variable and lead its value."""
    axes: list[int]
    """The order of the variable's axes that puts time first."""
    shape: tuple[int, ...]
    freezer: Freezer

    @property
    def n_states(self) -> int:
        if isinstance(self.draw.owner.op, pm.Bernoulli):
            return 2
        return self._parameter(dict.fromkeys(self.lags, self.initial[:1]), slice(1)).type.shape[-1]

    @property
    def times(self) -> np.ndarray:
        return np.indices(self.shape)[self.axes[0]].ravel()

    def factors(self, value: Variable) -> list[Variable]:
        value, order = value.transpose(self.axes), max(self.lags.values())
        if self.head is not None:
            head = _unwrapped(self.head)
            drawn = value[:order].reshape(self.freezer.shape(head))
            return [pm.logp(head, drawn, warn_rvs=False), self._moves(value, 0)]
        opening = [
            self._moves(pt.concatenate([self.initial[step:], value[: step + 1]]), step)
            for step in range(min(order, value.type.shape[0]))
        ]
        return [*opening, self._moves(value, order)]

    def _moves(self, path: Variable, first: int) -> Variable:
        """The log-probability of each state of `path` that has all its predecessors in it."""
        path, order = self.freezer(path), max(self.lags.values())
        earlier = {variable: path[order - lag : -lag] for variable, lag in self.lags.items()}
        parameter = self._parameter(earlier, slice(first, first + path.type.shape[0] - order))
        kind = pm.Bernoulli if isinstance(self.draw.owner.op, pm.Bernoulli) else pm.Categorical
        return pm.logp(kind.dist(parameter), path[order:], warn_rvs=False)

    def _parameter(self, earlier: dict[Variable, Variable], steps: slice) -> Variable:
        """The draw's probabilities at these steps, along a new first axis."""
        op, inputs = self.node.op, self.node.inputs
        by_step = dict(zip(op.inner_seqs(op.inner_inputs), op.outer_seqs(inputs)))
        by_step = {inner: outer[steps] for inner, outer in by_step.items()} | earlier
        by_step = {inner: self.freezer(outer) for inner, outer in by_step.items()}
        one_step = {
            inner: pt.tensor(dtype=wide_dtype(outer.dtype), shape=outer.type.shape[1:])
            for inner, outer in by_step.items()
        }
        shared = zip(
            op.inner_non_seqs(op.inner_inputs), map(self.freezer, op.outer_non_seqs(inputs))
        )
        parameter = Freezer(one_step | dict(shared))(self.draw.owner.inputs[-1])
        return self.freezer(_by_step(parameter, {one_step[v]: by_step[v] for v in by_step}))


def read_scan(rv: Variable, freezer: Freezer) -> ScanChain | None:
    """The chain, if `rv` is the states of one scan that draws each from a finite set."""
    if not getattr(rv.owner.op, "inline_logprob", False):
        return None
    states, axes = _transposed(rv.owner.op.fgraph.bind(rv.owner.inputs)[rv.index])
    head = None
    if states.owner and isinstance(states.owner.op, Join) and len(states.owner.inputs) == 2:
        head, tail = states.owner.inputs
        along = axes[states.owner.op.axis]
        states, inner_axes = _transposed(tail)
        axes = [axes[axis] for axis in inner_axes]
        if along != axes[0]:
            return None
    if not (states.owner and isinstance(states.owner.op, READS[0])):
        return None
    trace = states.owner.inputs[0]
    if not (trace.owner and isinstance(op := trace.owner.op, Scan)) or op.info.as_while:
        return None
    taps = [*op.info.mit_sot_in_slices, *op.info.sit_sot_in_slices]
    if len(taps) != 1 or op.info.n_mit_mot or trace.index != 0:
        return None
    inner = [*op.inner_mitsot(op.inner_inputs), *op.inner_sitsot(op.inner_inputs)]
    lags = {variable: -tap for variable, tap in zip(inner, taps[0])}
    order, draw = max(lags.values()), _plain(op.inner_outputs[0])
    if not (draw.owner and isinstance(draw.owner.op, pm.Categorical | pm.Bernoulli)):
        return None
    if any(v.owner and is_random(v.owner) for v in ancestors(draw.owner.inputs[-1:])):
        return None
    kept = freezer.value(
        pt.arange(trace.shape[0])[numpy_index(states.owner.op, states.owner.inputs[1:])[:1]]
    )
    if kept is None or not np.array_equal(kept, np.arange(order, freezer.shape(trace)[0])):
        return None
    if freezer.shape(states)[1:] != freezer.shape(trace)[1:]:
        return None
    buffer = [*op.outer_mitsot(trace.owner.inputs), *op.outer_sitsot(trace.owner.inputs)][0]
    initial = _plain(buffer).owner.inputs[1]
    if head is not None:
        first = _unwrapped(head)
        if first is not _unwrapped(initial) or not (first.owner and is_random(first.owner)):
            return None
    return ScanChain(trace.owner, draw, lags, initial, head, axes, freezer.shape(rv), freezer)


def _plain(variable: Variable) -> Variable:
    """The variable without the casts and shape assertions around it."""
    while operands(variable, ps.Cast) or isinstance(getattr(variable.owner, "op", 0), SpecifyShape):
        variable = variable.owner.inputs[0]
    return variable


def _unwrapped(variable: Variable) -> Variable:
    """The variable without the axes of length one that were added to it."""
    node = (variable := _plain(variable)).owner
    if (
        node
        and isinstance(node.op, DimShuffle)
        and list(node.op.shuffle) == sorted(node.op.shuffle)
    ):
        return _unwrapped(node.inputs[0])
    return variable


def _transposed(variable: Variable) -> tuple[Variable, list[int]]:
    """What `variable` is a transpose of, and the order of its axes that gives that back."""
    node = (variable := _plain(variable)).owner
    if node and isinstance(node.op, DimShuffle) and not (node.op.augment or node.op.drop):
        source, axes = _transposed(node.inputs[0])
        return source, [node.op.new_order.index(axis) for axis in axes]
    return variable, list(range(variable.ndim))


def _by_step(output: Variable, batched: dict[Variable, Variable]) -> Variable:
    """Vectorise a step's graph over time. PyTensor would wrap its reads in an opaque loop."""
    for node in list(toposort([output], blockers=list(batched))):
        inputs = [batched.get(variable, variable) for variable in node.inputs]
        if not any(variable in batched for variable in node.inputs):
            continue
        if isinstance(node.op, ScalarFromTensor | TensorFromScalar):
            outputs = inputs
        elif isinstance(node.op, READS) and any(v in batched for v in node.inputs[1:]):
            outputs = [_read_by_step(node, batched)]
        else:
            result = _vectorize_node(node.op, node, *inputs)
            outputs = result.outputs if isinstance(result, Apply) else result
        batched.update(zip(node.outputs, outputs))
    return batched.get(output, output[None])


def _read_by_step(node: Apply, batched: dict[Variable, Variable]) -> Variable:
    source, entries = node.inputs[0], numpy_index(node.op, node.inputs[1:])
    picked = [axis for axis, entry in enumerate(entries) if not isinstance(entry, slice)]
    width = max(getattr(entries[axis].type, "ndim", 0) for axis in picked)
    table = batched[source] if source in batched else source[None]
    index = [constant(np.arange(Freezer().shape(table)[0]).reshape((-1,) + (1,) * width))]
    for entry in (entries[axis] for axis in picked):
        entry = batched[entry] if entry in batched else pt.as_tensor(entry)[None]
        index.append(entry[(slice(None), *[None] * (width + 1 - entry.ndim))])
    table = table[(slice(None), *(e if isinstance(e, slice) else slice(None) for e in entries))]
    found = pt.moveaxis(table, [1 + axis for axis in picked], range(1, len(index)))[tuple(index)]
    start = picked[0] if picked[-1] - picked[0] < len(picked) else 0
    return pt.moveaxis(found, range(1, 1 + width), range(1 + start, 1 + start + width))
