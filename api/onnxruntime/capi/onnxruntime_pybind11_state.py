"""Where ONNX Runtime has its exceptions, options and descriptions."""

from oarlock.onnxruntime.descriptions import *
from oarlock.onnxruntime.environment import *
from oarlock.onnxruntime.errors import *
from oarlock.onnxruntime.options import *
from oarlock.onnxruntime.providers import *
