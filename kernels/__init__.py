"""Tensors, device contexts and their pool, the kernel registry, and the kernels of each place."""

import oarlock.kernels.reference  # noqa: F401 (importing the kernels registers them)
from oarlock.kernels.registry import EXTENDED

EXTENDED.clear()  # Those were our own.
