"""Forward-backward in compiled loops, a step at a time, with sequences and runs in threads."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise, product

import numpy as np

from pymc_em.kernels.chain_backward import backward_loop
from pymc_em.kernels.chain_forward import TRUSTED, forward_loop
from pymc_em.passes.normalise import normalise
from pymc_em.passes.trellis import Trellis
from pymc_em.threads import in_threads

JOB_WINDOWS = 2**18
"""A thread takes whole sequences, until their steps have about this many windows."""


@dataclass(frozen=True)
class Job:
    """Some sequences of one run, gone through forward."""

    run: int
    sequences: slice
    algebra: str
    heights: np.ndarray
    last: np.ndarray
    """(past, sequence): the probabilities at the last steps."""


class Stepping:
    """Scaled probabilities, and logarithms wherever those might have lost a path that counts."""

    description = "compiled"

    def __init__(self, trellis: Trellis):
        self.trellis, self.kinds = trellis, trellis.kinds.astype("int32")
        n_windows = trellis.n_states * trellis.n_values
        shares = trellis.bounds[:-1] * n_windows // JOB_WINDOWS
        cuts = [*np.flatnonzero(np.diff(shares, prepend=-1)), len(shares)]
        self.chunks = [slice(*pair) for pair in pairwise(cuts)]
        self.repays_threads = trellis.n_steps * n_windows > JOB_WINDOWS // 2

    def each[T, R](self, work: Callable[[T], R], items: list[T]) -> list[R]:
        return in_threads(work, items) if self.repays_threads else list(map(work, items))

    def call(self, loop: Callable, algebra: str, sequences: slice, *arrays: np.ndarray) -> None:
        """Run a loop on `moves`, `pasts` and its own arrays."""
        trellis = self.trellis
        sizes = sequences.stop - sequences.start, trellis.n_steps, arrays[0].shape[-1]
        addresses = [a.ctypes.data for a in (trellis.bounds[sequences], self.kinds, *arrays)]
        loop(trellis.n_values, trellis.order, algebra)(*sizes, *addresses)

    def _forward(
        self, singles: np.ndarray, moves: np.ndarray, algebras: tuple[str, ...]
    ) -> tuple["Stepped", np.ndarray]:
        trellis, singles, moves = self.trellis, *map(np.ascontiguousarray, (singles, moves))
        pasts = np.empty((len(singles), trellis.n_states, trellis.n_steps))
        levels = np.empty((len(singles), trellis.n_steps))

        def work(task: tuple[int, slice]) -> Job:
            (run, sequences), least = task, np.empty(1)
            for algebra in algebras:
                arrays = moves[run], pasts[run], singles[run], levels[run], least
                self.call(forward_loop, algebra, sequences, *arrays)
                if least[0] > TRUSTED:
                    break
            ends = trellis.bounds[1:][sequences] - 1
            last = pasts[run].take(ends, 1)
            last = np.log(last) if algebra == "scaled" else last
            heights = levels[run, ends] + normalise(last, 0, algebra == "best")
            return Job(run, sequences, algebra, heights, last)

        jobs = self.each(work, list(product(range(len(singles)), self.chunks)))
        heights = np.concatenate([job.heights for job in jobs]).reshape(len(singles), -1)
        return Stepped(heights, self, moves, pasts, jobs), levels

    def forward(self, singles: np.ndarray, moves: np.ndarray, hard: bool) -> "Stepped":
        return self._forward(singles, moves, ("best",) if hard else ("scaled", "log"))[0]

    def prefixes(self, singles: np.ndarray, moves: np.ndarray) -> np.ndarray:
        stepped, levels = self._forward(singles, moves, ("log",))
        pasts = stepped.pasts
        if self.trellis.order > 1:
            pasts = normalise(pasts.reshape(len(pasts), -1, *singles.shape[1:]), 1)
        return np.add(pasts, levels[:, None], out=pasts)


@dataclass(frozen=True)
class Stepped:
    """The filtered `pasts` (run, past, step), which going backward overwrites."""

    heights: np.ndarray
    stepping: Stepping
    moves: np.ndarray
    pasts: np.ndarray
    jobs: list[Job]

    def backward(self, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        trellis, counts = self.stepping.trellis, np.zeros(self.moves.shape)
        shared_kinds = counts.shape[-1] < trellis.n_steps  # Then threads would add to one count.

        def work(job: Job) -> np.ndarray:
            own = np.zeros(counts.shape[1:]) if shared_kinds else counts[job.run]
            ends = np.ascontiguousarray(job.last * weights[job.run, job.sequences])
            arrays = self.moves[job.run], self.pasts[job.run], ends, own
            self.stepping.call(backward_loop, job.algebra, job.sequences, *arrays)
            return own

        for job, own in zip(self.jobs, self.stepping.each(work, self.jobs)):
            if shared_kinds:
                counts[job.run] += own
        return self.pasts[:, : trellis.n_values], counts
