"""Reductions that are composed from others."""

__all__: list[str] = []
