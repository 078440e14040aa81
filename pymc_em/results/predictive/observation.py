"""The distribution of an observation given the latents, and its mixture over their values.

Imputation, prediction, forecasts and residuals all read an observation through this.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
import pytensor.tensor as pt
import scipy.linalg
from pytensor.graph import Variable
from pytensor.graph.traversal import ancestors
from scipy.special import ndtri, softmax
from scipy.stats import qmc

from pymc_em.compute.segments import distinct_rows
from pymc_em.errors import UnsupportedModelError
from pymc_em.estep.contract import TermFit
from pymc_em.estep.exact.draws import state_numbers
from pymc_em.graph.freeze import Freezer, ShapeMismatchError, constant, wide_dtype
from pymc_em.model.drawn import as_one_row
from pymc_em.model.lowering.factor import lower_rows
from pymc_em.model.reading.marginals import density, marginal_of
from pymc_em.model.reading.mixtures import (
    Describe,
    Observation,
    component_counts,
    components_of,
    is_custom,
    is_discrete,
    support_ndim,
    unmix,
)
from pymc_em.model.reading.moments import Fact, cell_logcdf, cell_logp, facts, is_angle
from pymc_em.model.scenario.extension import unobserved
from pymc_em.model.scenario.graphs import Scenario
from pymc_em.model.scenario.lags import given_earlier_steps
from pymc_em.model.types.space import Layout
from pymc_em.model.types.term import CoupledError, Factor, Slot, Term
from pymc_em.model.types.variables import Latent, ModelVariable
from pymc_em.results.predictive.components import Components
from pymc_em.results.predictive.integrals import DISTANCES, count_moments, real_moments

BLOCK_ELEMENTS = 2**17
"""The size of one temporary array."""
SLOTS_PER_CELL = 4
"""So many latents in a row take about as much memory as one more cell."""
GRID = np.linspace(-8, 8, 161)
"""In standard deviations, for Gaussian effects that enter through one combination."""
N_POINTS = 1024
"""For those that enter through more."""


class Predictive:
    """Some draws of a variable, as the rows of a term. The elements of one draw are its *cells*.

    `variable` is a distribution if `shape` is given, and otherwise a graph. The cells flagged in
    `seen` are held at `data`, and the others are described given them. A mixture's own labels
    follow their weights and the seen cells, unless the `known` slots hold them as `labels`.
    If those are of a `whole` term, the draws are the cells of its one row.
    """

    def __init__(
        self,
        name: str,
        variable: Variable,
        layout: Layout,
        latents: Sequence[Latent],
        freezer: Freezer,
        shape: tuple[int, ...] | None = None,
        rows: np.ndarray | None = None,
        data: np.ndarray | None = None,
        seen: np.ndarray | None = None,
        labels: Sequence[Variable] | None = None,
        known: Sequence[Slot] | None = None,
        circular: bool = False,
        whole: bool = False,
    ):
        self.name, self.layout, self.freezer, self.data = name, layout, freezer, data
        self.variable, self.is_random = variable, shape is not None
        self.shape = variable.type.shape if shape is None else shape
        self.discrete = is_discrete(variable) if self.is_random else variable.dtype[0] != "f"
        self.circular = circular or (self.is_random and is_angle(variable))
        self.batch = self.shape[: len(self.shape) - (self.is_random and support_ndim(variable))]
        self.rows = np.arange(int(np.prod(self.batch))) if rows is None else rows
        """Flat positions in `batch`."""
        self.n_cells = int(np.prod(self.shape[len(self.batch) :]))
        self._chosen: np.ndarray | None = None
        """If all are one row, the elements that are its cells."""
        counts = component_counts(variable, freezer) if self.is_random and labels is None else []
        self._inner = [
            Latent(name, pt.TensorType("int64", self.batch)(), None, np.arange(k)) for k in counts
        ]
        self._labels = [label.value for label in self._inner] if labels is None else list(labels)
        value = pt.TensorType(wide_dtype(variable.dtype), self.shape)()
        self._value, self._latents = Latent(name, value, None), [*latents, *self._inner]
        self._seen, self._own_weights = seen, labels is None
        if self.shape != self.batch and not all(map(marginal_of, components_of(variable))):
            raise UnsupportedModelError(
                f"The elements of '{name}' are drawn jointly, from a distribution whose margins "
                "are not known. Write each element given the ones before it."
            )
        self.slots = self._find_slots() if known is None else tuple(known)
        """The latents that each row reads, but for a mixture's own labels."""
        if whole:
            self._join_rows(list({slot.latent: 0 for slot in self.slots}))

    @property
    def n_rows(self) -> int:
        return len(self.rows) if self._chosen is None else 1

    def distinct_rows(self) -> tuple[np.ndarray, np.ndarray]:
        """One row for each distribution, and which of those each row has."""
        terms = [self._facts, self._logp] if self.is_random else [self._facts]
        arrays = [slot.sites for slot in self.slots] + [c for term in terms for c in term.columns]
        return distinct_rows([*map(np.asarray, arrays)], self.n_rows)

    def blocks(self, width: int, count: int | None = None) -> Iterator[np.ndarray]:
        """Runs among `count` rows that are few enough, at `width` values of the effects each."""
        cells, count = self.n_cells ** (1 if self._seen is None else 2), count or self.n_rows
        cells *= max(len(self.slots) // SLOTS_PER_CELL, 1)
        step = max(BLOCK_ELEMENTS // (width * self._facts.n_nodes * cells), 1)
        return (np.arange(start, min(start + step, count)) for start in range(0, count, step))

    def given(
        self,
        x: np.ndarray,
        fit: TermFit | None,
        rows: np.ndarray,
        at: np.ndarray,
        n_points: int = N_POINTS,
        seed: int = 0,
    ) -> Components:
        """The components of some rows at `x` (P,), whose slots are those of the fit's rows `at`."""
        if fit is None:
            return self.at(x[None], np.empty((1, 0, 1, len(rows))), np.ones((1, 1, 1)), rows)
        if fit.normals:
            points, shares = fit.normals(at)
            n_points = max(n_points // len(points), min(n_points, len(GRID)))
            draws, masses, tables = zip(
                *(self._gaussian(x[None], own, rows, n_points, seed) for own in points)
            )
            weights = np.concatenate(list(map(np.multiply.outer, masses, shares)))
            table = np.concatenate(tables, 2)
            return self._components(x[None], np.concatenate(draws), weights, rows, table)
        if fit.nodes is None:
            return self.at(x[None], np.empty((1, 0, 1, len(rows))), fit.weights[None, :, at], rows)
        draws, weights = fit.nodes(at)
        return self.at(x[None], draws[:, :, None], weights, rows)

    def holding(
        self,
        x: np.ndarray,
        values: Mapping[str, np.ndarray],
        rows: np.ndarray | None = None,
        component: int | None = None,
    ) -> Components:
        """With each latent's sites held, a label's at state numbers; and a mixture's own too."""
        rows = np.arange(self.n_rows) if rows is None else rows
        term = unobserved(self.name, self.slots, self.n_rows)
        fit = fit_at(term, {name: own[None] for name, own in values.items()})
        found = self.given(x, fit if self.slots else None, rows, rows)
        if component is None:
            return found
        first, *deeper = (label.n_states for label in self._inner)
        chosen = np.arange(found.weights.shape[1]) // math.prod(deeper) % first == component
        # A component that has no weight still has a distribution.
        weights = (found.weights + 1e-300 * self._by_node(fit.weights[:, rows])) * chosen[:, None]
        return replace(found, weights=weights / weights.sum((0, 1)))

    def at(
        self, x: np.ndarray, draws: np.ndarray, weights: np.ndarray, rows: np.ndarray
    ) -> Components:
        """For `x` (M or 1, P), effects (M, slot, node, row) and their weights (M, node, row)."""
        draws = self._by_node(draws)
        return self._components(x, draws, weights, rows, self.facts_at(x, draws, rows))

    def _components(
        self,
        x: np.ndarray,
        draws: np.ndarray,
        weights: np.ndarray,
        rows: np.ndarray,
        table: np.ndarray,
    ) -> Components:
        log_weights = np.log(self._by_node(weights)) + np.fmax(table[-1, 0], -np.inf)
        weights = np.exp(log_weights - log_weights.max((0, 1)))
        x = np.broadcast_to(x, (len(draws), x.shape[1]))
        return Components(self, x, draws, rows, weights / weights.sum((0, 1)), table[:-1])

    def _by_node(self, array: np.ndarray) -> np.ndarray:
        """From the nodes of `slots` to those that include a mixture's own labels."""
        return array.repeat(self._facts.n_nodes // array.shape[-2], -2)

    def _gaussian(
        self, x: np.ndarray, points: np.ndarray, rows: np.ndarray, n_points: int, seed: int
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Effects (M, slot, node, row) that stand for the sigma `points`, M weights, and the facts.

        Exact for a normal with a linear mean. Else on a grid, or at quasi-random points.
        """
        points, n_slots = self._by_node(points), points.shape[1]
        centre = points.mean(0)
        root = np.tensordot(scipy.linalg.helmert(len(points)), points - centre, 1)
        root /= np.sqrt(len(points))

        def place(z: np.ndarray) -> np.ndarray:
            """From (M, axis, node, row) in standard deviations."""
            if z.shape[2:] == (1, 1):
                return centre + np.tensordot(z[..., 0, 0], root, 1)
            return centre + np.einsum("manr,asnr->msnr", z, root)

        axes, far = np.eye(n_slots)[..., None, None], _normal_points(n_slots, 4, 0) * 3
        table = self.facts_at(x, place(np.concatenate([0 * axes[:1], axes, far])), rows)
        base, on_axes, at_far = np.split(table, [1, 1 + n_slots], 2)
        gradients = on_axes[Fact.MEAN] - base[Fact.MEAN]
        expected = np.repeat(base, len(far), 2)
        expected[Fact.MEAN] += np.einsum("ma,canr->cmnr", far[..., 0, 0], gradients)
        if base[Fact.NORMAL].all() and _agree(at_far, expected):
            base[Fact.VARIANCE] += (gradients**2).sum(1, keepdims=True)
            return centre[None], np.ones(1), base

        direction = axes[0]
        if n_slots > 1 and n_points >= len(GRID):
            ahead, behind = (self.facts_at(x, place(step * axes), rows) for step in (1e-4, -1e-4))
            gradients = np.nan_to_num(ahead - behind)[[Fact.MEAN, Fact.VARIANCE], 0]
            gradients = np.where(gradients[0].any(0), *gradients)
            direction = gradients / np.maximum(np.linalg.norm(gradients, axis=0), 1e-300)
            along = (far * direction).sum(1, keepdims=True) * direction
            closed = np.isnan(base[Fact.INSIDE]).all()
            n_slots = (
                1 if closed and _agree(self.facts_at(x, place(along), rows), at_far) else n_slots
            )
        if n_slots == 1 and n_points >= len(GRID):
            draws, weights = place(GRID[:, None, None, None] * direction), softmax(-(GRID**2) / 2)
        else:
            draws = place(_normal_points(len(root), n_points, seed))
            weights = np.full(len(draws), 1 / len(draws))
        return draws, weights, self.facts_at(x, draws, rows)

    def integrated(self, mixture: Components) -> np.ndarray:
        """The facts, with the moments that have no closed form. Those are each node's, over M."""
        if np.isnan(mixture.facts[Fact.INSIDE]).all():
            return mixture.facts
        n_rows = len(mixture.rows)
        step = max(4 * BLOCK_ELEMENTS * n_rows // (mixture.facts[0].size * len(DISTANCES)), 1)
        parts = (mixture.take(slice(start, start + step)) for start in range(0, n_rows, step))
        return np.concatenate([self._integrated(part) for part in parts], -1)

    def _integrated(self, mixture: Components) -> np.ndarray:
        def moments(own: Components) -> tuple[np.ndarray, ...]:
            if self.discrete:
                return count_moments(own.node_logp, inside)
            assert self.data is not None
            bounds = typical[Fact.LOWER : Fact.UPPER + 1]
            return real_moments(own.node_logp, inside, bounds, np.std(self.data) or 1.0)

        table = mixture.facts.copy()
        typical = mixture.heaviest(table)
        wanted = ~np.isnan(typical[Fact.INSIDE])
        inside = np.where(wanted, typical[Fact.INSIDE], np.nan_to_num(typical[Fact.MEAN]))
        if self.data is not None:
            # A custom distribution's support point is zero unless the user gave one.
            middle = np.full_like(inside, np.quantile(self.data, 0.5, method="lower"))
            there, here = np.fmax(mixture.node_logp(np.stack([middle, inside])), -np.inf)
            inside = np.where(wanted & (there > here), middle, inside)
        *found, log_mass = moments(mixture)
        doubtful = wanted & (np.abs(log_mass) > 0.01) & (log_mass > -np.inf)
        if doubtful.any() and any(map(is_custom, components_of(self.variable))):
            # A constant may be left out, but not one that the parameters move.
            other = moments(replace(mixture, x=self._nearby(mixture.x)))[2]
            if (doubtful & (other > -np.inf) & ~(np.abs(other - log_mass) < 1e-3)).any():
                raise UnsupportedModelError(
                    f"The log-probability of '{self.name}' does not add up to one over its values, "
                    "so it has no predictions or residuals. Make it minus infinity outside the "
                    "support. Write censoring with pm.Censored, not with a flag for events, and a "
                    "point mass with a Hurdle distribution."
                )
        table[:2], table[Fact.INSIDE] = np.where(wanted, found, table[:2]), inside
        return table

    def _nearby(self, x: np.ndarray) -> np.ndarray:
        """Other values of the parameters, but for shares that must add up to one."""
        x = x if x.strides[0] else x[:1]
        found = 0.98 * x
        for name, own in self.layout.slices.items():
            value = self.layout.value(x, name)
            if value.ndim > 1 and np.allclose(value.sum(-1), 1):
                found[:, own] = x[:, own]
        return found

    def logp(
        self, x: np.ndarray, draws: np.ndarray, rows: np.ndarray, values: np.ndarray
    ) -> np.ndarray:
        """Of each cell on its own, at `values` (V, cell, M, node, row)."""
        return self._evaluate(self._logp, x, draws, rows, values)

    @cached_property
    def logcdf(self) -> Callable[..., np.ndarray] | None:
        """As `logp`, if PyMC knows the distribution function."""
        try:
            term = self._lowered(self._described(cell_logcdf, self._value.value), True)
        except (NotImplementedError, TypeError):
            return None
        return lambda *arguments: self._evaluate(term, *arguments)

    def facts_at(self, x: np.ndarray, draws: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """The facts and then the log-weight, as (fact, cell, M, node, row)."""
        table = self._run(self._facts, x, draws, rows)
        table = table.reshape(len(draws), -1, len(Fact) + 1, *table.shape[-2:])
        table = table if self._chosen is None else table[:, self._chosen]
        return table.transpose(2, 1, 0, 3, 4).copy()

    def _evaluate(
        self, term: Term, x: np.ndarray, draws: np.ndarray, rows: np.ndarray, values: np.ndarray
    ) -> np.ndarray:
        shape = len(values), self.n_cells, len(draws), *draws.shape[2:]
        own = np.broadcast_to(values, shape)
        if self._chosen is not None:
            own = np.zeros((len(values), self._value.size, *shape[2:]))
            own[:, self._chosen] = values
        others = np.broadcast_to(draws, (len(values), *draws.shape))
        found = self._run(term, x, np.concatenate([others, own.swapaxes(1, 2)], 2), rows)
        found = found.reshape(len(values), len(draws), -1, *shape[3:]).swapaxes(1, 2)
        return found if self._chosen is None else found[:, self._chosen]

    def _run(self, term: Term, x: np.ndarray, draws: np.ndarray, rows: np.ndarray) -> np.ndarray:
        x = x[:1] if not x.strides[0] else x
        inputs = [self.layout.value(x, parameter.name) for parameter in term.graph.parameters]
        inputs += [column[..., rows] for column in term.columns]
        (found,) = term.graph.by_element(*inputs, *[draws] * bool(term.effects))
        core = term.graph.elements.type.shape[:-2]
        cells = self.shape[len(self.batch) :] if self._chosen is None else self.shape or (1,)
        core = (*cells, *core[len(cells) :])
        return np.broadcast_to(found, (*draws.shape[:-3], *core, *draws.shape[-2:]))

    def _observation(self, value: Variable) -> Observation:
        if self._seen is not None and self.data is not None:
            value = pt.switch(constant(self._seen), constant(self.data), value)
        stand_in = self.freezer.stand_in(value)
        seen = np.zeros(self.shape[-1:], bool) if self._seen is None else self._seen
        return Observation(stand_in, constant(seen) if self.shape != self.batch else None)

    def _described(self, describe: Describe, value: Variable) -> Variable:
        found = unmix(self.variable, self._observation(value), self._labels, self.freezer, describe)
        return self.freezer(found.chosen)

    @cached_property
    def _facts_graph(self) -> Variable:
        weight = pt.zeros(self.batch)
        if self.is_random:
            typical = 0 if self.data is None else self.data.flat[0]
            value = constant(np.broadcast_to(typical, self.shape))
            found = unmix(
                self.variable, self._observation(value), self._labels, self.freezer, facts
            )
            table = self.freezer(found.chosen)
            if any(new == 1 != old for new, old in zip(self.shape, table.type.shape)):
                raise ShapeMismatchError(f"its parameters have shape {table.type.shape[:-1]}")
            if self._own_weights:
                seen = [self._described(density, value)] if self._seen is not None else []
                weight = sum(map(self.freezer, [*found.choices, *seen]), weight)
        else:
            zeros = pt.zeros(self.shape)
            known = self.variable, 0.0, np.nan, -np.inf, np.inf, 1.0
            table = pt.stack([zeros + entry for entry in known], -1)
        weight = pt.shape_padright(weight, table.ndim - weight.ndim) + pt.zeros((*self.shape, 1))
        table = self.freezer(pt.concatenate([table + pt.zeros((*self.shape, 1)), weight], -1))
        return table if self.shape else table[None]

    @cached_property
    def _facts(self) -> Term:
        return self._lowered(self._facts_graph)

    @cached_property
    def _logp(self) -> Term:
        return self._lowered(self._described(cell_logp, self._value.value), True)

    def _find_slots(self) -> tuple[Slot, ...]:
        graph = self._facts_graph
        if self.is_random and self.shape == self.batch:  # A support point may skip a parameter.
            graph = self.freezer(graph + self._described(cell_logp, self._value.value)[..., None])
        try:
            slots = self._by_rows(graph, ()).slots
        except CoupledError:
            inputs = set(ancestors([graph]))
            read = [latent for latent in self._latents if latent.value in inputs]
            if self._seen is not None or any(latent.is_label for latent in read):
                raise
            self._join_rows(read)
            return tuple(Slot(v, site) for v in read for site in np.arange(v.size)[:, None])
        if sum(slot.latent is self._value for slot in slots) > self.n_cells:
            raise UnsupportedModelError(
                f"Each element of '{self.name}' depends on others, in a way that cannot be read "
                "from its distribution. Write each element given the observed ones before it."
            )
        return tuple(slot for slot in slots if slot.latent not in (*self._inner, self._value))

    def _join_rows(self, read: list[Latent]) -> None:
        cells = self.rows[:, None] * self.n_cells + np.arange(self.n_cells)
        self._chosen, self.n_cells, self._latents = cells.ravel(), cells.size, read

    def _by_rows(self, graph: Variable, first: Sequence[Slot]) -> Term:
        return lower_rows(
            Factor(self.name, "data", graph),
            list(self.layout.parameters.values()),
            [*self._latents, self._value],
            tuple(range(len(self.batch) if self.shape else 1)),
            self.rows,
            first,
        )

    def _lowered(self, graph: Variable, reads_value: bool = False) -> Term:
        """The value's cells are the last slots of the effects."""
        graph = graph if graph.ndim else graph[None]
        if self._chosen is not None:
            latents = [*self._latents, *[self._value] * reads_value]
            parameters = list(self.layout.parameters.values())
            return as_one_row(Factor(self.name, "data", graph), parameters, latents)
        cells = range(self.n_cells * reads_value)
        first = [*self.slots, *(Slot(label, self.rows) for label in self._inner)]
        first += [Slot(self._value, self.rows * self.n_cells + cell) for cell in cells]
        term = self._by_rows(graph, first)
        assert len(term.slots) == len(first)
        return replace(term, response=None)


def distribution_of(scenario: Scenario, source: ModelVariable, **options: Any) -> Predictive:
    """That of a variable given its parents. An observed series is given its earlier steps too."""
    rv, shape = scenario.conditional(source), scenario.shape(source)
    if source.data is not None and not scenario.axes_of(source):
        rv = given_earlier_steps(rv, source.data_with_nan)
    layout, latents = scenario.problem.layout, [own.latent for own in scenario.latents.values()]
    return Predictive(
        source.name, rv, layout, latents, scenario.freezer, shape, data=source.data, **options
    )


def fit_at(term: Term, values: Mapping[str, np.ndarray], draws: slice = slice(None)) -> TermFit:
    """A term whose latents are some `draws` of `values`, in which labels number their states."""
    own = {name: array[draws] for name, array in values.items()}

    def weights(rows: np.ndarray | slice) -> np.ndarray:
        states = state_numbers(term.take(rows).labels, own)[:, None]
        return 1.0 * (np.arange(term.n_nodes)[:, None] == states)

    def nodes(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        found = np.stack([own[slot.latent.name][:, slot.sites[rows]] for slot in term.effects], 1)
        return found, np.broadcast_to(weights(rows), (len(found), term.n_nodes, len(rows)))

    responsibilities = np.broadcast_to(weights(slice(None)).mean(0), (term.n_nodes, term.n_rows))
    return TermFit(term, responsibilities, np.empty(0), nodes if term.effects else None)


def _agree(a: np.ndarray, b: np.ndarray) -> bool:
    """Whether two tables of facts are the same, where they have numbers."""
    scale = np.abs(b) + np.sqrt(np.abs(b[Fact.VARIANCE])) * (np.arange(len(b)) == 0)[:, *[None] * 4]
    return not (np.abs(a - b) > 1e-6 * scale + 1e-300).any() and (np.isnan(a) == np.isnan(b)).all()


@lru_cache(8)
def _normal_points(dimension: int, count: int, seed: int) -> np.ndarray:
    """(point, axis, 1, 1): quasi-random, in opposite pairs."""
    half = ndtri(qmc.Sobol(dimension, rng=seed).random_base2(max(int(np.log2(count)) - 1, 0)))
    return np.concatenate([half, -half])[..., None, None]
