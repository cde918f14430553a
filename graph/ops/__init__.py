"""Op definitions, a module for each family. Importing one defines its ops."""

from oarlock.graph.ops import (  # noqa: F401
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
    sequences,
    sized,
    sparse,
    transfer,
    views,
    windows,
)
