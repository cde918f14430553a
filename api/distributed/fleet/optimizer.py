"""An optimizer whose gradients are those of all ranks."""

from typing import Any

from oarlock.distributed import replication
from oarlock.distributed.averaging import Entry, Limits, append_averages
from oarlock.distributed.environment import get_world_size
from oarlock.distributed.fleet.strategy import (
    DistributedStrategy,
    in_mixed_precision,
    require_strategy,
    scaling_of,
)
from oarlock.distributed.fleet.workers import default_strategy
from oarlock.graph import builder
from oarlock.graph.ops.random import RANDOM_STATE
from oarlock.graph.program import Block, Operator, Program, Variable
from oarlock.nn.clip import Pairs
from oarlock.nn.parameters import update_devices
from oarlock.optimizer.base import Optimizer
from oarlock.static.amp.decorator import OptimizerWithMixedPrecision
from oarlock.static.backward import Variables, as_pair, chosen_parameters, minimized, program_of

__all__ = ["distributed_optimizer"]

_MEBIBYTE = 2**20


class DistributedOptimizer:
    """Averages between the two halves of `minimize`. Everything else is the wrapped optimizer's."""

    def __init__(
        self, optimizer: Optimizer | OptimizerWithMixedPrecision, strategy: DistributedStrategy
    ) -> None:
        self._optimizer, self._strategy = optimizer, strategy

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(f"a distributed optimizer has no attribute {name!r}")
        return getattr(self._optimizer, name)

    def minimize(
        self,
        loss: Variable,
        startup_program: Program | None = None,
        parameter_list: Variables | None = None,
        no_grad_set: Variables | None = None,
        *,
        parameters: Variables | None = None,
    ) -> tuple[list[Operator], list[tuple[Variable, Variable]]]:
        """Fleet says `parameter_list` where an optimizer says `parameters`; either is taken."""
        chosen = chosen_parameters(parameter_list, parameters)
        return minimized(self, loss, startup_program, chosen, no_grad_set)

    def backward(
        self,
        loss: Variable,
        startup_program: Program | None = None,
        parameters: Variables | None = None,
        no_grad_set: Variables | None = None,
        callbacks: None = None,
    ) -> list[tuple[Variable, Variable]]:
        """The gradients are overwritten with their averages, so a fetch of one gives that too."""
        pairs = self._optimizer.backward(loss, startup_program, parameters, no_grad_set, callbacks)
        with builder.program_guard(program_of(loss), startup_program):
            self._averaged(pairs, in_place=True)
        return pairs

    def apply_optimize(
        self, loss: Variable, startup_program: Program | None, params_grads: Pairs
    ) -> list[Operator]:
        with builder.program_guard(program_of(loss), startup_program):
            return self.apply_gradients(params_grads)

    def apply_gradients(self, params_grads: Pairs) -> list[Operator]:
        """First averages the gradients that do not come from `backward`."""
        pairs = [pair for pair in map(as_pair, params_grads) if pair is not None]
        shared = _following_from_averages(builder.current_block())
        averages = self._averaged([pair for pair in pairs if pair[1].name not in shared], in_place=False)
        pairs = [(each, averages.get(each.name, own)) for each, own in pairs]
        if get_world_size() == 1:
            return self._optimizer.apply_gradients(pairs)
        if isinstance(self._optimizer._learning_rate, Variable):
            replication.compare_variable_rate(self._optimizer._learning_rate)
        block = builder.current_block()
        first = len(block.ops)
        updates = self._optimizer.apply_gradients(pairs)
        # State is compared where the updates read it, so that it is not copied.
        devices = {name: op.device for op in block.ops[first:] for name in op.input_arg_names}
        states = dict(self._optimizer._states)
        rate = states.pop("learning_rate", None)
        used = [each for each in states.values() if each.name in devices]
        replication.compare_optimizer(block.program.global_block(), used, devices, rate)
        return updates

    def _averaged(self, pairs: Pairs, in_place: bool) -> dict[str, Variable]:
        """By the parameters' names."""
        ranks, block, strategy = get_world_size(), builder.current_block(), self._strategy
        if ranks == 1 or not pairs:
            return {}
        if block.parent is not None:
            raise NotImplementedError(
                "a branch or a loop cannot average gradients; call this optimizer's backward before it"
            )
        devices = update_devices()

        def entry(owner: Variable, value: Variable, divisor: int, target: Variable | None) -> Entry:
            value = builder.resolve(value, block)
            return Entry(owner.name, value, tuple(owner.shape), devices[owner.name], divisor, target)

        divisor = ranks if scaling_of(strategy.gradient_scale_configs) == "avg" else 1
        entries = [entry(each, gradient, divisor, gradient if in_place else None) for each, gradient in pairs]
        entries += [entry(each, each, ranks, each) for each in replication.running_statistics(block)]
        usual = strategy.fuse_grad_size_in_MB if strategy.fuse_all_reduce_ops else 0
        limits = Limits(usual * _MEBIBYTE, strategy.last_comm_group_size_MB * _MEBIBYTE)
        replication.broadcast_first_values(builder.default_startup_program(), block, devices)

        def before_waiting() -> None:
            replication.separate_draws(block)
            replication.compare_weights(block, devices)

        with builder.building(role="optimize", nesting=replication.NESTING):
            return append_averages(entries, limits, before_waiting)


def _following_from_averages(block: Block) -> set[str]:
    """The variables that follow from averaged gradients, and from nothing that a rank is fed or draws."""
    shared: set[str] = set()
    blocks = [block]
    while (parent := blocks[0].parent) is not None:
        blocks.insert(0, parent)
    own = {RANDOM_STATE, *(name for name, each in blocks[0].vars.items() if each.is_data)}
    for op in (op for each in blocks for op in each.ops):
        is_sum = op.type in ("all_reduce", "all_reduce_wait", "all_gather_rows")
        is_own = not is_sum and not own.isdisjoint(op.input_arg_names)
        is_shared = is_sum or (not is_own and not shared.isdisjoint(op.input_arg_names))
        for group, belongs in ((own, is_own), (shared, is_shared)):
            (group.update if belongs else group.difference_update)(op.output_arg_names)
    return shared


def distributed_optimizer(
    optimizer: Optimizer | OptimizerWithMixedPrecision, strategy: DistributedStrategy | None = None
) -> DistributedOptimizer:
    """With one rank it appends just what `optimizer` would. `strategy` replaces that of `init`."""
    if not isinstance(optimizer, Optimizer | OptimizerWithMixedPrecision):
        raise TypeError(f"optimizer must be one from oarlock.optimizer, not {type(optimizer).__name__}")
    require_strategy(strategy)
    default = default_strategy()
    strategy = default if strategy is None else strategy
    # The check for overflow then reads the averaged gradients, so all ranks skip the same steps.
    return DistributedOptimizer(
        in_mixed_precision(optimizer, strategy) if strategy.amp else optimizer, strategy
    )
