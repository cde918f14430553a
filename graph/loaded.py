"""What ties the weights and names of a loaded model to its program.

Built programs share state by name. A loaded model's weights are its own, although its file may well use the
names that layers generate, so a scope keeps them apart from all other state.
"""

import itertools
import re
import weakref
from collections.abc import Callable, Hashable
from typing import Any


class LoadedModel:
    """One load of a model. Its weights' variables refer to it, and scopes drop the weights when none does."""


class WeightName(str):
    """The name of a loaded weight, or of its optimizer state. It also records which model that belongs to.

    It equals the plain string, and is saved as that. It is what lets `scope.find_var(variable.name)` find
    this model's weight even when a layer that was built later has one of the same name.
    """

    # Weak, since plans hold names, and a cached plan must not keep a dropped model's weights.
    model: "weakref.ref[LoadedModel]"
    # The weight's name in the scope. The variable may be renamed, but this stays.
    key: str

    def __new__(cls, text: str, model: "weakref.ref[LoadedModel]", key: str) -> "WeightName":
        name = super().__new__(cls, text)
        name.model, name.key = model, key
        return name

    def __reduce__(self) -> tuple[type[str], tuple[str]]:
        return str, (str(self),)

    def __deepcopy__(self, memo: Any) -> "WeightName":
        return self


def state_key(name: str) -> Hashable:
    """Equal for two names if, and only if, they mean the same state in a scope."""
    return (name.model, name.key) if isinstance(name, WeightName) else name


def beside(name: str, text: str) -> str:
    """A name for new state, such as an optimizer's, that belongs to the same model as `name`, if to any."""
    return WeightName(text, name.model, text) if isinstance(name, WeightName) else text


def renamed(name: str, text: str) -> str:
    """Another name for the same weight, if `name` is a loaded weight's."""
    return WeightName(text, name.model, name.key) if isinstance(name, WeightName) else text


def without_suffixes(name: str) -> str:
    """Strips each `@1` or the like from a weight's name, or from a derived one such as `w@1_moment1_0`."""
    return re.sub(r"@\d+(?=$|[_@])", "", name)


def first_free(name: str, is_taken: Callable[[str], bool], start: int = 0) -> str:
    """The first of `name`, `name@1`, `name@2` and so on that is not taken, from number `start` on."""
    candidates = (f"{name}@{count}" if count else str(name) for count in itertools.count(start))
    return next(each for each in candidates if not is_taken(each))
