"""`ParamAttr`, under fluid's module path."""

from oarlock.nn.parameters import ParamAttr

__all__ = ["ParamAttr"]
