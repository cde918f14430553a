"""Writing programs as ONNX models. Importing a family of ops adds its translators to the table."""

from oarlock.onnx.exporting import (  # noqa: F401
    arithmetic,
    control_flow,
    detection,
    indexing,
    integer_matmuls,
    layers,
    movement,
    narrow_tensors,
    quantization,
    reductions,
    sorting,
    windows,
)
