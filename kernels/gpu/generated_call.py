"""A call that CUDA kernels of our own carry out, bound to the sizes of a run."""

import functools
from collections.abc import Callable, Sequence
from importlib import resources
from typing import Any, NamedTuple

from oarlock.graph.ir.calls import Call
from oarlock.kernels.gpu.arithmetic import C_TYPES
from oarlock.kernels.gpu.loop_nest import NAME


class Stage(NamedTuple):
    """One launch. `source` is from `kernel_source`, and `numbers` are the values of its own parameters."""

    source: str
    grid: tuple[int, ...]
    block: tuple[int, ...]
    numbers: Sequence[int]
    # The size of the kernel's `dynamic_shared()` memory.
    shared_bytes: int = 0


class Stages(NamedTuple):
    """The launches of a call, in order. They share `scratch_bytes` of memory, which nothing clears."""

    stages: Sequence[Stage]
    scratch_bytes: int = 0


@functools.cache
def header(name: str) -> str:
    """A file of CUDA code in this folder. It needs an include guard, since kernels are compiled together."""
    return resources.files(__package__).joinpath(name).read_text(encoding="utf-8")


def kernel_source(call: Call, threads: int, parameters: Sequence[str], body: Sequence[str]) -> str:
    """A kernel whose `body` can use these names, besides its own int64 `parameters`.

    Each operand's field, and `result`, is a typed pointer to its first element. `scratch` is an address.
    """
    tensors = {name: view for name in call.operand_fields if (view := getattr(call, name)) is not None}
    tensors["result"] = call.result
    names = [f"{name}_{part}" for name in tensors for part in ("word", "offset")]
    declared = ", ".join(f"i64 {name}" for name in (*names, "scratch", *parameters))
    pointers = [
        f"auto {name} = locate<{C_TYPES[tensor.dtype]}>({name}_word, {name}_offset);"
        for name, tensor in tensors.items()
    ]
    head = f'extern "C" __global__ void __launch_bounds__({threads}) {NAME}({declared}) {{'
    return "\n    ".join([head, *pointers, *body]) + "\n}\n"


class GeneratedCall:
    def __init__(self, driver: Any, load: Callable[[Sequence[str]], list[Any]], bound: Stages) -> None:
        self.scratch_bytes = bound.scratch_bytes
        self._launches = list(zip(load([each.source for each in bound.stages]), bound.stages, strict=True))
        for function, stage in self._launches:
            if stage.shared_bytes:
                # A kernel must ask for more than 48 KiB. One source always asks for the same amount.
                limit = driver.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
                driver.funcSetAttribute(function.ptr, limit, stage.shared_bytes)

    def launch(self, stream: Any, *locations: int) -> None:
        """Takes a word and an offset for each operand and for the result, and then the scratch address."""
        for function, stage in self._launches:
            arguments = (*locations, *stage.numbers)
            function(stage.grid, stage.block, arguments, shared_mem=stage.shared_bytes, stream=stream)
