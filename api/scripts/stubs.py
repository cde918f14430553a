"""Stubs for the names of Paddle's that are out of scope.

Scripts import many names that only some of their options use, so importing a stub is harmless and using it
raises.
"""

from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, NoReturn

from oarlock.compat.out_of_scope import refusal


class Stub(ModuleType):
    """It can be used as a module, a class or a function. Each of its attributes is another stub.

    Its own attributes are private, so that they hide none of Paddle's.
    """

    def __init__(self, path: str, lacking: str) -> None:
        """`lacking` is the message for paths that the table of refusals does not have."""
        super().__init__(path)
        self.__spec__ = ModuleSpec(path, None, is_package=True)
        self.__path__ = []
        self._message = refusal(path) or lacking

    def __getattr__(self, name: str) -> "Stub":
        # Python and its tools probe every module for these.
        if name.startswith("_"):
            raise AttributeError(self._message)
        return Stub(f"{self.__name__}.{name}", self._message)

    def _refuse(self, *arguments: object, **options: object) -> NoReturn:
        raise NotImplementedError(self._message)

    __call__ = __iter__ = __getitem__ = __fspath__ = _refuse

    def __instancecheck__(self, instance: object) -> bool:
        return False

    def __mro_entries__(self, bases: tuple[Any, ...]) -> tuple[type]:
        """A subclass can be defined, and raises when it is instantiated."""
        return (type(self.__name__, (), {"__new__": self._refuse}),)

    def __repr__(self) -> str:
        return f"<{self.__name__}, which Oarlock lacks>"


def reason_for(stub: Stub) -> str:
    return stub._message
