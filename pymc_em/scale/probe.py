"""Check on the first rows that the likelihood of two blocks is the sum of theirs.

That fails where the model reads across rows, as ``y - y.mean()`` or a lag does.
"""

from dataclasses import dataclass, replace

import numpy as np

from pymc_em.analysis import Analysis
from pymc_em.errors import UnsupportedModelError
from pymc_em.estep.contract import is_sampled
from pymc_em.scale.dataset import Dataset
from pymc_em.scale.pieces import WEIGHTS, CannotCutError, Cut, Piece, unsorted
from pymc_em.scale.template import Template
from pymc_em.search.labels.families import probe_point

PROBED_CELLS = 3000
REMEDY = "Compute what reads across rows beforehand, and pass it as data or as a constant."


@dataclass(frozen=True)
class Probe:
    """Some first rows, analysed."""

    cut: Cut
    analysis: Analysis
    weights: np.ndarray
    """Zero for the units that belong to other rows."""

    def log_likelihood(self, x: np.ndarray) -> float:
        by_unit = self.analysis.posterior(x).unit_log_likelihood
        return float(by_unit[self.weights > 0].sum())


def probe(dataset: Dataset, template: Template, block_rows: int) -> tuple[Probe, Probe]:
    """A run of first rows and a longer one. It sets the template's latents to those found there."""
    dataset = replace(dataset, arrays={n: a for n, a in dataset.arrays.items() if n != WEIGHTS})
    size = int(np.clip(PROBED_CELLS // dataset.width, 12, max(block_rows, 12)))
    first = dataset.cuts([size // 3 + 1])[0]
    both = dataset.cuts([max(size, 2 * first.rows.stop + 1)])[0]
    if both.rows.stop > 8 * block_rows or first.rows.stop == dataset.n_rows:
        raise CannotCutError("The first group of rows is too long to fit a block.")
    groups = (slice(a.stop, b.stop) for a, b in zip(first.groups, both.groups))
    second = Cut(slice(first.rows.stop, both.rows.stop), tuple(groups))
    pieces = {name: dataset.piece(cut) for name, cut in (("a", first), ("b", second))}
    for name in dataset.tangled:
        if not np.isin(pieces["a"].values[name], pieces["b"].values[name]).any():
            raise CannotCutError(unsorted(name))

    try:
        whole = _probe(template, both, dataset.piece(both))
        if is_sampled(whole.analysis.e_step):
            raise CannotCutError(
                "A sampled E-step keeps draws for every unit, so it has no blocks."
            )
        template.target = replace(template.target, latent=whole.analysis.integrated)
        a, b = _probe(template, first, pieces["a"]), _probe(template, second, pieces["b"])
    except (ValueError, IndexError, AssertionError) as error:
        if isinstance(error, CannotCutError) and dataset.tangled:
            raise CannotCutError(unsorted(dataset.tangled[0])) from None
        if isinstance(error, UnsupportedModelError):
            raise
        raise CannotCutError(
            f"The model does not take the first {both.rows.stop:,} rows of `data`: {error} Every "
            "shape that depends on the rows must come from a pm.Data, as `shape=y.shape[0]` does."
        ) from error
    if whole.weights.sum() != a.weights.sum() + b.weights.sum():
        raise CannotCutError(
            unsorted(dataset.tangled[0])
            if dataset.tangled
            else "The latents tie the rows together, so blocks of rows would split a unit."
        )
    _check_sum(whole, a, b)
    return a, whole


def _probe(template: Template, cut: Cut, piece: Piece) -> Probe:
    analysis = template.analyse(piece)
    clusters = template.clusters_of_units(analysis.problem, piece)
    weights = template.unit_weights(analysis.problem, piece, clusters, cut.rows.start == 0)
    return Probe(cut, analysis, weights)


def check_parameters(analysis: Analysis, shapes: dict[str, tuple[int, ...]]) -> None:
    """Refuse a block whose parameters are not those of the others."""
    own = parameter_shapes(analysis)
    for name in own | shapes:
        if own.get(name) != shapes.get(name):
            raise CannotCutError(
                f"The shape of the parameter '{name}' depends on which rows are read. Give it a "
                "fixed shape, or list it in `latent=` if it has a value for each row or group."
            )


def parameter_shapes(analysis: Analysis) -> dict[str, tuple[int, ...]]:
    """The shape of each parameter, by name."""
    return {name: parameter.shape for name, parameter in analysis.layout.parameters.items()}


def _check_sum(whole: Probe, *parts: Probe) -> None:
    x = probe_point(whole.analysis.landscape)
    priors = whole.analysis.blueprint.prior.by_factor(x)
    for part in parts:
        check_parameters(part.analysis, parameter_shapes(whole.analysis))
        own = part.analysis.blueprint.prior.by_factor(x)
        for (factor, logp), other in zip(priors.items(), own.values()):
            if not np.array_equal(logp, other, equal_nan=True):
                raise CannotCutError(f"The prior of '{factor.name}' depends on the rows. {REMEDY}")
    total, added = whole.log_likelihood(x), sum(part.log_likelihood(x) for part in parts)
    if not np.isclose(total, added, rtol=1e-10, atol=1e-7):
        name = next(term.name for term in whole.analysis.problem.terms if term.kind == "data")
        raise CannotCutError(
            f"The likelihood of '{name}' is not a sum over blocks of rows: it reads across rows, "
            f"as a mean, a lag or a row number does. {REMEDY}"
        )
