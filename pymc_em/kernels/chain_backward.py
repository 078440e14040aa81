"""The backward loop of a trellis: each past hands its weight to those that led to it.

It needs the filtered pasts and the moves alone, and its numbers are probabilities in any algebra.
"""

from collections.abc import Callable
from functools import cache
from operator import add

from pymc_em.kernels.assembly import Operand, Value, Variable
from pymc_em.kernels.chain_code import ChainCode, fold


@cache
def backward_loop(n_values: int, order: int, algebra: str) -> Callable[..., None]:
    """Turns the first rows of `pasts` into the weights of the values, and adds to `counts`.

    Takes the arguments of `ChainCode`, then `ends` (past, sequence), which has the weights of the
    last steps, and `counts`, which is shaped as `moves`.
    """
    return _Backward(n_values, order, algebra).write()


class _Backward(ChainCode):
    def __init__(self, n_values: int, order: int, algebra: str):
        super().__init__(n_values, order, algebra, 2)
        self.ends, self.counts = self.own_arguments
        self.later, self.earlier = self.room(self.n_pasts), self.room(self.n_pasts)
        self.used, self.transposed = (self.room(self.n_pasts * n_values) for _ in "12")

    def write(self) -> Callable[..., None]:
        a, width = self.a, self.width
        for past in self.each(self.n_pasts):
            self.used[past * width] = a.number(0, width)
        for sequence in a.range(0, self.n_sequences):
            first, last = self.bounds[sequence], self.bounds[sequence + 1] - 1
            for past in self.each(self.n_pasts):
                self.later[past] = self.ends[past * self.n_sequences + sequence]
            for back in a.range(0, last + 1 - first):
                with a.when((kind := self.kinds[step := last - back]).differs(self.kind.value)):
                    self._count_used()
                    self.read_matrix(kind)
                earlier_step = self.pasts + (step - 1).at_least(first)
                for past in self.each(self.n_pasts):
                    self.before[past] = earlier_step[past * self.n_steps]
                with a.when(step.equals(first)):
                    self.restart()
                self.set_column(self.pasts + step, self.n_steps, self._step())
        self._count_used()
        return a.compile()

    def read_matrix(self, kind: Value) -> None:
        super().read_matrix(kind)
        width = self.width
        for vector in self.each(self.n_vectors) if self.scaled else ():
            for value in self.each(width):
                into = self.column(self.matrix + (vector * width + value), self.n_pasts)
                self.transposed[(vector * width + value) * width] = into

    def _step(self) -> Value:
        """Move the weights one step back, and return those of this step's values."""
        by_value = Variable(self.a.number(-0.0, self.width))
        for vector in self.each(self.n_vectors):
            weights = self.column(self.later + vector * self.width, 1)
            by_value.value += weights
            (self._hand_scaled if self.scaled else self._hand_shares)(vector, weights)
        for past in self.each(self.n_pasts):
            self.later[past] = self.earlier[past]
        return by_value.value

    def _hand_scaled(self, vector: Operand, weights: Value) -> None:
        """`used` leaves out the matrix's own factor until it is counted."""
        width = self.width
        self.shares[0] = ratios = weights * (1 / self.reach(vector).at_least(1e-300))
        for oldest in self.each(width):
            past = oldest * self.n_vectors + vector
            self.used.add(past * width, self.before[past].spread(width) * ratios)
        handed = self.combination(
            lambda value: (
                self.shares[value].spread(width)
                * self.vector(self.transposed, vector * width + value)
            )
        )
        handed *= self.column(self.before + vector, self.n_vectors)
        self.set_column(self.earlier + vector, self.n_vectors, handed)

    def _hand_shares(self, vector: Operand, weights: Value) -> None:
        ratios = weights * (1 / self.share_out(vector)[0].at_least(1))
        for oldest in self.each(self.width):
            past, handed = (
                oldest * self.n_vectors + vector,
                self.vector(self.shares, oldest) * ratios,
            )
            self.used.add(past * self.width, handed)
            self.earlier[past] = fold(handed, add)

    def _count_used(self) -> None:
        """Add what was used of the matrix to the counts of its kind."""
        width, kind, stride = self.width, self.kind.value, self.n_kinds
        with self.a.when(kind >= 0):
            for past in self.each(self.n_pasts):
                used, place = (
                    self.vector(self.used, past),
                    self.counts + (past * width * stride + kind),
                )
                used = used * self.vector(self.matrix, past) if self.scaled else used
                self.set_column(place, stride, self.column(place, stride) + used)
                self.used[past * width] = self.a.number(0, width)
