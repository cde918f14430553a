"""Execution providers, which stand for places."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from oarlock.device import cuda, is_compiled_with_cuda
from oarlock.graph.places import HOST, CUDAPlace, Place
from oarlock.onnxruntime import errors

__all__ = ["get_all_providers", "get_available_providers", "get_device"]

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
Providers: TypeAlias = Sequence[str | tuple[str, Mapping[Any, Any]]]
# All but the first tune ONNX Runtime's own memory and its choice of kernels, and so change nothing here.
_CUDA_OPTIONS = frozenset(
    {
        "device_id",
        "arena_extend_strategy",
        "cudnn_conv1d_pad_to_nc1d",
        "cudnn_conv_algo_search",
        "cudnn_conv_use_max_workspace",
        "do_copy_in_default_stream",
        "enable_cuda_graph",
        "gpu_mem_limit",
        "prefer_nhwc",
        "tunable_op_enable",
        "tunable_op_tuning_enable",
        "use_tf32",
    }
)


class Choice(NamedTuple):
    """`options` are by provider, with the one in use first."""

    place: Place
    options: dict[str, dict[str, str]]


def get_all_providers() -> list[str]:
    return [CUDA, CPU]


def get_available_providers() -> list[str]:
    return [CUDA, CPU] if is_compiled_with_cuda() and cuda.device_count() else [CPU]


def get_device() -> str:
    return "GPU" if CUDA in get_available_providers() else "CPU"


def place_of(device_type: str, device_id: int) -> Place:
    if device_type.lower() not in ("cpu", "cuda", "gpu"):
        raise errors.NotImplemented(f"the device must be 'cpu' or 'cuda', but it is {device_type!r}")
    return HOST if device_type.lower() == "cpu" else CUDAPlace(device_id)


def choose(providers: Providers | None, provider_options: Sequence[Mapping[Any, Any]] | None) -> Choice:
    """The first provider that is available runs the whole model. Skipping one gives a warning."""
    listed: Providers = [providers] if isinstance(providers, str) else list(providers or [CPU])
    if providers and provider_options:
        if len(listed) != len(provider_options) or not all(isinstance(each, str) for each in listed):
            raise ValueError("provider_options needs a list of providers' names of the same length")
        listed = [(str(name), options) for name, options in zip(listed, provider_options, strict=True)]
    skipped: list[str] = []
    for name, options in ((each, {}) if isinstance(each, str) else each for each in listed):
        if name == CPU or name in get_available_providers():
            if skipped:
                warnings.warn(f"{_unavailable(skipped)}; the session uses {name}", stacklevel=3)
            return Choice(HOST, {CPU: {}}) if name == CPU else _on_gpu(options)
        skipped.append(name)
    raise errors.EPFail(f"{_unavailable(skipped)}; add one of {get_available_providers()} to the providers")


def _unavailable(names: list[str]) -> str:
    hint = " (CUDA needs a GPU, and Oarlock's `cuda12` or `cuda13` extra)" if CUDA in names else ""
    return f"Oarlock cannot use {', '.join(names)}{hint}"


def _on_gpu(given: Mapping[Any, Any]) -> Choice:
    options = {"device_id": "0"} | {str(key): str(value) for key, value in given.items()}
    if refused := sorted(options.keys() - _CUDA_OPTIONS):
        raise errors.NotImplemented(f"Oarlock does not support the options {refused} of {CUDA}; remove them")
    return Choice(place_of("cuda", int(options["device_id"])), {CUDA: options, CPU: {}})
