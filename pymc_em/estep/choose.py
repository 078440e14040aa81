"""Pick the E-step that a problem's structure allows."""

from functools import cache, partial

import numpy as np

from pymc_em.errors import UnsupportedModelError
from pymc_em.estep.blocked import BlockedMarginal, needs_blocks
from pymc_em.estep.contract import Marginal
from pymc_em.estep.dirichlet import DirichletMarginal
from pymc_em.estep.exact.changepoints import by_cases
from pymc_em.estep.exact.marginal import ExactMarginal
from pymc_em.estep.exact.per_row import by_rows
from pymc_em.estep.exact.plain_chain import PlainChainMarginal
from pymc_em.estep.gaussian.step import gaussian_marginal
from pymc_em.estep.gaussian.symbolic import TooDenseError
from pymc_em.estep.laplace.step import CorrectedMarginal, LaplaceMarginal
from pymc_em.estep.nodes.integrand import Integrand
from pymc_em.estep.quadrature.blocks import dimensions
from pymc_em.estep.quadrature.rules import MOST_DIMENSIONS
from pymc_em.estep.quadrature.step import QuadratureMarginal
from pymc_em.estep.sampled.step import SampledMarginal
from pymc_em.model.drawn import is_discrete
from pymc_em.model.problem import Problem
from pymc_em.model.properties.quadratic import curvature_inputs
from pymc_em.model.properties.smoothness import kinks_in_effects, picks_out_counts
from pymc_em.model.types.term import Term

QUADRATURE_WORK = 300_000
"""Past two dimensions, quadrature is quick enough up to this many log-probabilities in a pass."""


def choose_marginal(problem: Problem, method: str | None = None) -> Marginal:
    """The cheapest E-step that is right for `problem`. `method` is the user's `e_step`."""
    if problem.effects:
        # Without labels, Laplace's approximation to a Gaussian integral is that integral.
        may_be_exact = method is None or (method == "laplace" and not problem.labels)
        return (may_be_exact and gaussian_marginal(problem)) or approximate_marginal(
            problem, method
        )
    general: Marginal = ExactMarginal(problem)
    if needs_blocks(problem):
        general = BlockedMarginal(general, ExactMarginal if problem.sequences else choose_marginal)
    if problem.sequences:
        return PlainChainMarginal(general, problem.sequences)
    marginal = by_rows(general, choose_marginal) or by_cases(general) or general
    _ = marginal.description  # This plans the sum, and so refuses labels that cannot be summed.
    return marginal


def approximate_marginal(problem: Problem, method: str | None) -> Marginal:
    """The quickest E-step that is accurate, unless `method`, which is `e_step`, names one."""
    for latent in problem.latents:
        if latent.domain.obstacle:
            raise UnsupportedModelError(
                f"'{latent.name}' cannot be integrated out: {latent.domain.obstacle}."
            )
    if method != "sampled" and any(map(is_discrete, problem.effects)):
        _require_lone_counts(problem, method)
    if problem.labels:
        problem.plan  # noqa: B018  Labels that cannot be summed are refused here, and not in a fit.
    if method == "laplace":
        return _laplace(problem)
    guide = cache(partial(_guide, problem))
    if method == "sampled":
        return SampledMarginal(problem, guide)
    dimension = dimensions(Integrand.of(problem)).max()
    if dimension > 1 and (conjugate := DirichletMarginal.of(problem)):
        return conjugate
    if dimension <= MOST_DIMENSIONS:
        # With other priors, Laplace's optimum may lie far from the true one.
        priors = (term.graph for term in problem.terms if _is_prior_of_effects(term))
        is_normal = all(curvature_inputs(graph) is not None for graph in priors)
        rules = QuadratureMarginal(problem, guide if is_normal else lambda: None)
        work = rules.traits.n_nodes * rules.whole.work
        if dimension <= 2 or (is_normal and work <= QUADRATURE_WORK):
            return rules
    if (laplace := guide()) and CorrectedMarginal.can_correct(laplace):
        return CorrectedMarginal(laplace)
    return rules if dimension <= MOST_DIMENSIONS else SampledMarginal(problem, guide)


def _require_lone_counts(problem: Problem, method: str | None) -> None:
    """A count with no upper bound can be summed if it is all that its unit leaves open."""
    count = next(filter(is_discrete, problem.effects))
    if any(np.isinf(v.domain.low).any() for v in problem.effects if is_discrete(v)):
        cause = "its support is unbounded, or no bound can be read from its graph"
    elif method == "laplace":
        cause = "it is unbounded, and Laplace's approximation takes no counts"
    elif others := [v.name for v in problem.effects if not is_discrete(v)]:
        cause = f"it is unbounded, and '{others[0]}' has to be integrated out too"
    elif dimensions(Integrand.of(problem)).max() > 1:
        cause = "it is unbounded, and the data tie several such values together"
    elif uneven := next(filter(picks_out_counts, problem.terms), None):
        cause = f"it is unbounded, and '{uneven.name}' rounds it or tests it for equality"
    else:
        return
    raise UnsupportedModelError(
        f"The latent '{count.name}' cannot be summed out exactly: {cause}. Bound it with "
        "pm.Truncated, write a chain of finitely many states as a pymc_em.MarkovChain, or pass "
        'e_step="sampled" for a Monte Carlo fit.'
    )


def _guide(problem: Problem) -> LaplaceMarginal | None:
    """Laplace's approximation, unless the graphs suggest a kink or several modes."""
    if any(is_discrete(v) or v.domain.circular for v in problem.effects):
        return None
    for term in (term for term in problem.terms if term.effects):
        # A label that has many rows to itself, or an effect's prior, gives each state its own mode.
        groups = (s.latent.times is None and s.latent.size < term.n_rows for s in term.labels)
        if kinks_in_effects(term) or any(groups) or (term.labels and _is_prior_of_effects(term)):
            return None
    try:
        return LaplaceMarginal(problem)
    except TooDenseError:
        return None


def _is_prior_of_effects(term: Term) -> bool:
    """A label's weights may read effects too, as a zero inflation's do."""
    is_of_label = any(slot.latent.name == term.name for slot in term.labels)
    return bool(term.effects) and term.kind != "data" and not is_of_label


def _laplace(problem: Problem) -> LaplaceMarginal:
    for term in problem.terms:
        if term.kind != "data" and kinks_in_effects(term):
            raise UnsupportedModelError(
                f"Laplace's approximation needs a smooth density, but '{term.name}' has a kink in "
                f"'{term.effects[0].latent.name}'. Leave `e_step` at its default."
            )
    try:
        return LaplaceMarginal(problem)
    except TooDenseError:
        names = " and ".join(repr(effect.name) for effect in problem.effects)
        raise UnsupportedModelError(
            f"Too many values of {names} are tied together for Laplace's approximation. Leave "
            "`e_step` at its default."
        ) from None
