"""What the model says of a latent besides its distribution: its states' labels, and its bounds."""

from collections.abc import Iterator, Sequence

import numpy as np
import pymc as pm
import pytensor.scalar as ps
import pytensor.scalar.math as special
from pymc.distributions.continuous import PositiveContinuous, UnitContinuous
from pymc.distributions.mixture import MixtureRV, _HurdleRV
from pytensor.compile import ViewOp
from pytensor.graph import Variable
from pytensor.graph.traversal import toposort
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.special import Softmax

from pymc_em.graph.numpy_ops import READS, numpy_index
from pymc_em.graph.stable import unwrapped
from pymc_em.model.markov_chain import MarkovChainRV
from pymc_em.model.reading.mixtures import components_of, support_ndim
from pymc_em.model.types.variables import Latent, ModelVariable


def state_labels(model: pm.Model, sources: Sequence[ModelVariable], label: Latent) -> tuple | None:
    """The coords of the dim along which a label's components lie, unless they only number them."""
    numbers = list(range(label.n_states))
    if model.coords and np.array_equal(label.listed(label.n_states), numbers):
        for variable, axis in _by_state(sources, label.name):
            if model.named_vars.get(variable.name) is variable:
                dims = model.named_vars_to_dims.get(variable.name)
                labels = model.coords.get(dims[axis]) if dims else None
                if labels is not None and len(labels) == len(numbers):
                    return None if list(labels) == numbers else labels
    return None


def _by_state(sources: Sequence[ModelVariable], name: str) -> Iterator[tuple[Variable, int]]:
    """Arrays with an entry for each state, and that axis: the weights, and what the label picks."""
    for source in sources:
        node = source.rv.owner
        if source.name == name and isinstance(node.op, pm.Categorical | MarkovChainRV):
            yield from ((unwrapped(v, DimShuffle), -1) for v in node.inputs)
        elif f"{source.name}_component" == name and isinstance(node.op, MixtureRV):
            _, weights, first, *others = node.inputs
            yield unwrapped(weights, DimShuffle), -1
            if not (others or support_ndim(first)):
                yield from ((unwrapped(v, DimShuffle), -1) for v in first.owner.inputs)
    handles = {source.handle: source.name for source in sources}
    for node in toposort([v for s in sources for v in s.rv.owner.inputs], blockers=handles):
        index = numpy_index(node.op, node.inputs[1:]) if isinstance(node.op, READS) else ()
        for axis, entry in enumerate(index):
            if isinstance(entry, Variable) and handles.get(_rearranged(entry)) == name:
                yield node.inputs[0], axis


def _rearranged(variable: Variable) -> Variable:
    """The array of which `variable` only picks or moves elements."""
    return unwrapped(variable, DimShuffle, ps.Identity, ViewOp, *READS)


def range_of(graph: Variable) -> tuple[float, float]:
    """Bounds that the last operation of a graph sets, as a link function does."""
    node = _rearranged(graph).owner
    match node and getattr(node.op, "scalar_op", node.op):
        case ps.Exp() | ps.Sqr() | ps.Sqrt() | ps.Abs() | special.Softplus():
            return 0.0, np.inf
        case special.Sigmoid() | Softmax():
            return 0.0, 1.0
        case ps.Tanh():
            return -1.0, 1.0
    return -np.inf, np.inf


def support_of(source: ModelVariable) -> tuple[float, float]:
    """Bounds that the family of an observed variable sets."""
    families = [rv.owner.op for rv in components_of(source.rv)]
    if all(isinstance(op, UnitContinuous | pm.Bernoulli) for op in families):
        return 0.0, 1.0
    positive = all(
        isinstance(op, PositiveContinuous | UnitContinuous | _HurdleRV) for op in families
    )
    counts = source.discrete and not (source.data_with_nan < 0).any()
    return 0.0 if positive or counts else -np.inf, np.inf
