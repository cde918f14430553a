"""The settings of a distributed optimizer."""

from collections.abc import Mapping
from typing import Any

from oarlock.arguments import as_integer, as_number, refuse
from oarlock.graph.errors import suggest
from oarlock.static.amp.decorator import OptimizerWithMixedPrecision, decorate_by_flags, decorate_by_level
from oarlock.static.amp.fp16_lists import AutoMixedPrecisionLists
from oarlock.static.amp.loss_scaling import Scaling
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
    "asp",
    "auto",
    "auto_search",
    "dgc",
    "elastic",
    "fp16_allreduce",
    "heter_ccl_mode",
    "lamb",
    "lars",
    "localsgd",
    "pipeline",
    "qat",
    "semi_auto",
    "sharding",
    "sync_batch_norm",
    "tensor_parallel",
]
_AMP_CONFIGS: Mapping[str, Any] = {
    "init_loss_scaling": 32768.0,
    "incr_every_n_steps": 1000,
    "decr_every_n_nan_or_inf": 2,
    "incr_ratio": 2.0,
    "decr_ratio": 0.8,
    "use_dynamic_loss_scaling": True,
    "custom_white_list": (),
    "custom_black_list": (),
    "custom_black_varnames": (),
    "use_pure_fp16": False,
    "use_fp16_guard": True,
    "use_optimizer_fp16": False,
    "use_pure_bf16": False,
}
# Each of these switches has its settings in `<switch>_configs`. These are their defaults.
_CONFIGS: Mapping[str, Mapping[str, Any]] = {
    "amp": _AMP_CONFIGS,
    "recompute": {"checkpoints": (), "enable_offload": False, "checkpoint_shape": (), "enable_tuning": False},
    "gradient_merge": {"k_steps": 1, "avg": True},
}
_SIZES = ("fuse_grad_size_in_MB", "last_comm_group_size_MB")
_SCALINGS = ("avg", "sum")


class DistributedStrategy:
    """`gradient_scale_configs` says whether gradients are averaged or summed, and the rest sizes buckets.

    `amp`, `recompute` and `gradient_merge` are switches. Setting the `_configs` of one changes only the keys
    that are given.
    """

    def __init__(self) -> None:
        self.fuse_all_reduce_ops = True
        self.fuse_grad_size_in_MB: float = 32
        self.last_comm_group_size_MB: float = 1
        self.gradient_scale_configs: Mapping[str, str] = {"scale_strategy": "avg"}
        self.amp = self.recompute = self.gradient_merge = False
        self.amp_configs = _defaults("amp")
        self.recompute_configs = _defaults("recompute")
        self.gradient_merge_configs = _defaults("gradient_merge")
        self.build_strategy, self.execution_strategy = BuildStrategy(), ExecutionStrategy()
        vars(self).update(_HINTS | dict.fromkeys(_SWITCHES, False))

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _SIZES:
            if not (value := as_number(value, name)) >= 0:
                raise ValueError(f"{name} must not be negative, but it is {value}")
        elif name == "gradient_scale_configs":
            scaling_of(value)
        elif name in _CONFIGS:
            if not isinstance(value, bool):
                raise TypeError(f"{name} must be True or False, but it is {value!r}")
        elif (switch := name.removesuffix("_configs")) in _CONFIGS:
            value = vars(self).get(name, {}) | _checked_configs(switch, value)
        elif name == "hybrid_configs" or switch in _SWITCHES:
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


def _defaults(switch: str) -> dict[str, Any]:
    return {key: [] if value == () else value for key, value in _CONFIGS[switch].items()}


def configs_of(strategy: DistributedStrategy, switch: str) -> dict[str, Any]:
    """They are checked again, since a script may have changed the dictionary in place."""
    return _defaults(switch) | _checked_configs(switch, getattr(strategy, f"{switch}_configs"))


def _checked_configs(switch: str, configs: Any) -> dict[str, Any]:
    name, known = f"{switch}_configs", _CONFIGS[switch]
    if not isinstance(configs, Mapping):
        raise TypeError(f"{name} must be a dict, not {type(configs).__name__}")
    if unknown := [key for key in configs if key not in known]:
        raise ValueError(f"{name} has no key {unknown[0]!r}{suggest(str(unknown[0]), known)}")
    refuse(name, "the optimizer's state is float32", use_optimizer_fp16=configs.get("use_optimizer_fp16"))
    refuse(name, "checkpoints stay where they are computed", enable_offload=configs.get("enable_offload"))
    if not 1 <= (steps := as_integer(configs.get("k_steps", 1), "k_steps")) < 2**31:
        raise ValueError(f"k_steps must be at least 1 and below 2**31, but it is {steps}")
    return dict(configs)


def in_mixed_precision(optimizer: Any, strategy: DistributedStrategy) -> OptimizerWithMixedPrecision:
    """`use_pure_bf16` means level O2 in bfloat16, with no loss scaling."""
    configs = configs_of(strategy, "amp")
    names = (configs[f"custom_{kind}"] for kind in ("white_list", "black_list", "black_varnames"))
    lists, uses_guards = AutoMixedPrecisionLists(*names), configs["use_fp16_guard"]
    if configs["use_pure_bf16"]:
        return decorate_by_level(optimizer, lists, "O2", "bfloat16", use_amp_guard=uses_guards)
    scaling = {name: configs[name] for name in Scaling._fields}
    return decorate_by_flags(
        optimizer, lists, **scaling, use_pure_fp16=configs["use_pure_fp16"], use_fp16_guard=uses_guards
    )


def scaling_of(configs: Any) -> str:
    if configs not in [{"scale_strategy": each} for each in _SCALINGS]:
        raise ValueError(
            f"gradient_scale_configs must have only a scale_strategy, 'avg' or 'sum', but it is {configs!r}"
        )
    return str(configs["scale_strategy"])


def require_strategy(strategy: object) -> None:
    if not isinstance(strategy, DistributedStrategy | None):
        raise TypeError(f"strategy must be a fleet.DistributedStrategy, not {type(strategy).__name__}")
