"""The E-step on JAX's device. The data go there once; points go in, and sums come out."""

import logging
from dataclasses import replace
from functools import cache, cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pymc_em.backends.device.effects import EffectKernel
from pymc_em.backends.device.graphs import NO_PASS
from pymc_em.backends.device.labels import LabelKernel
from pymc_em.backends.device.stacks import Kernel, Stack
from pymc_em.compute.q import Q, RecomputedQ
from pymc_em.estep.contract import (
    Evaluation,
    MakeMarginal,
    Marginal,
    Wrapper,
)
from pymc_em.limits import LIMITS
from pymc_em.model.problem import Problem

ACCELERATOR_BLOCK = 2**24
"""The entries in a block's tables: enough to keep a GPU busy."""
MOST_POINTS = 64
"""The points in one call. They come padded to this number, so that one compilation serves all."""


def device_marginal(make_marginal: MakeMarginal, problem: Problem) -> Marginal:
    """The E-step on the device, or the usual one if there is no pass for this problem."""
    host = make_marginal(problem)
    try:
        return DeviceMarginal(host)
    except NotImplementedError as error:
        _say_once(f"JAX has no pass for {error}, so this fit runs on the CPU without it.")
        return host


@cache
def _say_once(message: str) -> None:
    logging.getLogger("pymc_em").warning(message)


class DeviceMarginal(Wrapper):
    """What concerns single units, and any point that the device cannot vouch for, go to `inner`."""

    def __init__(self, inner: Marginal):
        super().__init__(inner)
        self.traits = replace(self.traits, own_evaluators=False)
        problem = self.problem
        if inner.traits.method == "exact":
            self.kernels: list[Kernel] = [LabelKernel(problem), LabelKernel(problem, hard=True)]
        elif inner.traits.method == "quadrature":
            self.kernels = [EffectKernel(problem)] * 2
        else:
            raise NotImplementedError("Gaussian, Dirichlet, Laplace or sampled E-steps")
        with jax.enable_x64(True):
            budget = LIMITS.jax_cpu_entries if jax.default_backend() == "cpu" else ACCELERATOR_BLOCK
            self.stack = jax.device_put(self.kernels[0].stack(budget))
            points = np.zeros((MOST_POINTS, problem.layout.size))
            try:
                self._passes[0].trace(self.stack, points, points, 1, 1)
            except NotImplementedError:
                raise
            except NO_PASS as error:
                raise NotImplementedError(f"this model ({str(error).splitlines()[0]})") from error

    @property
    def description(self) -> str:
        return (
            f"{self.inner.description.partition(' (')[0]}, on JAX's {jax.default_backend().upper()}"
        )

    def __reduce__(self) -> tuple:
        return DeviceMarginal, (self.inner,)

    @cached_property
    def _passes(self) -> list[Any]:
        return [jax.jit(partial(_pass, kernel)) for kernel in self.kernels]

    def sums(self, origins: np.ndarray, hard: bool, x: np.ndarray) -> tuple[np.ndarray, ...]:
        """The likelihood at `origins` (start, P); Q and its gradient at `x` (start, point, P)."""
        logps, values, grads = np.empty(len(x)), np.empty(x.shape[:2]), np.empty(x.shape)
        width = min(x.shape[1], MOST_POINTS)
        for first in range(0, len(x), MOST_POINTS // width):
            starts = slice(first, first + MOST_POINTS // width)
            for point in range(0, x.shape[1], width):
                at = starts, slice(point, point + width)
                logps[starts], values[at], grads[at] = self._call(origins[starts], hard, x[at])
        for start in np.flatnonzero(np.isnan(logps + grads.sum((1, 2)))):
            evaluation = self.inner.evaluate(origins[[start]], hard)
            value, grad = evaluation.q(x[start][:, None])
            logps[start] = evaluation.log_likelihood[0]
            values[start], grads[start] = value[:, 0], grad[:, 0]
        return logps, np.fmax(values, -np.inf), grads

    def _call(self, origins: np.ndarray, hard: bool, x: np.ndarray) -> tuple[np.ndarray, ...]:
        n_starts, width, size = x.shape
        padded, count = np.zeros((2, MOST_POINTS, size)), n_starts * width
        padded[0, :n_starts], padded[1, :count] = origins, x.reshape(count, size)
        with jax.enable_x64(True):
            found = jax.device_get(self._passes[hard](self.stack, *padded, n_starts, width))
        logps, values, grads = found
        return (
            logps[:n_starts],
            values[:count].reshape(x.shape[:2]),
            grads[:count].reshape(x.shape),
        )

    def evaluate(self, x: np.ndarray, hard: bool = False) -> Evaluation:
        logps, values, grads = self.sums(x, hard, x[:, None])
        origins = x.copy()

        def q(starts: np.ndarray, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            by_start = x.reshape(-1, *x.shape[-2:]).swapaxes(0, 1)
            _, values, grads = self.sums(origins[starts], hard, by_start)
            return values.T.reshape(x.shape[:-1]), grads.swapaxes(0, 1).reshape(x.shape)

        known = origins, values[:, 0], grads[:, 0]
        return Evaluation(x, logps, Q([RecomputedQ(q, np.arange(len(x)), known)]))


def _pass(
    kernel: Kernel, stack: Stack, origins: Any, points: Any, n_starts: Any, width: Any
) -> Any:
    """Go over the blocks once, for `n_starts` E-steps with `width` points of Q each."""

    def over_block(totals: tuple, block: Stack) -> tuple[tuple, None]:
        def over_start(start: Any, totals: tuple) -> tuple:
            logp, weighed = kernel.weigh(origins[start], block)

            def over_point(at: Any, sums: tuple) -> tuple:
                value, grad = jax.value_and_grad(kernel.q)(points[at], block, weighed)
                return sums[0].at[at].add(value), sums[1].at[at].add(grad)

            sums = jax.lax.fori_loop(start * width, (start + 1) * width, over_point, totals[1:])
            return totals[0].at[start].add(logp), *sums

        return jax.lax.fori_loop(0, n_starts, over_start, totals), None

    zeros = jnp.zeros(len(points))
    return jax.lax.scan(over_block, (zeros, zeros, jnp.zeros_like(points)), stack)[0]
