"""The conditional op, `cond`."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from oarlock.graph import builder
from oarlock.graph.autodiff import differentiate
from oarlock.graph.blocks import BlockOp, OpenBlock, replay
from oarlock.graph.definition import Slot, define_op, refuse_sparse, require_dtype
from oarlock.graph.dtypes import BOOL
from oarlock.graph.kinds import Parts, WholeOp, flattened, rebuilt, replay_decomposed, values_of
from oarlock.graph.meta import TensorMeta
from oarlock.graph.ops.joining import zeros_for_missing
from oarlock.graph.program import Block, Variable
from oarlock.graph.sizes import Shape, same_size, unknown_size


def require_condition(meta: TensorMeta) -> None:
    require_dtype(meta, [BOOL], "the condition")
    refuse_sparse(meta)
    if not same_size(meta.size, 1):
        raise ValueError(f"the condition must have one element, but it is {meta}")


def append_cond(
    predicate: Variable, if_true: Callable[[], Sequence[Variable]], if_false: Callable[[], Sequence[Variable]]
) -> Sequence[Variable]:
    """Appends a `cond`. What a branch reads from outside becomes an input, and what it writes an output.

    A result is dense unless both branches give it the same kind.
    """
    branches: list[OpenBlock] = []
    returned: list[list[Variable]] = []
    try:
        for body in (if_true, if_false):
            branches.append(opened := OpenBlock())
            with opened.tracing():
                returned.append([builder.resolve(result, opened.block) for result in body()])
        # If the branches return different numbers of results, the shape rule reports it.
        for index, pair in enumerate(zip(*returned, strict=False)):
            first, second = (result.meta for result in pair)
            # Boolean SelectedRows may differ in what their absent rows stand for.
            if _kind(first) != _kind(second) or (first.is_sparse and first.dtype == BOOL):
                for opened, results in zip(branches, returned, strict=True):
                    if not results[index].meta.is_dense:
                        with opened.tracing():
                            results[index] = builder.apply("to_dense", results[index])
        return _append_branches(predicate, branches, returned)
    except BaseException:
        branches[0].discard()
        raise


@contextmanager
def only_if(predicate: Variable) -> Iterator[None]:
    """The ops made in the `with` block become the only branch of a `cond`. It returns nothing."""
    opened = OpenBlock()
    try:
        with opened.tracing():
            yield
        _append_branches(predicate, [opened, OpenBlock()], [[], []])
    except BaseException:
        opened.discard()
        raise


def _kind(meta: TensorMeta) -> tuple[int, Shape | None]:
    return meta.lod_level, meta.shape if meta.is_sparse else None


def _append_branches(
    predicate: Variable, branches: Sequence[OpenBlock], returned: Sequence[Sequence[Variable]]
) -> Sequence[Variable]:
    pairs = list(zip(branches, returned, strict=True))
    written = dict.fromkeys(variable for opened in branches for variable in opened.written)
    read = (variable for opened, results in pairs for variable in opened.outer_reads(results))
    captured = [variable for variable in dict.fromkeys(read) if variable not in written]
    true_block, false_block = (
        opened.close(
            [*captured, *(opened.argument_for(each, each.meta) for each in written)], [*results, *written]
        )
        for opened, results in pairs
    )
    attributes = {"true_block": true_block, "false_block": false_block}
    targets = [*[None] * len(returned[0]), *written]
    branch = builder.append_op("cond", [predicate, [*captured, *written]], attributes, targets)
    return branch.outputs[: len(returned[0])]


@define_op
class Cond(BlockOp):
    """Runs one of two blocks on `Input`, and yields its results."""

    name = "cond"
    inputs = (Slot("Cond", "host"), Slot("Input", many=True))

    def infer_meta(
        self, predicate: TensorMeta, _: Any, *, true_block: Block, false_block: Block
    ) -> list[TensorMeta]:
        require_condition(predicate)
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
        """Makes a `cond` of dense branches. A part that both share, as they often do a LoD, bypasses it."""
        branches, returned = [OpenBlock(), OpenBlock()], []
        for opened, name in zip(branches, ("true_block", "false_block"), strict=True):
            with opened.tracing():
                returned.append(replay_decomposed(owned[name], whole.inputs["Input"], inputs))
        pairs = [list(zip(*map(flattened, both), strict=True)) for both in zip(*returned, strict=True)]
        differing = [pair for result in pairs for pair in result if pair[0] is not pair[1]]
        sides = [[pair[side] for pair in differing] for side in (0, 1)]
        chosen = iter(_append_branches(values_of(predicate), branches, sides))
        return [
            rebuilt(like, [first if first is second else next(chosen) for first, second in result])
            for like, result in zip(returned[0], pairs, strict=True)
        ]

    def why_not_compiled(self, attributes: Mapping[str, Any]) -> str:
        return "the host chooses the branch, which is compiled on its own"

    def gradient(
        self,
        grads: list[Any],
        outs: list[Variable],
        predicate: Variable,
        inputs: list[Variable],
        wanted: Collection[str],
        **blocks: Block,
    ) -> Any:
        """Another `cond`, whose branches run the forward ops again and then their gradients."""
        flowing = [index for index, grad in enumerate(grads) if grad is not None]
        reached = sorted(self.arguments_behind(blocks.values(), 0, flowing))
        # A variable that is passed twice gets its whole gradient once.
        sources = list(dict.fromkeys(inputs[index] for index in reached if inputs[index].name in wanted))

        def backward(block: Block) -> list[Variable]:
            results = replay(block, inputs)
            found = differentiate(
                [results[index] for index in flowing], sources, [grads[index] for index in flowing]
            )
            return zeros_for_missing(found, sources)

        chosen = append_cond(
            predicate, lambda: backward(blocks["true_block"]), lambda: backward(blocks["false_block"])
        )
        gradients = dict(zip(sources, chosen, strict=True))
        return None, [gradients.pop(each, None) for each in inputs]
