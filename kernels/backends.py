"""What the planner and the pool know of each back end without importing it."""

from typing import NamedTuple

_ON_THE_CPU = ("matmul", "any_matmul", "depthwise", "attention")


class Backend(NamedTuple):
    """`libraries` are the kernels that its compiler supplies whole, and it may fuse epilogues into them.

    "matmul" promises only what a BLAS does. With "any_matmul" it takes any strides, and integers too,
    and there is a "pack".
    """

    context_module: str
    context_class: str
    libraries: tuple[str, ...]
    has_epilogues: bool


BACKENDS = {
    "cpu": Backend("oarlock.kernels.cpu.context", "CPUContext", _ON_THE_CPU, True),
    "gpu": Backend("oarlock.kernels.gpu.context", "GPUContext", ("matmul", "conv2d"), False),
    "simulated": Backend("oarlock.kernels.simulated.context", "SimulatedContext", _ON_THE_CPU, True),
}
