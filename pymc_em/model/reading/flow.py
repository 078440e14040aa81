"""Follow each free variable through the model, to see how its values meet the data."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pymc as pm
import pytensor.scalar as ps
from pymc.distributions.custom import CustomSymbolicDistRV
from pymc.distributions.distribution import SymbolicRandomVariable
from pymc.distributions.mixture import MixtureRV
from pymc.distributions.timeseries import GARCH11RV, AutoRegressiveRV, EulerMaruyamaRV, RandomWalkRV
from pytensor.graph import Apply, Constant, Variable
from pytensor.graph.traversal import toposort
from pytensor.scan.op import Scan
from pytensor.tensor import TensorType
from pytensor.tensor.basic import Alloc, Join, MakeVector, Split
from pytensor.tensor.elemwise import CAReduce, DimShuffle, Elemwise
from pytensor.tensor.extra_ops import CumOp
from pytensor.tensor.math import Dot, Sum

from pymc_em.graph.freeze import Freezer, compact, constant, is_random
from pymc_em.graph.numpy_ops import READS, WRITES, numpy_index, picked_axes
from pymc_em.graph.replace import with_values
from pymc_em.graph.stable import operation
from pymc_em.model.reading.mixtures import support_ndim, with_inputs
from pymc_em.model.types.variables import ModelVariable

SERIES = (RandomWalkRV, AutoRegressiveRV, EulerMaruyamaRV, GARCH11RV)
SUMS = (ps.Add, ps.Sub)
LINEAR = (*SUMS, ps.Neg, ps.Mul, ps.TrueDiv, ps.Cast, ps.Identity, ps.Second, ps.Switch)
POWERS = (ps.Pow, ps.Sqr, ps.Sqrt, ps.Abs, ps.Reciprocal)
JOINED = b"joined"

type Names = frozenset[str]


class Track(NamedTuple):
    """An axis of an array, counted from the end, along which a variable's elements change."""

    name: str
    axis: int
    groups: bytes = b""
    """If several places along the axis share an element, a key to which of them do."""


@dataclass(frozen=True)
class Flow:
    """What has reached one array of the graph."""

    tracks: frozenset[Track] = frozenset()
    names: Names = frozenset()
    """The free variables that it is computed from. The other fields are subsets."""
    linear: Names = frozenset()
    """Those that have only been moved, scaled and shifted."""
    shifts: Names = frozenset()
    """Those that can shift the whole array."""
    factors: Names = frozenset()
    """Those that can rescale the whole array."""
    summed: Names = frozenset()
    """Those that have been added to other variables."""
    compared: Names = frozenset()
    """Those that have met an array of constants element by element, as a mean meets its data."""


class Product(NamedTuple):
    """Two arrays that are multiplied, and their product. Each appears in both orders."""

    left: Variable
    right: Variable
    out: Variable


class Tracer:
    """Traces the graphs of one model, and notes the products and the labels' states on the way."""

    def __init__(self, sources: Sequence[ModelVariable]):
        known = {
            s.handle: constant(s.data) for s in sources if s.data is not None and s.missing is None
        }
        self.values = {s.handle: s.placeholder() for s in sources} | known
        self.freezer = Freezer(self.values)
        self.labels = {s.name for s in sources if s.discrete}
        self.products: list[Product] = []
        self.by_state: set[str] = set()
        """The variables with values for each state of a label."""
        self.by_group: set[str] = set()
        """Those with values for each row or group that a label has."""
        self.beside = defaultdict[str, set[str]](set)
        """The labels that some single value of each variable multiplies."""
        self._flows: dict[Variable, Flow] = {}
        self._seen: set[Variable] = set(self.values)
        for source in sources:
            if source.data is None or (source.discrete and source.missing is not None):
                self._flows[self.values[source.handle]] = self._drawn(source)

    def __call__(self, variable: Variable) -> Flow:
        """The flow into a variable of the model's graph."""
        for node in list(toposort([variable], blockers=self._seen)):
            self._seen.update(node.outputs)
            for output in filter(is_tensor, node.outputs if is_draw(node) else ()):
                self._flows[self.freezer(output)] = self.into(output)
        return self.of_frozen(self.freezer(variable)) if is_tensor(variable) else Flow()

    def of_frozen(self, frozen: Variable) -> Flow:
        for node in list(toposort([frozen], blockers=self._flows)):
            flows = [self._flows.get(variable, Flow()) for variable in node.inputs]
            self._flows.update((out, self._computed(node, out, flows)) for out in node.outputs)
        return self._flows.get(frozen, Flow())

    def conditional(self, rv: Variable) -> Variable:
        """The distribution `rv`, given stand-ins for the values of its parents."""
        return with_inputs(rv, with_values(rv.owner.inputs, self.values))

    def density(self, rv: Variable, value: Variable) -> Variable | None:
        """The frozen log-density of `rv` at `value`, if PyMC has one."""
        try:
            return self.freezer(pm.logp(self.conditional(rv), value, warn_rvs=False))
        except NotImplementedError:
            return None

    def into(self, rv: Variable, label: bool = False) -> Flow:
        """What a distribution's parameters bring to its draws."""
        node, support = rv.owner, support_ndim(rv)
        cores = getattr(node.op, "ndims_params", None)
        inputs = node.inputs if cores is None else node.op.dist_params(node)
        flows, tracks = [self(variable) for variable in inputs], set()
        mixture = isinstance(node.op, MixtureRV)
        chain = label and (support or isinstance(node.op, CustomSymbolicDistRV))
        if mixture:
            self.by_state |= _exclusive(flows[1:])
        for position, (flow, core) in enumerate(zip(flows, cores or [0] * len(flows))):
            component = mixture and position > 0
            # The first input is the location, but for a walk's steps and an autoregression's lags.
            by_cell = position == isinstance(node.op, RandomWalkRV) and core == support
            by_cell &= rv.dtype.startswith("float") and not isinstance(node.op, AutoRegressiveRV)
            for track in flow.tracks:
                if chain:  # The states index its matrices, and the axis before them is the step.
                    if track.groups not in (b"", JOINED) or track.axis < -max(core, 3 - bool(core)):
                        self.by_group.add(track.name)
                    elif track.axis >= -2:
                        self.by_state.add(track.name)
                elif track.axis < -core:
                    tracks.add(track._replace(axis=track.axis + core - support))
                elif track.axis >= -support and (component or by_cell):
                    tracks.add(track)
                elif mixture or label:
                    self.by_state.add(track.name)
        return Flow(frozenset(tracks), _union(flow.names for flow in flows))

    def _drawn(self, source: ModelVariable) -> Flow:
        rv, shape, name = source.rv, source.shape, frozenset([source.name])
        own = {Track(source.name, axis) for axis in range(-len(shape), 0) if shape[axis] != 1}
        # What governs a whole series, such as its own step size, has a value for a group of steps.
        inherited = {
            track._replace(groups=b"series")
            if isinstance(rv.owner.op, SERIES) and track.axis < -1
            else track
            for track in self.into(rv, source.discrete).tracks
        }
        return Flow(frozenset(inherited | own), name, name, name, name)

    def _computed(self, node: Apply, out: Variable, flows: list[Flow]) -> Flow:
        names = _union(flow.names for flow in flows)
        if not names or not is_tensor(out):
            return Flow(names=names)
        op, kind = getattr(node.op, "core_op", node.op), operation(node)
        tracks = set(
            self._read(node, flows) if isinstance(node.op, READS) else _moved(node, out, flows)
        )
        if isinstance(op, Join | MakeVector):
            axis = getattr(op, "axis", 0) % out.ndim - out.ndim
            tracks |= {Track(name, axis, JOINED) for name in _exclusive(flows)}
        self._note_states(node, kind, flows)
        pairs = list(zip(node.inputs, flows))
        if isinstance(kind, Dot | ps.Mul | ps.TrueDiv) or "Solve" in type(kind).__name__:
            self.products += [
                Product(a, b, out)
                for a, left in (pairs[:1] if isinstance(kind, ps.TrueDiv) else pairs)
                for b, right in pairs
                if a is not b and left.names and right.names
            ]
        return replace(_algebra(kind, pairs, names), tracks=frozenset(tracks))

    def _note_states(self, node: Apply, kind: object, flows: list[Flow]) -> None:
        """Find the components that a label picks without an index, or that are summed by hand."""
        labelled = [bool(flow.names) and flow.names <= self.labels for flow in flows]
        if isinstance(kind, ps.Switch) and labelled[0]:
            self.by_state |= _exclusive(flows[1:])
        elif isinstance(kind, ps.Mul) and any(labelled):
            for name in _union(flow.names for flow in flows if not flow.tracks):
                self.by_state.add(name)
                self.beside[name] |= flows[labelled.index(True)].names
        elif isinstance(kind, Dot) and any(labelled):
            side = labelled.index(True)
            self.by_state.update(t.name for t in flows[1 - side].tracks if t.axis == side - 2)
        elif isinstance(kind, ps.Log) and (total := node.inputs[0].owner):
            parts = [self._flows.get(variable, Flow()) for variable in total.inputs]
            if isinstance(total.op, Sum):
                axes = {axis - total.inputs[0].ndim for axis in total.op.axis or ()}
                summed = {track.name for track in parts[0].tracks if track.axis in axes}
                self.by_state |= summed & flows[0].compared
            elif isinstance(getattr(total.op, "scalar_op", None), ps.Add):
                self.by_state |= _exclusive(parts) & flows[0].compared

    def _read(self, node: Apply, flows: list[Flow]) -> Iterator[Track]:
        source, ndim = node.inputs[0], node.outputs[0].ndim
        flow_of = dict(zip(node.inputs, flows))
        entries: list = []
        for entry in numpy_index(node.op, node.inputs[1:]):
            is_mask = not isinstance(entry, slice) and entry.dtype == "bool"
            entries += [entry] * (entry.ndim if is_mask else 1)
        entries += [slice(None)] * (source.ndim - len(entries))
        picked, start = picked_axes(entries)
        width = ndim - (len(entries) - len(picked))
        after = ndim - start - width
        places = [*range(-ndim, start - ndim), *range(-after, 0)]
        sliced = dict(zip((axis for axis in range(source.ndim) if axis not in picked), places))
        for axis in picked:
            yield from (t._replace(axis=t.axis - after) for t in flow_of[entries[axis]].tracks)
        for track in flows[0].tracks:
            axis = track.axis + source.ndim
            if axis in sliced:
                yield track._replace(axis=sliced[axis])
            elif (index := entries[axis]).dtype == "bool":
                yield track._replace(axis=-1 - after)
            elif flow_of[index].names & self.labels:
                self.by_state.add(track.name)
            else:
                groups = _groups(index, source.type.shape[axis]) or track.groups
                for along in range(-index.ndim, 0):
                    if index.type.shape[along] != 1:
                        yield Track(track.name, along - after, groups)


def is_draw(node: Apply | None) -> bool:
    """Whether the node is a distribution; some, such as a random walk, hold no generator."""
    return node is not None and (is_random(node) or isinstance(node.op, SymbolicRandomVariable))


def is_tensor(variable: Variable) -> bool:
    """Whether the variable is an array, and not a generator or a setting."""
    return isinstance(variable.type, TensorType)


def _union[T](sets: Iterable[frozenset[T]]) -> frozenset[T]:
    return frozenset().union(*sets)


def size_of(variable: Variable) -> int:
    """The number of elements of a frozen array."""
    return math.prod(length or 1 for length in variable.type.shape)


def _exclusive(flows: Sequence[Flow]) -> set[str]:
    """The variables that reach only one of several alternatives, if two of them have such."""
    owners = defaultdict(list)
    for position, flow in enumerate(flows):
        for name in flow.names:
            owners[name].append(position)
    own = {name: places[0] for name, places in owners.items() if len(places) == 1}
    return set(own) if len(set(own.values())) > 1 else set()


def _algebra(kind: object, pairs: list[tuple[Variable, Flow]], names: Names) -> Flow:
    """What each variable can still do to the result of an operation."""
    flows, none = [flow for _, flow in pairs], frozenset[str]()
    linear, shifts, factors, summed, compared = (
        _union(getattr(flow, field) for flow in flows)
        for field in ("linear", "shifts", "factors", "summed", "compared")
    )
    linear -= _union(flow.names - flow.linear for flow in flows)
    elementwise = isinstance(kind, ps.ScalarOp)
    if elementwise and any(_varies(variable) for variable, _ in pairs):
        compared = names
    elif isinstance(kind, SUMS) and any(flow.compared and not flow.factors for flow in flows):
        compared |= linear
    if isinstance(kind, (*SUMS, ps.Switch, Join, MakeVector, *WRITES)):
        terms = pairs[isinstance(kind, ps.Switch) : 2 if isinstance(kind, WRITES) else None]
        if not all(flow.factors or _is_zero(variable) for variable, flow in terms):
            factors = none
        if isinstance(kind, SUMS):
            summed |= names - frozenset.intersection(*(f.names for f in flows if f.names))
    elif isinstance(kind, ps.Mul | ps.TrueDiv | Dot):
        if any(size_of(variable) > 1 and not flow.names for variable, flow in pairs):
            shifts = none
        if isinstance(kind, ps.TrueDiv):
            linear, factors = linear - flows[1].names, flows[0].factors ^ flows[1].factors
    elif elementwise and not isinstance(kind, LINEAR):
        powers = flows[0].factors if isinstance(kind, POWERS) else none
        linear, shifts, factors = none, none, shifts if isinstance(kind, ps.Exp) else powers
    elif not elementwise and sum(bool(flow.factors) for flow in flows) > 1:
        factors = flows[0].factors if isinstance(kind, READS) else none
    return Flow(frozenset(), names, linear, shifts, factors, summed, compared)


def _varies(variable: Variable) -> bool:
    return isinstance(variable, Constant) and size_of(variable) > 1 and (
        compact(variable.data) != variable.data.flat[0]
    ).any()  # fmt: skip


def _is_zero(variable: Variable) -> bool:
    return isinstance(variable, Constant) and not compact(variable.data).any()


def _groups(index: Variable, length: int) -> bytes:
    """Nothing for a permutation. Otherwise a sample of the index, which tells it from others."""
    if not isinstance(index, Constant):
        return b"unknown"
    if index.data.size == length == len(np.unique(index.data)):
        return b""
    return index.data.flat[:: 1 + index.data.size // 1000].tobytes()


def _moved(node: Apply, out: Variable, flows: list[Flow]) -> Iterator[Track]:
    op, shape = getattr(node.op, "core_op", node.op), out.type.shape
    for position, (source, flow) in enumerate(zip(node.inputs, flows)):
        for track in flow.tracks:
            axis = track.axis + source.ndim
            if isinstance(op, Elemwise | Alloc | Join | Split | CumOp):
                yield track
            elif isinstance(op, DimShuffle):
                if axis in op.new_order:
                    yield track._replace(axis=op.new_order.index(axis) - out.ndim)
            elif isinstance(op, CAReduce):
                if op.axis is not None and axis not in op.axis:
                    yield track._replace(axis=track.axis + sum(a > axis for a in op.axis))
            elif isinstance(op, Dot):
                yield from _multiplied(track, position, node.inputs[1 - position])
            elif isinstance(op, WRITES):
                yield track._replace(axis=max(track.axis, -out.ndim))
            elif isinstance(op, Scan) and not axis and 0 < position <= op.info.n_seqs and out.ndim:
                yield track._replace(axis=-out.ndim)
            elif (length := source.type.shape[axis]) in shape:
                same = track.axis >= -out.ndim and shape[track.axis] == length
                yield track if same else track._replace(axis=shape.index(length) - out.ndim)
            elif out.ndim:  # A reshape or a repeat.
                yield Track(track.name, -out.ndim, str(source.type.shape).encode())


def _multiplied(track: Track, position: int, other: Variable) -> Iterator[Track]:
    """A matrix product sums an axis away, unless the other factor picks groups or is square."""
    inner, (rows, columns) = -1 - position, other.type.shape[-2:]
    if track.axis != inner:
        yield track
    elif isinstance(other, Constant) and 0 < np.mean(other.data != 0) <= 0.5:
        yield track._replace(groups=track.groups if rows == columns else _groups(other, 0))
    elif rows == columns:
        yield track
