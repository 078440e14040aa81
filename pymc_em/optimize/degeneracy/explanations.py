"""Say in the user's terms why no proper optimum was found, and what to do."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from pymc_em.model.types.space import ParameterSpace, TransformKind
from pymc_em.optimize.degeneracy.collapse import Collapse, scatter
from pymc_em.optimize.degeneracy.diagnosis import Diagnosis
from pymc_em.optimize.em_objective import EMObjective
from pymc_em.optimize.labels.components import ComponentSet

BOUND = 'give the scales a prior that vanishes at zero, such as InverseGamma, with objective="map"'


def explain(
    objective: EMObjective, component_sets: Sequence[ComponentSet], diagnoses: Sequence[Diagnosis]
) -> str:
    """The commonest fault among the starts, after any that the data show by themselves."""
    counts = Counter(diagnosis.fault or "dropped" for diagnosis in diagnoses)
    tally = ", ".join(f"{fault}: {count}" for fault, count in counts.most_common())
    causes = [fault_in_data(objective, component_sets)] if set(counts) != {"prior pole"} else []
    for fault in ("collapsed", "prior pole", "duplicated", "empty", "rounding error", "impossible"):
        if counts[fault] >= 0.1 * len(diagnoses):
            described = Counter(describe(objective, v) for v in diagnoses if v.fault == fault)
            causes.append(described.most_common(1)[0][0])
    cause = next(filter(None, causes), "")
    return f"No proper optimum was found in {_counted(len(diagnoses), 'start')} ({tally}). {cause}"


def describe(objective: EMObjective, diagnosis: Diagnosis) -> str:
    """One fault, with its remedy."""
    if diagnosis.collapse:
        return _describe_collapse(diagnosis.collapse)
    if diagnosis.component_set:
        name, n_states = diagnosis.component_set.name, diagnosis.component_set.n_states
        is_held = (objective.space.fixed[diagnosis.component_set.weights] == 0).any()
        if is_held and diagnosis.fault == "empty":
            return (
                f"A component of '{name}' has no rows, and `fixed` holds a weight at 0. Leave that "
                "component out of the model."
            )
        what = "two of them are identical" if diagnosis.fault == "duplicated" else "one has no rows"
        return (
            f"The data support fewer than the {n_states} components of '{name}': {what}. Use "
            "fewer components; `pymc_em.select` compares their numbers."
        )
    if diagnosis.fault == "collapsed":
        return (
            "The model fits some of the data exactly, so the likelihood has no bound along "
            f"'{objective.space.layout.label(diagnosis.position)}'. Look for repeated rows or "
            f"collinear columns, use fewer latents or components, hold that scale with `fixed=`, "
            f"or {BOUND}."
        )
    if diagnosis.fault == "rounding error":
        return (
            f"'{objective.space.layout.label(diagnosis.position)}' has gone so far that the "
            "log-probability is mostly rounding error. Use the distribution that it tends to, "
            'or give it a prior that holds it back, with objective="map".'
        )
    if diagnosis.fault == "prior pole":
        name = objective.space.layout.label(diagnosis.position)
        return (
            f"The prior grows without bound as '{name}' "
            "nears the edge of its support, and the data do not hold it back. Use "
            'objective="mle", integrate out the variables that it governs with `latent=`, or '
            "choose a prior that stays finite there."
        )
    return (
        "The objective is not finite at the start. Give `initvals` at which the data are possible."
    )


def describe_limits(space: ParameterSpace, limits: np.ndarray) -> list[str]:
    """A note for each end of a range at which some optimum lies."""
    names: dict[str, list[str]] = {}
    for at in np.flatnonzero(limits):
        name, kind = space.layout.label(space.places[at]), space.scale[at]
        low = space.origin[at] if space.unitless[at] else -np.inf
        high = low + space.span[at] if kind == TransformKind.LOGIT else np.inf * space.span[at]
        end = f"{low if limits[at] < 0 else high:g}"
        names.setdefault("a limit of its range" if kind == TransformKind.OTHER else end, []).append(
            name
        )
    return [
        f"{_joined(own)} {'are' if own[1:] else 'is'} on the boundary: "
        f"{'the' if own[1:] else 'its'} optimum is {end}."
        for end, own in names.items()
    ]


def describe_infinite(objective: EMObjective, positions: np.ndarray) -> str:
    """Which elements of `x` have no finite estimate, with the remedy."""
    names = _joined([objective.space.layout.label(position) for position in positions])
    return (
        f"There is no finite estimate of {names}: the likelihood rises to a limit on the boundary, "
        "as when a predictor separates the outcomes, a group has no events, a category is never "
        "used or a curve never levels off. The values given are where the climb stopped. Use "
        'proper priors with objective="map", merge such groups, or fit the simpler limit.'
    )


def _describe_collapse(collapse: Collapse) -> str:
    term, rows = collapse.fit.term, collapse.rows
    assert term.response is not None
    values = term.response[:, rows]
    tied = np.flatnonzero((values == values[:, :1]).all(1))
    places = np.unravel_index(term.rows[rows], term.row_shape)[0] if term.row_shape else rows
    subject = f"A component of '{term.name}'" if term.n_nodes > 1 else f"'{term.name}'"
    if len(rows) > 1 and tied.size:
        column = f" in column {tied[0]}" if len(values) > 1 else ""
        return (
            f"{subject} collapses onto the {len(rows)} rows tied at the value "
            f"{values[tied[0], 0]:g}{column} ({_listed('row', places)}), where the likelihood has "
            "no bound. If the value codes for missing data, make it NaN; if the data are rounded, "
            f"model the ties with a discrete or censored likelihood; or else {BOUND}."
        )
    value = f" (value {values[0, 0]:g})" if values.size == 1 else ""
    return (
        f"{subject} collapses onto {_listed('row', places)}{value}, which it can fit exactly or "
        "nearly so. Check for outliers, use fewer components or a heavy-tailed one, share the "
        f"scale between components, or {BOUND}."
    )


def fault_in_data(objective: EMObjective, component_sets: Sequence[ComponentSet]) -> str | None:
    """What in the data alone would make any component with a free scale collapse."""
    n_components = max(
        (len(component_set.components) for component_set in component_sets), default=1
    )
    for term in objective.problem.terms:
        if term.response is None or not term.continuous:
            continue
        values = term.response.reshape(-1, term.draw_size).T if term.is_whole else term.response
        values = values[:, ~np.isnan(values).any(0)]
        (width, n_rows), name = values.shape, f"'{term.name}'"
        n_distinct = np.unique(values, axis=1 if width > 1 else None).shape[-1]
        if n_rows == 1 and term.n_rows == 1:
            remedy = f"Hold the scale with `fixed=`, or {BOUND}."
            return f"{name} has one row, which gives no variance. {remedy}"
        if 1 < n_components and 0 < n_distinct <= n_components and term.labels:
            rows = _counted(n_distinct, "row" if n_distinct == n_rows else "distinct value")
            return f"{name} has only {rows} for {n_components} components. Use fewer components."
        if not n_rows:
            continue
        if (constant := np.flatnonzero(np.ptp(values, axis=1) == 0)).size:
            which = f"has no spread in {_listed('column', constant)}"
            what = f"{which}. Drop what is constant" if width > 1 else "is constant. Hold its scale"
            return f"{name} {what}, or {BOUND}."
        if term.draw_size == 1:
            continue
        if term.draw_size == width and n_rows <= width:
            return (
                f"{name} has {n_rows} rows and {width} columns, too few rows for a full "
                "covariance. Use a diagonal covariance, a factor model or fewer columns."
            )
        # A row may hold many draws, and a covariance joins only the cells of one.
        by_cell = values.reshape(-1, term.draw_size, n_rows).swapaxes(0, 1)
        draws = by_cell.reshape(term.draw_size, -1)
        covariance = scatter(draws, np.ones(draws.shape[1]))[1]
        size = np.sqrt(np.diag(covariance))
        variances, directions = np.linalg.eigh(covariance / size / size[:, None])
        if variances[0] < 1e-11:
            columns = _listed("column", np.flatnonzero(np.abs(directions[:, 0]) > 1e-4))
            return f"In {name}, {columns} are collinear, so no covariance fits them. Drop one."
    return None


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def _listed(noun: str, numbers: np.ndarray) -> str:
    words = [str(number) for number in np.unique(numbers)]
    return f"{noun}{'s' * (len(words) > 1)} {_joined(words)}"


def _joined(words: list[str]) -> str:
    if len(words) == 1:
        return words[0]
    last = words[-1] if len(words) <= 6 else f"{len(words) - 5} more"
    return f"{', '.join(words[:-1][:5])} and {last}"
