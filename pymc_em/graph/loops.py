"""Run the inner graph of an operation, and so a `Scan`, in NumPy over any leading batch axes."""

from collections.abc import Callable
from typing import Any

import numpy as np
from pytensor.graph import Apply, Constant
from pytensor.graph.traversal import graph_inputs, toposort

BY_ROW = "by_row"
"""Ends the name of a `Scan`, and so of its gradients, whose last axes hold independent rows."""

Implement = Callable[[Apply], Callable[..., Any]]


def inner_function(node: Apply, implement: Implement) -> Callable[..., list]:
    """The function from the inner inputs of the node's operation to its inner outputs."""
    inputs, outputs = node.op.inner_inputs, node.op.inner_outputs
    steps = [(step.inputs, implement(step), step.outputs) for step in toposort(outputs)]
    constants = {v: v.data for v in graph_inputs(outputs) if isinstance(v, Constant)}

    def run(*arguments: Any) -> list:
        values = constants | dict(zip(inputs, arguments))
        for sources, function, results in steps:
            found = function(*map(values.get, sources))
            values.update(zip(results, [found] if len(results) == 1 else found))
        return [values[output] for output in outputs]

    return run


def scan_function(node: Apply, step: Callable[..., list]) -> Callable[..., Any]:
    """A `Scan` of a fixed number of steps. Every batch entry takes each step at once."""
    op, info = node.op, node.op.info
    ranks = [variable.type.ndim for variable in node.inputs]
    writes = [*info.mit_mot_out_slices, *[(0,)] * (info.n_mit_sot + info.n_sit_sot)]
    first_state = 1 + info.n_seqs

    def run(*values: Any) -> Any:
        batch = np.broadcast_shapes(*(np.shape(v)[: np.ndim(v) - r] for v, r in zip(values, ranks)))

        def whole(value: Any, rank: int) -> np.ndarray:
            return np.broadcast_to(value, batch + np.shape(value)[np.ndim(value) - rank :])

        sequences = [np.moveaxis(values[i], -ranks[i], 0) for i in range(1, first_state)]
        states = [
            np.moveaxis(whole(values[i], ranks[i]), len(batch), 0).copy()
            for i in range(first_state, first_state + len(writes))
        ]
        collected, shared = [], op.outer_non_seqs(values)
        for time in range(int(values[0])):
            now = [time - min(0, *taps) for taps in info.tap_array]
            past = [s[t + tap] for s, t, taps in zip(states, now, info.tap_array) for tap in taps]
            found = step(*(s[time] for s in sequences), *past, *shared)
            # A step may hand on a view of the very state that it overwrites.
            results = iter([np.array(value) for value in found])
            for state, t, taps in zip(states, now, writes):
                for tap in taps:
                    state[t + tap] = next(results)
            collected.append(list(results))
        for series, output in zip(zip(*collected), node.outputs[len(states) :]):
            states.append(np.stack([whole(value, output.ndim - 1) for value in series]))
        outputs = [np.moveaxis(state, 0, len(batch)) for state in states]
        return outputs[0] if len(outputs) == 1 else outputs

    return run
