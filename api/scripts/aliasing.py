"""Makes `paddle` a second name for Oarlock, in this process and in those that `multiprocessing` starts."""

import functools
import importlib
import importlib.abc
import importlib.util
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

import oarlock
from oarlock.compat import mode
from oarlock.scripts.children import call_in_children
from oarlock.scripts.paths import add_paddle_paths
from oarlock.scripts.stubs import Stub


def module_at(path: str) -> ModuleType:
    """The module for a path such as `paddle.nn.functional`. This does not install the alias."""
    add_paddle_paths()
    if path == "paddle":
        return oarlock
    above, _, name = path.rpartition(".")
    owner = module_at(above)
    try:
        member = getattr(owner, name)
    except AttributeError as error:
        try:
            return importlib.import_module(f"{owner.__name__}.{name}")
        except ModuleNotFoundError as failure:
            # Otherwise the module is there, and one of its own imports failed.
            if failure.name != f"{owner.__name__}.{name}":
                raise
        raise ModuleNotFoundError(str(error), name=path) from None
    if isinstance(member, Stub) or (
        isinstance(member, ModuleType) and member.__name__.partition(".")[0] == "oarlock"
    ):
        return member
    raise ModuleNotFoundError(f"{path} is not a module in Oarlock; import it from {above}", name=path)


class _Alias(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, fullname: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if fullname.partition(".")[0] != "paddle":
            return None
        try:
            module = module_at(fullname)
        except ModuleNotFoundError:
            # `importlib.util.find_spec` is how a script asks whether a module exists, and must not raise.
            if sys._getframe(2).f_globals is vars(importlib.util):
                return None
            raise
        return ModuleSpec(fullname, self, origin=vars(module).get("__file__"), is_package=True)

    def exec_module(self, module: ModuleType) -> None:
        """Puts Oarlock's module in `sys.modules`, so the import returns it with its own name and spec."""
        ours = sys.modules[module.__name__] = module_at(module.__name__)
        # Python looks for nothing below a module without a path, and some of ours are packages in Paddle.
        vars(ours).setdefault("__path__", [])


@functools.cache
def alias_paddle() -> None:
    # A start-up hook or a fork server may have imported Paddle itself.
    for name in [name for name in sys.modules if name.partition(".")[0] == "paddle"]:
        del sys.modules[name]
    sys.meta_path.insert(0, _Alias())
    mode.is_script = True
    call_in_children(alias_paddle)
