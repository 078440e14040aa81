"""Find the squared distances in a term, which show its heavy tails and the centres of its bumps."""

from collections.abc import Iterator

import numpy as np
import pytensor.scalar as ps
from pytensor.graph import Variable
from pytensor.graph.traversal import ancestors
from pytensor.tensor.elemwise import DimShuffle

from pymc_em.graph.stable import operands, single_value, unwrapped
from pymc_em.model.types.term import Term


def _differences(graphs: list[Variable]) -> Iterator[list[Variable]]:
    """The two sides of each difference that is squared or made absolute, perhaps once scaled."""
    for variable in ancestors(graphs):
        power = operands(variable, ps.Pow)
        is_square = power and single_value(unwrapped(power[1], DimShuffle)) == 2
        open_ = power[:1] if power and is_square else operands(variable, (ps.Sqr, ps.Abs)) or []
        while open_:
            inner, *open_ = open_
            inner = unwrapped(inner, DimShuffle, ps.Cast, ps.Neg)
            open_ += operands(inner, (ps.Mul, ps.TrueDiv)) or []
            if sides := operands(inner, ps.Sub):
                yield sides


def _read(term: Term, side: Variable) -> tuple[list[str], list[np.ndarray]]:
    """Its parameters and its columns."""
    read, graph = set(ancestors([side])), term.graph
    columns = [array for v, array in zip(graph.columns, term.columns) if v in read]
    return [parameter.name for parameter in graph.parameters if parameter.value in read], columns


def has_heavy_tails(term: Term) -> bool:
    """Whether it takes the logarithm of a regression's squared residual, as Student's t does.

    That of a scale which is each row's own latent comes to the same.
    """
    graphs = [term.graph.logp]
    logs = [own[0] for v in ancestors(graphs) if (own := operands(v, (ps.Log, ps.Log1p)))]
    is_own = any(slot.latent.size >= term.n_rows for slot in term.effects)
    if not (is_own and term.continuous and term.graph.draws in ancestors(logs)):
        graphs = logs
    sides = (side for own in _differences(graphs) for side in own)
    return term.kind == "data" and any(all(_read(term, side)) for side in sides)


def find_centres(term: Term) -> dict[str, np.ndarray]:
    """Each parameter such as `m` in ``exp(-(x - m) ** 2)``, with the rows' values of its `x`."""
    found = {}
    for sides in _differences([term.graph.logp]):
        read = (_read(term, side) for side in sides)
        (none, columns), (names, others) = sorted(read, key=lambda own: own[0])
        if len(names) == len(columns) == 1 and not (none or others):
            line = columns[0].reshape(-1, term.n_rows)[0].astype(float)
            if term.response is None or not np.array_equal(line, term.response[0]):
                found[names[0]] = line
    return found
