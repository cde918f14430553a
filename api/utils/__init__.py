"""Utilities, under Paddle's module path."""

from typing import TYPE_CHECKING

from oarlock.exports import exported_by
from oarlock.utils import unique_name as unique_name
from oarlock.utils.checks import *
from oarlock.utils.deprecation import *

if not TYPE_CHECKING:
    __all__ = exported_by(globals(), "unique_name")
