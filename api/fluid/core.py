"""The few names of Paddle's native module that scripts use."""

from oarlock.device import is_compiled_with_cuda
from oarlock.device.cuda import device_count as get_cuda_device_count
from oarlock.executor.runtime.scope import Scope
from oarlock.graph import dtypes
from oarlock.graph.places import CPUPlace, CUDAPlace
from oarlock.kernels.tensor import Tensor

__all__ = [
    "CPUPlace",
    "CUDAPlace",
    "LoDTensor",
    "Scope",
    "Tensor",
    "VarDesc",
    "get_cuda_device_count",
    "is_compiled_with_cuda",
]

LoDTensor = Tensor


class VarDesc:
    class VarType:
        """The dtypes, which compare equal to a variable's, and the only kind of variable that can be fed."""

        BF16, FP16, FP32, FP64 = dtypes.BFLOAT16, dtypes.FLOAT16, dtypes.FLOAT32, dtypes.FLOAT64
        INT8, INT16, INT32, INT64 = dtypes.INT8, dtypes.INT16, dtypes.INT32, dtypes.INT64
        BOOL, UINT8 = dtypes.BOOL, dtypes.UINT8
        LOD_TENSOR = "lod_tensor"
