"""The `fluid` API of Paddle 1 and 2, with its argument names, defaults and shapes. See docs/fluid.md."""

from typing import TYPE_CHECKING

from oarlock.exports import exported_by
from oarlock.flags import get_flags as get_flags, set_flags as set_flags
from oarlock.fluid import (
    average as average,
    backward as backward,
    clip as clip,
    compiler as compiler,
    contrib as contrib,
    core as core,
    executor as executor,
    framework as framework,
    initializer as initializer,
    io as io,
    layers as layers,
    metrics as metrics,
    nets as nets,
    optimizer as optimizer,
    param_attr as param_attr,
    profiler as profiler,
    regularizer as regularizer,
    unique_name as unique_name,
)
from oarlock.fluid.backward import *
from oarlock.fluid.compiler import *
from oarlock.fluid.core import (
    CPUPlace as CPUPlace,
    CUDAPlace as CUDAPlace,
    LoDTensor as LoDTensor,
    Scope as Scope,
    Tensor as Tensor,
)
from oarlock.fluid.executor import *
from oarlock.fluid.framework import *
from oarlock.fluid.input import *
from oarlock.fluid.param_attr import *
from oarlock.io.feeder import DataFeeder as DataFeeder
from oarlock.lod import create_lod_tensor as create_lod_tensor
from oarlock.static.saving import (
    load as load,
    load_program_state as load_program_state,
    save as save,
    set_program_state as set_program_state,
)
from oarlock.utils import require_version as require_version

if not TYPE_CHECKING:
    __all__ = exported_by(
        globals(),
        "average",
        "backward",
        "clip",
        "compiler",
        "contrib",
        "core",
        "executor",
        "framework",
        "initializer",
        "io",
        "layers",
        "metrics",
        "nets",
        "optimizer",
        "param_attr",
        "profiler",
        "regularizer",
        "unique_name",
    )
