"""The two ways in which a model is refused, and the limits on what is read."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

# Far above what real models need. They bound the time and the stack that a damaged file can take.
MOST_NODES = 200_000
MOST_NESTING = 24
MOST_RANK = 32


class ModelError(ValueError):
    """The file is damaged, or contradicts itself."""


class UnsupportedModelError(NotImplementedError):
    """The model may be sound, but uses what we lack. `missing` counts the uses of each such thing."""

    def __init__(self, title: str, missing: Counter[str]) -> None:
        listed = (f"{what} ({count} times)" if count > 1 else what for what, count in missing.items())
        super().__init__(
            f"cannot load {title}, which uses what Oarlock does not support: {'; '.join(listed)}"
        )
        self.missing = missing


class NeedsValueError(NotImplementedError):
    """An importer needs a value at build time that is known only at run time, as it depends on `feeds`."""

    def __init__(self, what: str, feeds: set[str]) -> None:
        super().__init__(f"{what} known only at run time")
        self.feeds = feeds


@contextmanager
def blaming(node: str) -> Iterator[None]:
    """Makes any failure inside the `with` block a `ModelError` that names the innermost node.

    Importers do not check what a shape rule or Python itself will refuse, so the error can be of any type.
    """
    try:
        yield
    except (ModelError, NotImplementedError):
        raise
    except Exception as error:
        raise ModelError(f"{node}: {str(error).partition(chr(10))[0] or type(error).__name__}") from error
