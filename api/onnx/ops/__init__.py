"""The importers of ONNX ops, a module for each family. Importing one adds it to the table."""

from oarlock.onnx.ops import (  # noqa: F401
    arithmetic,
    control_flow,
    images,
    layers,
    movement,
    quantization,
    recurrent,
    reductions,
    sampling,
)
