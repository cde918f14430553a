"""Gradient clipping, given to an optimizer or set on the parameters beforehand."""

from oarlock.graph.builder import default_main_program, resolve
from oarlock.graph.program import Parameter, Program, Variable
from oarlock.nn.clip import (
    ClipGradByGlobalNorm as GradientClipByGlobalNorm,
    ClipGradByNorm as GradientClipByNorm,
    ClipGradByValue as GradientClipByValue,
    GradientClip,
    Pairs,
)
from oarlock.static.backward import Variables, listed

__all__ = ["GradientClipByGlobalNorm", "GradientClipByNorm", "GradientClipByValue", "set_gradient_clip"]


def set_gradient_clip(
    clip: GradientClip, param_list: Variables | None = None, program: Program | None = None
) -> None:
    """The clip of these parameters, by default all that exist so far, in a fluid optimizer that has none."""
    if not isinstance(clip, GradientClip):
        raise TypeError(f"clip must be an instance from fluid.clip, but it is {clip!r}")
    block = (default_main_program() if program is None else program).global_block()
    given = block.all_parameters() if param_list is None else listed(param_list)
    parameters = [resolve(each, block) if isinstance(each, Variable) else block.var(each) for each in given]
    updated = {name for op in block.ops if op.role == "optimize" for name in op.output_arg_names}
    for parameter in parameters:
        if not isinstance(parameter, Parameter):
            raise TypeError(f"param_list takes parameters or their names, and {parameter!r} is not one")
        if parameter.trainable and parameter.name in updated:
            raise RuntimeError(f"{parameter.name!r} has its update already; set the clip before minimize")
    for parameter in parameters:
        vars(parameter)["gradient_clip_attr"] = clip


def clipped_as_set(pairs: Pairs) -> Pairs:
    """Applies what `set_gradient_clip` chose. Global norms are pooled by their `group_name`."""
    groups: dict[object, tuple[GradientClip, list[tuple[Variable, Variable]]]] = {}
    for pair in pairs:
        if (clip := vars(pair[0]).get("gradient_clip_attr")) is not None:
            key = (clip.group_name, clip.clip_norm) if isinstance(clip, GradientClipByGlobalNorm) else clip
            groups.setdefault(key, (clip, []))[1].append(pair)
    clipped = {pair[0].name: pair for clip, members in groups.values() for pair in clip(members)}
    return [clipped.get(pair[0].name, pair) for pair in pairs]
