"""Data sets, samplers and loaders. docs/data.md describes them."""

from typing import TYPE_CHECKING

from oarlock.exports import exported_by
from oarlock.io.datasets import *
from oarlock.io.loader import *
from oarlock.io.samplers import *
from oarlock.io.workers import *

if not TYPE_CHECKING:
    __all__ = exported_by(globals())
