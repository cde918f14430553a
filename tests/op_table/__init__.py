"""The one op table: a row for each public op, in a module for each family, which adds it on import."""

from op_table import creation, elementwise, losses, movement, products, reductions, sequences, sized, windows  # noqa: F401
from op_table.elementwise import erf, sigmoid
from op_table.products import matmul
from op_table.rows import (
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
