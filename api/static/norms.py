"""Normalization layers as functions."""

__all__: list[str] = []
