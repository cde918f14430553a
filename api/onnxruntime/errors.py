"""ONNX Runtime's exceptions. As there, each derives from `Exception` alone."""

__all__ = [
    "EPFail",
    "EngineError",
    "Fail",
    "InvalidArgument",
    "InvalidGraph",
    "InvalidProtobuf",
    "ModelLoaded",
    "NoModel",
    "NoSuchFile",
    "NotFound",
    "NotImplemented",
    "RuntimeException",
]


class Fail(Exception):
    """A run failed, or was told to terminate."""


class InvalidArgument(Exception):
    """A name, dtype, shape or index does not fit the model."""


class NoSuchFile(Exception):
    """The model's file does not exist."""


class InvalidProtobuf(Exception):
    """The model cannot be parsed."""


class InvalidGraph(Exception):
    """The model contradicts itself."""


class NotImplemented(Exception):
    """The model or an option needs what Oarlock lacks."""


class EPFail(Exception):
    """None of the requested providers is available."""


class RuntimeException(Exception):
    """A run ran out of memory."""


# Packages name these in their `except` clauses. Nothing here raises them.
class EngineError(Exception): ...


class ModelLoaded(Exception): ...


class NoModel(Exception): ...


class NotFound(Exception): ...
