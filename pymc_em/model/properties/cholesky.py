"""Find the Cholesky factors among the parameters, however the model puts them together."""

import numpy as np
from pytensor.graph import Constant
from pytensor.graph.traversal import ancestors, toposort

from pymc_em.graph.function import Function
from pymc_em.model.model_graph import ModelGraph
from pymc_em.model.types.space import TransformKind


def find_cholesky_factors(model_graph: ModelGraph) -> list[np.ndarray]:
    """Lower triangles made of free parameters with a positive diagonal.

    Each is an array (triangle, entry) of positions in `u`, in the order of `np.tril_indices`.
    """
    space, roots = model_graph.space, [factor.logp for factor in model_graph.factors]
    tainted = {latent.value for latent in model_graph.latents}
    for node in toposort(roots):
        if not tainted.isdisjoint(node.inputs):
            tainted.update(node.outputs)
    squares = [
        variable
        for variable in ancestors(roots)
        if variable not in tainted
        and not isinstance(variable, Constant)
        and len(shape := list(getattr(variable.type, "shape", []))) >= 2
        and shape[-1] == shape[-2] != 1
        and variable.dtype == "float64"
    ]
    if not squares or not space.size:
        return []
    # Give every parameter a value of its own, and see where the values turn up.
    x = space.constrain(np.random.default_rng(0).uniform(0.1, 1, space.size))
    position = dict(zip(x[space.places].tolist(), range(space.size)))
    found: dict[int, list] = {}
    taken: set[int] = set()
    for matrices in Function(space.layout.inputs, squares)(*space.layout.unpack(x).values()):
        size = matrices.shape[-1]
        rows, columns = np.tril_indices(size)
        if np.triu(matrices, 1).any():
            continue
        for matrix in matrices.reshape(-1, size, size)[: space.size]:
            entries = [position.get(value, -1) for value in matrix[rows, columns].tolist()]
            wanted = np.where(rows == columns, TransformKind.LOG, TransformKind.IDENTITY)
            plain = (space.scale[entries] == wanted).all() and not space.origin[entries].any()
            if plain and len(set(entries) - taken - {-1}) == len(entries):
                taken.update(entries)
                found.setdefault(size, []).append(entries)
    return [np.array(group) for group in found.values()]


def below_diagonal(triangles: list[np.ndarray]) -> np.ndarray:
    """(3, entry): where such entries lie, and the diagonal ones of their columns and their rows."""
    found = [np.empty((3, 0), int)]
    for group in triangles:
        rows, columns = np.tril_indices(int(np.sqrt(2 * group.shape[1])))
        below, diagonal = rows > columns, group[:, rows == columns]
        parts = group[:, below], diagonal[:, columns[below]], diagonal[:, rows[below]]
        found.append(np.reshape(parts, (3, -1)))
    return np.hstack(found)
