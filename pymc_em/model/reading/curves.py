"""Find nonlinear regressions, whose likelihood may be level at the priors' centres.

Those know nothing of the data's units. At a rate of 1, ``exp(-rate * days)`` is zero on every row,
and so is its gradient.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.graph import Variable
from pytensor.graph.traversal import toposort
from pytensor.tensor import TensorConstant
from pytensor.tensor.math import Dot
from pytensor.tensor.random.basic import LogNormalRV

from pymc_em.graph.freeze import Freezer, constant, free_inputs
from pymc_em.graph.stable import operation, passed_on
from pymc_em.model.reading.domains import centre_of
from pymc_em.model.reading.magnitudes import SAMPLE, SATURATING, bent_by, is_data, resized
from pymc_em.model.reading.mixtures import is_custom
from pymc_em.model.types.space import ParameterSpace
from pymc_em.model.types.term import Factor
from pymc_em.model.types.variables import Latent


def read_curves(
    factors: Sequence[Factor],
    latents: Mapping[str, Latent],
    rvs: Mapping[str, Variable],
    space: ParameterSpace,
    typical: np.ndarray,
) -> tuple[np.ndarray, tuple[Factor, ...]]:
    """`typical` in the data's units, and the data's factors that have a curve even from there.

    In those, each effect is at the centre of its prior.
    """
    effects = {name: v.value for name, v in latents.items() if not v.is_label}
    layout, factors = space.layout, [factor for factor in factors if factor.kind != "prior"]

    def is_curve(factor: Factor) -> bool:
        is_zero = {v: not x.any() for v, x in zip(layout.inputs, layout.unpack(typical).values())}
        is_zero |= dict.fromkeys(effects.values(), False)
        # In a density that the user wrote, the response may act as a covariate does.
        by_hand = factor.name not in rvs or is_custom(rvs[factor.name])
        return _has_curve(factor.logp, None if by_hand else factor.response, is_zero)

    if not (effects or any(map(is_curve, factors))):
        return typical, ()
    typical = resized(space, typical, [factor.logp for factor in factors], [*effects.values()])
    curves = [factor for factor in factors if factor.kind == "data" and is_curve(factor)]
    if not (curves and effects):
        return typical, tuple(curves)
    centres: dict[Variable, Variable] = {}
    for name, rv in rvs.items():
        if (value := effects.get(name)) is not None:
            centre = None if latents[name].domain.contrasts else centre_of(rv, centres)
            if isinstance(rv.owner.op, LogNormalRV):  # Its mean would depend on its spread.
                centre = Freezer(centres)(pt.exp(rv.owner.op.dist_params(rv.owner)[0]))
            centre = constant(0.0) if centre is None else centre.astype(value.dtype)
            centres[value] = Freezer()(pt.broadcast_to(centre, value.type.shape))
    pooled = (replace(factor, logp=Freezer(centres)(factor.logp)) for factor in curves)
    known = {*layout.inputs, *(v.value for v in latents.values() if v.is_label)}
    return typical, tuple(f for f in pooled if free_inputs([f.logp]) <= known and is_curve(f))


class _Reads(NamedTuple):
    """What a variable depends on, where the parameters are at their priors' centres."""

    parameters: bool = False
    covariates: bool = False
    scaled: bool = False
    """Whether a covariate is multiplied by a parameter that is not zero."""
    linked: bool = False
    """Whether it reads covariates through a link."""
    zero: bool = False
    curve: bool = False


def _has_curve(logp: Variable, response: np.ndarray | None, is_zero: dict[Variable, bool]) -> bool:
    """Whether a covariate meets a parameter in a nonlinear function.

    A link does not count if the coefficients of its linear predictor start at zero, unless it has
    a coefficient itself or is an angle.
    """
    found = {value: _Reads(parameters=True, zero=zero) for value, zero in is_zero.items()}

    def read(v: Variable) -> _Reads:
        if v not in found:
            is_covariate = is_data(v) and not _is_response(v.data, response)
            zero = isinstance(v, TensorConstant) and not v.data.any()
            found[v] = _Reads(covariates=is_covariate, zero=zero)
        return found[v]

    for node in toposort([logp]):
        op, given = operation(node), [read(v) for v in passed_on(node)]
        merged = _Reads(*map(any, zip(*given, _Reads())))
        bent = bent_by(node, [v for v in passed_on(node) if found[v].covariates])
        curve = any(found.get(v, _Reads()).curve for v in node.inputs) or (
            merged.scaled if isinstance(op, SATURATING) else any(found[v].parameters for v in bent)
        )
        curve |= isinstance(op, ps.Sin | ps.Cos) and merged.linked and merged.parameters
        if isinstance(op, ps.Mul | Dot) and any(own.zero and not own.parameters for own in given):
            merged, curve = _Reads(zero=True), False  # As a process is, at the centre of its prior.
        elif isinstance(op, SATURATING):
            merged = _Reads(merged.parameters, linked=merged.covariates or merged.linked)
        elif isinstance(op, ps.Mul | ps.TrueDiv | ps.Sqr | Dot):
            curve |= merged.linked and any(own.zero and own.parameters for own in given)
            is_shifted = any(own.covariates and own.parameters and not own.zero for own in given)
            zero = given[0].zero if isinstance(op, ps.TrueDiv) else merged.zero
            scaled = is_shifted or (merged.covariates and merged.parameters and not zero)
            merged = merged._replace(scaled=scaled, zero=zero)
        else:
            merged = merged._replace(zero=all(own.zero for own in given))
        found.update(dict.fromkeys(node.outputs, merged._replace(curve=curve)))
    return read(logp).curve


def _is_response(data: np.ndarray, response: np.ndarray | None) -> bool:
    """It may differ where values are missing."""
    if response is None or data.size != response.size:
        return False
    at = slice(None, None, data.size // SAMPLE | 1)
    return bool(np.mean(data.flat[at] == response.flat[at]) > 0.5)
