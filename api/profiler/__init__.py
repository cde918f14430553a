"""Where a run's time goes: by op and phase in reference mode, by fused kernel in compiled mode."""

from typing import TYPE_CHECKING

from oarlock.exports import exported_by
from oarlock.profiler.events import *
from oarlock.profiler.schedule import *
from oarlock.profiler.steps import *
from oarlock.profiler.switches import *

if not TYPE_CHECKING:
    __all__ = exported_by(globals())
