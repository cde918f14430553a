"""The regularizers of a saved model's parameters, which count when the loaded model is trained further."""

from collections.abc import Iterable
from typing import Any, NoReturn

from oarlock.graph.files.values import expect
from oarlock.graph.program import Parameter, Program, Variable
from oarlock.regularizer import L1Decay, L2Decay, WeightDecayRegularizer

_KINDS = {"L1Decay": L1Decay, "L2Decay": L2Decay}


class _Unsaved(WeightDecayRegularizer):
    """A stub for a user's own class, which a file cannot hold.

    It raises, since ignoring it would be wrong.
    """

    def __init__(self, class_name: str) -> None:
        self.class_name = class_name

    def __call__(self, param: Variable, grad: Variable, block: object = None) -> NoReturn:
        raise ValueError(
            f"{param.name!r} was saved with a regularizer of class {self.class_name}, which a file cannot "
            "hold; before training, set the parameter's regularizer to one of those, or to None"
        )


def _described(regularizer: Any) -> dict[str, Any]:
    for name, kind in _KINDS.items():
        if isinstance(regularizer, kind) and type(regularizer).__call__ is kind.__call__:
            return {"type": name, "coeff": vars(regularizer)["_coeff"]}
    return {
        "type": regularizer.class_name if isinstance(regularizer, _Unsaved) else type(regularizer).__name__
    }


def as_field(variables: Iterable[Variable]) -> dict[str, Any]:
    """What to add to the model's document."""
    parameters = (each for each in variables if isinstance(each, Parameter) and each.regularizer is not None)
    described = {str(each.name): _described(each.regularizer) for each in parameters}
    return {"regularizers": described} if described else {}


def restore(program: Program, field: Any) -> None:
    parameters = {str(each.name): each for each in program.all_parameters()}
    for name, described in expect(field, dict, "'regularizers'").items():
        kind = expect(described["type"], str, "a regularizer's type")
        parameters[name].regularizer = (
            _KINDS[kind](described["coeff"]) if "coeff" in described else _Unsaved(kind)
        )
