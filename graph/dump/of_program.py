"""The picture of a program as it was built: a box for each op, feed and piece of state."""

from oarlock.graph.dump.notebook import mime_bundle
from oarlock.graph.dump.picture import Arrow, Box, Group, Picture, Port, describe_outputs, in_name_scope
from oarlock.graph.hooks import extend
from oarlock.graph.program import Block, Operator, Program
from oarlock.graph.variable import Parameter, Variable


def program_picture(program: Program) -> Picture:
    count = sum(len(block.ops) for block in program.blocks)
    picture = Picture(f"program of {count:,} op{'s' * (count != 1)}", str(program))
    drawer = _BlockDrawer(picture, {})
    block = program.global_block()
    drawer.draw(block, None, None)
    for variable in block.vars.values():
        if variable.is_data or variable.persistable:
            drawer.writer_of(variable, None)  # What no op reads is still a part of the program.
    return picture


class _BlockDrawer:
    def __init__(self, picture: Picture, writers: dict[str, Box]) -> None:
        self._picture = picture
        # The latest writer of each name, so that a variable that is assigned again makes no cycle.
        self._writers = writers

    def writer_of(self, variable: Variable, group: Group | None) -> Box:
        """A feed or a piece of state gets its box when it is first read. State joins that reader's group."""
        if variable.name not in self._writers:
            box = Box("state" if variable.persistable else "feed", variable.name, [str(variable.meta)])
            box.group = group if variable.persistable else None
            box.outputs = [Port("", variable.name, variable.meta)]
            if isinstance(variable, Parameter):
                box.facts["parameter"] = "trainable" if variable.trainable else "frozen"
            self._writers[variable.name] = self._picture.add(box)
        return self._writers[variable.name]

    def draw(self, block: Block, frame: Group | None, owner: Operator | None) -> None:
        for operator in block.ops:
            # A scope's gradients are framed apart from it: one frame round both would span the picture.
            has_frame = operator.role != (owner.role if owner else "forward")
            group = Group("role", operator.role, frame) if has_frame else frame
            name_scope = operator.name_scope.removeprefix(owner.name_scope if owner else "")
            self._draw_op(operator, in_name_scope(group, name_scope))

    def _draw_op(self, operator: Operator, group: Group | None) -> None:
        definition = operator.definition
        reads = [(slot, each) for slot in definition.inputs for each in operator.inputs.get(slot.name, ())]
        sources = [self.writer_of(variable, group) for _, variable in reads]
        outputs = [Port("", variable.name, variable.meta) for variable in operator.outputs]
        box = Box("op", operator.type, describe_outputs(outputs), group, operator.device, outputs=outputs)
        box.inputs = [Port(slot.name, variable.name, variable.meta) for slot, variable in reads]
        box.attributes, box.source = operator.attributes, operator.source
        facts = {"role": operator.role, "name scope": operator.name_scope, "device_guard": operator.device}
        box.facts = {name: fact for name, fact in facts.items() if fact}

        passed = []
        for (slot, variable), source in zip(reads, sources, strict=True):
            if slot.many and operator.blocks:
                passed.append(source)  # Its arrows go straight to the ops in the blocks that read it.
            else:
                arrow = Arrow(source, box, variable.name, slot.name)
                self._picture.arrows.append(
                    arrow._replace(kind="metadata") if slot.use == "metadata" else arrow
                )
        for name, block in operator.blocks.items():
            frame = Group("block", f"{name} of {operator.type} (block {block.idx})", group)
            arguments = {each.name: source for each, source in zip(block.arguments, passed, strict=True)}
            inner = _BlockDrawer(self._picture, arguments)
            inner.draw(block, frame, operator)
            self._picture.arrows += [
                Arrow(inner.writer_of(result, frame), box, result.name, name) for result in block.results
            ]
        self._picture.add(box)
        self._writers.update(dict.fromkeys(operator.output_arg_names, box))


extend(Program, _repr_mimebundle_=lambda program, **_: mime_bundle(program_picture(program)))
