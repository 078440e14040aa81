"""What `print(em)` shows."""

from pymc_em.analysis import Analysis
from pymc_em.model.types.variables import Latent

type Row = tuple[str, str, str, str]
"""A name, a shape, what is done with it, and why."""


def describe_analysis(analysis: Analysis) -> str:
    """The role of every variable and Potential, with the steps chosen for them."""
    sections = _sections(analysis)
    rows = [row for section in sections.values() for row in section]
    widths = [max(len(row[column]) for row in rows) for column in range(3)]
    n_units = analysis.problem.count_units()[0]
    units = f"{n_units:,.10g} unit{'' if n_units == 1 else 's'}"
    lines = [f'EM(objective="{analysis.target.objective}") on {units}']
    for title, section in sections.items():
        lines += [f"{title}:"] * bool(section)
        lines += ["  ".join(["", *map(str.ljust, row, widths), row[3]]).rstrip() for row in section]
    lines += [f"E-step: {analysis.marginal.description}", analysis.data_note]
    return "\n".join(lines).rstrip()


def _sections(analysis: Analysis) -> dict[str, list[Row]]:
    model_graph, model = analysis.model_graph, analysis.model
    updates, reasons = _updates(analysis), model_graph.reasons
    data = model_graph.observed
    listed = {*updates, *(v.name for v in analysis.problem.latents)}
    listed |= {f"{source.name}_unobserved" for source in data}
    kept = {source.name for source in model_graph.sources}
    return {
        "Parameters and their M-steps": [
            (name, str(parameter.shape), updates[name] or "fixed", reasons[name])
            for name, parameter in analysis.layout.parameters.items()
        ],
        "Latents": [
            (v.name, str(v.shape), _treatment(v), reasons.get(v.name) or _reason(v, analysis))
            for v in analysis.problem.latents
        ]
        + [
            (rv.name, "", "censored", reasons[rv.name])
            if rv.name in kept
            else (rv.name, "", "left out", "no data depend on it")
            for rv in model.free_RVs
            if rv.name not in listed
        ],
        "Data": [
            (
                s.name,
                str(s.shape),
                "observed",
                "" if s.missing is None else f"{s.missing.sum():,} missing",
            )
            for s in data
        ],
        "Potentials": [
            (name, "", role.role, role.reason) for name, role in model_graph.potentials.items()
        ],
    }


def _updates(analysis: Analysis) -> dict[str, str]:
    """Choosing an M-step takes a few E-steps, so it is named only where those are exact."""
    method = analysis.marginal.traits.method
    if method in ("exact", "gaussian"):
        return analysis.objective.m_step.describe()
    update = "quasi-Newton" if method == "laplace" else "numerical"
    return {name: update * (at.stop > at.start) for name, at in analysis.space.blocks.items()}


def _treatment(latent: Latent) -> str:
    if not latent.is_label:
        return "integrated out"
    return f"{'' if latent.times is None else 'Markov chain, '}{latent.n_states} states"


def _reason(latent: Latent, analysis: Analysis) -> str:
    """For the latents that no rule chose."""
    sources = {source.name: source for source in analysis.model_graph.sources}
    has_gaps = latent.name in sources or latent.name.removesuffix("_unobserved") in sources
    return "it has missing values" if has_gaps else "the label inside a mixture"
