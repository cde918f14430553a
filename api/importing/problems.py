"""The two ways in which a model is refused, and the limits on what is read."""

import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

# Far above what real models need. They bound the time and the stack that a damaged file can take.
MOST_NODES = 200_000
MOST_NESTING = 24
MOST_RANK = 32
# What to do about the things that Oarlock has no plans for, by a pattern that finds them in a refusal.
_ADVICE = {
    r"element type string|\bop (String|RegexFullMatch|TfIdfVectorizer)": (
        "Oarlock has no tensors of strings: tokenize text and look up labels in Python, and export the part "
        "of the model that takes and returns numbers"
    ),
    r"element type float[468](e|_)": (
        "Oarlock has no floats of under 16 bits: use the model's float32, float16 or bfloat16 file, or one "
        "that is quantized to int8 or int4"
    ),
    r"\bop ai\.onnx\.ml\.": (
        "The ai.onnx.ml ops are trees, linear models and their preprocessing: run such a model with ONNX "
        "Runtime or the library that trained it. If ZipMap is the only one, convert it with zipmap=False"
    ),
    r"\bop ImageDecoder": "Decode images in Python, with Pillow for example, and feed the model their pixels",
    r"\bop ai\.onnx\.preview\.training\.": (
        "Export the model without its training ops, and train it with an optimizer of oarlock.optimizer"
    ),
}


class ModelError(ValueError):
    """The file is damaged, or contradicts itself."""


class UnsupportedModelError(NotImplementedError):
    """The model may be sound, but uses what we lack. `missing` counts the uses of each such thing."""

    def __init__(self, title: str, missing: Counter[str]) -> None:
        listed = (f"{what} ({count} times)" if count > 1 else what for what, count in missing.items())
        problem = f"cannot load {title}, which uses what Oarlock does not support: {'; '.join(listed)}"
        advice = (text for pattern, text in _ADVICE.items() if re.search(pattern, "\n".join(missing)))
        super().__init__(". ".join([problem, *advice]))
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
