"""Makes `onnxruntime` a second name for `oarlock.onnxruntime`."""

import functools
import importlib
import importlib.abc
import importlib.metadata
import importlib.util
import os
import sys
import warnings
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

from oarlock.onnxruntime.environment import API_VERSION, get_build_info
from oarlock.scripts.children import call_in_children

__all__ = ["install"]

_NAME = "onnxruntime"


class _Distribution(importlib.metadata.Distribution):
    """What `importlib.metadata` finds. The local part of the version says that it is not the real package."""

    def read_text(self, filename: str) -> str | None:
        fields = f"Name: {_NAME}\nVersion: {API_VERSION}+oarlock\nSummary: {get_build_info()}\n"
        return f"Metadata-Version: 2.1\n{fields}" if filename == "METADATA" else None

    def locate_file(self, path: str | os.PathLike[str]) -> Any:
        return Path(__file__).parents[1] / path


class _Alias(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, fullname: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if fullname.partition(".")[0] != _NAME:
            return None
        if (ours := importlib.util.find_spec(f"oarlock.{fullname}")) is not None:
            is_package = ours.submodule_search_locations is not None
            return ModuleSpec(fullname, self, origin=ours.origin, is_package=is_package)
        # `importlib.util.find_spec` is how a package asks whether a module exists, and must not raise.
        if sys._getframe(2).f_globals is vars(importlib.util):
            return None
        raise ModuleNotFoundError(
            f"Oarlock stands in for {_NAME} here, and has no {fullname}; use that in a process of its own",
            name=fullname,
        )

    def exec_module(self, module: ModuleType) -> None:
        """Puts Oarlock's module in `sys.modules`, so the import returns it with its own name and spec."""
        sys.modules[module.__name__] = importlib.import_module(f"oarlock.{module.__name__}")

    def find_distributions(self, context: Any = None) -> list[importlib.metadata.Distribution]:
        """It answers only by name, so that a list of what is installed stays true."""
        return [_Distribution()] if (getattr(context, "name", None) or "").lower() == _NAME else []


@functools.cache
def install() -> None:
    """Makes `import onnxruntime` give Oarlock's, here and in the children that `multiprocessing` starts."""
    if imported := [name for name in sys.modules if name.partition(".")[0] == _NAME]:
        warnings.warn(
            "ONNX Runtime is already imported, and the modules that have imported it go on using it; "
            "call install() before you import them",
            stacklevel=2,
        )
    for name in imported:
        del sys.modules[name]
    sys.meta_path.insert(0, _Alias())
    call_in_children(install)
