"""The op that the planner inserts to move a tensor. A dtype transform is the ordinary `cast`."""

from collections.abc import Mapping
from typing import Any

from oarlock.graph.definition import OpDefinition, define_op
from oarlock.graph.meta import TensorMeta


@define_op
class Memcpy(OpDefinition):
    """Copies between the host and a device. It runs on the device's context in either direction."""

    name = "memcpy"

    def infer_meta(self, x: TensorMeta, *, to_host: bool) -> TensorMeta:
        return x

    def why_not_compiled(self, attributes: Mapping[str, Any]) -> str:
        return "it is a copy between places"
