"""Making boxes, choosing among them, and pooling images over them. A box is (left, top, right, bottom)."""

from typing import TYPE_CHECKING

from oarlock.exports import exported_by
from oarlock.vision.ops.boxes import *
from oarlock.vision.ops.regions import *
from oarlock.vision.ops.suppression import *

if not TYPE_CHECKING:
    __all__ = exported_by(globals())
