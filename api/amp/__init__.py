"""Mixed precision for the ops that are built inside a `with` block. See docs/mixed-precision.md."""

from typing import TYPE_CHECKING

from oarlock.amp.casting import *
from oarlock.amp.grad_scaler import *
from oarlock.exports import exported_by

if not TYPE_CHECKING:
    __all__ = exported_by(globals())
