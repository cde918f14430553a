"""The ops of object detectors."""

from typing import TYPE_CHECKING

from oarlock.exports import exported_by
from oarlock.vision import ops as ops

if not TYPE_CHECKING:
    __all__ = exported_by(globals(), "ops")
