"""The errors for names that Oarlock lacks. They say that Paddle has the name, or suggest the nearest one.

`paddle_names.txt` has two lines for each of Paddle's modules: the names that it lists as public, and the
others that it answers to. docs/generate.py writes it, and it is read only once a name is missing.
"""

import dis
import functools
import importlib
import sys
from collections.abc import Iterable, MutableMapping
from pathlib import Path
from types import FrameType, MethodType
from typing import Any, NamedTuple

from oarlock.compat.in_place import FILLS, spelled_in_place
from oarlock.compat.out_of_scope import refusal
from oarlock.graph.dtypes import AMBIGUOUS_UINT16
from oarlock.graph.errors import suggest
from oarlock.graph.hooks import extend
from oarlock.graph.program import Variable

NAMES_FILE = Path(__file__).with_name("paddle_names.txt")
VARIABLE = "oarlock.static.Variable"


class PaddleNames(NamedTuple):
    listed: frozenset[str]
    unlisted: frozenset[str]

    @property
    def every(self) -> frozenset[str]:
        return self.listed | self.unlisted


@functools.cache
def paddle_names() -> dict[str, PaddleNames]:
    """Paddle's names, by the path of the corresponding module or class of ours."""
    rows = [line.split() for line in NAMES_FILE.read_text(encoding="ascii").splitlines()]
    return {
        listed[0]: PaddleNames(frozenset(listed[2:]), frozenset(unlisted[2:]))
        for listed, unlisted in zip(rows[::2], rows[1::2], strict=True)
    }


def _only_in_paddle(owner: str, name: str) -> str | None:
    """The error message if Paddle has the name, and otherwise None."""
    # Python and its tools ask for private names all the time.
    if name.startswith("_"):
        return None
    if (owner, name) == ("oarlock", "uint16"):
        return AMBIGUOUS_UINT16
    theirs = "Tensor" if owner == VARIABLE else owner.replace("oarlock", "paddle", 1)
    if message := refusal(f"{theirs}.{name}"):
        return message
    if owner not in paddle_names() or name not in paddle_names()[owner].every:
        return None
    return f"Paddle has {theirs}.{name}, but Oarlock does not; docs/paddle.md lists what is covered"


def in_place_names(owner: str, ours: Iterable[str]) -> set[str]:
    """The in-place spellings that Paddle's module or class has for our functions."""
    theirs = paddle_names()[owner].every if owner in paddle_names() else ()
    return {f"{name}_" for name in ours}.intersection(theirs) - FILLS


def error_for(asker: FrameType, message: str, module: str) -> Exception:
    """The exception for a missing name.

    `from module import name` discards an AttributeError's message, so that statement gets an ImportError.
    """
    is_importing = asker.f_code.co_code[asker.f_lasti] == dis.opmap["IMPORT_FROM"]
    return ImportError(message, name=module) if is_importing else AttributeError(message)


def explain_missing(namespace: MutableMapping[str, Any], path: str) -> None:
    """Gives the module that users know as `path` a `__getattr__`, which also imports its deferred modules."""

    def missing(name: str) -> Any:
        public: Iterable[str] = namespace.get("__all__", ())
        if name in public:
            return importlib.import_module(f"{namespace['__name__']}.{name}")
        message = f"module {path!r} has no attribute {name!r}"
        # After a plain AttributeError, Python looks a partly imported submodule up in `sys.modules`.
        if name.startswith("_") or f"{namespace['__name__']}.{name}" in sys.modules:
            raise AttributeError(message)
        if name in in_place_names(path, public):
            return spelled_in_place(namespace[name[:-1]], name)
        message = _only_in_paddle(path, name) or message + suggest(name, public)
        raise error_for(sys._getframe(1), message, path)

    namespace.setdefault("__getattr__", missing)


class _MissingModules:
    """The last finder on `sys.meta_path`. It finds nothing, but explains a module that only Paddle has."""

    @staticmethod
    def find_spec(fullname: str, path: object = None, target: object = None) -> None:
        owner, _, name = fullname.rpartition(".")
        if owner.partition(".")[0] != "oarlock" or owner not in sys.modules:
            return
        # A name that is there, but is no module, gets Python's own error.
        if name not in vars(sys.modules[owner]) and (message := _only_in_paddle(owner, name)):
            raise ModuleNotFoundError(message, name=fullname)


def _other_attribute(variable: Variable, name: str) -> Any:
    if not name.startswith("_") and name in in_place_names(VARIABLE, Variable.methods):
        return MethodType(spelled_in_place(Variable.methods[name[:-1]], name), variable)
    known = [*Variable.methods, "get_value", "set_value"]
    raise AttributeError(
        _only_in_paddle(VARIABLE, name) or f"a Variable has no attribute {name!r}{suggest(name, known)}"
    )


sys.meta_path.append(_MissingModules)
extend(Variable, _other_attribute=_other_attribute)
