"""Ops that own blocks."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from oarlock.graph import builder
from oarlock.graph.autodiff import differentiate, replay
from oarlock.graph.definition import OpDefinition, Slot, define_op, refuse_sparse, require_dtype
from oarlock.graph.dtypes import BOOL
from oarlock.graph.kinds import Parts, WholeOp, flattened, rebuilt, replay_apart, values_of
from oarlock.graph.meta import ANY_LAYOUT, KernelKey, TensorMeta
from oarlock.graph.ops.joining import zeros_for_missing
from oarlock.graph.program import Block
from oarlock.graph.sizes import Shape, same_size, unknown_size
from oarlock.graph.variable import Variable


def _build_block(body: Callable[[], Sequence[Variable]]) -> Block:
    parent = builder.current_block()
    block = Block(parent.program, parent)
    with builder.building(block=block):
        block.results = [builder.resolve(result, block) for result in body()]
    return block


def append_cond(
    predicate: Variable, if_true: Callable[[], Sequence[Variable]], if_false: Callable[[], Sequence[Variable]]
) -> Sequence[Variable]:
    """Appends a `cond`. What either branch reads from outside becomes an input of the op.

    A result is dense unless both branches give it the same kind.
    """
    blocks = [_build_block(if_true), _build_block(if_false)]
    # Results that cannot be paired are the shape rule's to report.
    for index, pair in enumerate(zip(blocks[0].results, blocks[1].results, strict=False)):
        first, second = (result.meta for result in pair)
        # Boolean SelectedRows may differ in what their absent rows stand for.
        if _kind(first) != _kind(second) or (first.is_sparse and first.dtype == BOOL):
            for block, result in zip(blocks, pair, strict=True):
                if not result.meta.is_dense:
                    with builder.building(block=block):
                        block.results[index] = builder.apply("to_dense", result)
    return _append_blocks(predicate, blocks)


def _kind(meta: TensorMeta) -> tuple[int, Shape | None]:
    return meta.lod_level, meta.shape if meta.is_sparse else None


def _append_blocks(predicate: Variable, blocks: Sequence[Block]) -> Sequence[Variable]:
    captured = {
        variable.name: variable
        for block in blocks
        for variable in (*(each for op in block.ops for each in op.input_variables), *block.results)
        if variable.block is not block
    }
    for block in blocks:
        block.arguments = list(captured.values())
    attributes = {"true_block": blocks[0], "false_block": blocks[1]}
    return builder.append_op("cond", [predicate, list(captured.values())], attributes).outputs


@define_op
class Cond(OpDefinition):
    """Runs one of two blocks on `Input`, and yields its results."""

    name = "cond"
    inputs = (Slot("Cond", "host"), Slot("Input", many=True))
    outputs = (Slot("Out", many=True),)
    infers_kinds = True

    def infer_meta(
        self, predicate: TensorMeta, _: Any, *, true_block: Block, false_block: Block
    ) -> list[TensorMeta]:
        require_dtype(predicate, [BOOL], "the condition")
        refuse_sparse(predicate)
        if not same_size(predicate.size, 1):
            raise ValueError(f"the condition must have one element, but it is {predicate}")
        first, second = ([result.meta for result in block.results] for block in (true_block, false_block))
        if [(meta.dtype, meta.rank) for meta in first] != [(meta.dtype, meta.rank) for meta in second]:
            raise ValueError(
                "both branches must return as many tensors, of the same dtypes and ranks, but they return "
                f"({', '.join(map(str, first))}) and ({', '.join(map(str, second))})"
            )
        return [
            TensorMeta(
                tuple(
                    a if a == b and isinstance(a, int) else unknown_size()
                    for a, b in zip(x.shape, y.shape, strict=True)
                ),
                x.dtype,
                lod_level=x.lod_level,
                is_sparse=x.is_sparse,
            )
            for x, y in zip(first, second, strict=True)
        ]

    def take_apart(
        self, whole: WholeOp, predicate: Parts, inputs: list[Parts], **owned: Block
    ) -> list[Parts]:
        """A `cond` of dense branches. A part that is the same in both, as a LoD often is, goes around it."""
        parent = builder.current_block()
        blocks, returned = [Block(parent.program, parent), Block(parent.program, parent)], []
        for block, name in zip(blocks, ("true_block", "false_block"), strict=True):
            with builder.building(block=block):
                returned.append(replay_apart(owned[name], whole.inputs["Input"], inputs))
        pairs = [list(zip(*map(flattened, both), strict=True)) for both in zip(*returned, strict=True)]
        for side, block in enumerate(blocks):
            block.results = [pair[side] for result in pairs for pair in result if pair[0] is not pair[1]]
        chosen = iter(_append_blocks(values_of(predicate), blocks))
        return [
            rebuilt(like, [first if first is second else next(chosen) for first, second in result])
            for like, result in zip(returned[0], pairs, strict=True)
        ]

    def get_expected_kernel_type(self, backend: str, inputs: Any, outputs: Any) -> KernelKey:
        return KernelKey(backend, ANY_LAYOUT, BOOL)

    def get_kernel_type_for_var(self, slot: str, meta: TensorMeta, expected: KernelKey) -> KernelKey:
        # Each branch is planned on its own, and moves only what it reads.
        return expected

    def why_not_compiled(self, attributes: Mapping[str, Any]) -> str:
        return "the host chooses the branch, which is compiled on its own"

    def gradient(
        self,
        grads: list[Any],
        outs: list[Variable],
        predicate: Variable,
        inputs: list[Variable],
        **blocks: Block,
    ) -> Any:
        """Another `cond`, whose branches run the forward ops again and then their gradients."""
        flowing = [index for index, grad in enumerate(grads) if grad is not None]

        def backward(block: Block) -> list[Variable]:
            results = replay(block, inputs)
            found = differentiate(
                [results[index] for index in flowing], inputs, [grads[index] for index in flowing]
            )
            return zeros_for_missing(found, inputs)

        return None, append_cond(
            predicate, lambda: backward(blocks["true_block"]), lambda: backward(blocks["false_block"])
        )
