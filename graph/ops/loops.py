"""Ops that run a block repeatedly: `while`, until a condition fails, and `scan`, once for each slice.

The body's arguments are the carried values, a slice of each scanned tensor, and what it reads from outside.
It yields (the next condition,) the next carried values, and values that are stacked along a new first axis.
The last stacked values are the tapes: each carried argument, and then the shape of each that is `varying`.
The gradient of either op is a `scan` backwards over the tapes, so it can be differentiated again. A plan
leaves out the tapes that nothing reads.
"""

import contextlib
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from oarlock.graph import builder, unique_name
from oarlock.graph.autodiff import can_continue, differentiate_onto
from oarlock.graph.blocks import BlockOp, OpenBlock, replay
from oarlock.graph.builder import apply
from oarlock.graph.definition import Slot, define_op
from oarlock.graph.dtypes import FLOAT32, HALVES
from oarlock.graph.errors import RULE_ERRORS
from oarlock.graph.kinds import Parts, WholeOp, replay_decomposed, values_of
from oarlock.graph.meta import KernelKey, TensorMeta
from oarlock.graph.ops.control_flow import require_condition
from oarlock.graph.ops.joining import zeros_for_missing
from oarlock.graph.ops.views import with_shape_of
from oarlock.graph.program import Block, Variable
from oarlock.graph.sizes import Size, free_symbols, same_size, unknown_size

Variables: TypeAlias = Sequence[Variable]


class Yield(NamedTuple):
    """What one iteration of a body yields. Only a `while` has a condition."""

    carried: Variables
    stacked: Variables = ()
    condition: Variable | None = None


Body: TypeAlias = Callable[[list[Variable], list[Variable]], Yield]


def append_while(
    condition: Variable, body: Callable[[list[Variable]], Yield], carried: Variables
) -> tuple[list[Variable], list[Variable]]:
    """Returns the last carried values, and the stacked ones. `condition` decides on the first iteration."""
    require_condition(condition.meta)
    return _append_loop(lambda values, _: body(values), condition, carried, [], reverse=False)


def append_scan(
    step: Callable[[list[Variable], list[Variable]], tuple[Variables, Variables]],
    carried: Variables,
    scanned: Variables,
    reverse: bool = False,
) -> tuple[list[Variable], list[Variable]]:
    """`step(carried, slices)` gives the next carried values, in the same shapes, and its outputs.

    Returns the last carried values, and the outputs stacked in the order of the slices.
    """

    def body(values: list[Variable], slices: list[Variable]) -> Yield:
        following, outputs = step(list(values), slices)
        _require_matching(values, following)
        return Yield(list(map(_steady, following, values)), outputs)

    return _append_loop(body, None, carried, scanned, reverse)


def _steady(new: Variable, old: Variable) -> Variable:
    return with_shape_of(new, old, "a state must keep its shape from step to step")


def _require_matching(values: Variables, following: Variables) -> None:
    if len(values) != len(following):
        raise ValueError(f"the loop carries {len(values)} tensors, but its body returns {len(following)}")
    for number, (old, new) in enumerate(zip(values, following, strict=True)):
        if (old.dtype, old.ndim) != (new.dtype, new.ndim):
            raise (TypeError if old.ndim == new.ndim else ValueError)(
                f"a loop variable must keep its dtype and rank, but number {number} enters the body as "
                f"{old.dtype}{old.shape} and leaves it as {new.dtype}{new.shape}"
            )


def _widened(first: TensorMeta, second: TensorMeta) -> TensorMeta:
    """A meta that covers both: each size is a new symbol, unless it is the same number in both."""
    pairs = zip(first.shape, second.shape, strict=True)
    return TensorMeta(
        tuple(a if a == b and isinstance(a, int) else unknown_size() for a, b in pairs), first.dtype
    )


def _outgrows(last: TensorMeta, assumed: TensorMeta) -> bool:
    return any(
        isinstance(old, int) and old != new for old, new in zip(assumed.shape, last.shape, strict=True)
    )


def _dense(variable: Variable) -> Variable:
    return variable if variable.meta.is_dense else apply("to_dense", variable)


class _Trace:
    """One trace of the body, under `assumed` metas for the carried values and `outer` ones for its writes."""

    def __init__(
        self, body: Body, assumed: list[TensorMeta], outer: dict[Variable, TensorMeta], scanned: Variables
    ) -> None:
        self.opened = opened = OpenBlock()
        opened.block.is_loop_body = True
        self.carried = [opened.declare("carried", meta) for meta in assumed]
        self.slices = [opened.declare("slice", TensorMeta(x.meta.shape[1:], x.dtype)) for x in scanned]
        try:
            with opened.tracing():
                for variable, meta in outer.items():
                    opened.block.overwritten[variable], variable.meta = (variable.meta, variable.op), meta
                # The body may rewrite what it is given, and the tapes need the values from before.
                made = body([each.clone() for each in self.carried], [each.clone() for each in self.slices])
                _require_matching(self.carried, made.carried)
                self.following, self.stacked, self.steering = (
                    [_dense(builder.resolve(each, opened.block)) for each in group if each is not None]
                    for group in (made.carried, made.stacked, [made.condition])
                )
        except BaseException:
            opened.discard()
            raise


def _settled_trace(
    body: Body, carried: Variables, scanned: Variables
) -> tuple[_Trace, dict[Variable, TensorMeta]]:
    """Traces the body to a fixed point: until the metas that it assumed cover those that it yields.

    Ops treat a known size or small integer as a constant. If the loop turns out to change one,
    the body is traced again without that knowledge, and its parameters get the same names again.
    """
    assumed = [_widened(each.meta, each.meta) for each in carried]
    outer: dict[Variable, TensorMeta] = {}
    while True:
        restore_names = unique_name.checkpoint()
        trace, is_settled = _Trace(body, assumed, outer, scanned), True
        for number, following in enumerate(trace.following):
            if _outgrows(following.meta, assumed[number]):
                assumed[number], is_settled = _widened(assumed[number], following.meta), False
        for variable, last in trace.opened.written.items():
            first = outer.get(variable, variable.meta)
            if _outgrows(last, first) or (variable not in outer and _widened(first, first) != first):
                first, is_settled = _widened(first, last), False
            outer[variable] = first
        if is_settled:
            return trace, outer
        trace.opened.discard()
        restore_names()


def _append_loop(
    body: Body, condition: Variable | None, carried: Variables, scanned: Variables, reverse: bool
) -> tuple[list[Variable], list[Variable]]:
    """Outer variables that the body writes are carried too, after the caller's."""
    _require_dense(*(each.meta for each in (*carried, *scanned)))
    trace, outer = _settled_trace(body, carried, scanned)
    _require_dense(*(each.meta for each in outer))
    opened, written = trace.opened, list(outer)
    arguments = [*trace.carried, *(opened.argument_for(each, outer[each]) for each in written)]
    following = [*trace.following, *map(opened.local_for, written)]
    lasts = [opened.written.get(each, each.meta) for each in following]
    first = [*carried, *written]
    varying = tuple(index for index, each in enumerate(arguments) if each.meta.shape != lasts[index].shape)
    varying = _still_varying(opened.block, varying, first, arguments, following)
    with builder.building(block=opened.block):
        shapes = [apply("shape", arguments[index]) for index in varying]
    results = [*trace.steering, *following, *trace.stacked, *arguments, *shapes]
    captured = [each for each in opened.outer_reads(results) if each not in outer]
    block = opened.close([*arguments, *trace.slices, *captured], results)

    attributes = {"body": block, "varying": varying}
    targets = [
        *[None] * len(carried),
        *written,
        *[None] * (len(trace.stacked) + len(arguments) + len(shapes)),
    ]
    if condition is None:
        loop = builder.append_op(
            "scan", [first, scanned, captured], attributes | {"reverse": reverse}, targets
        )
    else:
        loop = builder.append_op("while", [condition, first, captured], attributes, targets)
    return list(loop.outputs[: len(carried)]), list(loop.outputs[len(first) :][: len(trace.stacked)])


def _still_varying(
    body: Block, varying: tuple[int, ...], first: Variables, arguments: Variables, following: Variables
) -> tuple[int, ...]:
    """Leaves out the carried values that the body gives back in their first shapes, if it is given those.

    The body was traced with new symbols, so it did not know that its state has the batch size of its input.
    """
    changing: set[int] = set()
    while not changing.issuperset(varying):
        steady = [index for index in range(len(first)) if index not in changing]
        given = {
            arguments[index].name: TensorMeta(first[index].meta.shape, first[index].dtype) for index in steady
        }
        try:
            lasts = _inferred(body, given, following)
        except RULE_ERRORS:
            break
        if not (found := {index for index in steady if lasts[index].shape != first[index].meta.shape}):
            return tuple(index for index in varying if index in changing)
        changing |= found
    return varying


def _require_dense(*metas: TensorMeta) -> None:
    if odd := next((meta for meta in metas if not meta.is_dense), None):
        raise TypeError(f"a loop carries only dense tensors, but got {odd}; pass to_dense(x)")


def require_sequences(scanned: Sequence[TensorMeta]) -> None:
    _require_dense(*scanned)
    if not scanned or not all(
        meta.rank and same_size(meta.shape[0], scanned[0].shape[0]) for meta in scanned
    ):
        listed = ", ".join(map(str, scanned)) or "none"
        raise ValueError(f"the sequences must all have the same number of steps, but they are {listed}")


def _cropped(padded: Variable, sizes: Callable[[int], Any], shape: Sequence[Size]) -> Variable:
    """The part of a tape's slice that was written. Only the sizes that `shape` leaves open can differ."""
    for axis, size in enumerate(shape):
        if not isinstance(size, int):
            padded = apply("slice", padded, axis=axis, start=None, end=sizes(axis), step=1)
    return padded


def _may_vary(result: Variable, arguments: Variables) -> bool:
    """Whether a body's result has a size that does not follow from the shapes of the body's arguments."""
    given = {symbol for each in arguments for size in each.meta.shape for symbol in free_symbols(size)}
    return not all(given.issuperset(free_symbols(size)) for size in result.meta.shape)


class LoopOp(BlockOp):
    """A stacked value whose shape varies is padded with zeros to the largest."""

    repeats = True

    def carried_count(self, inputs: Mapping[str, Sequence[Any]]) -> int:
        return len(inputs["Carried"])

    def argument_metas(
        self, inputs: Mapping[str, Sequence[TensorMeta]], attributes: Mapping[str, Any]
    ) -> list[TensorMeta]:
        carried = []
        for number, (argument, first) in enumerate(
            zip(attributes["body"].arguments, inputs["Carried"], strict=False)
        ):
            is_steady, pairs = (
                number not in attributes["varying"],
                zip(argument.meta.shape, first.shape, strict=True),
            )
            # A size that never changes keeps its symbol, so the rewrites can tell which others equal it.
            shape = tuple(given if is_steady and not isinstance(own, int) else own for own, given in pairs)
            carried.append(TensorMeta(shape, first.dtype, place=first.place))
        return [
            *carried,
            *(TensorMeta(meta.shape[1:], meta.dtype, place=meta.place) for meta in inputs.get("Scanned", ())),
            *inputs["Input"],
        ]

    def get_kernel_type_for_var(self, slot: str, meta: TensorMeta, expected: KernelKey) -> KernelKey:
        """Carried and scanned values must be row-major, as the body's results are."""
        return expected if slot == "Input" else expected._replace(layout=meta.layout)

    def _output_metas(
        self, carried: list[TensorMeta], length: Size, body: Block, varying: tuple[int, ...]
    ) -> list[TensorMeta]:
        _require_dense(*carried)
        results = [result.meta for result in body.results[self.steering_results :]]
        for first, argument, result in zip(carried, body.arguments, results, strict=False):
            sizes = zip(first.shape, argument.meta.shape, strict=False)
            if {(each.dtype, each.rank) for each in (argument.meta, result)} != {
                (first.dtype, first.rank)
            } or not all(same_size(size, declared) for size, declared in sizes if isinstance(declared, int)):
                raise ValueError(f"the body takes {argument.meta} and yields {result}, but is given {first}")
        return [
            *(
                _widened(body.arguments[index].meta, results[index]) if index in varying else first
                for index, first in enumerate(carried)
            ),
            *(
                TensorMeta((length, *_widened(each, each).shape), each.dtype)
                for each in results[len(carried) :]
            ),
        ]

    def take_apart(self, whole: WholeOp, *inputs: Any, body: Block, **attributes: Any) -> list[Parts]:
        """The same loop with a dense body. Only values that it reads from outside can be LoD or sparse."""
        *others, captured = inputs
        opened, count = OpenBlock(), len(body.arguments) - len(captured)
        own = [opened.declare("argument", each.meta) for each in body.arguments[:count]]
        with opened.tracing():
            metas = [*(each.meta for each in own), *whole.inputs["Input"]]
            results = [values_of(each) for each in replay_decomposed(body, metas, [*own, *captured])]
        read = opened.outer_reads(results)
        attributes["body"] = opened.close([*own, *read], results)
        return list(builder.append_op(self.name, [*others, read], attributes).outputs)

    def _backward(
        self,
        grads: list[Variable | None],
        outs: list[Variable],
        carried: list[Variable],
        scanned: list[Variable],
        captured: list[Variable],
        *,
        body: Block,
        varying: tuple[int, ...],
        wanted: Collection[str],
        totals: dict[Variable, Variable],
        reverse: bool = False,
    ) -> list[list[Variable | None]]:
        """Appends a scan whose iterations rerun the body on the tapes' values, and then its gradient.

        It carries the gradients of the carried values, and running totals for what was read from outside.
        """
        count, inputs = len(carried), [*carried, *scanned, *captured]
        first_captured = count + len(scanned)
        # Positions among the inputs, and for `seeded` among the outputs.
        given = {index: grad for index, grad in enumerate(grads) if grad is not None}
        reached = sorted(self.arguments_behind([body], count, given))
        flowing = [index for index in reached if index < count]
        read = [index for index in reached if index >= count and inputs[index].name in wanted]
        sliced = [index for index in read if index < first_captured]
        totalled = [index for index in read if index >= first_captured]
        seeded = {index: grad for index, grad in given.items() if index >= count}

        def step(state: list[Variable], slices: list[Variable]) -> Yield:
            rest = iter(slices)
            values = [next(rest) for _ in carried]
            for index in varying:
                values[index] = _cropped(
                    values[index], next(rest).__getitem__, body.arguments[index].meta.shape
                )
            values += [*(next(rest) for _ in scanned), *captured]
            # Copies, since one variable may be passed twice.
            values = [each.clone() if each.meta.is_dense else each for each in values]
            results = replay(body, values)[self.steering_results :]
            seeds = state[: len(flowing)]
            for index, seed in zip(seeded, rest, strict=True):
                like = results[index]
                is_padded = varying or _may_vary(like, values)
                crop = (builder.size_of(like, axis) for axis in range(like.ndim))
                seeds.append(_cropped(seed, list(crop).__getitem__, like.meta.shape) if is_padded else seed)
            sources = [values[index] for index in (*flowing, *totalled, *sliced)]
            running = zip((values[index] for index in totalled), state[len(flowing) :], strict=True)
            continued = {source: total for source, total in running if can_continue(total, source)}
            targets = [results[index] for index in (*flowing, *seeded)]
            found = differentiate_onto(continued, targets, sources, seeds)
            slopes = list(map(_dense, zeros_for_missing(found, sources)))
            following = []
            for index, old, slope in zip((*flowing, *totalled), state, slopes, strict=False):
                new = slope if index < count or values[index] in continued else old + slope
                following.append(new if index in varying else _steady(new, old))
            return Yield(following, slopes[len(state) :])

        start = zeros_for_missing(
            [*(grads[index] for index in flowing), *(totals.pop(inputs[index], None) for index in totalled)],
            [*(outs[index] for index in flowing), *(inputs[index] for index in totalled)],
        )
        # A 16-bit total would stop growing after some hundreds of iterations.
        start[len(flowing) :] = [
            each.astype(FLOAT32) if each.dtype in HALVES else each for each in start[len(flowing) :]
        ]
        tapes = outs[len(outs) - count - len(varying) :]
        last, stacked = _append_loop(step, None, start, [*tapes, *scanned, *seeded.values()], not reverse)
        gradients: list[Variable | None] = [None] * len(inputs)
        for index, gradient in zip((*flowing, *totalled, *sliced), (*last, *stacked), strict=True):
            gradients[index] = apply("reshape_like", gradient, inputs[index])
        return [gradients[:count], gradients[count:first_captured], gradients[first_captured:]]


@define_op
class While(LoopOp):
    name = "while"
    inputs = (Slot("Cond", "host"), Slot("Carried", many=True), Slot("Input", many=True))
    steering_results = 1

    def infer_meta(
        self,
        condition: TensorMeta,
        carried: list[TensorMeta],
        _: Any,
        *,
        body: Block,
        varying: tuple[int, ...],
    ) -> list[TensorMeta]:
        require_condition(condition)
        require_condition(body.results[0].meta)
        return self._output_metas(carried, unknown_size(), body, varying)

    def gradient(
        self, grads: Any, outs: Any, condition: Variable, carried: Any, captured: Any, **attributes: Any
    ) -> Any:
        for_carried, _, for_captured = self._backward(grads, outs, carried, [], captured, **attributes)
        return None, for_carried, for_captured


@define_op
class Scan(LoopOp):
    """With `reverse` it starts from the last slice. Either way, stacked value i belongs to slice i."""

    name = "scan"
    inputs = (Slot("Carried", many=True), Slot("Scanned", many=True), Slot("Input", many=True))

    def infer_meta(
        self,
        carried: list[TensorMeta],
        scanned: list[TensorMeta],
        captured: list[TensorMeta],
        *,
        body: Block,
        varying: tuple[int, ...],
        reverse: bool,
    ) -> list[TensorMeta]:
        require_sequences(scanned)
        metas = self._output_metas(carried, scanned[0].shape[0], body, varying)
        if scanned[0].shape[0] == 0:  # No iteration will run to determine the unknown sizes.
            slices = (TensorMeta(meta.shape[1:], meta.dtype) for meta in scanned)
            # The tapes of a loop that never ran have made-up sizes, which the body may reject.
            with contextlib.suppress(*RULE_ERRORS):
                given = dict(
                    zip((each.name for each in body.arguments), (*carried, *slices, *captured), strict=True)
                )
                results = _inferred(body, given, body.results[len(carried) :])
                metas[len(carried) :] = [TensorMeta((0, *meta.shape), meta.dtype) for meta in results]
        return metas

    def gradient(self, *gradient_output_inputs: Any, **attributes: Any) -> Any:
        return self._backward(*gradient_output_inputs, **attributes)


def _inferred(block: Block, given: Mapping[str, TensorMeta], results: Variables) -> list[TensorMeta]:
    """The metas of `results` if the `given` arguments had those metas."""
    known = dict(given)
    for op in block.ops:
        inputs = {slot: [known.get(each.name, each.meta) for each in op.inputs[slot]] for slot in op.inputs}
        known.update(zip(op.output_arg_names, op.definition.infer(inputs, op.attributes)[0], strict=True))
    return [known.get(result.name, result.meta) for result in results]
