"""Recognise Markov chains, and write their log-probability one step at a time."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pymc as pm
from pytensor.graph import Variable

from pymc_em.graphs.freeze import Freezer, constant
from pymc_em.markov_chain import (
    MarkovChainRV,
    check_lengths,
    check_probabilities,
    choice_logp,
    rows_of,
)
from pymc_em.structure.scans import read_scan


@dataclass(frozen=True)
class Chain:
    """A Markov chain over finitely many states."""

    n_states: int | None
    """The states run from zero. None for a scan, whose `limits` depend on where it starts."""
    times: np.ndarray
    """How many steps into its sequence each element lies, in flat order."""
    factors: Callable[[Variable], list[Variable]]
    """From a value to arrays that add up to its log-probability, with an element for each step."""


def read_chain(rv: Variable, freezer: Freezer) -> Chain | None:
    """The chain that `rv` is, if it is one."""
    op = rv.owner.op
    if isinstance(op, MarkovChainRV):
        return _own_chain(rv, freezer)
    if type(op).__name__ == "DiscreteMarkovChainRV":  # pymc-extras need not be installed.
        return _extras_chain(rv, freezer)
    scan = read_scan(rv, freezer)
    return Chain(None, scan.times, scan.factors) if scan else None


def _own_chain(rv: Variable, freezer: Freezer) -> Chain:
    P, init, lengths = rv.owner.inputs[2:]
    lengths = check_lengths(np.asarray(freezer.value(lengths)))
    P, init, n_steps = freezer(P), freezer(init), int(lengths.sum())
    check_probabilities(P=P, init=init)
    for name, given, wanted, what in (
        ("P", P.type.shape[-3], n_steps, "matrix for each step, the first included"),
        ("init", init.type.shape[-2], len(lengths), "row for each sequence"),
    ):
        if given not in (1, wanted):
            raise ValueError(f"A chain's {name} needs one {what}: that is {wanted}, not {given}.")
    starts = np.cumsum(lengths) - lengths
    steps = np.delete(np.arange(n_steps), starts)

    def factors(value: Variable) -> list[Variable]:
        began = rows_of(init, constant(np.arange(len(starts))))
        moved = rows_of(P, constant(steps), value[..., constant(steps - 1)])
        return [
            choice_logp(began, value[..., constant(starts)]),
            choice_logp(moved, value[..., constant(steps)]),
        ]

    times = np.arange(n_steps) - np.repeat(starts, lengths)
    return Chain(P.type.shape[-1], np.broadcast_to(times, freezer.shape(rv)).ravel(), factors)


def _extras_chain(rv: Variable, freezer: Freezer) -> Chain:
    P, _, initial, _ = rv.owner.inputs
    check_probabilities(P=freezer(P))
    n_lags, shape = rv.owner.op.n_lags, freezer.shape(rv)

    def factors(value: Variable) -> list[Variable]:
        before = tuple(value[..., lag : lag - n_lags] for lag in range(n_lags))
        return [
            pm.logp(initial, value[..., :n_lags], warn_rvs=False),
            choice_logp(freezer(P)[before], value[..., n_lags:]),
        ]

    times = np.broadcast_to(np.arange(shape[-1]), shape).ravel()
    return Chain(freezer.shape(P)[-1], times, factors)
