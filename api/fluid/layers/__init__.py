"""Fluid's layers. There are no 0-d tensors in fluid, so a result of one element has shape [1]."""

from typing import TYPE_CHECKING

from oarlock.exports import exported_by
from oarlock.fluid.layers.arithmetic import *
from oarlock.fluid.layers.arranging import *
from oarlock.fluid.layers.control_flow import *
from oarlock.fluid.layers.images import *
from oarlock.fluid.layers.learning_rate_scheduler import *
from oarlock.fluid.layers.loss import *
from oarlock.fluid.layers.nn import *
from oarlock.fluid.layers.ops import *
from oarlock.fluid.layers.random import *
from oarlock.fluid.layers.sequence_lod import *
from oarlock.fluid.layers.tensor import *
from oarlock.fluid.uncovered import advising as _advising

if not TYPE_CHECKING:
    __all__ = exported_by(globals())
    __getattr__ = _advising("layers", __all__)
