"""The functions that layers apply."""

from typing import TYPE_CHECKING

from oarlock.exports import exported_by
from oarlock.nn.functional.activations import *
from oarlock.nn.functional.attention import *
from oarlock.nn.functional.beams import *
from oarlock.nn.functional.convolution import *
from oarlock.nn.functional.ctc import *
from oarlock.nn.functional.distances import *
from oarlock.nn.functional.dropping import *
from oarlock.nn.functional.interpolation import *
from oarlock.nn.functional.linear_maps import *
from oarlock.nn.functional.lookup import *
from oarlock.nn.functional.losses import *
from oarlock.nn.functional.norms import *
from oarlock.nn.functional.padding import *
from oarlock.nn.functional.pooling import *
from oarlock.nn.functional.sampling import *

if not TYPE_CHECKING:
    __all__ = exported_by(globals())
