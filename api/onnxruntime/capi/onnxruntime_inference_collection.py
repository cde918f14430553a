"""Where ONNX Runtime has its session and its values."""

from oarlock.onnxruntime.binding import *
from oarlock.onnxruntime.session import *
from oarlock.onnxruntime.values import *
