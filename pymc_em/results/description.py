"""What `print(em)` shows."""

from pymc_em.analysis import Analysis
from pymc_em.structure.reading.variables import Latent


def describe_analysis(analysis: Analysis) -> str:
    """The parameters, latents and units, with the steps chosen for them."""
    layout, problem = analysis.layout, analysis.problem
    updates = analysis.landscape.m_step.describe()
    parameters = [
        (name, str(parameter.shape), updates[name] or "fixed")
        for name, parameter in layout.parameters.items()
    ]
    latents = [(latent.name, str(latent.shape), _kind(latent)) for latent in problem.latents]
    n_units = problem.count_units()[0]
    units = f"{n_units:,.10g} unit{'' if n_units == 1 else 's'}"
    widths = [max((len(row[i]) for row in parameters + latents), default=0) for i in (0, 1)]

    def table(rows: list[tuple[str, str, str]]) -> list[str]:
        return [f"  {a:<{widths[0]}}  {b:<{widths[1]}}  {c}" for a, b, c in rows] or ["  none"]

    return "\n".join(
        [
            f'EM(objective="{analysis.target.objective}") on {units}',
            "Parameters and their M-steps:",
            *table(parameters),
            "Latents:",
            *table(latents),
            f"E-step: {analysis.e_step.description}",
        ]
    )


def _kind(latent: Latent) -> str:
    if not latent.is_label:
        return "integrated out"
    return f"{'' if latent.times is None else 'Markov chain, '}{latent.n_states} states"
