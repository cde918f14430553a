"""What the planner and the pool know of each back end without importing it."""

from typing import NamedTuple


class Backend(NamedTuple):
    """`libraries` are the kernels that its compiler supplies whole, and it may fuse epilogues into them.

    "matmul" promises only what a BLAS does. With "any_matmul" it takes any strides, and integers too.
    """

    context_module: str
    context_class: str
    libraries: tuple[str, ...]
    has_epilogues: bool


BACKENDS = {
    "cpu": Backend("oarlock.kernels.context", "CPUContext", ("matmul", "any_matmul"), True),
    "gpu": Backend("oarlock.kernels.gpu.context", "GPUContext", ("matmul", "conv2d"), False),
    "simulated": Backend(
        "oarlock.kernels.simulated.context", "SimulatedContext", ("matmul", "any_matmul"), True
    ),
}
