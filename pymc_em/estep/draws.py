"""Draw the latents jointly, given the data: one draw for each point of the parameters.

`Marginal.draw` instead gives many stratified draws at one point, for averages.
"""

from collections.abc import Collection

import numpy as np

from pymc_em.estep.choose import choose_marginal
from pymc_em.estep.exact.draws import draw_states, pick
from pymc_em.estep.gaussian.step import gaussian_marginal
from pymc_em.estep.nodes.integrand import Integrand
from pymc_em.estep.quadrature.blocks import dimensions, split_into_blocks
from pymc_em.estep.quadrature.dense import DEGREES, central, student, weighted_points
from pymc_em.estep.quadrature.rules import MOST_DIMENSIONS
from pymc_em.estep.sampled.chains import Chains
from pymc_em.estep.sampled.density import Density
from pymc_em.estep.sampled.metropolis import colours
from pymc_em.estep.sampled.target import Target
from pymc_em.model.problem import Problem

BATCH_ELEMENTS = 2**20
N_CANDIDATES = 16
"""For each dimension of a unit: so many values are drawn near a peak, and one is kept by weight."""
N_SWEEPS = 4
"""From a draw at the central parameters, to one at its own."""

type Values = dict[str, np.ndarray]
"""For each latent, (draw, site). A label holds the numbers of its states."""


def draw_latents(
    problem: Problem,
    x: np.ndarray,
    rng: np.random.Generator,
    method: str | None = None,
    names: Collection[str] | None = None,
) -> Values:
    """The latents in `names`, by default all, at each `x` (draw, P). `method` is `e_step`."""
    names = {latent.name for latent in problem.latents} if names is None else set(names)
    integrand, labels = Integrand.of(problem), names & {label.name for label in problem.labels}
    count = min(-(-len(x) * integrand.work // BATCH_ELEMENTS), len(x))
    batches = np.array_split(np.arange(len(x)), count)
    if integrand.sites.size and method != "sampled" and (exact := gaussian_marginal(problem)):
        parts = []
        for batch in batches:
            states = exact.draw_states(x[batch], len(batch), rng)
            noise = rng.standard_normal((integrand.sites.size, len(batch)))
            own = exact.effects(x[batch], states, noise) | dict(states)
            parts.append({name: own[name] for name in names})
        return {name: np.concatenate([part[name] for part in parts]) for name in names}
    values = np.empty((len(x), 0))
    if integrand.sites.size:
        few = method != "sampled" and dimensions(integrand).max() <= MOST_DIMENSIONS
        values = _resampled(integrand, x, rng) if few else _joint(integrand, x, rng, method)
    found = {name: values[:, at] for name, at in integrand.sites.slices.items() if name in names}
    parts = []
    for batch in batches if labels else ():
        tables = [table[:, 0] for table in integrand.tables(x[batch], values[batch, None])]
        summed = integrand.elimination(tables, np.broadcast_to(1.0, len(problem.units)))
        parts.append(draw_states(integrand.elimination, summed, len(batch), rng, names=labels))
    return found | {name: np.concatenate([part[name] for part in parts]) for name in labels}


def _resampled(whole: Integrand, x: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """The effects (draw, site) of units with few dimensions, by importance resampling."""

    def rule(sizes: tuple[int, int, int]) -> tuple[np.ndarray, np.ndarray]:
        return student(rng.standard_t(DEGREES, (sizes[0], N_CANDIDATES * sizes[2], *sizes[1:])))

    found = np.empty((len(x), whole.sites.size))
    for block in split_into_blocks(whole):
        own = block.integrand
        sites = [whole.sites.slices[v.name].start + own.origins[v.name] for v in own.sites.effects]
        size = max(BATCH_ELEMENTS // (own.work * N_CANDIDATES * len(block.branches)), 1)
        for batch, points in weighted_points(block, x, rule, size) if block.dimension else ():
            values, log_weights = (np.concatenate(side, 1) for side in [*zip(*points)][1:])
            weights = np.exp(log_weights - log_weights.max(1, keepdims=True)).swapaxes(0, 1)
            levels = rng.random(weights.shape[1:])
            chosen = pick(weights, np.indices(levels.shape, sparse=True), levels)
            chosen = np.take_along_axis(values, chosen[:, None, own.site_units], 1)
            found[batch, np.concatenate(sites)] = chosen[:, 0]
    return found


def _joint(
    integrand: Integrand, x: np.ndarray, rng: np.random.Generator, method: str | None
) -> np.ndarray:
    """The effects (draw, site) of large units, from the fit's own Gaussian if it has one."""
    marginal = choose_marginal(integrand.problem, method)
    count = min(len(x) * integrand.work * marginal.traits.n_nodes // BATCH_ELEMENTS + 1, len(x))
    values = np.concatenate([marginal.draw_at_each(own, rng) for own in np.array_split(x, count)])
    if (lost := np.isnan(values).any(1)).any():
        values[lost] = _from_chains(integrand, x[lost], rng)
    return values


def _from_chains(integrand: Integrand, x: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """The effects (draw, site), each from a chain that has moved on to its own parameters."""
    density = Density(integrand)
    chains = Chains(density, colours(density), central(x), rng)
    chains.warm_up()
    chains.draw(20)
    found, size = [], 8 * chains.count
    for own in (x[start : start + size] for start in range(0, len(x), size)):
        target = Target(density, own)
        state = target.at(chains.draw(-(-len(own) // chains.count)).t[: len(own)])
        for _ in range(N_SWEEPS):
            state = chains.moved(target, state)
        found.append(state.t)
    return integrand.sites.values(np.concatenate(found))[0]
