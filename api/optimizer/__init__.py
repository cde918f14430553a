"""Optimizers, which add gradient and update ops to a program."""

from typing import TYPE_CHECKING

from oarlock.exports import exported_by
from oarlock.optimizer import lr as lr
from oarlock.optimizer.base import *
from oarlock.optimizer.optimizers import *

if not TYPE_CHECKING:
    __all__ = exported_by(globals(), "lr")
