"""Layers, the functions that they apply, and initializers."""

from typing import TYPE_CHECKING

from oarlock.exports import exported_by
from oarlock.nn import functional as functional, initializer as initializer
from oarlock.nn.clip import *
from oarlock.nn.decode import *
from oarlock.nn.layer import *
from oarlock.nn.layers.activations import *
from oarlock.nn.layers.containers import *
from oarlock.nn.layers.convolution import *
from oarlock.nn.layers.dropout import *
from oarlock.nn.layers.embedding import *
from oarlock.nn.layers.linear import *
from oarlock.nn.layers.losses import *
from oarlock.nn.layers.norms import *
from oarlock.nn.layers.pooling import *
from oarlock.nn.layers.recurrent import *
from oarlock.nn.layers.resizing import *
from oarlock.nn.layers.transformer import *

if not TYPE_CHECKING:
    __all__ = exported_by(globals(), "functional", "initializer")
