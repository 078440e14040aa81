"""The model's graphs on changed axes. The model itself is only read."""

from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import dataclass, replace

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.timeseries import RandomWalkRV
from pytensor.compile import SharedVariable
from pytensor.graph import Apply, Variable
from pytensor.graph.traversal import ancestors, toposort
from pytensor.tensor.subtensor import AdvancedSubtensor

from pymc_em.errors import UnsupportedModelError
from pymc_em.graph.freeze import Freezer, ShapeMismatchError, constant
from pymc_em.graph.numpy_ops import numpy_index
from pymc_em.graph.replace import with_values
from pymc_em.model.markov_chain import MarkovChainRV
from pymc_em.model.problem import Problem
from pymc_em.model.reading.chains import read_chain
from pymc_em.model.reading.domains import read_domain
from pymc_em.model.reading.flow import SERIES, is_draw
from pymc_em.model.reading.mixtures import support_ndim, with_inputs
from pymc_em.model.reading.named_axes import with_plain_tensors
from pymc_em.model.reading.states import finite_states
from pymc_em.model.reading.summands import summands
from pymc_em.model.reading.variables import read_sources
from pymc_em.model.scenario.axes import (
    Axis,
    data_of,
    locate,
    origins,
    read_by_index,
    summaries,
    values_read,
)
from pymc_em.model.types.variables import Domain, Latent, ModelVariable


class MissingDataError(ValueError):
    """A graph reads something that has no values for the new positions."""


@dataclass(frozen=True, eq=False)
class Resized:
    """A latent on the changed axes."""

    latent: Latent
    origin: np.ndarray
    """For each site, the fitted site that it is; -1 if it is new."""


class Scenario:
    """Frozen graphs of the parameters and of `latents`, for `data` on the changed `axes`.

    `constants` holds new values for parts of the graph that are not named.
    """

    def __init__(
        self,
        model: pm.Model,
        sources: Sequence[ModelVariable],
        problem: Problem,
        axes: Sequence[Axis] = (),
        data: Mapping[str, np.ndarray] | None = None,
        constants: Mapping[Variable, np.ndarray] | None = None,
    ):
        self.model, self.problem, self.axes, self.data = model, problem, axes, data or {}
        self.sources = {source.name: source for source in sources}
        self.latents: dict[str, Resized] = {}
        self.freezer = Freezer({v: constant(values) for v, values in (constants or {}).items()})
        self._lacking: dict[Variable, str] = {}
        self._stand_ins = {source.handle: source.handle.type() for source in sources}
        self._names = {variable: name for name, variable in data_of(model).items()}
        self._indexed = read_by_index(sources) if axes else set()
        for variable, name in self._names.items():
            self.freezer.frozen[variable] = self._data(name, variable)
        self.freezer.frozen |= summaries(model, sources, axes) if axes else {}
        for axis in axes:
            if axis.dim in model.dim_lengths:
                self.freezer.frozen[model.dim_lengths[axis.dim]] = constant(len(axis.origin))
        for source in sources:
            self.freezer.frozen[self._stand_ins[source.handle]] = self.freezer(self._value(source))
        self._gaps = {
            v: np.isnan(self.data[name])
            for v, name in self._names.items()
            if name in self.data and np.isnan(self.data[name]).any()
        }
        filled = {
            v: constant(np.where(gaps, np.nanmedian(v.get_value()), self.data[self._names[v]]))
            for v, gaps in self._gaps.items()
        }
        self.without_gaps = copy(self)
        """The same with a value for each NaN, which would spoil the E-step of other rows."""
        self.without_gaps.freezer = Freezer(self.freezer.frozen | filled)

    @classmethod
    def of(cls, model: pm.Model, problem: Problem) -> "Scenario":
        """The model as it was fitted."""
        plain = with_plain_tensors(model)
        return cls(plain, read_sources(plain, Freezer()), problem)

    def undefined(self, name: str) -> np.ndarray:
        """For each site of a latent, whether it is new and its distribution reads a NaN."""
        resized, source = self.latents[name], self.sources.get(name)
        if source is None or not self._gaps:
            return np.zeros(resized.latent.size, bool)
        found = np.zeros(resized.latent.shape, bool)
        for variable in self._gaps.keys() & set(ancestors([source.rv])):
            gaps, dims = self._gaps[variable], self.model.named_vars_to_dims.get(variable.name)
            along = {a: p for p, a in locate(self.axes, variable.get_value().shape, dims).items()}
            shared = [(p, along[a]) for p, a in self.axes_of(source).items() if a in along]
            if not shared or found.ndim != len(source.shape):
                return resized.origin < 0
            place, own = shared[0]
            flags = np.moveaxis(gaps, own, 0).reshape(gaps.shape[own], -1).any(1)
            if resized.latent.times is not None or isinstance(source.rv.owner.op, SERIES):
                flags = np.maximum.accumulate(flags)
            np.moveaxis(found, place, 0)[flags] = True
        return found.ravel() & (resized.origin < 0)

    def axes_of(self, source: ModelVariable) -> dict[int, Axis]:
        """The changed axes of a variable. One that is read through an index has no rows."""
        axes = [a for a in self.axes if not (a.rows and source.handle in self._indexed)]
        if source.name in self.problem.layout.parameters:
            axes = [axis for axis in axes if axis.dim and axis.dim in (source.dims or ())]
        return locate(axes, source.shape, source.dims)

    def shape(self, source: ModelVariable) -> tuple[int, ...]:
        lengths = {place: len(axis.origin) for place, axis in self.axes_of(source).items()}
        return tuple(lengths.get(*pair) for pair in enumerate(source.shape))

    def graph(self, name: str) -> Variable:
        """The value of a Deterministic or of a random variable."""
        variable = self.sources[name].handle if name in self.sources else self.model[name]
        return self.freezer(*self._checked([variable], {}))

    def conditional(self, source: ModelVariable) -> Variable:
        """The distribution given its parents, whose graphs `freezer` will bring to their size."""
        node = source.rv.owner
        swaps: dict[Variable, Variable] = {}
        inner = ancestors(node.inputs, blockers=self._stand_ins)
        draws = [v for v in inner if v not in self._stand_ins and is_draw(v.owner)]
        for rv in [source.rv, *draws] if self.axes_of(source) else ():
            swaps |= self._new_size(rv, source)
        if isinstance(node.op, MarkovChainRV):
            swaps |= self._new_lengths(node.inputs[-1], source)
        inputs = self._checked(node.inputs, swaps)
        return (_unsized if self.axes_of(source) else with_inputs)(source.rv, inputs)

    def priors(self, name: str) -> tuple[Latent, list[Variable]]:
        """A latent with any new `times`, and arrays that add up to its log-probability."""
        source, latent = self.sources[name], self.latents[name].latent
        rv, value = self.conditional(source), self.graph(name)
        if latent.domain.contrasts and latent.domain.contrasts.sums:
            raise ValueError(f"'{name}' is summed into a walk: keep all fitted `coords`.")
        if latent.domain.is_ordered:
            raise UnsupportedModelError(
                f"'{name}' is ordered, and its distribution does not say how to draw new values in "
                "order. Write it as a running sum of positive gaps."
            )
        if latent.domain.contrasts:
            raise UnsupportedModelError(
                f"'{name}' sums to zero over the fitted levels, so it says nothing of a new one. "
                "Give it a Normal distribution about an intercept."
            )
        priors = {term.name for term in self.problem.terms if term.kind == "latent"}
        potentials = [potential for potential in self.model.potentials if potential.name in priors]
        if source.handle in ancestors(potentials, blockers=self._stand_ins):
            raise UnsupportedModelError(
                f"New values of '{name}' have no distribution, because a Potential takes part in "
                "it. Write that Potential as a distribution."
            )
        try:
            if chain := read_chain(rv, self.freezer):
                parts = chain.factors(value)
                if latent.times is not None and chain.times.size == latent.size:
                    latent = replace(latent, times=chain.times)
            elif isinstance(rv.owner.op, RandomWalkRV):
                parts = self._walk(rv, pt.moveaxis(value, -support_ndim(rv), 0))
            else:
                parts = [pm.logp(rv, self.freezer.stand_in(value), warn_rvs=False)]
            return latent, [piece for part in parts for piece in summands(self.freezer(part))]
        except (ValueError, IndexError) as error:
            cause = str(error).splitlines()[0].rstrip(".")
            raise ShapeMismatchError(
                f"the distribution of '{name}' does not fit ({cause})"
            ) from error

    def _walk(self, rv: Variable, path: Variable) -> list[Variable]:
        """The start and the steps. PyMC's own graph of a walk holds the fitted length."""
        parts = []
        for dist, step in zip(rv.owner.inputs, (path[:1], path[1:] - path[:-1])):
            size = np.array(self.freezer.shape(step)[: step.ndim - support_ndim(dist)], int)
            swaps = self._swap(own, size) if (own := _size_of(dist)) is not None else {}
            dist = _unsized(dist, [swaps.get(v, v) for v in dist.owner.inputs])
            parts.append(pm.logp(dist, self.freezer.stand_in(step), warn_rvs=False))
        return parts

    def _data_in(self, graphs: Sequence[Variable]) -> list[str]:
        """The `pm.Data` whose values the graphs read."""
        return [self._names[v] for v in values_read(graphs, self._stand_ins) if v in self._names]

    def _data(self, name: str, variable: SharedVariable) -> Variable:
        if name in self.data:
            return constant(self.data[name])
        values = np.asarray(variable.get_value(borrow=True))
        dims = self.model.named_vars_to_dims.get(name)
        for place, axis in locate(self.axes, values.shape, dims).items():
            values = values.take(axis.origin, place)
            if axis.origin.min() < 0:
                self._lacking[variable] = (
                    f"data has no '{name}', which needs new values too: {len(axis.origin)} along "
                    f"{f'{axis.dim!r}' if axis.dim else f'axis {place}'}, where the fit had "
                    f"{axis.length}."
                )
        return constant(values)

    def _value(self, source: ModelVariable) -> Variable:
        name, axes = source.name, self.axes_of(source)
        fitted = {latent.name: latent for latent in self.problem.latents}
        if parameter := self.problem.layout.parameters.get(name):
            return self._parameter(source, parameter.value, axes)
        if name in self.data:
            return constant(self.data[name])
        if latent := fitted.get(name):
            origin = origins(latent.shape, {p: a for p, a in axes.items() if p < len(latent.shape)})
            contrasts = latent.domain.contrasts
            # The running sums of a walk stay what they were while it keeps its beginning.
            sums = contrasts.sums if contrasts else ()
            walks = bool(sums) and all(_keeps_start(axes.get(place)) for place, _ in sums)
            same = not axes or (contrasts and not walks and origin.min() >= 0)
            if walks and not same:
                latent = replace(latent, domain=Domain())
            latent = latent if same else _resized(latent, origin)
            self.latents[name] = Resized(latent, np.arange(latent.size) if same else origin.ravel())
            if contrasts and walks:
                return contrasts.graph(latent.value)
            if contrasts and origin.min() >= 0:
                return contrasts.graph(latent.value).ravel()[origin]
            if len(latent.shape) < len(source.shape):
                return constant(np.eye(source.shape[-1], dtype=int))[latent.value]
            return latent.value

        # What the fit did not integrate is known where it was observed, and new elsewhere.
        origin = origins(source.shape, axes)
        known, new = None, np.ones(origin.shape, bool)
        if source.data is not None:
            known, new = constant(source.data), origin < 0
            if holes := fitted.get(f"{name}_unobserved"):
                self.latents[holes.name] = Resized(holes, np.arange(holes.size))
                known = known[source.missing].set(holes.value)
            known = known.ravel()[origin] if axes else known
        if not new.any():
            return known
        value = source.placeholder(new.shape if new.all() else (int(new.sum()),))
        states = finite_states(source.rv, Freezer()) if source.discrete else None
        latent = Latent(name, value, None, states)
        if states is None:
            domain = read_domain(source.rv, None, source.shape, Freezer())
            latent = replace(latent, domain=domain.take(np.zeros(latent.size, int)))
        self.latents[name] = Resized(latent, np.full(latent.size, -1))
        return value if known is None or new.all() else known[new].set(value)

    def _parameter(self, source: ModelVariable, value: Variable, axes: dict[int, Axis]) -> Variable:
        for place, axis in axes.items():
            value = pt.take(value, np.maximum(axis.origin, 0), place)
            if axis.origin.min() < 0:
                label = (
                    f" {axis.labels[int(axis.origin.argmin())]!r}" if axis.labels else " positions"
                )
                self._lacking[source.handle] = (
                    f"'{source.name}' is a parameter with a value for each '{axis.dim}', and has "
                    f"none for the new{label}. Only a latent has a population to draw from."
                )
        return value.astype("int64") if source.discrete else value

    def _new_size(self, rv: Variable, source: ModelVariable) -> dict[Variable, Variable]:
        """The draw's `size`, as long as the variable that it is part of."""
        if (size := _size_of(rv)) is None or (lengths := Freezer().value(size)) is None:
            return {}
        if tuple(lengths) != Freezer().shape(rv)[: len(lengths)]:
            return {}
        same = dict(zip(enumerate(source.shape), self.shape(source)))
        return self._swap(size, np.array([same.get(at, at[1]) for at in enumerate(lengths)], int))

    def _new_lengths(self, lengths: Variable, source: ModelVariable) -> dict[Variable, Variable]:
        axis, old = self.axes_of(source).get(len(source.shape) - 1), Freezer().value(lengths)
        if axis is None or old is None:
            return {}
        if axis.origin.max() >= 0:  # A new step belongs to the sequence of the one before.
            steps = np.maximum.accumulate(axis.origin)
            return self._swap(lengths, np.bincount(np.searchsorted(old.cumsum(), steps, "right")))
        if len(old) == 1 and not self.data.keys() & self._data_in([lengths]):
            return self._swap(lengths, np.array([len(axis.origin)]))
        return {}

    def _swap(self, variable: Variable, values: np.ndarray) -> dict[Variable, Variable]:
        stand_in = variable.type()
        self.freezer.frozen[stand_in] = constant(values)
        return {variable: stand_in}

    def _checked(self, graphs: list[Variable], swaps: dict[Variable, Variable]) -> list[Variable]:
        """The graphs on stand-ins for the model's variables, if all that they read has values."""
        swaps = self._stand_ins | swaps
        for variable in values_read(graphs, swaps):
            if variable in self._lacking:
                raise MissingDataError(self._lacking[variable])
        graphs = with_values(graphs, swaps)
        for node in toposort(graphs) if self.axes or self.data else ():
            if isinstance(node.op, AdvancedSubtensor) and self._data_in(node.inputs[1:]):
                self._check_index(node)
        return graphs

    def _check_index(self, node: Apply) -> None:
        table, *indices = node.inputs
        for length, index in zip(self.freezer.shape(table), numpy_index(node.op, indices)):
            if not isinstance(index, Variable) or not (names := self._data_in([index])):
                continue
            values, old = self.freezer.value(index), Freezer().value(index)
            if values is None or old is None or values.dtype == bool:
                continue
            lowest = -length if old.min() < 0 else 0
            if (unseen := ~((lowest <= values) & (values < length)) | (values % 1 > 0)).any():
                raise ValueError(
                    f"The index '{names[0]}' has the level {values[unseen][0]:g}, but the levels "
                    f"run from 0 to {length - 1}. To add a group, list it in `coords` under the "
                    "dim of its latents."
                )


def _size_of(rv: Variable) -> Variable | None:
    """The input that holds a distribution's `size`. It comes first, or after the generator."""
    vectors = (v for v in rv.owner.inputs[:2] if getattr(v, "ndim", None) == 1)
    return next((v for v in vectors if v.dtype == "int64" and not is_draw(v.owner)), None)


def _unsized(rv: Variable, inputs: Sequence[Variable]) -> Variable:
    """As `with_inputs`, with no lengths in its type."""
    outputs = [variable.type() for variable in rv.owner.outputs]
    outputs[rv.index] = pt.tensor(dtype=rv.dtype, shape=[None] * rv.ndim)
    return Apply(rv.owner.op, inputs, outputs).outputs[rv.index]


def _keeps_start(axis: Axis | None) -> bool:
    """Whether the fitted positions that it has are the first ones, in their places."""
    origin = np.empty(0) if axis is None else axis.origin
    return np.array_equal(origin[: (count := (origin >= 0).sum())], np.arange(count))


def _resized(latent: Latent, origin: np.ndarray) -> Latent:
    times = None if latent.times is None else np.indices(origin.shape)[latent.time_axis].ravel()
    domain = latent.domain
    domain = domain if domain.contrasts else domain.take(np.maximum(origin.ravel(), 0))
    return latent.resized(origin.shape, times=times, domain=domain)
