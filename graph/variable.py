"""Forwards to `program` until the last importer has moved."""

from oarlock.graph.program import Parameter as Parameter, Variable as Variable
