"""The settings of a distributed optimizer."""

from collections.abc import Mapping
from typing import Any

from oarlock.arguments import as_number
from oarlock.graph.errors import suggest
from oarlock.static.compiled import BuildStrategy, ExecutionStrategy

__all__ = ["DistributedStrategy"]

# These tune Paddle's own machinery and cannot change a result, so any value is taken and none is read.
_HINTS = {
    "conv_workspace_size_limit": 512,
    "cudnn_batchnorm_spatial_persistent": False,
    "cudnn_exhaustive_search": False,
    "find_unused_parameters": False,
    "fuse_grad_merge": False,
    "fuse_grad_size_in_num": 8,
    "hierarchical_allreduce_inter_nranks": 1,
    "nccl_comm_num": 1,
    "sync_nccl_allreduce": True,
    "use_hierarchical_allreduce": False,
    "without_graph_optimization": True,
}
# Paddle's other ways of training. They can be read, and switched off.
_SWITCHES = [
    "a_sync",
    "adaptive_localsgd",
    "amp",
    "asp",
    "auto",
    "auto_search",
    "dgc",
    "elastic",
    "fp16_allreduce",
    "gradient_merge",
    "heter_ccl_mode",
    "lamb",
    "lars",
    "localsgd",
    "pipeline",
    "qat",
    "recompute",
    "semi_auto",
    "sharding",
    "sync_batch_norm",
    "tensor_parallel",
]
_SIZES = ("fuse_grad_size_in_MB", "last_comm_group_size_MB")
_SCALINGS = ("avg", "sum")


class DistributedStrategy:
    """`gradient_scale_configs` says whether gradients are averaged or summed, and the rest sizes buckets."""

    def __init__(self) -> None:
        self.fuse_all_reduce_ops = True
        self.fuse_grad_size_in_MB: float = 32
        self.last_comm_group_size_MB: float = 1
        self.gradient_scale_configs: Mapping[str, str] = {"scale_strategy": "avg"}
        self.build_strategy, self.execution_strategy = BuildStrategy(), ExecutionStrategy()
        vars(self).update(_HINTS | dict.fromkeys(_SWITCHES, False))

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _SIZES:
            if not (value := as_number(value, name)) >= 0:
                raise ValueError(f"{name} must not be negative, but it is {value}")
        elif name == "gradient_scale_configs":
            scaling_of(value)
        elif name == "hybrid_configs" or name.removesuffix("_configs") in _SWITCHES:
            if value:
                raise NotImplementedError(
                    f"DistributedStrategy does not support {name}; Oarlock has plain data-parallel training"
                )
        elif name not in _HINTS and name not in (
            "fuse_all_reduce_ops",
            "build_strategy",
            "execution_strategy",
        ):
            raise AttributeError(f"DistributedStrategy has no setting {name!r}{suggest(name, vars(self))}")
        super().__setattr__(name, value)


def scaling_of(configs: Any) -> str:
    if configs not in [{"scale_strategy": each} for each in _SCALINGS]:
        raise ValueError(
            f"gradient_scale_configs must have only a scale_strategy, 'avg' or 'sum', but it is {configs!r}"
        )
    return str(configs["scale_strategy"])


def require_strategy(strategy: object) -> None:
    if not isinstance(strategy, DistributedStrategy | None):
        raise TypeError(f"strategy must be a fleet.DistributedStrategy, not {type(strategy).__name__}")
