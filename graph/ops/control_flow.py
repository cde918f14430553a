"""The ops that run one of their blocks: `cond`, by a predicate, and `switch`, by a number."""

import functools
import itertools
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

from oarlock.graph import builder
from oarlock.graph.autodiff import can_continue, differentiate_onto
from oarlock.graph.blocks import BlockOp, OpenBlock, replay
from oarlock.graph.definition import Slot, define_op, find_definition, refuse_sparse, require_dtype
from oarlock.graph.dtypes import BOOL, INT64
from oarlock.graph.ir.formula import Expression
from oarlock.graph.kinds import Parts, WholeOp, flattened, rebuilt, replay_decomposed, values_of
from oarlock.graph.meta import TensorMeta
from oarlock.graph.ops.joining import zeros_for_missing
from oarlock.graph.program import Block, Variable
from oarlock.graph.sizes import Shape, same_size, unknown_size

BuildBranch: TypeAlias = Callable[[], Sequence[Variable]]

# Beyond this many branches, the zeros that each would yield for the others' weights make the gradient large.
_MOST_BRANCHES_IN_ONE_GRADIENT = 8


def require_condition(meta: TensorMeta) -> None:
    require_dtype(meta, [BOOL], "the condition")
    refuse_sparse(meta)
    if not same_size(meta.size, 1):
        raise ValueError(f"the condition must have one element, but it is {meta}")


def append_cond(predicate: Variable, if_true: BuildBranch, if_false: BuildBranch) -> Sequence[Variable]:
    """Appends a `cond`. What a branch reads from outside becomes an input, and what it writes an output.

    A result is dense unless both branches give it the same kind.
    """
    return _append("cond", predicate, [if_true, if_false])


def append_switch(number: Variable, branches: Sequence[BuildBranch]) -> Sequence[Variable]:
    """Like `append_cond`, but runs the branch with that int64 number, or the last if there is none."""
    return _append("switch", number, branches)


def _append(op_type: str, selector: Variable, bodies: Sequence[BuildBranch]) -> Sequence[Variable]:
    branches: list[OpenBlock] = []
    returned: list[list[Variable]] = []
    try:
        for body in bodies:
            branches.append(opened := OpenBlock())
            with opened.tracing():
                returned.append([builder.resolve(result, opened.block) for result in body()])
        # If the branches return different numbers of results, the shape rule reports it.
        for index, (first, *others) in enumerate(zip(*returned, strict=False)):
            # Boolean SelectedRows may differ in what their absent rows stand for.
            is_mask = first.meta.is_sparse and first.dtype == BOOL
            if is_mask or any(_kind(each.meta) != _kind(first.meta) for each in others):
                for opened, results in zip(branches, returned, strict=True):
                    if not results[index].meta.is_dense:
                        with opened.tracing():
                            results[index] = builder.apply("to_dense", results[index])
        return _append_branches(op_type, selector, branches, returned)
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
        _append_branches("cond", predicate, [opened, OpenBlock()], [[], []])
    except BaseException:
        opened.discard()
        raise


def _kind(meta: TensorMeta) -> tuple[int, Shape | None]:
    return meta.lod_level, meta.shape if meta.is_sparse else None


def _append_branches(
    op_type: str, selector: Variable, branches: Sequence[OpenBlock], returned: Sequence[Sequence[Variable]]
) -> Sequence[Variable]:
    pairs = list(zip(branches, returned, strict=True))
    written = dict.fromkeys(variable for opened in branches for variable in opened.written)
    reads = [
        [each for each in opened.outer_reads(results) if each not in written] for opened, results in pairs
    ]
    passed = dict.fromkeys(itertools.chain(*reads, written))
    positions = {variable: position for position, variable in enumerate(passed)}
    blocks = []
    # A branch takes only what it reads, so that n branches with a weight each have n arguments in all.
    for (opened, results), read in zip(pairs, reads, strict=True):
        read.sort(key=positions.__getitem__)
        arguments = [*read, *(opened.argument_for(each, each.meta) for each in written)]
        blocks.append(block := opened.close(arguments, [*results, *written]))
        if len(arguments) < len(passed):
            block.positions = tuple(positions[each] for each in (*read, *written))
    definition = find_definition(op_type)
    assert isinstance(definition, BranchOp)
    attributes = dict(zip(definition.branch_names(len(branches)), blocks, strict=True))
    targets = [*[None] * len(returned[0]), *written]
    branch = builder.append_op(op_type, [selector, list(passed)], attributes, targets)
    return branch.outputs[: len(returned[0])]


class BranchOp(BlockOp):
    """Its first input selects one of its blocks. It runs that on some of `Input`, and yields its results."""

    def branch_names(self, count: int) -> Sequence[str]:
        """The attributes that hold the branches, in the order of their numbers."""
        raise NotImplementedError

    def branch_number(self, selector: Expression) -> Expression:
        """As an int64. A number that no branch has selects the last."""
        raise NotImplementedError

    def require_selector(self, meta: TensorMeta) -> None:
        raise NotImplementedError

    def in_order(self, blocks: dict[str, Block]) -> list[Block]:
        names = self.branch_names(len(blocks))
        if not blocks or blocks.keys() != set(names):
            raise ValueError(f"its blocks must be {', '.join(names) or 'one or more'}, not {list(blocks)}")
        return [blocks[name] for name in names]

    def infer_meta(self, selector: TensorMeta, _: Any, **blocks: Block) -> list[TensorMeta]:
        self.require_selector(selector)
        first, *others = ([result.meta for result in block.results] for block in self.in_order(blocks))
        for other in others:
            if [(meta.dtype, meta.rank) for meta in first] != [(meta.dtype, meta.rank) for meta in other]:
                raise ValueError(
                    f"{'all' if others[1:] else 'both'} branches must return as many tensors, of the same "
                    f"dtypes and ranks, but they return ({', '.join(map(str, first))}) and "
                    f"({', '.join(map(str, other))})"
                )
        return [
            TensorMeta(
                tuple(
                    size if isinstance(size, int) and {size}.issuperset(rest) else unknown_size()
                    for size, *rest in zip(x.shape, *(each.shape for each in alike), strict=True)
                ),
                x.dtype,
                lod_level=x.lod_level,
                is_sparse=x.is_sparse,
            )
            for x, *alike in zip(first, *others, strict=True)
        ]

    def take_apart(self, whole: WholeOp, selector: Parts, inputs: list[Parts], **owned: Block) -> list[Parts]:
        """Makes the same op of dense branches. A part that all share, as they often do a LoD, bypasses it."""
        branches, returned = [], []
        for block in self.in_order(owned):
            branches.append(opened := OpenBlock())
            with opened.tracing():
                returned.append(replay_decomposed(block, whole.inputs["Input"], inputs))
        # For each part of each result, its variable in every branch.
        parts = [list(zip(*map(flattened, every), strict=True)) for every in zip(*returned, strict=True)]
        differing = [every for result in parts for every in result if not _is_shared(every)]
        sides = [[every[side] for every in differing] for side in range(len(branches))]
        chosen = iter(_append_branches(self.name, values_of(selector), branches, sides))
        return [
            rebuilt(like, [every[0] if _is_shared(every) else next(chosen) for every in result])
            for like, result in zip(returned[0], parts, strict=True)
        ]

    def gradient(
        self,
        grads: list[Any],
        outs: list[Variable],
        selector: Variable,
        inputs: list[Variable],
        wanted: Collection[str],
        totals: dict[Variable, Variable],
        **owned: Block,
    ) -> Any:
        """The same op again, with branches that run the forward ops and then their gradients."""
        flowing, blocks = (
            [index for index, grad in enumerate(grads) if grad is not None],
            self.in_order(owned),
        )
        # A variable that is passed twice gets its whole gradient once.
        reached = [
            dict.fromkeys(
                inputs[index]
                for index in sorted(self.arguments_behind([block], 0, flowing))
                if inputs[index].name in wanted
            )
            for block in blocks
        ]
        readers = Counter(each for sources in reached for each in sources)
        continued = {each: totals.pop(each) for each in readers if each in totals}

        def backward(block: Block, sources: list[Variable]) -> list[Variable]:
            results = replay(block, inputs)
            found = differentiate_onto(
                {each: continued[each] for each in sources if each in continued},
                [results[index] for index in flowing],
                sources,
                [grads[index] for index in flowing],
            )
            return zeros_for_missing(found, sources)

        gradients: dict[Variable, Variable] = {}
        if len(blocks) > _MOST_BRANCHES_IN_ONE_GRADIENT:
            # Each branch gets a `cond` for the inputs that few others read, and adds to what those found.
            most = {
                each: _MOST_BRANCHES_IN_ONE_GRADIENT if can_continue(each, each) else 1 for each in readers
            }
            for number, block in enumerate(blocks):
                if own := [each for each in reached[number] if readers[each] <= most[each]]:
                    is_last = number == len(blocks) - 1
                    is_taken = (selector < 0) | (selector >= number) if is_last else selector == number
                    unchanged = functools.partial(zeros_for_missing, list(map(continued.get, own)), own)
                    found = append_cond(is_taken, functools.partial(backward, block, own), unchanged)
                    gradients.update(zip(own, found, strict=True))
                    continued |= {
                        each: _in_shape_of(gradients[each], each) for each in own if readers[each] > 1
                    }
        if shared := [each for each in dict.fromkeys(inputs) if each in readers and each not in gradients]:
            bodies = [functools.partial(backward, block, shared) for block in blocks]
            gradients.update(zip(shared, _append(self.name, selector, bodies), strict=True))
        gradients |= {each: _in_shape_of(gradients[each], each) for each in continued}
        return None, [gradients.pop(each, None) for each in inputs]


def _in_shape_of(total: Variable, source: Variable) -> Variable:
    """A branch's results have new symbols for their sizes, which would hide that later terms fit a total."""
    return total if total.meta.shape == source.meta.shape else builder.apply("reshape_like", total, source)


def _is_shared(variables: Sequence[Variable]) -> bool:
    return all(each is variables[0] for each in variables)


@define_op
class Cond(BranchOp):
    name = "cond"
    inputs = (Slot("Cond", "host"), Slot("Input", many=True))

    def branch_names(self, count: int) -> Sequence[str]:
        return "true_block", "false_block"

    def branch_number(self, selector: Expression) -> Expression:
        return (~selector).astype(INT64)

    def require_selector(self, meta: TensorMeta) -> None:
        require_condition(meta)


@define_op
class Switch(BranchOp):
    """Runs `branch_N` for the `Index` N. Any other index runs the last branch."""

    name = "switch"
    inputs = (Slot("Index", "host"), Slot("Input", many=True))

    def branch_names(self, count: int) -> Sequence[str]:
        return [f"branch_{number}" for number in range(count)]

    def branch_number(self, selector: Expression) -> Expression:
        return selector

    def require_selector(self, meta: TensorMeta) -> None:
        require_dtype(meta, [INT64], "the index")
        refuse_sparse(meta)
        if not same_size(meta.size, 1):
            raise ValueError(f"the index must have one element, but it is {meta}")
