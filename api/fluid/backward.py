"""Gradients, under fluid's module path."""

from oarlock.static.backward import append_backward, gradients

__all__ = ["append_backward", "gradients"]
