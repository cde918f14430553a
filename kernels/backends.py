"""What the planner and the pool know of each back end without importing it."""

from typing import NamedTuple


class Backend(NamedTuple):
    """`libraries` are the kernels that its compiler supplies whole, and it may fuse epilogues into them."""

    context_module: str
    context_class: str
    libraries: tuple[str, ...]
    has_epilogues: bool


BACKENDS = {
    "cpu": Backend("oarlock.kernels.context", "CPUContext", ("matmul",), True),
    "gpu": Backend("oarlock.kernels.gpu.context", "GPUContext", ("matmul",), False),
    "simulated": Backend("oarlock.kernels.simulated.context", "SimulatedContext", ("matmul",), True),
}
