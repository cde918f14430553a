"""ONNX Runtime's Python API, as a thin layer over `Executor`. Only `install` replaces the real package."""

from typing import TYPE_CHECKING

from oarlock.onnxruntime import capi as capi
from oarlock.onnxruntime.binding import *
from oarlock.onnxruntime.descriptions import *
from oarlock.onnxruntime.environment import *
from oarlock.onnxruntime.environment import API_VERSION as _API_VERSION
from oarlock.onnxruntime.options import *
from oarlock.onnxruntime.providers import *
from oarlock.onnxruntime.replacing import *
from oarlock.onnxruntime.session import *
from oarlock.onnxruntime.values import *

__version__ = _API_VERSION

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        raise AttributeError(f"Oarlock's onnxruntime has no {name!r}; its manual lists what it supports")
