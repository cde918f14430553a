"""Layers that hold other layers."""

__all__: list[str] = []
