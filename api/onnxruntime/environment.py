"""ONNX Runtime's functions that concern the whole process."""

from typing import Any

import oarlock

__all__ = [
    "disable_telemetry_events",
    "enable_telemetry_events",
    "get_build_info",
    "get_version_string",
    "preload_dlls",
    "set_default_logger_severity",
    "set_default_logger_verbosity",
    "set_seed",
]

# The release of ONNX Runtime whose Python API this follows. Packages choose their calls by it.
API_VERSION = "1.32.0"


def get_version_string() -> str:
    return API_VERSION


def get_build_info() -> str:
    return f"Oarlock {oarlock.__version__}, with the Python API of ONNX Runtime {API_VERSION}"


def set_seed(seed: int, /) -> None:
    oarlock.seed(seed)


def _ignored(*arguments: Any, **options: Any) -> None:
    """Changes nothing: Oarlock has no log and no telemetry, and finds CUDA's libraries by itself."""


disable_telemetry_events = enable_telemetry_events = preload_dlls = _ignored
set_default_logger_severity = set_default_logger_verbosity = _ignored
