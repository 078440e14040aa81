"""Forward-backward in compiled loops, with the steps cut into pieces for lanes and threads.

A cut inside a sequence rests on the chain forgetting. The piece after it starts from a guess, made
by going along the steps just before. The guess is then checked against the piece that really led
there, and unless they agree to rounding, the run is done again with whole sequences.
"""

from collections.abc import Callable
from functools import cached_property

import numpy as np

from pymc_em.compute.chains.chunks import Cuts, cut
from pymc_em.compute.chains.trellis import PolynomialSingles, Singles, Trellis
from pymc_em.compute.kernels.chain_backward import backward_loop
from pymc_em.compute.kernels.chain_code import (
    BEGIN,
    COUNTS,
    END,
    LOWEST,
    N_FIELDS,
    RANK_STEPS,
    RUN,
    SEQUENCE,
    Arguments,
    Design,
    Loop,
)
from pymc_em.compute.kernels.chain_forward import TRUSTED, forward_loop
from pymc_em.compute.normalise import normalise
from pymc_em.compute.threads import in_threads
from pymc_em.limits import LIMITS
from pymc_em.native.assembly import LANES, scratch

AGREEMENT = 1e-12


def _listed(marked: np.ndarray) -> dict[str, np.ndarray]:
    marks = np.flatnonzero(marked)
    ranks = np.searchsorted(marks, np.arange(0, len(marked) + 2 * RANK_STEPS, RANK_STEPS))
    return {"marks": marks.astype("int32"), "ranks": ranks.astype("int32")}


class CompiledScan:
    """Scaled probabilities, and logarithms for a run in which those may have lost a path."""

    def __init__(self, trellis: Trellis, for_threads: bool = True):
        self.trellis = trellis
        self.whole, self.anywhere = (cut(trellis.bounds, way, for_threads) for way in (False, True))
        changes = np.ones(trellis.n_steps + 1, bool)
        np.not_equal(trellis.kinds[1:], trellis.kinds[:-1], out=changes[1:-1])
        changes[trellis.bounds] = True
        changes_ahead = changes[1:].copy()
        changes_ahead[trellis.bounds[:-1]] = True
        self.marks: dict[Callable, dict[str, np.ndarray]] = {
            forward_loop: _listed(changes),
            backward_loop: _listed(changes_ahead),
        }

    def forward(self, singles: Singles, moves: np.ndarray, hard: bool) -> "Filtered":
        busy_lanes = len(singles) * self.trellis.n_steps / np.diff(self.whole.steps).max()
        cuts = self.whole if hard or busy_lanes > 0.6 * LANES else self.anywhere
        return Filtered(self, singles, moves, "best" if hard else "scaled", cuts)

    def prefixes(self, singles: np.ndarray, moves: np.ndarray) -> np.ndarray:
        filtered = Filtered(self, singles, moves, "log", self.whole)
        pasts = filtered.pasts
        if self.trellis.order > 1:
            pasts = normalise(pasts.reshape(len(pasts), -1, *singles.shape[1:]), 1)
        return np.add(pasts, filtered.levels[:, None], out=pasts)


class Filtered:
    """Some runs, gone through forward. Going backward overwrites their filtered `pasts`."""

    def __init__(
        self, scan: CompiledScan, singles: Singles, moves: np.ndarray, algebra: str, cuts: Cuts
    ):
        self.scan, self.trellis, self.cuts = scan, scan.trellis, cuts
        self.singles, self.moves, self.n_runs = singles, moves, len(singles)
        self.design = Design(self.trellis.n_values, self.trellis.order, algebra)
        if isinstance(singles, PolynomialSingles):
            self.design = self.design._replace(features=singles.features)
            self.inputs = {"singles": singles.coefficients, "cells": singles.cells}
            self.inputs["scaling"] = singles.scaling
        else:
            self.inputs = {"singles": singles}
        self.inputs = {name: np.ascontiguousarray(array) for name, array in self.inputs.items()}
        self.inputs["kinds"] = np.ascontiguousarray(self.trellis.kinds, "int32")
        n_pasts, bounds = self.trellis.n_states, self.trellis.bounds
        self.pasts = np.empty((self.n_runs, n_pasts, self.trellis.n_steps))
        self.levels = np.empty((self.n_runs, self.trellis.n_steps))
        self.edges = np.ones((self.n_runs, len(cuts.steps) - 1, n_pasts)) / n_pasts
        joins = cuts.steps[cuts.inner]
        if joins.size:
            self._go_forward(joins - cuts.lead, joins, self.edges[:, cuts.inner])
            self.edges[:, cuts.inner] = self._filtered(joins - 1)[0]
        lost = ~(self._go_forward(cuts.steps[:-1], cuts.steps[1:], self.edges) > TRUSTED).all(1)

        self.last = self.pasts.take(bounds[1:] - 1, -1)
        self.last = np.log(self.last) if algebra == "scaled" else self.last
        self.log_last = self.last.copy()
        """(run, past, sequence): the logarithms of the filtered pasts at the last steps."""
        taken_out = normalise(self.last, 1, algebra == "best")
        self.log_last -= np.maximum(taken_out, LOWEST)[:, None]
        self.logps = self.levels[:, bounds[1:] - 1] + taken_out
        self.redone: list[tuple[np.ndarray, Filtered]] = []
        self.kept = ~lost
        if joins.size:
            reached, totals = self._filtered(joins - 1)
            parts = self.levels[:, joins - 1] + np.log(totals)
            np.add.at(self.logps.T, self._sequences(joins), parts.T)
            agree = np.abs(self.edges[:, cuts.inner] - reached) <= AGREEMENT * reached + TRUSTED**2
            self._redo(~lost & ~agree.all((1, 2)), "scaled")
        self._redo(lost, "log")

    def _redo(self, which: np.ndarray, algebra: str) -> None:
        if (runs := np.flatnonzero(which)).size:
            whole = self.scan.whole
            again = Filtered(self.scan, self.singles[runs], self.moves[runs], algebra, whole)
            self.logps[runs], self.kept[runs] = again.logps, False
            self.log_last[runs] = again.log_last
            self.redone.append((runs, again))

    def in_logs(self) -> "Filtered":
        """The same runs, in the algebra that cannot underflow."""
        for runs, again in self.redone:
            if len(runs) == self.n_runs and again.design.algebra == "log":
                return again
        return Filtered(self.scan, self.singles, self.moves, "log", self.scan.whole)

    def _sequences(self, steps: np.ndarray) -> np.ndarray:
        return np.searchsorted(self.trellis.bounds, steps, "right") - 1

    def _filtered(self, steps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The scaled pasts as (run, step, past) with a total of one, and their totals before."""
        pasts = self.pasts.take(steps, -1).mT
        return pasts / pasts.sum(-1, keepdims=True), pasts.sum(-1)

    @cached_property
    def _matrices(self) -> np.ndarray:
        """The moves in our algebra. Scaled ones have rows that add up to one at most."""
        n_runs, n_windows, n_kinds = self.moves.shape
        matrices = np.zeros((n_runs, n_windows + 1, n_kinds))
        matrices[:, :-1] = moves = self.moves
        if self.design.algebra == "scaled":
            top = np.maximum(moves.max(1, keepdims=True), -1e300)
            odds = np.exp(moves - top).reshape(n_runs, self.trellis.n_states, -1, n_kinds)
            most = np.maximum(odds.sum(2).max(1, keepdims=True), 1)
            matrices[:, :-1] = odds.reshape(moves.shape) / most
            matrices[:, -1:] = top + np.log(most)
        return matrices

    def _pieces(self, begins: np.ndarray, ends: np.ndarray, first_steps: np.ndarray) -> np.ndarray:
        pieces = np.zeros((self.n_runs, len(begins), N_FIELDS), "int64")
        runs = np.arange(self.n_runs)[:, None]
        pieces[..., RUN], pieces[..., SEQUENCE] = runs, self._sequences(first_steps)
        pieces[..., BEGIN], pieces[..., END] = begins, ends
        return pieces

    def _go_forward(self, begins: np.ndarray, ends: np.ndarray, edges: np.ndarray) -> np.ndarray:
        own = {"pieces": self._pieces(begins, ends, begins), "edges": edges}
        own["least_totals"] = np.zeros(edges.shape[:2])
        return self._run(forward_loop, own, levels=self.levels)["least_totals"]

    def _run(
        self, make: Callable[..., Loop], by_piece: dict[str, np.ndarray], **shared: np.ndarray
    ) -> dict[str, np.ndarray]:
        """Run a loop on arrays (run, piece, ...), and return them as it leaves them."""
        trellis, scan, shape = self.trellis, self.scan, by_piece["pieces"].shape[:2]
        loop, n_pieces = make(self.design), shape[0] * shape[1]
        flat = {}
        for name, array in by_piece.items():  # Empty pieces fill the last lanes.
            flat[name] = np.zeros((-(-n_pieces // LANES) * LANES, *array.shape[2:]), array.dtype)
            flat[name][:n_pieces] = array.reshape(n_pieces, *array.shape[2:])
        shared |= {"bounds": trellis.bounds} | scan.marks[make]
        shared |= {"moves": self._matrices, "pasts": self.pasts} | self.inputs
        sizes = trellis.n_steps, self.moves.shape[-1], len(trellis.bounds) - 1
        common = {name: array.ctypes.data for name, array in shared.items()}

        def work(part: slice) -> None:
            workspace = scratch(loop.workspace)
            addresses = common | {name: array[part].ctypes.data for name, array in flat.items()}
            addresses["workspace"] = workspace.ctypes.data
            loop.run(*Arguments(*sizes, n_pieces=len(flat["pieces"][part]), **addresses))

        steps = (flat["pieces"][:, END] - flat["pieces"][:, BEGIN]).mean()
        size = LANES * int(
            np.ceil(LIMITS.least_threaded_windows / (LANES * steps * self.moves.shape[1]))
        )
        in_threads(work, [slice(first, first + size) for first in range(0, n_pieces, size)])
        return {name: flat[name][:n_pieces].reshape(by_piece[name].shape) for name in flat}

    def backward(
        self, weights: np.ndarray, closing: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """`closing` (run, past) has the weights at the very last step, if more steps follow."""
        if self.redone and len(self.redone[0][0]) == self.n_runs:
            return self.redone[0][1].backward(weights, closing)
        ends = np.ascontiguousarray(self.last * weights[:, None])
        if closing is not None:
            ends[..., -1] = closing
        values, counts = self._go_backward(weights, ends)
        for runs, again in self.redone:
            own = None if closing is None else closing[runs]
            values[runs], counts[runs] = again.backward(weights[runs], own)
        return values, counts

    def _go_backward(self, weights: np.ndarray, ends: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        cuts = self.cuts
        handed, joins = np.zeros(self.edges.shape), cuts.steps[cuts.inner]
        join_weights = weights[:, self._sequences(joins), None]
        if joins.size:
            last_steps = joins + cuts.lead - 1
            leads = {"pieces": self._pieces(joins, last_steps + 1, last_steps)}
            leads["edges"] = self.edges[:, cuts.inner]
            leads["handed"] = self._filtered(last_steps)[0] * join_weights
            handed[:, cuts.inner - 1] = self._run(backward_loop, leads, ends=ends)["handed"]

        pieces = self._pieces(cuts.steps[:-1], cuts.steps[1:], cuts.steps[1:] - 1)
        # Pieces that make the same kinds of move each need counts of their own.
        n_counts = pieces.shape[1] if self.moves.shape[-1] < self.trellis.n_steps else 1
        pieces[..., COUNTS] = pieces[..., RUN] * n_counts + np.arange(n_counts)
        counts = np.zeros((self.n_runs, n_counts, *self.moves.shape[1:]))
        own = {"pieces": pieces, "edges": self.edges, "handed": handed}
        own["sums"] = np.zeros((*pieces.shape[:2], len(self.design.features), self.design.n_values))
        own = self._run(backward_loop, own, ends=ends, counts=counts)
        if joins.size:
            errors = np.abs(own["handed"][:, cuts.inner] - handed[:, cuts.inner - 1])
            self._redo(self.kept & ~(errors <= 10 * AGREEMENT * join_weights).all((1, 2)), "scaled")
        values = (
            own["sums"].sum(1) if self.design.features else self.pasts[:, : self.design.n_values]
        )
        return values, counts.sum(1) if n_counts > 1 else counts[:, 0]
