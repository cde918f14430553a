"""The one op table: a row for each public op, in a module for each family."""

from op_table import creation, elementwise, losses, movement, products, reductions, sequences, sized, windows  # noqa: F401 (importing a family adds its rows)
from op_table.elementwise import erf
from op_table.rows import (
    FLOATS,
    ROWS,
    build,
    gradient_cases,
    matmul,
    objective,
    programs,
    sampled,
    sigmoid,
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
