"""What a predictor is to load, and where it is to run."""

import enum
import os
from collections.abc import Iterable
from pathlib import Path
from typing import NoReturn

from oarlock.graph.errors import suggest
from oarlock.graph.places import CPUPlace, CUDAPlace, Place
from oarlock.reader import at_least
from oarlock.saving import finding
from oarlock.saving.readers import PathName
from oarlock.saving.suffixes import PARAMETERS_SUFFIX

__all__ = ["Config", "PrecisionType"]


class PrecisionType(enum.Enum):
    Float32 = 0
    Int8 = 1
    Half = 2
    Bfloat16 = 3


_OTHER_ENGINE = "remove the call, or use onnx.export to run the model in another engine"
_PRECISION = "use enable_onednn_bfloat16, enable_use_gpu's precision_mode, or a quantized ONNX file"
_PRECISIONS = {
    PrecisionType.Float32: "float32",
    PrecisionType.Half: "float16",
    PrecisionType.Bfloat16: "bfloat16",
}
# What to do instead of a method of Paddle's that has one of these words in its name.
_ADVICE = {
    **dict.fromkeys(("tensorrt", "trt", "shape_range", "onnxruntime", "_ort_", "openvino"), _OTHER_ENGINE),
    **dict.fromkeys(("xpu", "ipu", "npu", "mlu", "custom_device"), "it runs on CPUs and NVIDIA GPUs"),
    **dict.fromkeys(("bfloat16", "int8", "precision"), _PRECISION),
    "enable_profile": "run the predictor inside profiler.Profiler, or use `oarlock profile`",
    "model_buffer": "write the model to files, and name those",
    "pass": "its rewrites are not Paddle's passes, so remove the call",
}


class Config:
    """`Config(model_file, params_file)`, `Config(folder, prefix)`, or one path that is a model's.

    The model is Paddle's, ours or ONNX.
    """

    Precision = PrecisionType

    def __init__(self, model: "PathName | Config" = "", params: PathName = "", /) -> None:
        self._model, self._parameters, self._gpu_id = "", "", -1
        # None stands for the process's count.
        self._threads: int | None = None
        self._switches = {"ir_optim": True, "onednn": False, "glog_info": True, "new_ir": False}
        self._cpu_precision = self._gpu_precision = "float32"
        if isinstance(model, Config):
            vars(self).update(vars(model), _switches=dict(model._switches))
        else:
            self.set_model(model, params)

    def set_model(self, model: PathName, params: PathName = "", /) -> None:
        self._model, self._parameters = os.fspath(model), os.fspath(params)

    def set_prog_file(self, path: PathName, /) -> None:
        self._model = os.fspath(path)

    def set_params_file(self, path: PathName, /) -> None:
        self._parameters = os.fspath(path)

    def model_dir(self) -> str:
        return self._model if os.path.isdir(self._model) else ""

    def prog_file(self) -> str:
        return "" if self.model_dir() else self._model

    def params_file(self) -> str:
        return "" if self.model_dir() else self._parameters

    def _files(self) -> tuple[Path, Path | None]:
        """What `read_model` takes."""
        if not self._model:
            raise ValueError("the config names no model; pass its files to Config or to set_model")
        if self.model_dir():
            named = Path(self._model, self._parameters)
            path = finding.find_model(named if self._parameters else self._model)
            return path, finding.find_parameters(named, path, None)
        named = Path(self._model)
        path = finding.find_model(named, any_name=True)
        is_default = not self._parameters or Path(self._parameters) == path.with_suffix(PARAMETERS_SUFFIX)
        return path, finding.find_parameters(named, path, None if is_default else Path(self._parameters))

    def _place(self) -> Place:
        return CUDAPlace(self._gpu_id) if self.use_gpu() else CPUPlace()

    def _precision(self) -> str:
        return self._gpu_precision if self.use_gpu() else self._cpu_precision

    def enable_use_gpu(
        self,
        memory_pool_init_size_mb: int,
        device_id: int = 0,
        precision_mode: PrecisionType = PrecisionType.Float32,
    ) -> None:
        """The pool's size changes nothing: memory is taken as it is needed."""
        if precision_mode not in _PRECISIONS:
            raise NotImplementedError(
                f"enable_use_gpu does not support {precision_mode}; use Float32, Half or Bfloat16"
            )
        self._gpu_id, self._gpu_precision = at_least(0, device_id, "device_id"), _PRECISIONS[precision_mode]

    def enable_onednn_bfloat16(self) -> None:
        """On the CPU, the predictor's executor gets the precision "bfloat16"."""
        self._cpu_precision = "bfloat16"

    enable_mkldnn_bfloat16 = enable_onednn_bfloat16

    def disable_gpu(self) -> None:
        self._gpu_id = -1

    def use_gpu(self) -> bool:
        return self._gpu_id >= 0

    def gpu_device_id(self) -> int:
        return max(self._gpu_id, 0)

    def summary(self) -> str:
        return f"model: {self._model}\nparameters: {self._parameters}\nplace: {self._place()}\n"

    def set_cpu_math_library_num_threads(self, count: int, /) -> None:
        """The count for this config's predictors alone. With 0, or with no call, they use the process's."""
        self._threads = at_least(0, count, "the number of threads") or None

    def cpu_math_library_num_threads(self) -> int:
        """Without a count of its own it is 1, as in Paddle."""
        return self._threads or 1

    # The rest tune Paddle's own engine, and cannot change a result. Those that can be read back are kept.

    def switch_ir_optim(self, x: bool = True) -> None:
        self._switches["ir_optim"] = bool(x)

    def ir_optim(self) -> bool:
        return self._switches["ir_optim"]

    def enable_onednn(self) -> None:
        self._switches["onednn"] = True

    def disable_onednn(self) -> None:
        self._switches["onednn"] = False

    def onednn_enabled(self) -> bool:
        return self._switches["onednn"]

    def disable_glog_info(self) -> None:
        self._switches["glog_info"] = False

    def glog_info_disabled(self) -> bool:
        return not self._switches["glog_info"]

    def enable_new_ir(self, x: bool = True) -> None:
        self._switches["new_ir"] = bool(x)

    def new_ir_enabled(self) -> bool:
        return self._switches["new_ir"]

    def enable_memory_optim(self, x: bool = True) -> None:
        """A hint: buffers always share an arena."""

    def enable_new_executor(self, x: bool = True) -> None:
        """A hint: there is one executor."""

    def enable_cinn(self) -> None:
        """A hint: models are always compiled."""

    def set_optimization_level(self, opt_level: int = 2) -> None:
        """A hint: all rewrites are always made."""

    def delete_pass(self, name: str, /) -> None:
        """A hint: none of Paddle's passes runs."""

    def set_onednn_cache_capacity(self, capacity: int = 0) -> None:
        """A hint: caches have bounds of their own."""

    def set_onednn_op(self, op_types: Iterable[str], /) -> None:
        """A hint: oneDNN is not used."""

    def disable_onednn_fc_passes(self) -> None:
        """A hint: oneDNN is not used."""

    def set_optim_cache_dir(self, path: PathName, /) -> None:
        """A hint: compiled kernels are kept in OARLOCK_CACHE_DIR."""

    def switch_use_feed_fetch_ops(self, x: bool = True) -> None:
        """A hint: handles work either way."""

    def switch_specify_input_names(self, x: bool = True) -> None:
        """A hint: inputs always have names."""

    enable_mkldnn, disable_mkldnn, mkldnn_enabled = enable_onednn, disable_onednn, onednn_enabled
    set_mkldnn_cache_capacity, set_mkldnn_op = set_onednn_cache_capacity, set_onednn_op
    disable_mkldnn_fc_passes = disable_onednn_fc_passes

    def tensorrt_engine_enabled(self) -> bool:
        return False

    def use_xpu(self) -> bool:
        return False

    def __getattr__(self, name: str) -> NoReturn:
        """An AttributeError, so that a script which asks `hasattr` first takes its other way."""
        advice = next((text for word, text in _ADVICE.items() if word in name), None)
        if advice is not None:
            raise AttributeError(f"Oarlock's inference.Config does not support {name}; {advice}")
        known = (each for each in vars(Config) if each[0] != "_")
        raise AttributeError(f"Oarlock's inference.Config has no attribute {name!r}{suggest(name, known)}")
