"""Converts a program to a `DumpGraph`, with a node for each op, feed and state variable."""

from typing import Any

from oarlock.graph.dump.as_networkx import as_networkx
from oarlock.graph.dump.model import DumpGraph, DumpNode, Group, Port, describe_outputs, levels_of, nested_in
from oarlock.graph.dump.notebook import mime_bundle
from oarlock.graph.hooks import extend
from oarlock.graph.layer_paths import layer_path
from oarlock.graph.program import Block, Operator, Parameter, Program, Variable


def program_graph(program: Program) -> DumpGraph:
    count = sum(len(block.ops) for block in program.blocks)
    graph = DumpGraph(f"program of {count:,} op{'s' * (count != 1)}", str(program))
    converter = _BlockConverter(graph, {})
    block = program.global_block()
    converter.add_ops(block, None, None)
    for variable in block.vars.values():
        if variable.is_data or variable.persistable:
            converter.writer_of(variable, None)  # An input that no op reads gets a node too.
    return graph


class _BlockConverter:
    def __init__(self, graph: DumpGraph, writers: dict[str, DumpNode]) -> None:
        self._graph = graph
        # The latest writer of each name, so that a variable that is assigned again makes no cycle.
        self._writers = writers

    def writer_of(self, variable: Variable, group: Group | None) -> DumpNode:
        """A feed or a state variable gets its node when it is first read. State joins the reader's group."""
        if variable.name not in self._writers:
            node = DumpNode("state" if variable.persistable else "feed", variable.name, [str(variable.meta)])
            node.group = group if variable.persistable else None
            node.outputs = [Port("", variable.name, variable.meta)]
            if isinstance(variable, Parameter):
                node.facts["parameter"] = "trainable" if variable.trainable else "frozen"
            self._writers[variable.name] = self._graph.add(node)
        return self._writers[variable.name]

    def add_ops(self, block: Block, parent: Group | None, owner: Operator | None) -> None:
        outer = (owner.role, layer_path(owner)) if owner else ("forward", ())
        for operator in block.ops:
            self._add_op(operator, nested_in(parent, levels_of(operator.role, layer_path(operator), *outer)))

    def _read(self, slot: str, variable: Variable, group: Group | None) -> tuple[DumpNode, Port]:
        """The variable's latest writer, and what that wrote. `variable.meta` is that of the last write."""
        source = self.writer_of(variable, group)
        meta = next((port.meta for port in source.outputs if port.name == variable.name), variable.meta)
        return source, Port(slot, variable.name, meta)

    def _add_op(self, operator: Operator, group: Group | None) -> None:
        written = zip(operator.output_arg_names, operator.output_metas, strict=True)
        outputs = [Port("", name, meta) for name, meta in written]
        node = DumpNode(
            "op", operator.type, describe_outputs(outputs), group, operator.device, outputs=outputs
        )
        node.op_type, node.attributes, node.source = operator.type, operator.attributes, operator.source
        facts = {
            "role": operator.role,
            "layer": operator.layer,
            "name scope": operator.name_scope,
            "device_guard": operator.device,
            "writes state": ", ".join(each.name for each in operator.outputs if each.persistable),
        }
        node.facts = {name: fact for name, fact in facts.items() if fact}

        passed = []
        for slot in operator.definition.inputs:
            for variable in operator.inputs.get(slot.name, ()):
                source, port = self._read(slot.name, variable, group)
                node.inputs.append(port)
                if slot.many and operator.blocks:
                    passed.append(source)
                    self._graph.connect(source, node, port, "argument")
                else:
                    self._graph.connect(source, node, port, "metadata" if slot.use == "metadata" else "data")
        for name, block in operator.blocks.items():
            parent = Group("block", f"{name} of {operator.type} (block {block.idx})", group)
            arguments = {
                each.name: source for each, source in zip(block.arguments, block.taken(passed), strict=True)
            }
            inner = _BlockConverter(self._graph, arguments)
            inner.add_ops(block, parent, operator)
            for result in block.results:
                source, port = inner._read(name, result, parent)
                self._graph.connect(source, node, port)
        self._graph.add(node)
        self._writers.update(dict.fromkeys(operator.output_arg_names, node))


def to_networkx(self: Program) -> Any:
    """The program as an acyclic `networkx.MultiDiGraph`, with a node for each op, feed and state variable."""
    return as_networkx(program_graph(self))


extend(
    Program,
    to_networkx=to_networkx,
    _repr_mimebundle_=lambda program, **_: mime_bundle(program_graph(program)),
)
