"""Oarlock: a static-graph executor with PaddlePaddle's API that compiles programs to native code."""

from math import e as e, inf as inf, nan as nan, pi as pi
from sysconfig import get_config_var as _get_config_var
from typing import TYPE_CHECKING

# Compiled code reads Python's lists and NumPy's arrays directly. A free-threaded build lays objects out in
# another way, even with its GIL switched on.
if _get_config_var("Py_GIL_DISABLED"):
    raise ImportError(
        "Oarlock does not support free-threaded builds of Python, such as python3.14t. Use the standard "
        "build, where threads also run compiled programs in parallel"
    )

from oarlock import (
    device as device,
    linalg as linalg,
    metric as metric,
    nn as nn,
    onnx as onnx,
    ops as ops,
    optimizer as optimizer,
    reader as reader,
    regularizer as regularizer,
    shuffling as _shuffling,  # noqa: F401 (it must see every fork, even before `io` is imported)
    static as static,
    tensor as tensor,
    utils as utils,
    version as version,
)
from oarlock.device import (
    get_device as get_device,
    is_compiled_with_cinn as is_compiled_with_cinn,
    is_compiled_with_cuda as is_compiled_with_cuda,
    is_compiled_with_custom_device as is_compiled_with_custom_device,
    is_compiled_with_ipu as is_compiled_with_ipu,
    is_compiled_with_rocm as is_compiled_with_rocm,
    is_compiled_with_xpu as is_compiled_with_xpu,
    set_device as set_device,
)
from oarlock.exports import exported_by
from oarlock.flags import get_flags as get_flags, set_flags as set_flags
from oarlock.framework import (
    disable_signal_handler as disable_signal_handler,
    disable_static as disable_static,
    enable_static as enable_static,
    get_default_dtype as get_default_dtype,
    in_dynamic_mode as in_dynamic_mode,
    no_grad as no_grad,
    seed as seed,
    set_default_dtype as set_default_dtype,
)
from oarlock.graph import dtypes as _dtypes
from oarlock.graph.places import (
    CPUPlace as CPUPlace,
    CUDAPlace as CUDAPlace,
    SimulatedPlace as SimulatedPlace,
)
from oarlock.graph.program import Variable as _Variable
from oarlock.kernels.context import DeviceContext as DeviceContext
from oarlock.kernels.cpu.context import CPUContext as CPUContext
from oarlock.kernels.cpu.runtime.threads import (
    get_num_threads as get_num_threads,
    set_num_threads as set_num_threads,
)
from oarlock.kernels.pool import DeviceContextPool as DeviceContextPool
from oarlock.lod import (
    LoDTensor as LoDTensor,
    SelectedRows as SelectedRows,
    create_lod_tensor as create_lod_tensor,
    get_tensor_from_selected_rows as get_tensor_from_selected_rows,
    merge_selected_rows as merge_selected_rows,
    to_dense as to_dense,
)
from oarlock.nn.parameters import ParamAttr as ParamAttr, create_parameter as create_parameter
from oarlock.reader import batch as batch
from oarlock.saving.state_dicts import load as load, save as save
from oarlock.tensor import *

__version__ = "0.2.0"
newaxis = None
Tensor = _Variable
bfloat16 = _dtypes.BFLOAT16
bool = _dtypes.BOOL
float16 = _dtypes.FLOAT16
float32 = _dtypes.FLOAT32
float64 = _dtypes.FLOAT64
int8 = _dtypes.INT8
int16 = _dtypes.INT16
int32 = _dtypes.INT32
int64 = _dtypes.INT64
uint8 = _dtypes.UINT8
uint32 = _dtypes.UINT32
uint64 = _dtypes.UINT64

if TYPE_CHECKING:
    from oarlock import (
        amp as amp,
        distributed as distributed,
        fluid as fluid,
        inference as inference,
        io as io,
        profiler as profiler,
        vision as vision,
    )
else:
    __all__ = exported_by(
        globals(),
        "amp",
        "device",
        "distributed",
        "fluid",
        "inference",
        "io",
        "linalg",
        "metric",
        "nn",
        "onnx",
        "ops",
        "optimizer",
        "profiler",
        "reader",
        "regularizer",
        "static",
        "tensor",
        "utils",
        "version",
        "vision",
    )
    for _only_in_tensor in ("fill_constant", "create_array", "array_write", "array_read", "array_length"):
        __all__.remove(_only_in_tensor)
    __all__.append("__version__")
