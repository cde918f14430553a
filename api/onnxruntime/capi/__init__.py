"""The paths inside ONNX Runtime that packages import from."""

from oarlock.onnxruntime.capi import (
    _pybind_state as _pybind_state,
    onnxruntime_inference_collection as onnxruntime_inference_collection,
    onnxruntime_pybind11_state as onnxruntime_pybind11_state,
)
