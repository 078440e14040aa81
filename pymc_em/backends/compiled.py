"""What runs the passes: by default NumPy and our own kernels, or else the user's `backend`."""

import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import pymc as pm
import pytensor
from pymc.pytensorf import resolve_backend_compile_kwargs
from pytensor.graph import Variable

from pymc_em.estep.contract import MakeMarginal, Marginal
from pymc_em.graph.function import Function
from pymc_em.graph.numpy_ops import batch_shape
from pymc_em.model.problem import Problem


def on_backend(
    make_marginal: MakeMarginal, backend: str | None, compile_kwargs: Mapping[str, Any] | None
) -> MakeMarginal:
    """`make_marginal` under these arguments, which mean what they do in `pm.sample`."""
    try:
        options = resolve_backend_compile_kwargs(backend, dict(compile_kwargs or {}))
        mode = pytensor.compile.get_mode(options["mode"]) if "mode" in options else None
    except (ValueError, TypeError, KeyError) as error:
        raise ValueError(f'{error}. backend may be None, "numba", "c" or "jax".') from error
    if mode and type(mode.linker).__name__ == "JAXLinker":
        return _on_jax(make_marginal)
    return partial(_compiled, make_marginal, options) if options else make_marginal


def _on_jax(make_marginal: MakeMarginal) -> MakeMarginal:
    try:
        from pymc_em.backends.device.step import device_marginal
    except ModuleNotFoundError as error:
        raise ImportError("backend=\"jax\" needs JAX: pip install 'pymc-em[jax]'") from error
    return partial(device_marginal, make_marginal)


def _compiled(make_marginal: MakeMarginal, options: dict[str, Any], problem: Problem) -> Marginal:
    for term in problem.terms:
        for name in ("forward", "backward"):
            if not isinstance(function := getattr(term.graph, name), CompiledFunction):
                vars(term.graph)[name] = CompiledFunction(
                    function.inputs, function.outputs, options
                )
    marginal = make_marginal(problem)
    marginal.traits = replace(marginal.traits, own_evaluators=False)
    return marginal


class CompiledFunction(Function):
    """A `Function` that PyTensor compiles, and that runs once for each entry of a batch."""

    def __init__(
        self, inputs: Sequence[Variable], outputs: Sequence[Variable], options: dict[str, Any]
    ):
        super().__init__(inputs, outputs)
        self.options, self._lock = options, threading.Lock()

    def __reduce__(self) -> tuple:
        return CompiledFunction, (self.inputs, self.outputs, self.options)

    def tape(self, places: Sequence[np.ndarray], data: Sequence[np.ndarray] = ()) -> None:
        return None

    @cached_property
    def _compiled(self) -> Callable[..., list[np.ndarray]]:
        options = {"on_unused_input": "ignore", "allow_input_downcast": True} | self.options
        return pm.compile(self.inputs, self.outputs, **options)

    def __call__(self, *values: Any) -> list[np.ndarray]:
        batches = [batch_shape(value, v.ndim) for value, v in zip(values, self.inputs)]
        batch = np.broadcast_shapes(*batches)
        cores = [np.shape(value)[len(own) :] for value, own in zip(values, batches)]
        # Compiled code does not broadcast an axis of length one unless its type says so.
        rows = max(
            (core[-1] for core, v in zip(cores, self.inputs) if None in v.type.shape), default=1
        )
        shapes = [tuple(rows if n is None else n for n in v.type.shape) for v in self.inputs]
        full = [np.broadcast_to(value, batch + shape) for value, shape in zip(values, shapes)]
        if 0 in batch:
            return super().__call__(*values)
        with self._lock, np.errstate(all="ignore"):  # The function keeps its storage between calls.
            results = [self._compiled(*(v[at].copy() for v in full)) for at in np.ndindex(batch)]
        return [np.reshape(part, batch + np.shape(part[0])) for part in zip(*results)]
