"""Add rows that have no data to a fitted problem, so that its E-step says what their latents are.

Such a row's log-probability is zero. It only reads latents: fitted sites, about which the data have
spoken, and new ones, which bring their own priors.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pytensor.tensor as pt

from pymc_em.errors import UnsupportedModelError
from pymc_em.model.drawn import rows_or_whole
from pymc_em.model.problem import Problem
from pymc_em.model.reading.flow import SERIES
from pymc_em.model.reading.mixtures import support_ndim
from pymc_em.model.scenario.evidence import evidence
from pymc_em.model.scenario.graphs import Scenario
from pymc_em.model.types.term import Factor, Slot, Term, TermGraph
from pymc_em.model.types.units import find_units
from pymc_em.model.types.variables import Latent


def unobserved(name: str, slots: Sequence[Slot], n_rows: int) -> Term:
    """A data term that reads these slots, and is zero whatever they hold."""
    labels = tuple(slot for slot in slots if slot.latent.is_label)
    effects = tuple(slot for slot in slots if not slot.latent.is_label)
    n_nodes = int(np.prod([slot.latent.n_states for slot in labels]))
    zeros = pt.tensor(dtype="float64", shape=(1, None))
    draws = pt.tensor(dtype="float64", shape=(len(effects), n_nodes, None)) if effects else None
    logp = zeros + np.zeros((n_nodes, 1)) if draws is None else zeros * draws.sum(0)
    graph = TermGraph((), (zeros,), draws, logp, logp)
    columns, rows = (np.zeros((1, n_rows)),), np.arange(n_rows)
    return Term(name, "data", graph, columns, labels, effects, rows, (0,), (n_rows,), {})


def with_terms(problem: Problem, terms: Sequence[Term]) -> Problem:
    """A problem of these terms and the latents that they read, with units of equal weight."""
    latents = tuple(dict.fromkeys(slot.latent for term in terms for slot in term.slots))
    order = {latent.name: place for place, latent in enumerate(problem.latents)}
    latents = tuple(sorted(latents, key=lambda latent: order.get(latent.name, len(order))))
    return Problem(problem.layout, latents, tuple(terms), find_units(terms, latents, {}))


def extend(scenario: Scenario, target: str, *rows: Term) -> tuple[Problem, bool]:
    """The problem with `rows`, which read the scenario's latents, and whether any is fitted.

    New values that were given for observed variables other than the `target` inform the latents.
    """
    read = {slot.latent.name for term in rows for slot in term.slots}
    given = (_lowered(scenario, factor) for factor in evidence(scenario, target, read))
    terms, latents, replaced = [*rows, *(term for term in given if term.slots)], {}, set()
    for term in terms:  # It grows: a new site's prior may read more new sites.
        for slot in term.slots:
            if (name := slot.latent.name) not in latents:
                latents[name] = slot.latent
                if scenario.latents[name].origin.min() < 0:
                    latents[name], priors, whole = _priors(scenario.without_gaps, name)
                    terms += priors
                    replaced |= {name} if whole else set()
    origins = {name: scenario.latents[name].origin for name in latents}
    informed = any(origin.max() >= 0 for origin in origins.values())
    fitted = {latent.name: latent for latent in scenario.problem.latents if informed}

    joined, places = dict(fitted), {}
    for name, latent in latents.items():
        new, old = origins[name] < 0, fitted.get(name)
        places[name] = np.where(new, (old.size if old else 0) + new.cumsum() - 1, origins[name])
        if new.any():
            joined[name] = _joined(old, latent, np.flatnonzero(new))

    def moved(term: Term, is_new: bool) -> Term:
        def slot(s: Slot) -> Slot:
            sites = np.append(places[s.latent.name], -1)[s.sites] if is_new else s.sites
            return Slot(joined[s.latent.name], sites)

        return term.with_slots(slot)

    kept = [term for term in scenario.problem.terms if informed and term.name not in replaced]
    terms = [*(moved(term, False) for term in kept), *(moved(term, True) for term in terms)]
    return with_terms(scenario.problem, terms), informed


def _lowered(scenario: Scenario, factor: Factor) -> Term:
    parameters = list(scenario.problem.layout.parameters.values())
    return rows_or_whole(factor, parameters, [own.latent for own in scenario.latents.values()])


def _priors(scenario: Scenario, name: str) -> tuple[Latent, list[Term], bool]:
    """The rows of a latent's prior that read new sites, and whether they replace the old rows."""
    latent, logps = scenario.priors(name)
    source, origin = scenario.sources[name], scenario.latents[name].origin
    # A vector that grows, as a Gaussian process does, has one density for old and new values.
    within = len(source.shape) - support_ndim(source.rv)
    whole = origin.max() >= 0 and any(place >= within for place in scenario.axes_of(source))
    ordered = latent.times is not None or isinstance(source.rv.owner.op, SERIES)
    if whole and not np.array_equal(
        np.unique(origin[origin >= 0]), np.arange(np.prod(source.shape))
    ):
        raise ValueError(f"The values of '{name}' depend on each other: keep all fitted `coords`.")
    whole = whole and not ordered
    is_new, is_read = np.append((origin < 0) | whole, False), np.zeros(latent.size + 1, bool)
    terms = []
    for logp in logps:
        term = _lowered(scenario, Factor(name, "latent", logp))
        own = [np.asarray(slot.sites) for slot in term.slots if slot.latent.name == name]
        if own and (rows := np.flatnonzero(is_new[np.array(own)].any(0))).size:
            terms.append(term if len(rows) == term.n_rows else term.take(rows))
            is_read[np.array(own)] = True
    if (is_new & ~is_read).any():
        raise UnsupportedModelError(
            f"The distribution of '{name}' does not extend to new values. Write it with a shape "
            "that follows its `dims`, or as a MarkovChain, a random walk or an AR."
        )
    return latent, terms, whole


def _joined(old: Latent | None, latent: Latent, new: np.ndarray) -> Latent:
    """The fitted sites, and then the `new` ones among those of `latent`."""
    size = old.size if old else 0
    times = None if latent.times is None else latent.times[new]
    if times is not None and old and old.times is not None:
        times = np.r_[old.times, times]
    bounds = {}
    for side in ("low", "high"):
        if isinstance(bound := getattr(latent.domain, side), np.ndarray):
            bounds[side] = np.r_[getattr(old.domain, side) if old else [], bound[new]]
    domain = replace(latent.domain, **bounds)
    return latent.resized((size + len(new),), dims=None, times=times, domain=domain)
