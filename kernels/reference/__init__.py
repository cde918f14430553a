"""Kernels written on a context's array module. They share no arithmetic with the compiled ones."""

from oarlock.kernels.reference import (  # noqa: F401
    arranging,
    elementwise,
    learning,
    random,
    reductions,
    sequences,
    sized,
    windows,
)
