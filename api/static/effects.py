"""Ops that call into Python."""

__all__: list[str] = []
