"""Choose between quadrature and sampling, for latents that have no exact E-step."""

from pymc_em.errors import UnsupportedModelError
from pymc_em.estep.contract import EStep
from pymc_em.estep.nodes.integrand import Integrand
from pymc_em.estep.quadrature.blocks import dimensions
from pymc_em.estep.quadrature.rules import MOST_DIMENSIONS
from pymc_em.estep.quadrature.step import QuadratureEStep
from pymc_em.structure.problem import Problem


def approximate_e_step(problem: Problem, method: str | None) -> EStep:
    """Quadrature where each unit has few dimensions. `method` is the user's `e_step`."""
    for latent in problem.latents:
        if latent.domain.obstacle:
            raise UnsupportedModelError(
                f"'{latent.name}' cannot be integrated out: {latent.domain.obstacle}."
            )
    whole = Integrand.of(problem)
    if whole.sites.discrete.any() or dimensions(whole).max() > MOST_DIMENSIONS:
        names = ", ".join(repr(effect.name) for effect in whole.sites.effects)
        raise UnsupportedModelError(f"{names} cannot be integrated out by quadrature.")
    return QuadratureEStep(problem)
