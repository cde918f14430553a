"""The one op table: a row for each public op, in a module for each family, which adds it on import."""

from support.op_table import (  # noqa: F401
    activations,
    attention,
    clipping,
    creation,
    detection,
    elementwise,
    functions,
    integer_matmuls,
    losses,
    matmuls,
    movement,
    narrow_tensors,
    norms,
    quantization,
    reductions,
    resizing,
    scans,
    scattering,
    searching,
    sequences,
    sized,
    windows,
)
from support.op_table.elementwise import erf, sigmoid
from support.op_table.matmuls import matmul
from support.op_table.rows import (
    FLOATS,
    ROWS,
    build,
    gradient_cases,
    objective,
    programs,
    sampled,
    weights,
)

__all__ = [
    "FLOATS",
    "ROWS",
    "build",
    "erf",
    "gradient_cases",
    "matmul",
    "objective",
    "programs",
    "sampled",
    "sigmoid",
    "weights",
]
