"""Paddle's serving interface, over our executor. docs/models.md describes it."""

from typing import TYPE_CHECKING

from oarlock.exports import exported_by
from oarlock.inference.config import *
from oarlock.inference.handles import *
from oarlock.inference.predictor import *

if not TYPE_CHECKING:
    __all__ = exported_by(globals())
