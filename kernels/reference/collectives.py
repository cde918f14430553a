"""Kernels that talk to the other ranks. A process that is alone has nobody to talk to, and needs no MPI."""

from typing import TYPE_CHECKING

from oarlock.graph.dtypes import ALL, INT16, INTEGERS, UINT16, WIDE_FLOATS
from oarlock.graph.layouts import NCHW
from oarlock.graph.meta import TensorMeta
from oarlock.graph.ops.collectives import Label
from oarlock.kernels.context import Array, DeviceContext
from oarlock.kernels.registry import Function, register_kernel

if TYPE_CHECKING:
    from oarlock.kernels.collectives.transport import Transport

# 16-bit floats are summed in float32, and the planner inserts the casts.
_SUMMED = (*INTEGERS, *WIDE_FLOATS)


def _transport(context: DeviceContext) -> "Transport | None":
    # Imported here, since few processes need it.
    from oarlock.kernels.collectives import membership, transport

    return transport.transport_of(context) if membership.world_size() > 1 else None


def _reducing(kernel: Function) -> Function:
    register_kernel(kernel.__name__, ["cpu", "simulated"], _SUMMED, NCHW)(kernel)
    in_nccl = [each for each in _SUMMED if each not in (INT16, UINT16)]
    return register_kernel(kernel.__name__, "gpu", in_nccl, NCHW)(kernel)


def _moving(kernel: Function) -> Function:
    return register_kernel(kernel.__name__, dtypes=ALL, layout=NCHW)(kernel)


@_reducing
def all_reduce(context: DeviceContext, out: TensorMeta, x: Array, *, reduction: str, label: Label) -> Array:
    transport = _transport(context)
    return transport.all_reduce(x, reduction, label) if transport else x


@_reducing
def all_reduce_start(context: DeviceContext, out: TensorMeta, tensors: list[Array], *, label: Label) -> Array:
    if transport := _transport(context):
        transport.start_sums(tensors, label)
    return context.allocate(out.shape, out.dtype)


@_reducing
def all_reduce_wait(
    context: DeviceContext, out: list[TensorMeta], tensors: list[Array], ticket: TensorMeta, *, label: Label
) -> list[Array]:
    transport = _transport(context)
    return transport.wait_for_sums(label) if transport else tensors


@_moving
def broadcast(
    context: DeviceContext, out: list[TensorMeta], tensors: list[Array], *, source: int, label: Label
) -> list[Array]:
    transport = _transport(context)
    if source >= (size := transport.job.size if transport else 1):
        raise ValueError(f"the source is rank {source}, but the job has only {size}")
    return transport.broadcast(tensors, source, label) if transport else tensors


@_moving
def all_gather(context: DeviceContext, out: TensorMeta, x: Array, *, ranks: int, label: Label) -> Array:
    transport = _transport(context)
    if ranks != (size := transport.job.size if transport else 1):
        raise ValueError(f"the program was built for {ranks} ranks, but the job has {size}")
    return transport.gather_rows([x[None]], label)[0][0] if transport else x[None]


@_moving
def all_gather_rows(
    context: DeviceContext,
    out: list[TensorMeta],
    tensors: list[Array],
    *,
    label: Label,
    is_sparse: bool = False,
) -> list[Array]:
    if (transport := _transport(context)) is None:
        return tensors
    return transport.gather_sparse(tensors, label) if is_sparse else transport.gather_rows(tensors, label)[0]


@_moving
def compare_weights(
    context: DeviceContext,
    out: list[TensorMeta],
    weights: list[Array],
    rate: Array | None,
    *,
    label: Label,
    key: int,
) -> None:
    if _transport(context):
        from oarlock.kernels.collectives import replicas

        replicas.compare_weights(context, weights, label, key, 0.0 if rate is None else rate.item())
