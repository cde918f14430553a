"""Mixed-precision training of a program that is built in float32. See docs/mixed-precision.md."""

from typing import TYPE_CHECKING

from oarlock.exports import exported_by
from oarlock.static.amp import bf16 as bf16
from oarlock.static.amp.decorator import decorate as decorate
from oarlock.static.amp.fp16_lists import *
from oarlock.static.amp.fp16_utils import *

if not TYPE_CHECKING:
    __all__ = exported_by(globals(), "bf16")
