from typing import TYPE_CHECKING

from oarlock.exports import exported_by

if not TYPE_CHECKING:
    __all__ = exported_by(globals())
