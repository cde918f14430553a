"""Following the beams of a search back from its last step."""

from oarlock import tensor
from oarlock.arguments import Tensor, as_variable
from oarlock.graph.builder import apply, as_index, size_of
from oarlock.graph.dtypes import INTEGERS
from oarlock.graph.ops.loops import append_scan
from oarlock.graph.ops.views import with_shape_of
from oarlock.graph.program import Variable
from oarlock.graph.sizes import same_shape

__all__ = ["gather_tree"]


def gather_tree(ids: Tensor, parents: Tensor) -> Variable:
    """The whole sequence of each final beam. All three are [time, batch, beams].

    `parents` says which beam of the step before each id continues.
    """
    ids, parents = as_variable(ids, "ids"), as_variable(parents, "parents")
    if parents.dtype not in INTEGERS:
        raise TypeError(f"parents must be integers, but it is {parents!r}")
    rule = "ids and parents must both be [time, batch, beams]"
    if ids.ndim != 3 or not same_shape(ids.meta.shape, parents.meta.shape):
        raise ValueError(f"{rule}, but they are {ids!r} and {parents!r}")

    def step(carried: list[Variable], slices: list[Variable]) -> tuple[list[Variable], list[Variable]]:
        beams = apply("in_range", carried[0], what="a parent", limit=None)
        chosen, earlier = (apply("take_along_axis", each, beams, axis=1) for each in slices)
        return [earlier], [chosen]

    last = tensor.expand(tensor.arange(size_of(ids, 2)), [size_of(ids, 1), size_of(ids, 2)])
    return append_scan(step, [last], [ids, with_shape_of(as_index(parents), ids, rule)], reverse=True)[1][0]
