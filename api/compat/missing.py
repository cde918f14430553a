"""What a user is told on asking for a name that Oarlock lacks: whether Paddle has it, or the nearest one.

`paddle_names.txt` has two lines for each of Paddle's modules: the names that it lists as public, and the
others that it answers to. docs/generate.py writes it, and it is read only once a name is missing.
"""

import dis
import functools
import importlib
import sys
from collections.abc import Iterable, MutableMapping
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any, NamedTuple

from oarlock.compat.out_of_scope import refusal
from oarlock.graph.errors import suggest
from oarlock.graph.hooks import extend
from oarlock.graph.variable import Variable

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
    """By the path of our module or class."""
    rows = [line.split() for line in NAMES_FILE.read_text(encoding="ascii").splitlines()]
    return {
        listed[0]: PaddleNames(frozenset(listed[2:]), frozenset(unlisted[2:]))
        for listed, unlisted in zip(rows[::2], rows[1::2], strict=True)
    }


def _only_in_paddle(owner: str, name: str) -> str | None:
    """The message, if Paddle has the name."""
    # Python and its tools ask for private names all the time.
    if name.startswith("_"):
        return None
    theirs = "Tensor" if owner == VARIABLE else owner.replace("oarlock", "paddle", 1)
    if message := refusal(f"{theirs}.{name}"):
        return message
    if owner not in paddle_names() or name not in paddle_names()[owner].every:
        return None
    return f"Paddle has {theirs}.{name}, but Oarlock does not; docs/paddle.md lists what is covered"


def error_for(asker: FrameType, message: str, module: str) -> Exception:
    """`from module import name` would put its own words in place of an AttributeError's."""
    is_importing = asker.f_code.co_code[asker.f_lasti] == dis.opmap["IMPORT_FROM"]
    return ImportError(message, name=module) if is_importing else AttributeError(message)


def explain_missing(namespace: MutableMapping[str, Any], path: str) -> None:
    """Gives the module that users know as `path` a `__getattr__`, which also imports its deferred modules."""

    def missing(name: str) -> ModuleType:
        public: Iterable[str] = namespace.get("__all__", ())
        if name in public:
            return importlib.import_module(f"{namespace['__name__']}.{name}")
        message = f"module {path!r} has no attribute {name!r}"
        # On an AttributeError, a circular import finds its half-loaded module by itself.
        if name.startswith("_") or f"{namespace['__name__']}.{name}" in sys.modules:
            raise AttributeError(message)
        message = _only_in_paddle(path, name) or message + suggest(name, public)
        raise error_for(sys._getframe(1), message, path)

    namespace.setdefault("__getattr__", missing)


class _MissingModules:
    """The last finder that `import oarlock.vision` asks. It finds nothing, and says why if it can."""

    @staticmethod
    def find_spec(fullname: str, path: object = None, target: object = None) -> None:
        owner, _, name = fullname.rpartition(".")
        if owner.partition(".")[0] != "oarlock" or owner not in sys.modules:
            return
        # A name that is there, but is no module, gets Python's own error.
        if name not in vars(sys.modules[owner]) and (message := _only_in_paddle(owner, name)):
            raise ModuleNotFoundError(message, name=fullname)


sys.meta_path.append(_MissingModules)
extend(Variable, _why_missing=lambda _, name: _only_in_paddle(VARIABLE, name))
