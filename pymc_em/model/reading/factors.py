"""The complete-data log-probability as a list of factors, each a frozen graph."""

from collections.abc import Iterator, Mapping
from itertools import count

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.multivariate import ZeroSumNormalRV
from pytensor.graph import Variable
from pytensor.graph.traversal import ancestors
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.random.basic import CategoricalRV

from pymc_em.errors import UnsupportedModelError
from pymc_em.graph.freeze import Freezer, ShapeMismatchError, constant, free_inputs
from pymc_em.graph.replace import with_values
from pymc_em.model.reading.chains import read_chain
from pymc_em.model.reading.constraints import FiniteValues
from pymc_em.model.reading.domains import read_domain
from pymc_em.model.reading.flow import size_of
from pymc_em.model.reading.gaps import splits_draws
from pymc_em.model.reading.marginals import density
from pymc_em.model.reading.mixtures import (
    Observation,
    component_counts,
    is_custom,
    log_weight,
    support_ndim,
    unmix,
    with_inputs,
)
from pymc_em.model.reading.potentials import PotentialRole, assign_potentials, require_decided
from pymc_em.model.reading.roles import Roles
from pymc_em.model.reading.summands import summands
from pymc_em.model.reading.summed import find_mixture, find_response
from pymc_em.model.types.term import Factor, Kind
from pymc_em.model.types.variables import Latent, ModelVariable


class FactorReader:
    """Writes the factors of a model, and adds the labels of its mixtures to the latents."""

    def __init__(self, model: pm.Model, roles: Roles, declared: Mapping[str, str]):
        self.model, self.roles, self.declared = model, roles, declared
        self.potentials: dict[str, PotentialRole] = {}
        self.freezer = Freezer(checks=model.check_bounds)
        self._values = {source.handle: roles.values[source.name] for source in roles.sources}
        self._conditionals: dict[Variable, Variable] = {}

    def in_values(self, variables: list[Variable]) -> list[Variable]:
        """The graphs with each random variable of the model replaced by its value."""
        return with_values(variables, self._values)

    def conditional(self, source: ModelVariable) -> Variable:
        """The source's distribution given the values of its parents."""
        if (rv := source.rv) not in self._conditionals:
            self._conditionals[rv] = with_inputs(rv, self.in_values(rv.owner.inputs))
        return self._conditionals[rv]

    def factors(self, priors: bool) -> list[Factor]:
        factors = []
        for source in self.roles.sources:
            if source.name not in self.roles.parameters:
                try:
                    factors += self._of_variable(source)
                except ShapeMismatchError as error:
                    raise ValueError(
                        f"In '{source.name}', {error}. Give `pm.set_data` or `data=` every array "
                        "that has a value for each row, and take the latents' shapes from those."
                    ) from None
            elif priors or source.discrete:
                logp = self._frozen(source.name, self._density(source))
                kind: Kind = "latent" if source.discrete or self._has_latents(logp) else "prior"
                factors.append(Factor(source.name, kind, logp))
        return factors + list(self._of_potentials(priors))

    def _of_potentials(self, priors: bool) -> Iterator[Factor]:
        graphs = {v.name: self._frozen(v.name, *self.in_values([v])) for v in self.model.potentials}
        self.potentials = assign_potentials(
            self.model, self.roles, graphs, self.declared, lambda s: self.freezer(self._density(s))
        )
        if not priors:
            require_decided(self.potentials, 'objective="mle"')
        for name, (role, _, is_data) in self.potentials.items():
            logp = graphs[name]
            kind: Kind = "data" if is_data else "latent" if self._has_latents(logp) else "prior"
            if role == "prior" and not priors:
                continue
            if kind == "prior" and (values := FiniteValues(logp)).is_indicator:
                margins = values.margins(logp, frozenset([0.0]))
                yield Factor(name, kind, logp, margins=tuple(map(self.freezer, margins)))
            elif kind == "data":
                yield from self._of_data(name, logp, self.model.named_vars_to_dims.get(name))
            else:
                yield from (Factor(name, kind, part) for part in summands(logp))

    def _of_data(self, name: str, logp: Variable, dims: tuple | None) -> Iterator[Factor]:
        """A likelihood whose rows and observed values only its graph can tell."""
        parts = list(summands(logp))
        is_alone = sum(size_of(part) > 1 for part in parts) == 1
        for part in parts:
            while part.owner and isinstance(part.owner.op, DimShuffle) and part.owner.op.augment:
                part = part.owner.inputs[0]  # As `keepdims` leaves it.
            own = dims if part.type.shape == logp.type.shape[: part.ndim] else None
            label_factors, rest = self._with_label(name, part, own, is_alone=is_alone)
            yield from label_factors
            labelled = len(parts) == 1 and any(v.is_label for v in self._latents_in(rest))
            yield Factor(
                name, "data", rest, find_response(rest) if label_factors or labelled else None
            )

    def _with_label(
        self,
        name: str,
        logp: Variable,
        dims: tuple | None,
        empty: np.ndarray | None = None,
        is_alone: bool = True,
    ) -> tuple[list[Factor], Variable]:
        """If `logp` sums a mixture by hand, the factor of a new label and `logp` given that."""
        if (mixture := find_mixture(logp, self._upper_limit if is_alone else None)) is None:
            return [], logp
        names = (f"{name}_component{number if number > 1 else ''}" for number in count(1))
        free = next(n for n in names if n not in self.model.named_vars | self.roles.latents)
        label = self._label(free, logp.type.shape, dims, mixture.n_components)
        log_weight, rest = mixture.given(label.value, empty)
        return [Factor(free, "latent", log_weight)], rest

    def _upper_limit(self, value: Variable) -> float:
        """That of a parameter which cannot be negative, and NaN for anything else."""
        for source in self.roles.sources:
            if source.name in self.roles.parameters and self.roles.values[source.name] is value:
                transform = self.model.rvs_to_transforms[source.handle]
                domain = read_domain(source.rv, transform, source.shape, Freezer())
                if np.min(domain.low) >= 0:
                    return 1.0 if domain.simplex else np.max(domain.high)
        return np.nan

    def _observation(self, source: ModelVariable) -> Observation:
        gaps = self.roles.gaps.get(source.name)
        if gaps is not None and splits_draws(gaps, support_ndim(source.rv)):
            return Observation(self.roles.values[source.name], constant(~gaps))
        return Observation(self.roles.values[source.name])

    def _density(self, source: ModelVariable) -> Variable:
        try:
            return density(self.conditional(source), self._observation(source))
        except NotImplementedError as error:
            raise UnsupportedModelError(
                f"PyMC has no log-probability for '{source.name}', and EM needs one. "
                "Give its distribution a `logp`, or write a chain of finitely many states as a "
                "pymc_em.MarkovChain."
            ) from error

    def _of_variable(self, source: ModelVariable) -> list[Factor]:
        name, rv, value = source.name, self.conditional(source), self.roles.values[source.name]
        latent = self.roles.latents.get(name)
        counts = [] if latent and latent.is_label else component_counts(rv, self.freezer)
        batch = source.shape[: len(source.shape) - support_ndim(rv)]
        labels = [
            self._label(f"{name}_{'sub' * depth}component", batch, source.dims, n_states)
            for depth, n_states in enumerate(counts)
        ]
        if source.scaling != 1 and (labels or latent or self._has_latents(rv)):
            raise UnsupportedModelError(
                f"`total_size` scales the log-probability of '{name}' by {source.scaling:g}, but "
                "the latents that it depends on are integrated out for the rows that are there. "
                "Remove it, and pass all the rows as `data=` or weight these with `freq_weights=`."
            )
        factors, inner, draw = [], [label.value for label in labels], None
        if labels:
            unmixed = unmix(rv, self._observation(source), inner, self.freezer, density)
            logp = unmixed.chosen
            for label, choice in zip(labels, unmixed.choices):
                factors.append(Factor(label.name, "latent", self._frozen(name, choice)))
        elif latent and (chain := read_chain(rv, self.freezer)):
            logp, *others = chain.factors(value)
            factors += [Factor(name, "latent", self._frozen(name, part)) for part in others]
        elif latent and type(rv.owner.op) is CategoricalRV:
            logp = log_weight(self.freezer(rv.owner.inputs[-1]), self.freezer(value))
        elif latent and (contrasts := latent.domain.contrasts) and _sums_to_zero(rv):
            # Element by element, so that the covariances behind each one's `sd` are computed.
            normal = pm.Normal.dist(0.0, rv.owner.op.dist_params(rv.owner)[0])
            logp = pm.logp(normal, contrasts.graph(latent.value, with_means=True), warn_rvs=False)
        else:
            logp = self._density(source)
        if source.scaling != 1:
            logp = logp * constant(source.scaling)
        custom = is_custom(rv) and not latent and not labels
        if custom and (logp := self._frozen(name, logp)).type.shape == source.shape[: logp.ndim]:
            gaps = self.roles.gaps.get(name)
            empty = None if gaps is None else gaps.all(tuple(range(logp.ndim, gaps.ndim)))
            factors, logp = self._with_label(name, logp, source.dims, empty)
        if name in self.roles.gaps:
            logp, draw = self._without_gaps(source, logp), (rv, tuple(inner))
        logp = self._frozen(name, logp)
        if latent and source.data is not None:
            agrees = pt.eq(value, constant(source.data)) | constant(source.missing)
            kind: Kind = "latent" if name in self.roles.parents else "data"
            factors.append(Factor(name, kind, self.freezer(pt.switch(agrees, 0.0, -np.inf))))
        if latent:
            first, *others = summands(logp)
            if latent.domain.contrasts and (shift := latent.domain.contrasts.log_jacobian):
                first += constant(shift * latent.size / np.prod(first.type.shape))
            return factors + [Factor(name, "latent", part) for part in (first, *others)]
        by_draw = logp.ndim or (not batch and (labels or not self._has_latents(logp)))
        if logp.type.shape == source.shape[: logp.ndim] and (by_draw or draw):
            return [*factors, Factor(name, "data", logp, source.data, source.missing, draw)]
        if custom:
            return factors + list(self._of_data(name, logp, None))
        return factors + [Factor(name, "data", part) for part in summands(logp)]

    def _label(self, name: str, batch: tuple, dims: tuple | None, n_states: int) -> Latent:
        if name in self.model.named_vars:
            mixture = name.rpartition("_")[0]
            raise ValueError(f"The label inside '{mixture}' is named '{name}': rename '{name}'.")
        value = pt.TensorType("int64", batch)(name)
        dims = dims and dims[: len(batch)]
        self.roles.latents[name] = Latent(name, value, dims, np.arange(n_states))
        return self.roles.latents[name]

    def _without_gaps(self, source: ModelVariable, logp: Variable) -> Variable:
        gaps = self.roles.gaps[source.name]
        empty = gaps.all(tuple(range(logp.ndim, gaps.ndim)))
        if empty.all():  # Zero, but its rows must still read their latents to be predicted.
            return pt.switch(pt.isnan(logp), -0.0, 0.0)
        return pt.switch(constant(empty), 0.0, logp)

    def _frozen(self, name: str, logp: Variable) -> Variable:
        frozen = self.freezer(logp)
        known = {q.value for q in (*self.roles.parameters.values(), *self.roles.latents.values())}
        if not free_inputs([frozen]) <= known:
            raise UnsupportedModelError(
                f"'{name}' depends on a random value that is not a variable of the model, "
                "such as a `.dist()` used as a parameter. Give that value a name. A `scan` "
                "must get the variables of the model as its arguments."
            )
        return frozen

    def _has_latents(self, graph: Variable) -> bool:
        return bool(self._latents_in(graph))

    def _latents_in(self, graph: Variable) -> list[Latent]:
        read = set(ancestors([graph]))
        return [latent for latent in self.roles.latents.values() if latent.value in read]


def _sums_to_zero(rv: Variable) -> bool:
    return isinstance(rv.owner.op, ZeroSumNormalRV)
