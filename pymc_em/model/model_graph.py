"""Everything that is read from the PyMC model, before any of it is split into rows."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pymc as pm
from pytensor.graph import Constant, Variable
from pytensor.graph.traversal import ancestors
from pytensor.tensor.extra_ops import CumOp

from pymc_em.errors import UnsupportedModelError
from pymc_em.graph.freeze import Freezer, constant
from pymc_em.graph.function import Function
from pymc_em.model.parameters.lkj import is_lkj, lkj_density
from pymc_em.model.parameters.points import read_values
from pymc_em.model.parameters.prior import Prior
from pymc_em.model.parameters.supports import own_initial_value, read_support
from pymc_em.model.reading.curves import read_curves
from pymc_em.model.reading.deterministics import read_deterministics
from pymc_em.model.reading.domains import typical_value
from pymc_em.model.reading.factors import FactorReader
from pymc_em.model.reading.gaps import nan_covariates
from pymc_em.model.reading.integrated import choose_latents
from pymc_em.model.reading.leaves import without_leaves
from pymc_em.model.reading.named_axes import with_plain_tensors
from pymc_em.model.reading.potentials import PotentialRole
from pymc_em.model.reading.roles import assign_roles
from pymc_em.model.reading.variables import read_sources
from pymc_em.model.reading.walks import with_summed_steps
from pymc_em.model.types.space import Layout, ParameterSpace, TransformKind
from pymc_em.model.types.term import Factor
from pymc_em.model.types.variables import Latent, ModelVariable
from pymc_em.settings import ModelOptions


@dataclass(frozen=True, eq=False)
class ModelGraph:
    """A model's variables and frozen graphs, for the data that it holds now."""

    space: ParameterSpace
    ordered_space: ParameterSpace | None
    """The space that keeps ordered transforms, if `space` leaves any out."""
    latents: tuple[Latent, ...]
    leaves: tuple[str, ...]
    """The continuous latents that need no integral, as no data depend on them."""
    sources: tuple[ModelVariable, ...]
    factors: tuple[Factor, ...]
    """The factors of the complete-data likelihood."""
    curves: tuple[Factor, ...]
    """Those that are nonlinear in a covariate, with each effect at its prior's centre."""
    prior: Prior
    typical: np.ndarray
    """`x` at the priors' support points, but for those that do not suit the data's units."""
    own_start: np.ndarray
    """The variables' own `initval=`, NaN where there is none."""
    deterministics: dict[str, Variable]
    """Those that depend on parameters and data alone."""
    latent_deterministics: dict[str, Variable]
    """Those that also depend on latents."""
    reasons: dict[str, str]
    """Why each free variable is a parameter or a latent."""
    potentials: dict[str, PotentialRole]
    nan_covariates: dict[str, str]
    """For each variable or Potential that reads an array with NaN in it, that array in words."""

    @property
    def layout(self) -> Layout:
        return self.space.layout

    @property
    def observed(self) -> list[ModelVariable]:
        """The variables that have data, each whole even if some of them are missing."""
        return [source for source in self.sources if source.data is not None]

    @property
    def incomplete(self) -> list[ModelVariable]:
        """Those with missing values."""
        return [source for source in self.sources if source.missing is not None]

    def accumulates(self, names: Collection[str]) -> bool:
        """Whether the named factors hold a running sum or product, as stick-breaking does."""
        graphs = [f.logp for f in (*self.factors, *self.prior.factors) if f.name in names]
        return any(v.owner and isinstance(v.owner.op, CumOp) for v in ancestors(graphs))

    def deterministics_at(
        self, x: np.ndarray, var_names: Collection[str] | None
    ) -> dict[str, np.ndarray]:
        """The deterministics among `var_names`, at `x` (..., P), with its leading axes."""
        names = [name for name in self.deterministics if var_names is None or name in var_names]
        return dict(zip(names, self._function(names)(x))) if names else {}

    def elements_of(self, name: str) -> Callable[[np.ndarray], np.ndarray]:
        """From `x` (point, P) to a parameter or a deterministic, as (point, element)."""
        if name in self.layout.slices:
            return lambda x: x[:, self.layout.slices[name]]
        function = self._function([name])
        return lambda x: function(x)[0].reshape(len(x), -1)

    def _function(self, names: list[str]) -> Callable[[np.ndarray], list[np.ndarray]]:
        graphs = [self.deterministics[name] for name in names]
        function = Function(self.layout.inputs, graphs)

        def values(x: np.ndarray) -> list[np.ndarray]:
            results = function(*self.layout.unpack(x).values())
            cores = (np.shape(r)[np.ndim(r) - graph.ndim :] for r, graph in zip(results, graphs))
            return [np.broadcast_to(r, x.shape[:-1] + c).copy() for r, c in zip(results, cores)]

        return values


def read_model(model: pm.Model, target: ModelOptions, keep_leaves: bool = False) -> ModelGraph:
    """Read `model`, which is left as it was. `keep_leaves` treats them as other latents."""
    model, shapes, fixed = with_plain_tensors(model), Freezer(), target.fixed
    sources = read_sources(model, shapes)
    integrated, reasons = choose_latents(model, sources, target.latent, fixed, shapes)
    kept = sources if keep_leaves else without_leaves(model, sources, integrated, fixed, shapes)
    roles = assign_roles(model, kept, integrated, fixed, shapes)
    while True:
        reader = FactorReader(model, roles, target.potentials)
        factors = reader.factors(priors=target.objective == "map")
        if not (summed := with_summed_steps(roles, factors)):
            break
        roles = summed
    if not any(factor.kind == "data" for factor in factors):
        raise ValueError("The model has no data: give a variable `observed=`, or add a Potential.")

    layout, freezer = Layout(list(roles.parameters.values())), reader.freezer
    rvs = {source.name: reader.conditional(source) for source in roles.sources}
    stated = {
        name: freezer(lkj_density(rvs[name], parameter.value))
        for name, parameter in roles.parameters.items()
        if is_lkj(rvs[name])
    }
    factors = [replace(f, logp=stated[f.name]) if f.name in stated else f for f in factors]
    transforms = {name: model.rvs_to_transforms[model[name]] for name in roles.parameters}
    supports = {
        name: read_support(parameter, rvs[name], transforms[name], layout, freezer)
        for name, parameter in roles.parameters.items()
    }
    held = read_values("fixed", fixed, layout, supports)
    space = ParameterSpace(layout, supports, held)
    ordered = {
        name: read_support(parameter, rvs[name], transforms[name], layout, freezer, True)
        for name, parameter in roles.parameters.items()
        if supports[name].order and np.isnan(held[layout.slices[name]]).all()
    }
    if target.objective == "mle":
        _check_estimable(factors, space)

    given = {name: own_initial_value(model, model[name], shapes) for name in roles.parameters}
    own: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
    deterministics, of_latents = read_deterministics(model, sources, reader)
    chains = {name for name, latent in roles.latents.items() if latent.times is not None}
    leaves = integrated - roles.latents.keys()
    typical = _typical(space, {n: rv for n, rv in rvs.items() if n not in chains}, roles.values)
    typical, curves = read_curves(factors, roles.latents, rvs, space, typical)
    return ModelGraph(
        space,
        ParameterSpace(layout, supports | ordered, held) if ordered else None,
        tuple(roles.latents.values()),
        tuple(s.name for s in sources if s.name in leaves and not s.discrete),
        tuple(roles.sources),
        tuple(factor for factor in factors if factor.kind != "prior"),
        curves,
        Prior(layout, tuple(factor for factor in factors if factor.kind == "prior")),
        typical,
        layout.pack(
            {n: np.broadcast_to(own.get(n, np.nan), p.shape) for n, p in roles.parameters.items()}
        ),
        deterministics,
        of_latents,
        reasons,
        reader.potentials,
        nan_covariates(model, sources),
    )


def _check_estimable(factors: list[Factor], space: ParameterSpace) -> None:
    used = set(ancestors([factor.logp for factor in factors]))
    for name, block in space.blocks.items():
        if block.stop > block.start and space.layout.parameters[name].value not in used:
            raise UnsupportedModelError(
                f"'{name}' cannot be estimated: it does not enter the likelihood, and "
                'objective="mle" drops the priors. If it governs other variables, integrate those '
                'out with `latent=`; otherwise hold it with `fixed=`, or use objective="map".'
            )


def _typical(
    space: ParameterSpace, rvs: dict[str, Variable], values: dict[str, Variable]
) -> np.ndarray:
    layout = space.layout
    known: dict[Variable, Variable] = {}
    with np.errstate(all="ignore"):
        centre = space.constrain(np.zeros(space.size))
    x = centre.copy()
    needed = {*layout.inputs}
    for name, rv in reversed(rvs.items()):
        needed.update(ancestors([rv]) if values[name] in needed else ())
    for name, rv in rvs.items():
        if values[name].owner or isinstance(values[name], Constant) or values[name] not in needed:
            continue
        value = typical_value(rv, known)
        if name in layout.parameters:
            if value is not None and np.isfinite(value).all():
                x[layout.slices[name]] = np.broadcast_to(value, layout.parameters[name].shape).flat
            value = layout.value(space.with_fixed(x), name)
        if value is not None:
            known[values[name]] = constant(np.broadcast_to(value, values[name].type.shape))
    u = space.unconstrain(x)
    inside = np.isfinite(u) & ((space.scale == TransformKind.IDENTITY) | (np.abs(u) < 29))
    return space.constrain(np.where(inside, u, 0.0))
