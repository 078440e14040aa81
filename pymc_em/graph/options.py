"""The operations, and their options, that our evaluators and rewrites take account of.

Any other runs by its own `perform`: a user's, one with an option that a later PyTensor adds, and
a subclass that computes something else.
"""

from functools import cache

from pytensor.graph import Op

_WRITE = "idx_list inplace set_instead_of_inc"
_SOLVE = "lower b_ndim overwrite_b"
OPTIONS = {
    **dict.fromkeys(["Alloc", "Det", "Dot", "MatrixInverse", "Nonzero", "SLogDet"], ""),
    **dict.fromkeys(["ScalarFromTensor", "TensorFromScalar", "TypeCastingOp"], ""),
    **dict.fromkeys(["MakeList", "Scan", "Shape", "SpecifyShape"], ""),
    **dict.fromkeys(["AllocEmpty", "ARange", "Eye", "MakeVector"], "dtype"),
    **dict.fromkeys(["Argmax", "Join", "Repeat", "SplitDims"], "axis"),
    **dict.fromkeys(["Subtensor", "AdvancedSubtensor"], "idx_list"),
    **dict.fromkeys(["SortOp", "ArgSortOp"], "kind axis"),
    "AdvancedIncSubtensor": f"{_WRITE} ignore_duplicates",
    "Blockwise": "core_op signature",
    "CAReduce": "scalar_op axis dtype acc_dtype upcast_discrete_output no_zeros_in_input",
    "CheckAndRaise": "msg exc_type can_be_replaced_by_ninf",
    "Cholesky": "lower overwrite_a",
    "Choose": "mode",
    "CumOp": "axis mode",
    "DimShuffle": "input_ndim new_order",
    "Elemwise": "scalar_op inplace_pattern",
    "Expm": "overwrite_a",
    "ExtractDiag": "offset axis1 axis2 view",
    "IfElse": "as_view n_outs",
    "IncSubtensor": f"{_WRITE} destroyhandler_tolerate_aliased",
    "JoinDims": "start_axis n_axes",
    "NonZeroDimsCAReduce": "scalar_op axis dtype acc_dtype upcast_discrete_output initial",
    "Reshape": "ndim",
    "SearchsortedOp": "side",
    "Shape_i": "i",
    "Solve": f"{_SOLVE} overwrite_a assume_a",
    "SolveTriangular": f"{_SOLVE} unit_diagonal",
    "SplineWrapper": "spline",
    "Split": "len_splits axis",
    "StructuredDot": "",
}
"""The `__props__` that are handled, by the name of the class that defines `perform`."""


def stock_name(op: object) -> str:
    """The name of the operation's class; empty for a user's, whose name may be that of another."""
    return _stock_name(type(op))


def _stock_name(kind: type) -> str:
    return kind.__name__ if kind.__module__.split(".")[0] in ("pytensor", "pymc", "pymc_em") else ""


@cache
def handled_class(kind: type) -> str | None:
    """The entry of `OPTIONS` that covers all of this class's options, if there is one."""
    name = _stock_name(next(c for c in kind.__mro__ if {"perform", "make_thunk"} & vars(c).keys()))
    known = name in OPTIONS and set(getattr(kind, "__props__", ())) <= set(OPTIONS[name].split())
    return name if known else None


def is_handled(op: Op) -> bool:
    """Whether our rules for this kind of operation hold for this one."""
    if (name := handled_class(op.__class__)) == "Solve":
        return op.assume_a in ("gen", "sym", "her", "pos")
    return name is not None
