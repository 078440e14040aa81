"""Answer a request for elements of a graph: the recursion, and its leaves."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import replace

import numpy as np
import pytensor.tensor as pt
from pytensor.graph import Apply, Constant, Variable
from pytensor.graph.traversal import ancestors, toposort

from pymc_em.graph.freeze import Freezer, constant, wide_dtype
from pymc_em.graph.numpy_ops import WRITES
from pymc_em.graph.options import is_handled
from pymc_em.model.lowering.rules import PLAIN_OPS, NoRule, lower
from pymc_em.model.lowering.slots import SlotTable
from pymc_em.model.lowering.values import ZERO, Columns, IndexRequest, Value, gather, narrowed
from pymc_em.model.types.term import CoupledError, joint_states
from pymc_em.model.types.variables import Latent

PLACEHOLDER = np.zeros((1, 1))
MOST_REQUESTS = 100
MAX_UNROLLED = 256
"""The most joint states for which an operation without a rule is written out once for each."""


class Lowerer:
    """One pass over a factor's graph.

    Given `note` it is only *tracing*: it builds no graph, and tells `note` of each latent that is
    read, with the sites and the path to them.
    """

    def __init__(
        self,
        latents: Iterable[Latent],
        slots: SlotTable,
        row_lengths: Iterable[int] = (),
        note: Callable[[Latent, np.ndarray, list[Apply]], object] | None = None,
    ):
        self.latents = {latent.value: latent for latent in latents}
        self.slots, self.note, self.tracing = slots, note, note is not None
        self.row_lengths = set(row_lengths) - {1}
        self.columns = Columns()
        self.states = slots.states()
        self.draws = pt.tensor(
            "draws",
            dtype="float64",
            shape=(len(slots.effects), self.states.shape[1], None if slots.n_rows > 1 else 1),
        )
        self.kept: dict[tuple, Value] = {}
        """What a rule has worked out for one request, and may use for others."""
        self._entering: dict[Variable, Latent | None] = dict(self.latents)
        self._answers: dict[tuple, tuple[IndexRequest, Value]] = {}
        self._n_requests = Counter[Variable]()
        self._path: list[Apply] = []

    def latent_in(self, variable: Variable) -> Latent | None:
        """One of the latents that `variable` depends on, if any."""
        if variable not in self._entering:
            for node in list(toposort([variable], blockers=self._entering)):
                found = next(filter(None, map(self._entering.get, node.inputs)), None)
                self._entering.update(dict.fromkeys(node.outputs, found))
        return self._entering.get(variable)

    def is_table(self, variable: Variable) -> bool:
        """Whether `variable` is the same for every row and node, and so is worked out whole."""
        return not self.latent_in(variable) and self.row_lengths.isdisjoint(variable.type.shape)

    def lower(self, variable: Variable, request: IndexRequest) -> Value:
        """The lowered value of ``variable[request.index]``; the index broadcasts from the right."""
        shape = getattr(variable.type, "shape", ())
        index = request.index[len(request.index) - len(shape) :]
        request = request.at(ZERO if n == 1 else i for n, i in zip(shape, index))
        if not self.latent_in(variable):
            request = replace(request, live=None)
        key = (variable, *map(id, request.index), id(request.live), request.as_index)
        if key not in self._answers:
            self._check_growth(variable)
            self._answers[key] = request, self._answer(variable, request)
        return self._answers[key][1]

    def _check_growth(self, variable: Variable) -> None:
        """In a Python loop that reads and writes by index, each step doubles the requests."""
        if variable.owner and isinstance(variable.owner.op, WRITES):
            self._n_requests[variable] += 1
            is_many = self._n_requests[variable] > max(MOST_REQUESTS, len(self._entering))
            if is_many and (latent := self.latent_in(variable)):
                cause = "a long loop reads and writes it by index, which a `scan` should do"
                raise CoupledError(latent.name, self.slots.factor_name, cause)

    def _answer(self, variable: Variable, request: IndexRequest) -> Value:
        if variable in self.latents:
            return self._read(self.latents[variable], request)
        if isinstance(variable, Constant) and (request.as_index or not self.tracing):
            return gather(np.asarray(variable.data), request.index)
        latent, node = self.latent_in(variable), variable.owner
        if self.tracing and not latent:
            return ZERO if request.as_index else PLACEHOLDER
        if node and (isinstance(node.op, PLAIN_OPS) or not self.is_table(variable)):
            self._path.append(node)
            try:
                shapes = (getattr(v.type, "shape", ()) for v in (variable, *node.inputs))
                if any(None in shape for shape in shapes) or not is_handled(node.op):
                    raise NoRule
                return _promoted(lower(node.op, node, variable, request, self), variable.dtype)
            except NoRule:
                if latent:
                    return self._unrolled(variable, request)
            finally:
                self._path.pop()
        return self.columns.take(pt.as_tensor(variable), request.index)

    def _unrolled(self, variable: Variable, request: IndexRequest) -> Value:
        """Work `variable` out whole for each joint state of all the labels that enter it."""
        latents = [self.latents[v] for v in ancestors([variable]) if v in self.latents]
        bits = sum(v.size * np.log2(v.n_states) if v.is_label else np.inf for v in latents)
        if bits > np.log2(MAX_UNROLLED):
            cause = f"it enters the operation {_cause(variable).op}, which may tie units together"
            largest = max(latents, key=lambda latent: latent.size)
            raise CoupledError(largest.name, self.slots.factor_name, cause)
        sizes, code = [], ZERO
        for latent in latents:
            for site in np.ndindex(latent.shape):
                value = self._read(latent, IndexRequest(tuple(ZERO + i for i in site)))
                code = code * latent.n_states + (value - latent.listed(1)[0])
                sizes.append(latent.n_states)
        if self.tracing:
            return ZERO
        ends, options = np.cumsum([latent.size for latent in latents]), []
        for states in joint_states(sizes).T:
            parts = zip(latents, np.split(states, ends))
            given = {
                v.value: constant(v.listed(v.n_states)[part].reshape(v.shape)) for v, part in parts
            }
            options.append(Freezer(given)(variable))
        table = Freezer()(pt.stack(options))
        if isinstance(table, Constant):
            return gather(table.data, (code, *request.index))
        return self.columns.take(table, (code, *request.index))

    def _read(self, latent: Latent, request: IndexRequest) -> Value:
        sites = ZERO
        for index, length in zip(request.index, latent.shape):
            sites = index if sites is ZERO else sites * length + index
        if request.live is not None:
            sites = np.where(request.live, sites, -1)
        if self.note:
            self.note(latent, narrowed(sites), self._path)
            return PLACEHOLDER if latent.states is None else latent.states[:1, None]
        found = self.slots.locate(latent, narrowed(sites), self._path)[..., None]
        nodes = np.arange(self.states.shape[1])[:, None]
        if latent.states is not None:
            # A slot that is new in this pass has no nodes yet; the caller runs another.
            known = np.vstack([self.states, np.zeros_like(nodes.T)])
            states = known[np.minimum(found, len(self.states)), nodes]
            return latent.states[np.minimum(states, latent.n_states - 1)]
        if found.max() >= self.draws.type.shape[0]:
            return pt.as_tensor(PLACEHOLDER)
        draws = self.columns.take(self.draws, (narrowed(found),), kept=2)
        return draws.astype(latent.value.dtype)


def _promoted(value: Value, dtype: str) -> Value:
    """The one branch or part that is read may be of a lower type than the whole."""
    if value is ZERO or np.can_cast(dtype, value.dtype, "same_kind"):
        return value
    return value.astype(wide_dtype(dtype))


def _cause(variable: Variable) -> Apply:
    """The node of `variable`, or the earlier one whose shape depends on values."""
    unknown = [v for v in variable.owner.inputs if None in getattr(v.type, "shape", ())]
    return _cause(unknown[0]) if unknown and unknown[0].owner else variable.owner
