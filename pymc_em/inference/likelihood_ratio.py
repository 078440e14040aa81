"""The likelihood-ratio test, with its null distribution simulated or asymptotic."""

import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any

import numpy as np
import pymc as pm
from scipy.special import chdtrc

from pymc_em.analysis import Analysis
from pymc_em.em import EM, estimator_of, reissue
from pymc_em.errors import DegenerateFitError, UncertaintyWarning
from pymc_em.estep.undetermined import improper_latents
from pymc_em.estimator import Estimator
from pymc_em.inference.comparison.criteria import check_comparable
from pymc_em.inference.copies import REMEDY, Layer, WeightedReplicates
from pymc_em.inference.draws import spawn_seeds, tracked
from pymc_em.inference.fitted import require_in_memory
from pymc_em.inference.refit import best_run, in_chunks, refit_each
from pymc_em.inference.replicas import Replica
from pymc_em.inference.simulation import Simulator
from pymc_em.model.reading.potentials import require_decided
from pymc_em.model.types.space import TransformKind
from pymc_em.model.types.variables import ModelVariable
from pymc_em.optimize.context import SearchContext
from pymc_em.optimize.solvers.run import Run
from pymc_em.results.restricted import restriction
from pymc_em.settings import SearchOptions, check_choice, check_count

TOL = 1e-5
TIED = 1e-4
"""Statistics this close differ by the stopping rule alone."""
NOT_NESTED = 0.01
"""In nats."""


@dataclass(frozen=True, eq=False)
class LikelihoodRatioTest:
    """The outcome of `lr_test`.

    Examples
    --------
    >>> def build(shape):  # One mean, or a mean for each column.
    ...     with pm.Model() as model:
    ...         pm.Normal("y", pm.Flat("mu", shape=shape), 1, observed=[[0, 2], [0, 2]])
    ...     return model
    >>> test = pymc_em.lr_test(build(1), build(2), method="chi2", progressbar=False)
    >>> round(test.statistic, 2), test.df, round(test.pvalue, 3)
    (4.0, 1, 0.046)
    """

    statistic: float
    """Twice the gain in log-likelihood from the null to the alternative, and at least zero."""
    pvalue: float
    """The chance of as large a gain under the null. Among replicates, the data count as one."""
    n_failed: int
    """The replicates on which either model had no proper optimum."""
    replicates: np.ndarray = field(repr=False)
    """The statistic of each: zero where the alternative failed, and NaN where the null did."""
    df: int | None = None
    """Under "chi2", how many more parameters the alternative has."""


def lr_test(
    null: pm.Model | EM,
    alternative: pm.Model | EM,
    draws: int = 200,
    *,
    method: str = "bootstrap",
    n_starts: int | None = None,
    random_seed: Any = None,
    progressbar: bool = True,
    **options: Any,
) -> LikelihoodRatioTest:
    """Test a model against a larger one.

    Parameters
    ----------
    null, alternative : pm.Model or EM
        Models of the same data. An `EM` keeps its own settings.
    draws : int
        How many data sets to simulate. The least p-value is ``1 / (draws + 1)``.
    method : {"bootstrap", "chi2"}
        "bootstrap" simulates the statistic from the null's own fit, which needs no theory. "chi2"
        is the asymptotic test for nested models. If the alternative adds one random effect, whose
        variance is zero under the null, it mixes two chi-squared distributions equally. It does
        not hold for a number of components, and refuses that.
    n_starts : int, optional
        For every fit, to the data and to the replicates alike. By default the search adapts.
    random_seed : int or Generator, optional
    progressbar : bool
    **options
        As for `EM`, for a model that is not one yet. `objective` defaults to "mle" here.

    Returns
    -------
    LikelihoodRatioTest

    Examples
    --------
    >>> y = np.linspace(-1, 2, 10)
    >>> with pm.Model() as null:
    ...     _ = pm.Normal("y", 0, pm.HalfNormal("sigma"), observed=y)
    >>> with pm.Model() as alternative:
    ...     _ = pm.Normal("y", pm.Flat("mu"), pm.HalfNormal("sigma"), observed=y)
    >>> round(pymc_em.lr_test(null, alternative, method="chi2").pvalue, 2)
    0.12
    """
    check_choice("method", method, "bootstrap", "chi2")
    check_count("draws", draws)
    search, rng = SearchOptions(n_starts, tol=TOL), np.random.default_rng(random_seed)
    small, large = (_estimator(model, options) for model in (null, alternative))
    with small.working():
        both = {"null": small.analysis, "alternative": large.analysis}
        check_comparable({name: restriction(own) for name, own in both.items()})
    if method == "chi2":
        return _asymptotic(small, large, n_starts, rng)
    with small.working():
        names = _matching_data(small.analysis, large.analysis)
        replicas = Replica.of(small.analysis), Replica.of(large.analysis)
        _check_copies(replicas[0].copies, replicas[1].copies, names)
        base = best_run(small.analysis.context, search, rng)
        simulator = Simulator.of(small.analysis, base.points[-1])
        notes = []
        try:
            statistic = _gain(base, best_run(large.analysis.context, search, rng))
        except DegenerateFitError as error:
            statistic = 0.0
            notes.append(f"The alternative gains nothing, as it cannot be fitted: {error}")
        contexts = small.analysis.context, large.analysis.context
        job = _Replicate(contexts, simulator, *replicas, names, search)
        executor = (large if large.executor.client else small).executor
        chunks = executor.map(job, in_chunks(contexts[1], spawn_seeds(rng, draws)))
        found = tracked(chain.from_iterable(chunks), draws, "Test", progressbar)
    replicates, failed = map(np.array, zip(*found))
    valid = replicates[~np.isnan(replicates)]
    if not valid.size:
        raise DegenerateFitError(f"The null has no proper optimum on any of {draws} replicates.")
    if dropped := draws - valid.size:
        notes.append(
            f"On {dropped} of {draws} replicates the null had no proper optimum; they are left out."
        )
    if no_gain := failed.sum() - dropped:
        notes.append(
            f"On {no_gain} of {draws} replicates the alternative had no proper optimum; they count "
            "as no gain."
        )
    if notes:
        warnings.warn(" ".join(notes), UncertaintyWarning, stacklevel=2)
    pvalue = (1 + np.sum(valid >= statistic - TIED)) / (1 + valid.size)
    return LikelihoodRatioTest(statistic, float(pvalue), int(failed.sum()), replicates)


def _asymptotic(
    small: Estimator, large: Estimator, n_starts: int | None, rng: np.random.Generator
) -> LikelihoodRatioTest:
    null, alternative = small.analysis, large.analysis
    _matching_data(null, alternative)
    if not np.array_equal(null.target.freq_weights, alternative.target.freq_weights):
        raise ValueError("The two models need the same freq_weights.")
    instead = 'so the statistic is not chi-squared. Use method="bootstrap".'
    if _components(null) != _components(alternative):
        raise ValueError(f"The models differ in their number of components, {instead}")
    fits = []
    for estimator in (small, large):
        fit, raised = estimator.fit(
            n_starts=n_starts, random_seed=rng, progressbar=False, var_names=[]
        )
        fits.append(fit)
        reissue(raised)
    gain, extra = (
        np.diff([fit["optimizer_result"][name].item() for fit in fits]).item()
        for name in ("log_likelihood", "n_params")
    )
    outcomes = (fit["optimizer_result"].to_dataset() for fit in fits)
    noise = sum(float(outcome.get("log_likelihood_mcse", 0)) for outcome in outcomes)
    if extra < 1 or gain < -NOT_NESTED - 3 * noise:
        fault = "has no more parameters than" if extra < 1 else "fits worse than"
        raise ValueError(
            f"The alternative {fault} the null, which is therefore not nested in it. Check the "
            "order of the two, or use `compare`."
        )
    at_zero = min(_n_variances(alternative) - _n_variances(null), extra)
    if at_zero > 1:
        raise ValueError(f"The null puts {at_zero} variances at zero, {instead}")
    statistic = 2 * gain if 2 * gain > TIED else 0.0
    dfs = (extra, extra - 1) if at_zero == 1 else (extra,)
    pvalue = np.mean([chdtrc(df, statistic) if df else statistic == 0 for df in dfs])
    return LikelihoodRatioTest(statistic, float(pvalue), 0, np.empty(0), extra)


def _components(analysis: Analysis) -> Counter[int]:
    """How many labels there are with each number of states, apart from missing data."""
    data, counts = {source.name for source in analysis.model_graph.observed}, Counter[int]()
    for label in analysis.problem.labels:
        if label.n_states > 1 and label.name not in data:
            counts[label.n_states] += label.size
    return counts


def _n_variances(analysis: Analysis) -> int:
    """The columns of random effects, less the scales that are held at zero."""
    names = set(analysis.integrated) - set(improper_latents(analysis.model_graph))
    effects = [latent for latent in analysis.problem.latents if latent.name in names]
    space = analysis.space
    held = sum(
        np.sum((support.scale == TransformKind.LOG) & (space.layout.value(space.fixed, name) == 0))
        for name, support in space.supports.items()
    )
    return int(sum(latent.size // max(latent.shape, default=1) for latent in effects) - held)


@dataclass(frozen=True, eq=False)
class _Replicate:
    contexts: tuple[SearchContext, SearchContext]
    simulator: Simulator
    null: Replica
    alternative: Replica
    names: dict[str, str]
    """For each observed variable of the alternative, its name in the null."""
    options: SearchOptions

    def __call__(self, seeds: Sequence[int]) -> list[tuple[float, bool]]:
        """Each statistic, and whether either fit failed."""
        rngs, (small, large) = list(map(np.random.default_rng, seeds)), self.contexts
        simulated = [self.null.simulate(self.simulator, rng) for rng in rngs]
        bases = refit_each(small, list(map(self.null, simulated)), self.options, rngs)
        kept = [number for number, base in enumerate(bases) if base]
        datasets = [self.alternative(list(map(self._renamed, simulated[n]))) for n in kept]
        larger = dict(zip(kept, refit_each(large, datasets, self.options, [rngs[n] for n in kept])))
        return [
            (np.nan, True)
            if not base
            else (_gain(base, run), False)
            if (run := larger[n])
            else (0.0, True)
            for n, base in enumerate(bases)
        ]

    def _renamed(self, layer: Layer) -> Layer:
        return replace(layer, data={own: layer.data[name] for own, name in self.names.items()})


def _estimator(model: pm.Model | EM, options: dict[str, Any]) -> Estimator:
    if not isinstance(model, pm.Model | EM):
        raise ValueError(f"lr_test takes two models or EMs, not a {type(model).__name__}.")
    estimator = estimator_of(model, **{"objective": "mle", **options})
    require_in_memory(estimator.analysis, "lr_test")
    require_decided(estimator.analysis.model_graph.potentials, "lr_test")
    return estimator


def _gain(null: Run, alternative: Run) -> float:
    return max(2 * float(alternative.log_likelihoods[-1] - null.log_likelihoods[-1]), 0.0)


def _matching_data(null: Analysis, alternative: Analysis) -> dict[str, str]:
    """Pair the observed variables by their values, and by name among equal ones."""
    left, names = null.model_graph.observed, {}
    for source in alternative.model_graph.observed:
        equal = [other for other in left if _same_values(source, other)]
        if not equal:
            raise ValueError(
                f"The alternative observes '{source.name}', but no variable of the null has the "
                "same values. The test needs two models of the same data, in the same shape."
            )
        match = next((other for other in equal if other.name == source.name), equal[0])
        names[source.name] = match.name
        left.remove(match)
    if left:
        raise ValueError(f"The null observes '{left[0].name}', but the alternative does not.")
    return names


def _check_copies(
    null: WeightedReplicates | None, alternative: WeightedReplicates | None, names: dict[str, str]
) -> None:
    if not null and not alternative:
        return
    if not (null and alternative and np.array_equal(null.counts, alternative.counts)) or any(
        (alternative.of_values[own] != null.of_values[name]).any() for own, name in names.items()
    ):
        raise ValueError(f"The two models need the same freq_weights on the same units. {REMEDY}")


def _same_values(a: ModelVariable, b: ModelVariable) -> bool:
    return np.array_equal(a.data, b.data) and np.array_equal(a.missing, b.missing)  # type: ignore[arg-type]
