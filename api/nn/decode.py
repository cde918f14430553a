"""Generating a sequence step by step in one loop, and beam search."""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

from oarlock import tensor
from oarlock.arguments import Size, Tensor, as_integer, as_size, as_variable
from oarlock.graph.builder import apply, cast_to, full, size_of
from oarlock.graph.dtypes import BOOL, FLOAT32, FLOAT64, INT64
from oarlock.graph.indexing import sizes_of
from oarlock.graph.ops.loops import Yield, append_while
from oarlock.graph.program import Variable
from oarlock.nests import arranged, leaves, map_leaves
from oarlock.nn import functional

__all__ = ["BeamSearchDecoder", "dynamic_decode"]

# The score of a continuation that must not be chosen. Final scores show it, so it has Paddle's value.
_EXCLUDED = -1e9


class Decoder:
    """What `dynamic_decode` drives. Inputs, states and outputs are tensors, or nests of them."""

    def initialize(self, inits: Any) -> tuple[Any, Any, Variable]:
        """The first inputs, the first states, and a mask of the sequences that are finished."""
        raise NotImplementedError

    def step(self, time: Variable, inputs: Any, states: Any, **kwargs: Any) -> tuple[Any, Any, Any, Variable]:
        """The outputs, the next states, the next inputs and the next mask. `time` is int64 [1]."""
        raise NotImplementedError

    def finalize(self, outputs: Any, final_states: Any, sequence_lengths: Variable | None) -> tuple[Any, Any]:
        """Optional: the final outputs and states, from the outputs of all steps with time first."""
        raise NotImplementedError

    @property
    def tracks_own_finished(self) -> bool:
        """Whether `step` reorders the sequences, so that only it knows which have finished.

        Its states then give the sequences' lengths in an attribute `lengths`.
        """
        return False


def _reshaped(x: Variable, leading: list[Any], kept_from: int) -> Variable:
    return apply("reshape_like", x, full([*leading, *sizes_of(x, kept_from)], False, BOOL))


def _for_each_beam(given: Tensor, beam_size: int) -> Variable:
    x = as_variable(given)
    return tensor.expand(tensor.unsqueeze(x, 1), [size_of(x, 0), beam_size, *sizes_of(x, 1)])


def _merged(x: Variable) -> Variable:
    return tensor.flatten(x, 0, 1)


class BeamSearchDecoder(Decoder):
    """Keeps the `beam_size` likeliest sequences for each member of a batch.

    `cell` sees batch * beams rows. `embedding_fn` makes its inputs from ids [batch, beams], and `output_fn`
    makes logits from its outputs [batch, beams, size].
    """

    class OutputWrapper(NamedTuple):
        scores: Variable
        predicted_ids: Variable
        parent_ids: Variable

    class StateWrapper(NamedTuple):
        cell_states: Any
        log_probs: Variable
        finished: Variable
        lengths: Variable

    def __init__(
        self,
        cell: Callable[..., Any],
        start_token: int,
        end_token: int,
        beam_size: int,
        embedding_fn: Callable[..., Any] | None = None,
        output_fn: Callable[..., Any] | None = None,
    ) -> None:
        self.cell, self.embedding_fn, self.output_fn = cell, embedding_fn, output_fn
        self.start_token = as_integer(start_token, "start_token")
        self.end_token = as_integer(end_token, "end_token")
        self.beam_size = as_integer(beam_size, "beam_size")
        if self.beam_size < 1:
            raise ValueError(f"beam_size must be at least 1, but it is {beam_size}")

    @staticmethod
    def tile_beam_merge_with_batch(x: Tensor, beam_size: int) -> Variable:
        """Repeats each row of `x` once for each beam, for what else the cell reads, such as an encoding."""
        return _merged(_for_each_beam(x, as_integer(beam_size, "beam_size")))

    def _embedded(self, ids: Variable) -> Any:
        return ids if self.embedding_fn is None else self.embedding_fn(ids)

    def initialize(self, initial_cell_states: Any) -> tuple[Any, StateWrapper, Variable]:
        states = map_leaves(lambda each: _for_each_beam(each, self.beam_size), initial_cell_states)
        if not (members := leaves(states)):
            raise ValueError("a beam search needs the cell's first states as inits, to know the batch size")
        shape = [size_of(members[0], 0), self.beam_size]
        dtype = FLOAT64 if any(each.dtype == FLOAT64 for each in members) else FLOAT32
        # The beams start out equal, so all but one are excluded.
        scores = tensor.where(tensor.arange(self.beam_size) == 0, full(shape, 0, dtype), _EXCLUDED)
        finished, lengths = full(shape, False, BOOL), full(shape, 0, INT64)
        inputs = self._embedded(full(shape, self.start_token, INT64))
        return inputs, self.StateWrapper(states, scores, finished, lengths), finished

    def step(
        self, time: Variable, inputs: Any, states: Any, **kwargs: Any
    ) -> tuple[OutputWrapper, StateWrapper, Any, Variable]:
        batch, beams = size_of(states.finished, 0), self.beam_size
        made = self.cell(map_leaves(_merged, inputs), map_leaves(_merged, states.cell_states), **kwargs)
        outputs = map_leaves(lambda each: _reshaped(each, [batch, beams], 1), made[0])
        logits = as_variable(outputs if self.output_fn is None else self.output_fn(outputs), "the logits")
        if logits.ndim != 3:
            raise ValueError(f"the logits must be [batch, beams, tokens], but they are {logits!r}")
        if self.end_token < 0 or 0 <= logits.shape[2] <= self.end_token:
            raise ValueError(f"end_token must be one of the tokens of {logits!r}, but it is {self.end_token}")

        tokens, dtype = size_of(logits, 2), states.log_probs.dtype
        # A finished beam goes on with the end token alone, at no cost.
        ending = tensor.where(tensor.arange(tokens) == self.end_token, full((), 0, dtype), _EXCLUDED)
        added = tensor.where(
            states.finished[..., None], ending, functional.log_softmax(cast_to(logits, dtype))
        )
        scores, best = tensor.topk(tensor.flatten(added + states.log_probs[..., None], 1), beams)
        parents, ids = best // tokens, best % tokens
        rows = parents + tensor.arange(batch)[:, None] * beams

        def of_parents(merged: Variable) -> Variable:
            return apply("gather", merged, rows, axis=0)

        had_finished = of_parents(_merged(states.finished))
        lengths = of_parents(_merged(states.lengths)) + (~had_finished).astype(INT64)
        finished = had_finished | (ids == self.end_token)
        following = self.StateWrapper(map_leaves(of_parents, made[1]), scores, finished, lengths)
        return self.OutputWrapper(scores, ids, parents), following, self._embedded(ids), finished

    def finalize(self, outputs: Any, final_states: Any, sequence_lengths: Variable | None) -> tuple[Any, Any]:
        return functional.gather_tree(outputs.predicted_ids, outputs.parent_ids), final_states

    @property
    def tracks_own_finished(self) -> bool:
        return True


def _batch_first(x: Variable) -> Variable:
    if x.ndim < 2:
        raise ValueError(f"an output needs a batch axis unless output_time_major is set, but one is {x!r}")
    return tensor.moveaxis(x, 0, 1)


def dynamic_decode(
    decoder: Decoder,
    inits: Any = None,
    max_step_num: Size | None = None,
    output_time_major: bool = False,
    impute_finished: bool = False,
    is_test: bool = False,
    return_length: bool = False,
    **kwargs: Any,
) -> tuple[Any, ...]:
    """Steps until all sequences are finished, and returns (outputs, final states) and perhaps their lengths.

    As in Paddle, `max_step_num` is the number of the last step, and the first has number 0. With
    `impute_finished`, a finished sequence keeps its states. `kwargs` go to `decoder.step`.
    """
    limit = None if max_step_num is None else as_size(max_step_num, "max_step_num")
    inputs, states, finished = decoder.initialize(inits)
    finished = as_variable(finished, "the decoder's mask of finished sequences")
    # The nests that the last trace of the body has yielded.
    nests: dict[str, Any] = {}

    def step(values: list[Variable]) -> Yield:
        time, was_finished, lengths, *rest = values
        given, old = arranged(rest, [inputs, states])
        outputs, new, following, is_finished = decoder.step(time.clone(), given, old, **kwargs)
        if len(leaves(new)) != len(leaves(old)) or len(leaves(following)) != len(leaves(given)):
            raise ValueError("a decoder's step must return as many inputs and states as its initialize does")
        if decoder.tracks_own_finished:
            lengths = getattr(new, "lengths", lengths)
        else:
            is_finished, lengths = is_finished | was_finished, lengths + (~was_finished).astype(INT64)
            if impute_finished:
                pairs = zip(leaves(old), leaves(new), strict=True)
                new = arranged([_kept_where(was_finished, *pair) for pair in pairs], new)
        nests.update(outputs=outputs, states=new)
        goes_on = ~tensor.all(is_finished)
        if limit is not None:
            goes_on = goes_on & tensor.all(time < limit)
        return Yield([time + 1, is_finished, lengths, *leaves([following, new])], leaves(outputs), goes_on)

    first = [full([1], 0, INT64), finished, tensor.zeros_like(finished, INT64)]
    first += [as_variable(each, "a decoder's input or state") for each in leaves([inputs, states])]
    (_, _, lengths, *last), stacked = append_while(~tensor.all(finished), step, first)
    outputs, states = arranged(stacked, nests["outputs"]), arranged(last, [inputs, nests["states"]])[1]
    with contextlib.suppress(NotImplementedError):
        outputs, states = decoder.finalize(outputs, states, lengths)
    outputs = outputs if output_time_major else map_leaves(_batch_first, outputs)
    return (outputs, states, lengths) if return_length else (outputs, states)


def _kept_where(mask: Variable, old: Variable, new: Variable) -> Variable:
    return tensor.where(tensor.unsqueeze(mask, [-1] * (old.ndim - mask.ndim)), old, new)
