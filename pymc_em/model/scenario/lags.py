"""An observed series as a regression on its own earlier values."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from pymc.distributions.timeseries import GARCH11RV, AutoRegressiveRV, EulerMaruyamaRV, RandomWalkRV
from pytensor.graph import Variable


def given_earlier_steps(rv: Variable, data: np.ndarray) -> Variable:
    """Each step of a series with normal steps, given those before it. Any other `rv` is returned.

    `data` has NaN for gaps. The first steps, which have too few before them, get a mean of NaN.
    """
    op, inputs = rv.owner.op, rv.owner.inputs
    if isinstance(op, AutoRegressiveRV):
        rho = inputs[0][..., int(op.constant_term) :]
        constant = inputs[0][..., 0] if op.constant_term else pt.as_tensor(0.0)
        return _autoregression(constant, [rho[..., i] for i in range(op.ar_order)], inputs[1], data)
    if isinstance(op, RandomWalkRV) and isinstance((step := inputs[1].owner).op, pm.Normal):
        drift, sigma = step.op.dist_params(step)
        if all(v.type.shape[:1] in ((), (1,)) for v in (drift, sigma)):  # The same at each step.
            drift, sigma = (pt.atleast_1d(v)[0] for v in (drift, sigma))
            return _autoregression(drift, [pt.as_tensor(1.0)], sigma, data)
    if isinstance(op, EulerMaruyamaRV):
        last = _lagged(data, 1)
        drift, spread = op.sde_fn(pt.as_tensor(last), *(v[..., None] for v in inputs[2:-1]))
        return pm.Normal.dist(last + op.dt * drift, pt.sqrt(op.dt) * spread)
    return _garch(*inputs[:4], data=data) if isinstance(op, GARCH11RV) else rv


def _lagged(data: np.ndarray, lag: int) -> np.ndarray:
    return np.concatenate([np.full(data[..., :lag].shape, np.nan), data[..., :-lag]], -1)


def _by_step(data: np.ndarray) -> list[Variable]:
    """The values, with zero for a gap, and whether each was seen. Time comes first."""
    data = np.moveaxis(data, -1, 0)
    return [pt.as_tensor(np.nan_to_num(data)), pt.as_tensor(1.0 * ~np.isnan(data))]


def _autoregression(
    constant: Variable, rho: list[Variable], sigma: Variable, data: np.ndarray
) -> Variable:
    """Across gaps, by a Kalman filter whose state is the latest values."""
    lags = [_lagged(data, lag + 1) for lag in range(len(rho))]
    if not np.isnan(data).any():
        mean = pt.add(constant[..., None], *(own[..., None] * lag for own, lag in zip(rho, lags)))
        return pm.Normal.dist(mean, sigma[..., None])

    def step(value: Variable, seen: Variable, *rest: Variable) -> list[Variable]:
        state, covariance, transition, shift, noise = rest
        state = shift + (transition * state[..., None, :]).sum(-1)
        covariance = noise + transition @ covariance @ transition.mT
        mean, variance = state[..., 0], covariance[..., 0, 0]
        gain = covariance[..., 0] * (seen / variance)[..., None]
        state = state + gain * (value - mean)[..., None]
        return [state, covariance - gain[..., None] * covariance[..., :1, :], mean, variance]

    identity, zeros = np.eye(len(rho)), np.zeros((*data.shape[:-1], len(rho), len(rho)))
    first_row = pt.add(
        zeros, *(r[..., None, None] * np.outer(identity[0], i) for r, i in zip(rho, identity))
    )
    system = [
        first_row + np.eye(len(rho), k=-1),
        constant[..., None] * identity[0],
        sigma[..., None, None] ** 2 * np.outer(identity[0], identity[0]),
    ]
    starts = [pt.as_tensor(zeros[..., 0]), pt.as_tensor(zeros), None, None]
    found = pytensor.scan(step, _by_step(data), starts, system, return_updates=False)
    mean, variance = (pt.moveaxis(own, 0, -1) for own in found[2:])
    # The state is known, whatever it began as, once all of it has been seen.
    known = np.logical_or.accumulate(~np.isnan(sum(lags)), -1)
    return pm.Normal.dist(mean + np.where(known, 0, np.nan), pt.sqrt(variance))


def _garch(*parameters: Variable, data: np.ndarray) -> Variable:
    """The square of a missing value is taken to be its variance."""

    def step(value: Variable, seen: Variable, *rest: Variable) -> list[Variable]:
        variance, omega, alpha, beta = rest
        return [omega + alpha * (value**2 + (1 - seen) * variance) + beta * variance, variance + 0]

    *weights, volatility = parameters
    starts = [volatility**2 + np.zeros(data.shape[:-1]), None]
    variance = pytensor.scan(step, _by_step(data), starts, weights, return_updates=False)[1]
    return pm.Normal.dist(0.0, pt.sqrt(pt.moveaxis(variance, 0, -1)))
