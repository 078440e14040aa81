"""Leave in a `Scan` only what is recursive. All its other steps are then taken at once."""

from collections.abc import Callable
from dataclasses import replace

import pytensor.tensor as pt
from pytensor.graph import Constant, Variable, graph_replace
from pytensor.graph.traversal import ancestors
from pytensor.scan.op import Scan
from pytensor.tensor import TensorType

from pymc_em.graph.by_step import over_steps


def split_scan(op: Scan, inputs: list[Variable], freezer: Callable) -> list[Variable] | None:
    """The outputs, each a graph of only the inputs that it reads; None if `op` must stay whole."""
    steps = steps_of(op, inputs, freezer)
    if not (steps and steps.is_worth_splitting()):
        return None
    return [steps.series(position) for position in range(len(steps.outputs))]


def steps_of(op: Scan, inputs: list[Variable], freezer: Callable) -> "Steps | None":
    """Those of a scan of a known length, if all have the same shapes."""
    info, count = op.info, inputs[0]
    if info.as_while or info.n_mit_mot or info.n_untraced_sit_sot:
        return None
    if not (isinstance(count, Constant) and count.data and all(map(_has_shape, inputs))):
        return None
    return steps if (steps := Steps(op, inputs, freezer)).are_alike() else None


def _has_shape(variable: Variable) -> bool:
    return isinstance(variable.type, TensorType) and None not in variable.type.shape


def _element(series: Variable) -> Variable:
    return TensorType(series.dtype, series.type.shape[1:])()


class Steps:
    """The frozen graph of one step. Its first outputs are the states, which later steps read."""

    def __init__(self, op: Scan, inputs: list[Variable], freezer: Callable):
        self.op, self.count, self.taps = op, int(inputs[0].data), op.info.tap_array
        self.sequences = {_element(series): series for series in op.outer_seqs(inputs)}
        self.buffers = [*op.outer_mitsot(inputs), *op.outer_sitsot(inputs)]
        self.earlier = [[_element(b) for _ in taps] for b, taps in zip(self.buffers, self.taps)]
        shared = op.outer_non_seqs(inputs)
        stand_ins = [v if isinstance(v, Constant) else v.type() for v in shared]
        self.shared = {new: old for new, old in zip(stand_ins, shared) if new is not old}
        given = [*self.sequences, *(v for group in self.earlier for v in group), *stand_ins]
        self.outputs = list(map(freezer(dict(zip(op.inner_inputs, given))), op.inner_outputs))
        self.lengths = op.outer_nitsot(inputs)
        self.reads = [set(ancestors([output])) for output in self.outputs]
        self._series: dict[int, Variable] = {}

    def are_alike(self) -> bool:
        """Whether every step has the same shapes."""
        lengths = [b.type.shape[0] + min(taps) for b, taps in zip(self.buffers, self.taps)]
        lengths += [getattr(length, "data", None) for length in self.lengths]
        if any(length != self.count for length in lengths):
            return False
        made = (v for read in self.reads for v in read if isinstance(v.type, TensorType))
        alike = all(v.type == group[0].type for v, group in zip(self.outputs, self.earlier))
        return alike and all(map(_has_shape, made))

    def is_worth_splitting(self) -> bool:
        read = set().union(*self.reads)
        whole = any(len(self._behind(i)) == len(self.outputs) for i in range(len(self.outputs)))
        return not (whole and read.issuperset([*self.sequences, *self.shared]))

    def _behind(self, position: int) -> list[int]:
        """The states that an output depends on, through any number of steps."""
        found, waiting = set[int](), [position]
        while waiting:
            read = self.reads[waiting.pop()]
            new = {i for i, group in enumerate(self.earlier) if read.intersection(group)} - found
            found |= new
            waiting += new
        return sorted(found)

    def series(self, position: int) -> Variable:
        """An output at every step. That of a state starts with its initial values."""
        if position not in self._series:
            if position in (behind := self._behind(position)):
                for state, series in zip(behind, self._recursion(behind)):
                    self._series.setdefault(state, series)
            else:
                self._series[position] = self._at_once(position, behind)
        return self._series[position]

    def _at_once(self, position: int, behind: list[int]) -> Variable:
        given = {inner: outer[: self.count] for inner, outer in self.sequences.items()}
        for state in behind:
            for inner, tap in zip(self.earlier[state], self.taps[state]):
                given[inner] = self.series(state)[tap - min(self.taps[state]) : tap]
        output = self.outputs[position]
        series = pt.alloc(
            graph_replace(over_steps(output, given), self.shared, strict=False),
            self.count,
            *output.type.shape,
        )
        if position < len(self.buffers):
            return pt.concatenate([self.buffers[position][: -self.count], series])
        return series

    def _recursion(self, states: list[int]) -> list[Variable]:
        read = set().union(*(self.reads[state] for state in states))
        sequences, shared = (
            {inner: outer for inner, outer in part.items() if inner in read}
            for part in (self.sequences, self.shared)
        )
        return self.rebuilt(
            {state: self.outputs[state] for state in states},
            earlier=[v for state in states for v in self.earlier[state]],
            buffers=[self.buffers[state] for state in states],
            sequences=sequences,
            shared=shared,
            name=self.op.name,
        )

    def rebuilt(
        self,
        later: dict[int, Variable],
        *,
        earlier: list[Variable],
        buffers: list[Variable],
        sequences: dict[Variable, Variable],
        shared: dict[Variable, Variable],
        name: str,
    ) -> list[Variable]:
        """The series of a scan with the same length and taps, over the states in `later` alone.

        `later` has their new values, in order. `sequences` and `shared` map inner inputs to outer.
        """
        n_long = self.op.info.n_mit_sot
        info = replace(
            self.op.info,
            n_seqs=len(sequences),
            mit_sot_in_slices=tuple(self.taps[state] for state in later if state < n_long),
            sit_sot_in_slices=tuple(self.taps[state] for state in later if state >= n_long),
            n_nit_sot=0,
            n_non_seqs=len(shared),
        )
        op = Scan([*sequences, *earlier, *shared], list(later.values()), info, name=name)
        outer = [*sequences.values(), *buffers, *shared.values()]
        return op.make_node(pt.constant(self.count, dtype="int64"), *outer).outputs
