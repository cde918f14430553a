"""Ops that slide a window over images. Their logical shape is always [N, C, H, W]."""

from oarlock.graph.ops.windows import convolution, integer_convolution, pooling  # noqa: F401
