"""Of fluid's `contrib`, Oarlock has mixed-precision training."""

from oarlock.fluid.contrib import mixed_precision

__all__ = ["mixed_precision"]
