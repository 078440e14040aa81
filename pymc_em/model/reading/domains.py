"""Where the sites of a latent may lie, if its values cannot be listed."""

import warnings
from typing import Any

import numpy as np
import pytensor.scalar as ps
from pymc.distributions import transforms
from pymc.distributions.censored import CensoredRV
from pymc.distributions.custom import CustomSymbolicDistRV
from pymc.distributions.distribution import DiracDeltaRV, support_point
from pymc.distributions.mixture import _BaseMixtureRV
from pymc.distributions.multivariate import ZeroSumNormalRV
from pymc.distributions.truncated import TruncatedRV
from pymc.logprob import transforms as kinds
from pytensor.graph import Constant, Variable
from pytensor.scalar.math import Sigmoid, Softplus
from pytensor.tensor.random.op import RandomVariable
from scipy.special import expit

from pymc_em.graph.freeze import Freezer
from pymc_em.graph.stable import HINGES, operands
from pymc_em.graph.uncompiled import uncompiled
from pymc_em.model.reading.mixtures import unrestricted, with_inputs
from pymc_em.model.types.contrasts import Contrasts
from pymc_em.model.types.variables import Domain


def read_effect_domain(
    rv: Variable, transform: kinds.Transform | None, shape: tuple[int, ...], freezer: Freezer
) -> Domain:
    """The domain of the sites of a continuous variable that is latent as a whole."""
    if isinstance(rv.owner.op, ZeroSumNormalRV):
        return Domain(contrasts=Contrasts.of(shape, rv.owner.op.ndim_supp))
    if _has_point_mass(rv):
        return Domain(
            obstacle="it has a point mass, which an integral would miss. Write it as a function of "
            "a continuous latent, as in `pt.maximum(x, 0)`, or as one times a `Bernoulli` label"
        )
    *others, last = getattr(transform, "transform_list", [transform])
    if isinstance(last, transforms.Ordered) and len(others) < 2 and shape[-1] > 1:
        low, high = constant_limits(next(iter(others), None), rv, freezer) or (np.nan, np.nan)
        # After a logarithm, `positive` would bound the values elsewhere.
        if np.isposinf(high).all() and not np.ndim(low) and not (others and last.positive):
            lows = np.zeros(shape)
            lows[..., 0] = 0 if last.positive else low
            return Domain(lows.ravel(), contrasts=Contrasts.of_gaps(shape, last.ascending))
    return read_domain(rv, transform, shape, freezer)


def _has_point_mass(rv: Variable) -> bool:
    if isinstance(op := rv.owner.op, CustomSymbolicDistRV):
        return bool(operands(op.inner_outputs[rv.index], HINGES))
    if isinstance(op, _BaseMixtureRV):
        return any(map(_has_point_mass, rv.owner.inputs[2:]))
    return isinstance(op, CensoredRV | DiracDeltaRV)


def read_domain(
    rv: Variable, transform: kinds.Transform | None, shape: tuple[int, ...], freezer: Freezer
) -> Domain:
    """The domain of `rv`, from the transform that the model gives it or else PyMC's default."""
    transform = transform or default_transform(rv)
    limits = constant_limits(transform, rv, freezer)
    match transform:
        case kinds.CircularTransform():
            return Domain(-np.pi, np.pi, circular=True)
        case kinds.SimplexTransform():
            return Domain(0.0, simplex=shape[-1])
        case kinds.IntervalTransform() if limits:
            low, high = (np.broadcast_to(bound, shape).ravel() for bound in limits)
            return Domain(low, high)
        case kinds.IntervalTransform():
            return Domain(
                obstacle="its bounds depend on other variables. Give it constant bounds, and "
                "shift or scale it afterwards, as in `upper * pm.Uniform(name, 0, 1)`"
            )
    if limits:
        return Domain(*limits)
    return Domain(
        obstacle=f"{type(transform).__name__} constrains its elements jointly. Write it without "
        "that constraint, or leave it out of `latent=`"
    )


def default_transform(rv: Variable) -> Any:
    """PyMC's, if any. For a `CustomDist` such as `LogitNormal`, the one that its draw shows."""
    if isinstance(op := rv.owner.op, CustomSymbolicDistRV):
        draw = op.inner_outputs[rv.index]
        if operands(draw, Sigmoid):
            return transforms.logodds
        if operands(draw, (ps.Exp, Softplus)):
            return transforms.log
    return transforms._default_transform(op, rv)


def constant_limits(
    transform: kinds.Transform | None, rv: Variable, freezer: Freezer
) -> tuple | None:
    """The bounds that an elementwise transform keeps, if they are constants."""
    match transform:
        case None:
            return -np.inf, np.inf
        case kinds.LogTransform() | transforms.LogExpM1():
            return 0.0, np.inf
        case kinds.LogOddsTransform():
            return 0.0, 1.0
        case kinds.IntervalTransform():
            low, high = map(freezer.value, transform.get_a_and_b(rv.owner.inputs)[:2])
            if low is None or high is None:
                return None
            if isinstance(rv.owner.op, TruncatedRV):  # Its transform knows the cuts, not the ends.
                base = unrestricted(rv)
                own = default_transform(base)
                least, most = constant_limits(own, base, freezer) or (low, high)
                low, high = np.maximum(low, least), np.minimum(high, most)
            return low, high
        case kinds.ChainedTransform(transform_list=[kinds.LogTransform(), last]):
            limits = constant_limits(last, rv, freezer)
            return limits and tuple(map(np.exp, limits))
        case kinds.ChainedTransform(transform_list=[kinds.LogOddsTransform(), last]):
            limits = constant_limits(last, rv, freezer)
            return limits and tuple(map(expit, limits))
    return None


def typical_value(rv: Variable, known: dict[Variable, Variable]) -> np.ndarray | None:
    """`centre_of`, if that is a constant."""
    centre = centre_of(rv, known)
    return centre.data if isinstance(centre, Constant) else None


def centre_of(rv: Variable, known: dict[Variable, Variable]) -> Variable | None:
    """PyMC's support point of `rv`, if it has one, with the `known` graphs for its parents."""
    try:
        # Warning filters belong to the process too, so they need the same turns.
        with uncompiled(), warnings.catch_warnings(action="ignore"):
            freezer = Freezer(known)
            return freezer(support_point(_with_known_size(rv, freezer)))
    except NotImplementedError:
        return None


def _with_known_size(rv: Variable, freezer: Freezer) -> Variable:
    """PyTensor would rewrite a graph of the size for each array that is filled to it."""
    if not isinstance(rv.owner.op, RandomVariable):
        return rv
    rng, size, *parameters = rv.owner.inputs
    return with_inputs(rv, [rng, freezer(size), *parameters])
