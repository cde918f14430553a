"""How a package gathers its public names. Each module lists its own in `__all__`, and only there."""

from collections.abc import MutableMapping
from types import ModuleType
from typing import Any

from oarlock.compat.missing import explain_missing

_PLUMBING = ("TYPE_CHECKING", "exported_by")


def exported_by(namespace: MutableMapping[str, Any], *modules: str) -> list[str]:
    """The names that a package has imported, and of its modules only those listed.

    A listed module that the package has not imported is imported on first use, which keeps `import oarlock`
    quick. From then on the package and those modules explain a name that they lack.

    Type checkers follow the imports themselves, and would trust a computed `__all__` to be empty, so a
    package assigns this under `if not TYPE_CHECKING`.
    """
    names = (name for name, value in namespace.items() if not isinstance(value, ModuleType))
    public = sorted([*modules, *(name for name in names if name[0] != "_" and name not in _PLUMBING)])
    _explain_all(namespace, namespace["__name__"], public)
    return public


def _explain_all(namespace: MutableMapping[str, Any], path: str, public: list[str]) -> None:
    explain_missing(namespace, path)
    for name in public:
        if isinstance(member := namespace.get(name), ModuleType):
            _explain_all(vars(member), f"{path}.{name}", vars(member).get("__all__", []))
