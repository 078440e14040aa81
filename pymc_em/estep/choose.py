"""Pick the E-step that a problem's structure allows."""

from pymc_em.estep.approximate import approximate_e_step
from pymc_em.estep.contract import EStep
from pymc_em.estep.gaussian.step import gaussian_e_step
from pymc_em.estep.summed.chain import ChainEStep
from pymc_em.estep.summed.enumerated import EnumeratedEStep
from pymc_em.estep.summed.plain_chain import PlainChainEStep
from pymc_em.structure.problem import Problem


def choose_e_step(problem: Problem, method: str | None = None) -> EStep:
    """The cheapest E-step that is right for `problem`. `method` is the user's `e_step`."""
    if len(problem.labels) < len(problem.latents):
        exact = None if method == "sampled" else gaussian_e_step(problem)
        return exact or approximate_e_step(problem, method)
    if problem.sequences:
        return PlainChainEStep(problem, problem.sequences)
    if any(label.times is not None for label in problem.labels):
        return ChainEStep(problem)
    return EnumeratedEStep(problem)
