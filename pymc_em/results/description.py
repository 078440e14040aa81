"""What `print(em)` shows."""

from pymc_em.analysis import Analysis


def describe_analysis(analysis: Analysis) -> str:
    """The parameters, latents and units, with the steps chosen for them."""
    layout, problem = analysis.layout, analysis.problem
    updates = analysis.landscape.m_step.describe()
    parameters = [
        (name, str(parameter.shape), updates[name] or "fixed")
        for name, parameter in layout.parameters.items()
    ]
    latents = [
        (v.name, str(v.shape), f"{v.n_states} states" if v.is_label else "integrated out")
        for v in problem.latents
    ]
    widths = [max((len(row[i]) for row in parameters + latents), default=0) for i in (0, 1)]

    def table(rows: list[tuple[str, str, str]]) -> list[str]:
        return [f"  {a:<{widths[0]}}  {b:<{widths[1]}}  {c}" for a, b, c in rows] or ["  none"]

    return "\n".join(
        [
            f'EM(objective="{analysis.target.objective}") on {problem.count_units()[0]:,.10g} units',
            "Parameters and their M-steps:",
            *table(parameters),
            "Latents:",
            *table(latents),
            f"E-step: {analysis.e_step.description}",
        ]
    )
