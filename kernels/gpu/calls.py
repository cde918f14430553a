"""Which library or kernels carry out each type of call, and the binding of a call to the sizes of a run."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from oarlock.graph.ir.calls import (
    Argsort,
    Attention,
    AttentionGrad,
    Call,
    Conv,
    FindTrue,
    Matmul,
    Scan,
    SearchSorted,
)
from oarlock.graph.sizes import SizeValues
from oarlock.kernels.arena import bytes_of
from oarlock.kernels.compiler import LoopNest
from oarlock.kernels.gpu.attention import attention_grad_stages, attention_stages
from oarlock.kernels.gpu.context import GPUContext
from oarlock.kernels.gpu.cublas import CublasMatmul
from oarlock.kernels.gpu.cudnn import CudnnConv
from oarlock.kernels.gpu.fallbacks import convolution_nest, matmul_nest
from oarlock.kernels.gpu.generated_call import GeneratedCall, Stages
from oarlock.kernels.gpu.libraries import Unsupported
from oarlock.kernels.gpu.scans import find_true_stages, scan_stages
from oarlock.kernels.gpu.sorting import argsort_stages, search_stages


class _InLibrary(NamedTuple):
    """How to bind a type of call in its library, and the loop nest for sizes that the library refuses."""

    bind: Callable[[GPUContext, Any, SizeValues], CublasMatmul | CudnnConv]
    as_nest: Callable[[Any, SizeValues], LoopNest]


_IN_LIBRARY: dict[type[Call], _InLibrary] = {
    Matmul: _InLibrary(CublasMatmul, matmul_nest),
    Conv: _InLibrary(CudnnConv, convolution_nest),
}
# The launches of each other type of call, for a result that is not empty.
_GENERATED: dict[type[Call], Callable[[GPUContext, Any, SizeValues], Stages]] = {
    Argsort: argsort_stages,
    FindTrue: find_true_stages,
    Scan: scan_stages,
    SearchSorted: search_stages,
    Attention: attention_stages,
    AttentionGrad: attention_grad_stages,
}


class BoundKernel(NamedTuple):
    """What the kernels that differ only in their buffers share.

    `launch` takes a stream and a kernel's arguments. For a call those are the location of each operand and
    of the result, and the scratch address.
    """

    launch: Callable[..., None]
    scratch_bytes: int = 0
    # What it launches, if those are generated kernels.
    stages: Stages | None = None

    @property
    def needs_addresses(self) -> bool:
        return self.stages is None


def needs_addresses(call: Call | None) -> bool:
    """Whether each location is an address. For generated kernels it is a word and an offset instead."""
    return type(call) in _IN_LIBRARY


def bind_call(
    context: GPUContext, load: Callable[[Sequence[str]], list[Any]], call: Call, size: SizeValues
) -> BoundKernel | None:
    """For a call whose result is not empty. None if it must run as its `fallback_nest` at these sizes."""
    if stages_of := _GENERATED.get(type(call)):
        stages = stages_of(context, call, size)
        return BoundKernel(
            GeneratedCall(context.xp.cuda.driver, load, stages).launch, stages.scratch_bytes, stages
        )
    if any(0 in size.of(each.shape) for each in call.operands):
        # The sums are empty, which the libraries refuse, so the result is set to zero.
        clear, result_bytes = context.xp.cuda.runtime.memsetAsync, size(bytes_of(call.result))

        def write_zeros(stream: Any, first: int, second: int, result: int, scratch: int) -> None:
            clear(result, 0, result_bytes, stream.ptr)

        return BoundKernel(write_zeros)
    try:
        plan = _IN_LIBRARY[type(call)].bind(context, call, size)
    except Unsupported:
        return None
    return BoundKernel(plan.launch, plan.scratch_bytes)


def fallback_nest(call: Call, size: SizeValues) -> LoopNest:
    return _IN_LIBRARY[type(call)].as_nest(call, size)
