"""The likelihood of new values that were given for observed variables."""

from collections.abc import Collection, Iterator
from functools import reduce
from itertools import product

import numpy as np
import pytensor.tensor as pt
from pytensor.graph import Variable
from pytensor.graph.traversal import ancestors

from pymc_em.errors import UnsupportedModelError
from pymc_em.graph.freeze import constant
from pymc_em.model.reading.marginals import density, marginal_of
from pymc_em.model.reading.mixtures import (
    Observation,
    component_counts,
    components_of,
    support_ndim,
    unmix,
)
from pymc_em.model.scenario.axes import origins
from pymc_em.model.scenario.graphs import Scenario
from pymc_em.model.types.term import Factor
from pymc_em.model.types.variables import ModelVariable


def evidence(scenario: Scenario, target: str, read: Collection[str]) -> Iterator[Factor]:
    """Of the given variables, apart from the `target`, that say something of the latents `read`."""
    linked = set().union(*(_latents_of(scenario, name) for name in read))
    left = [name for name in scenario.data if name in scenario.sources and name != target]
    while name := next((name for name in left if _latents_of(scenario, name) & linked), None):
        left.remove(name)
        linked |= _latents_of(scenario, name)
        yield Factor(name, "data", _logp(scenario, scenario.sources[name]))


def has_given_child(scenario: Scenario, name: str) -> bool:
    """Whether some given variable depends on the new values of this one."""
    return any(name in _latents_of(scenario, given) for given in scenario.data)


def _latents_of(scenario: Scenario, name: str) -> set[str]:
    """Those that a variable is, or depends on."""
    if not (source := scenario.sources.get(name)):
        return set()
    above = {source.handle, *ancestors([source.rv])}
    return {n for n, s in scenario.sources.items() if n in scenario.latents and s.handle in above}


def _logp(scenario: Scenario, source: ModelVariable) -> Variable:
    """Of each new draw, with its gaps and any components summed out."""
    values, freezer, rv = scenario.data[source.name], scenario.freezer, scenario.conditional(source)
    seen = ~np.isnan(values) & (origins(source.shape, scenario.axes_of(source)) < 0)
    if source.discrete and (values[seen] % 1).any():
        raise ValueError(f"data['{source.name}'] has a fraction, but the variable is discrete.")
    cells = tuple(range(-support_ndim(rv), 0))
    present, is_partial = seen.any(cells), (seen.any(cells) != seen.all(cells)).any()
    if is_partial and not all(map(marginal_of, components_of(rv))):
        raise UnsupportedModelError(
            f"data['{source.name}'] has gaps within a draw, whose margins are not known. Give all "
            "of a draw's elements, or none."
        )
    assert source.data is not None
    value = freezer.stand_in(constant(np.where(seen, values, source.data.flat[0]).astype(rv.dtype)))
    observation, joint = Observation(value, constant(seen) if is_partial else None), []
    for states in product(*map(range, component_counts(rv, freezer))):
        labels: list[Variable] = [constant(np.full(present.shape, state)) for state in states]
        found = unmix(rv, observation, labels, freezer, density)
        joint.append(sum(map(freezer, found.choices), freezer(found.chosen)))
    return freezer(pt.switch(constant(present), reduce(pt.logaddexp, joint), 0.0))
