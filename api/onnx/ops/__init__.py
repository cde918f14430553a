"""The importers of ONNX ops, a module for each family. Importing one adds it to the table."""

from oarlock.onnx.ops import (  # noqa: F401
    arithmetic,
    attention,
    control_flow,
    detection,
    images,
    indexing,
    layers,
    microsoft,
    movement,
    narrow_weights,
    quantization,
    quantized_layers,
    random,
    recurrent,
    reductions,
    resizing,
    sampling,
    sequences,
    signals,
)
