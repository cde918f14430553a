"""Data-parallel training, with a process for each rank. docs/distributed.md describes it."""

from typing import TYPE_CHECKING

from oarlock.distributed import fleet as fleet
from oarlock.distributed.collectives import *
from oarlock.distributed.environment import *
from oarlock.distributed.state import *
from oarlock.exports import exported_by
from oarlock.kernels.collectives import membership as _membership

_membership.expect_job()

if not TYPE_CHECKING:
    __all__ = exported_by(globals(), "fleet")
