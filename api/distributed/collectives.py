"""Collectives for a script's own values. Those on variables append ops; the others happen at once."""

import enum
from typing import Any

from oarlock.arguments import as_integer, refuse
from oarlock.distributed.environment import get_rank, get_world_size, require_whole_job
from oarlock.graph.builder import append_op, apply
from oarlock.graph.definition import refuse_sparse, require_dtype
from oarlock.graph.dtypes import FLOAT32, FLOATS, HALVES, NUMBERS
from oarlock.graph.program import Variable
from oarlock.kernels.collectives.membership import current_job
from oarlock.kernels.collectives.transport import gather_objects
from oarlock.tensor.creation import assign

__all__ = [
    "ReduceOp",
    "all_gather",
    "all_gather_object",
    "all_reduce",
    "barrier",
    "broadcast",
    "broadcast_object_list",
]


class ReduceOp(enum.IntEnum):
    SUM = 0
    MAX = 1
    MIN = 2
    PROD = 3
    AVG = 4


def _require_call(function: str, tensor: object, group: object, sync_op: bool) -> None:
    """The same checks in a job of one rank, so that a script that passes there passes in any."""
    require_whole_job(function, group)
    refuse(function, "a program runs its ops in order", **{"sync_op=False": not sync_op})
    if not isinstance(tensor, Variable):
        raise TypeError(
            f"{function} takes a variable, not {type(tensor).__name__}; for values that have been fetched, "
            "use fleet.util.all_reduce, all_gather_object or broadcast_object_list"
        )
    refuse_sparse(tensor.meta)
    if tensor.lod_level:
        raise TypeError(f"{function} does not take a LoD tensor, since each rank has sequences of its own")


def as_source(src: int) -> int:
    if not 0 <= (source := as_integer(src, "src")) < get_world_size():
        raise ValueError(f"src must be a rank from 0 to {get_world_size() - 1}, but it is {source}")
    return source


def all_reduce(tensor: Variable, op: int = ReduceOp.SUM, group: None = None, sync_op: bool = True) -> None:
    """Overwrites `tensor` with all ranks' tensors combined. `SUM` and `AVG` have a gradient."""
    _require_call("all_reduce", tensor, group, sync_op)
    if op not in tuple(ReduceOp):
        raise ValueError(f"op must be one of ReduceOp.{', '.join(ReduceOp.__members__)}, but it is {op!r}")
    require_dtype(tensor.meta, FLOATS if op == ReduceOp.AVG else NUMBERS, f"a tensor for {ReduceOp(op).name}")
    if get_world_size() == 1:
        return
    if op != ReduceOp.AVG:
        append_op(
            "all_reduce",
            [tensor],
            {"reduction": ReduceOp(op).name.lower(), "label": (tensor.name,)},
            [tensor],
        )
        return
    # The sum of 16-bit floats may overflow where their mean does not.
    wide = tensor.astype(FLOAT32) if tensor.dtype in HALVES else tensor
    total = apply("all_reduce", wide, reduction="sum", label=(tensor.name,))
    assign((total / get_world_size()).astype(tensor.dtype), tensor)


def broadcast(tensor: Variable, src: int, group: None = None, sync_op: bool = True) -> None:
    """Overwrites `tensor` with that of rank `src`."""
    _require_call("broadcast", tensor, group, sync_op)
    attributes = {"source": as_source(src), "label": (tensor.name,)}
    if get_world_size() > 1:
        append_op("broadcast", [[tensor]], attributes, [tensor])


def all_gather(
    tensor_list: list[Variable], tensor: Variable, group: None = None, sync_op: bool = True
) -> None:
    """Makes `tensor_list` hold each rank's `tensor`. They must have one shape."""
    _require_call("all_gather", tensor, group, sync_op)
    _require_list(tensor_list, "tensor_list")
    if (ranks := get_world_size()) == 1:
        tensor_list[:] = [assign(tensor)]
        return
    stacked = apply("all_gather", tensor, ranks=ranks, label=(tensor.name,))
    tensor_list[:] = [apply("select", stacked, axis=0, index=rank) for rank in range(ranks)]


def _require_list(value: object, what: str) -> None:
    if not isinstance(value, list):
        raise TypeError(f"{what} must be a list, which receives the results, not {type(value).__name__}")


def barrier(group: None = None) -> None:
    """Returns once all ranks have called it."""
    require_whole_job("barrier", group)
    if get_world_size() > 1:
        current_job().run("barrier", lambda _: [])


def all_gather_object(object_list: list[Any], obj: Any, group: None = None) -> None:
    """Makes `object_list` hold each rank's `obj`, which must be one that pickle takes."""
    require_whole_job("all_gather_object", group)
    _require_list(object_list, "object_list")
    object_list[:] = gather_objects(obj, "objects") if get_world_size() > 1 else [obj]


def broadcast_object_list(object_list: list[Any], src: int, group: None = None) -> None:
    """Makes `object_list` hold what it holds on rank `src`."""
    require_whole_job("broadcast_object_list", group)
    _require_list(object_list, "object_list")
    source = as_source(src)
    if get_world_size() > 1:
        gathered = gather_objects(object_list if get_rank() == source else None, f"rank {source}'s objects")
        if get_rank() != source:
            object_list[:] = gathered[source]
