"""Choose between quadrature and sampling, for latents that have no exact E-step."""

from pymc_em.errors import UnsupportedModelError
from pymc_em.estep.contract import EStep
from pymc_em.estep.nodes.integrand import Integrand
from pymc_em.estep.quadrature.blocks import dimensions
from pymc_em.estep.quadrature.rules import MOST_DIMENSIONS
from pymc_em.estep.quadrature.step import QuadratureEStep
from pymc_em.estep.sampled.step import SampledEStep
from pymc_em.structure.drawn import is_discrete
from pymc_em.structure.problem import Problem


def approximate_e_step(problem: Problem, method: str | None) -> EStep:
    """Quadrature for a few dimensions in each unit, else sampling. `method` is `e_step`."""
    for latent in problem.latents:
        if latent.domain.obstacle:
            raise UnsupportedModelError(
                f"'{latent.name}' cannot be integrated out: {latent.domain.obstacle}."
            )
        if is_discrete(latent) and not latent.is_label and method != "sampled":
            raise UnsupportedModelError(
                f"The latent '{latent.name}' cannot be summed out exactly: its support is "
                "unbounded, or no bound can be read from its graph. Bound it with pm.Truncated, "
                "write a chain of finitely many states as a pymc_em.MarkovChain, or pass "
                'e_step="sampled" for a Monte Carlo fit.'
            )
    if problem.labels:
        problem.plan  # noqa: B018  Labels that cannot be summed are refused here, and not in a fit.
    if method == "sampled" or dimensions(Integrand.of(problem)).max() > MOST_DIMENSIONS:
        return SampledEStep(problem)
    return QuadratureEStep(problem)
