"""Kernels written on a context's array module. They share no arithmetic with the compiled ones."""

from oarlock.kernels.reference import (  # noqa: F401
    activations,
    arranging,
    attention,
    clipping,
    collectives,
    control_flow,
    effects,
    elementwise,
    functions,
    learning,
    norms,
    random,
    reductions,
    resizing,
    scans,
    scattering,
    searching,
    sequences,
    sized,
    windows,
)
