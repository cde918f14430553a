"""Building programs and running them."""

from typing import TYPE_CHECKING

from oarlock.device import cpu_places as cpu_places, cuda_places as cuda_places
from oarlock.executor.comparison.search import compare as compare
from oarlock.executor.report.explained import plan as plan
from oarlock.executor.runtime.executor import Executor as Executor
from oarlock.executor.runtime.scope import (
    Scope as Scope,
    global_scope as global_scope,
    scope_guard as scope_guard,
)
from oarlock.exports import exported_by
from oarlock.graph.builder import (
    default_main_program as default_main_program,
    default_startup_program as default_startup_program,
    device_guard as device_guard,
    name_scope as name_scope,
    program_guard as program_guard,
)
from oarlock.graph.indexing import setitem as setitem
from oarlock.graph.program import (
    Block as Block,
    Operator as Operator,
    Parameter as Parameter,
    Program as Program,
    Variable as Variable,
)
from oarlock.metric import accuracy as accuracy
from oarlock.nn.parameters import create_global_var as create_global_var, create_parameter as create_parameter
from oarlock.static import nn as nn, values as _values  # noqa: F401 (it gives programs and variables methods)
from oarlock.static.averaging import *
from oarlock.static.backward import append_backward as append_backward, gradients as gradients
from oarlock.static.compiled import *
from oarlock.static.dumping import dump as dump
from oarlock.static.effects import *
from oarlock.static.input_spec import InputSpec as InputSpec
from oarlock.static.metrics import auc as auc
from oarlock.static.programs import data as data
from oarlock.static.saving import *

if TYPE_CHECKING:
    from oarlock.static import amp as amp
else:
    __all__ = exported_by(globals(), "amp", "nn")
