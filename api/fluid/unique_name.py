"""Generated names, under fluid's module path."""

from oarlock.graph.unique_name import generate, guard, switch

__all__ = ["generate", "guard", "switch"]
