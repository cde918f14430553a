"""Layers that are functions, and control flow."""

from typing import TYPE_CHECKING

from oarlock.exports import exported_by
from oarlock.static.control_flow import *
from oarlock.static.convolution import *
from oarlock.static.linear import *
from oarlock.static.norms import *
from oarlock.static.sequences import *

if not TYPE_CHECKING:
    __all__ = exported_by(globals())
