"""Paddle's entry to distributed training, in its collective mode."""

from typing import TYPE_CHECKING

from oarlock.distributed.fleet import utils as utils
from oarlock.distributed.fleet.optimizer import *
from oarlock.distributed.fleet.strategy import *
from oarlock.distributed.fleet.workers import *
from oarlock.exports import exported_by

if not TYPE_CHECKING:
    __all__ = exported_by(globals(), "utils")
