"""The shapes in a branch or a loop that is compiled into its segment.

Such an op is bound once with the rest, so its branches must yield the same shapes and its iterations must
keep theirs. Where that depends on symbols it becomes a guard.
"""

from collections.abc import Iterable
from dataclasses import replace

from oarlock.executor.dataflow import Dataflow, Node, Value
from oarlock.graph.blocks import BlockOp
from oarlock.graph.meta import TensorMeta
from oarlock.graph.ops.loops import require_sequences
from oarlock.graph.sizes import Shape, is_static, same_shape, same_size


def infer_all(nodes: Iterable[Node], metas: dict[Value, TensorMeta]) -> None:
    """Adds the metas of all that the nodes compute, inside their blocks too."""
    for node in nodes:
        for name, plan in node.blocks.items():
            enter_block(node, name, metas)
            infer_all(plan.flow.nodes, metas)
        outputs = output_metas(node, metas) if node.blocks else node.infer(metas)[0]
        metas.update(zip(node.outputs, outputs, strict=True))


def enter_block(node: Node, name: str, metas: dict[Value, TensorMeta]) -> None:
    """Adds the metas of the block's arguments and literals."""
    flow: Dataflow = node.blocks[name].flow
    carried, scanned = (
        [metas[each] for each in node.inputs.get(slot, ())] for slot in ("Carried", "Scanned")
    )
    if scanned:
        require_sequences(scanned)
    arguments = [
        *(TensorMeta(each.shape, each.dtype) for each in carried),
        *(TensorMeta(each.shape[1:], each.dtype) for each in scanned),
        *(_with_known_contents(each, metas[each]) for each in node.captured_by(name)),
    ]
    for value, meta in zip(flow.feeds.values(), arguments, strict=True):
        sizes = zip(meta.shape, value.meta.shape, strict=True)
        if meta.shape != value.meta.shape and not all(
            same_size(size, planned) for size, planned in sizes if isinstance(planned, int)
        ):
            raise ValueError(f"a block that takes {value.meta} is given {meta}")
        metas[value] = meta
    metas.update({value: _with_known_contents(value, metas[value]) for value in flow.constants})


def has_known_contents(value: Value) -> bool:
    return value.meta.contents is not None and is_static(value.meta.contents)


def _with_known_contents(value: Value, meta: TensorMeta) -> TensorMeta:
    return replace(meta, contents=value.meta.contents) if has_known_contents(value) else meta


def shapes_that_must_agree(node: Node, metas: dict[Value, TensorMeta]) -> list[tuple[Shape, Shape]]:
    assert isinstance(node.definition, BlockOp)
    first, *others = (plan.flow.fetches[node.definition.steering_results :] for plan in node.blocks.values())
    return [
        (metas[one].shape, metas[other].shape)
        for values in others or [node.inputs.get("Carried", ())]
        for one, other in zip(first, values, strict=False)
    ]


def output_metas(node: Node, metas: dict[Value, TensorMeta]) -> list[TensorMeta]:
    """Once its blocks are inferred. Raises ValueError if the op cannot be compiled for these sizes."""
    if not all(same_shape(*pair) for pair in shapes_that_must_agree(node, metas)):
        raise ValueError(f"the shapes that {node.type} yields depend on the path that a run takes")
    assert isinstance(node.definition, BlockOp)
    fetches, steering = next(iter(node.blocks.values())).flow.fetches, node.definition.steering_results
    selectors = (value for slot, value in node.reads() if not slot.many)
    if not all(same_size(metas[each].size, 1) for each in (*selectors, *fetches[:steering])):
        raise ValueError(f"what steers {node.type} must have one element")
    results = fetches[steering:]
    carried = [metas[each].shape for each in node.inputs.get("Carried", ())]
    length = [metas[each].shape[0] for each in node.inputs.get("Scanned", ())][:1]
    shapes = [*carried, *((*length, *metas[each].shape) for each in results[len(carried) :])]
    return [TensorMeta(shape, value.meta.dtype) for shape, value in zip(shapes, node.outputs, strict=True)]
