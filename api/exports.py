"""How a package gathers its public names. Each module lists its own in `__all__`, and only there."""

from collections.abc import Mapping
from types import ModuleType
from typing import Any

_PLUMBING = ("TYPE_CHECKING", "exported_by")


def exported_by(namespace: Mapping[str, Any], *modules: str) -> list[str]:
    """The names that a package has imported, and of its modules only those listed.

    Type checkers follow the imports themselves, and would trust a computed `__all__` to be empty, so a
    package assigns this under `if not TYPE_CHECKING`.
    """
    names = (name for name, value in namespace.items() if not isinstance(value, ModuleType))
    return sorted([*modules, *(name for name in names if name[0] != "_" and name not in _PLUMBING)])
