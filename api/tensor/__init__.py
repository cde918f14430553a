"""Tensor functions. Those whose first argument is a tensor are methods of a variable too."""

from typing import TYPE_CHECKING

from oarlock.exports import exported_by
from oarlock.tensor.arranging import *
from oarlock.tensor.array import *
from oarlock.tensor.contraction import *
from oarlock.tensor.creation import *
from oarlock.tensor.elementwise import *
from oarlock.tensor.indexing import *
from oarlock.tensor.linalg import *
from oarlock.tensor.manipulation import *
from oarlock.tensor.mathematics import *
from oarlock.tensor.methods import add_methods as _add_methods
from oarlock.tensor.random import *
from oarlock.tensor.reductions import *
from oarlock.tensor.scans import *
from oarlock.tensor.searching import *
from oarlock.tensor.sized import *
from oarlock.tensor.statistics import *

if not TYPE_CHECKING:
    __all__ = exported_by(globals())
    _add_methods({name: globals()[name] for name in __all__})
