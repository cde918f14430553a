"""Kernels written on a context's array module. They share no arithmetic with the compiled ones."""

from oarlock.kernels.reference import arranging, elementwise, learning, random, reductions

__all__ = ["arranging", "elementwise", "learning", "random", "reductions"]
