"""What ties the weights, names and inputs of a loaded model to its program.

Built programs share state by name. A loaded model's weights are its own, although its file may well use the
names that layers generate, so a scope keeps them apart from all other state.
"""

import itertools
import re
import weakref
from collections.abc import Callable, Hashable, Mapping
from typing import Any, Generic, NamedTuple, TypeVar

# It stands for `Program`, whose module imports this one.
_Program = TypeVar("_Program")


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


class Container(NamedTuple):
    """A loaded model's input or output that is a sequence or an optional. Its own variable has its values."""

    # The names of the variables with a sequence's shapes, and with whether an optional has an element.
    shapes: str | None
    presence: str | None
    # The sizes that every element has.
    sizes: tuple[int | None, ...]


class Defaults(NamedTuple, Generic[_Program]):
    """What the import of a model has built into its program: the defaults of inputs, and guesses at ranks."""

    # By name: the one shape that the program can be fed, or None if it cannot be fed at all.
    shapes: Mapping[str, tuple[int, ...] | None]
    # Imports the model again for other values, with the same weights. It is None once the program has been
    # changed, since the result would lack the changes.
    import_with: Callable[[Mapping[str, Any]], _Program] | None = None
    # If the import has guessed at ranks that depend on the feed: those guessed the less likely way.
    reversed_guesses: frozenset[str] | None = None
    # Takes the fed defaults, the shapes of the feed, and a function that runs a program. It calls that on
    # imports of the model until one has the right guesses. The loaded program itself is passed as None.
    specialize: Callable[[Mapping[str, Any], Any, Callable[[_Program | None], Any]], Any] | None = None
    containers: Mapping[str, Container] | None = None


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
