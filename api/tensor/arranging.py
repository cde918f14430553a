"""Padding, flipping and other rearrangements that are composed from others."""

__all__: list[str] = []
