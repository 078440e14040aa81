"""Recognise Markov chains, and write their log-probability one step at a time."""

from dataclasses import dataclass

import numpy as np
from pytensor.graph import Variable

from pymc_em.graphs.freeze import Freezer


@dataclass(frozen=True)
class Chain:
    """A Markov chain over the states 0 to `n_states` - 1, with time on the last axis."""

    n_states: int
    first_steps: np.ndarray


def read_chain(rv: Variable, freezer: Freezer) -> Chain | None:
    """The chain that `rv` is, if it is one."""
    return None
