"""Op definitions, a module for each family."""

from oarlock.graph.ops import (
    control_flow,
    creation,
    elementwise,
    gathering,
    joining,
    losses,
    matmul,
    optimizers,
    random,
    reductions,
    transfer,
    views,
)

__all__ = [
    "control_flow",
    "creation",
    "elementwise",
    "gathering",
    "joining",
    "losses",
    "matmul",
    "optimizers",
    "random",
    "reductions",
    "transfer",
    "views",
]
