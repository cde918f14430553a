"""Resizing and padding as layers."""

__all__: list[str] = []
