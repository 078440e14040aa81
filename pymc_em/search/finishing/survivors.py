"""Finish a fit in which a sparse prior emptied components: hold those, and fit the rest."""

from dataclasses import replace

import numpy as np

from pymc_em.search.climbing import boundary
from pymc_em.search.climbing.climb import Run, climb_from
from pymc_em.search.judging.verdict import Verdict
from pymc_em.search.landscape import Landscape
from pymc_em.settings import Effort
from pymc_em.structure.parameters.space import Space


def fit_survivors(landscape: Landscape, run: Run, verdict: Verdict, effort: Effort) -> Run:
    """The survivors' own climb, with weights of exactly zero and an objective that omits them."""
    space, u = landscape.space, run.u.copy()
    sign = boundary.inward(space, u)[verdict.vanished]
    u[verdict.unused] = space.unconstrained(landscape.blueprint.typical)[verdict.unused]
    u[verdict.vanished] = -sign * np.inf
    exact, inside = space.natural(u), space.natural(space.bounded(u))
    held = space.places[np.concatenate([verdict.vanished, verdict.unused])]
    fixed = space.fixed.copy()
    for name, at in space.layout.slices.items():
        own = held[(held >= at.start) & (held < at.stop)]
        if not space.supports[name].transformed:
            fixed[own] = inside[own]
    smaller = Space(space.layout, space.supports, fixed)
    rest = climb_from(landscape.in_space(smaller), smaller.unconstrained(inside), run, effort)

    x = rest.points[-1]
    offset = _pole_height(landscape, x, verdict) + _unused_height(landscape, x, verdict)
    vanished = np.isin(np.arange(len(x)), space.places[verdict.vanished])
    return replace(
        rest,
        points=[np.where(vanished, exact, point) for point in rest.points],
        objectives=[objective - offset for objective in rest.objectives],
        u=space.unconstrained(x),
        slope=np.zeros(space.size),
    )


def _pole_height(landscape: Landscape, x: np.ndarray, verdict: Verdict) -> float:
    """What the vanished entries add to the log-prior: each one's power times its logarithm."""
    space = landscape.space
    u = space.unconstrained(x)
    gap = boundary.distance(space, u)[verdict.vanished]
    slope = landscape.blueprint.prior(x)[1][space.places] * space.span * boundary.inward(space, u)
    return float(slope[verdict.vanished] * gap @ np.log(gap))


def _unused_height(landscape: Landscape, x: np.ndarray, verdict: Verdict) -> float:
    """The log-prior of the elements that depend on the emptied components alone."""
    space, prior = landscape.space, landscape.blueprint.prior
    u, unused = space.unconstrained(x), np.isin(np.arange(space.size), verdict.unused)
    nudge = np.random.default_rng(0).uniform(0.05, 0.1, space.size) * (1 + np.abs(u))
    here, own, others = (
        prior.by_factor(space.natural(u + nudge * which)) for which in (0, unused, ~unused)
    )
    return sum(
        float(np.sum(logp, where=(own[factor] != logp) & (others[factor] == logp)))
        for factor, logp in here.items()
    )
