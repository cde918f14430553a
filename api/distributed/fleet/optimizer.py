"""An optimizer whose gradients are those of all ranks."""

from typing import Any

from oarlock.distributed import replication
from oarlock.distributed.averaging import Entry, Limits, append_averages
from oarlock.distributed.environment import get_world_size
from oarlock.distributed.fleet.merging import MERGED, Merge
from oarlock.distributed.fleet.strategy import (
    DistributedStrategy,
    configs_of,
    in_mixed_precision,
    require_strategy,
    scaling_of,
)
from oarlock.distributed.fleet.workers import default_strategy
from oarlock.graph import builder
from oarlock.graph.ops.control_flow import only_if
from oarlock.graph.ops.random import RANDOM_STATE
from oarlock.graph.program import Block, Operator, Program, Variable
from oarlock.nn.clip import Pairs
from oarlock.nn.parameters import update_devices
from oarlock.optimizer.base import Optimizer
from oarlock.static.amp.decorator import OptimizerWithMixedPrecision, innermost
from oarlock.static.backward import (
    Variables,
    as_pair,
    chosen_parameters,
    minimized,
    program_of,
    set_checkpoints,
)

__all__ = ["distributed_optimizer"]

_MEBIBYTE = 2**20


class DistributedOptimizer:
    """Averages between the two halves of `minimize`. Everything else is the wrapped optimizer's."""

    def __init__(
        self, optimizer: Optimizer | OptimizerWithMixedPrecision, strategy: DistributedStrategy
    ) -> None:
        self._optimizer, self._strategy = optimizer, strategy
        self._merging = configs_of(strategy, "gradient_merge")
        self.merges_gradients = strategy.gradient_merge and self._merging["k_steps"] > 1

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
        """The gradients are overwritten with their averages, so a fetch of one gives that too.

        Gradients that are merged stay the rank's own, since only their totals are averaged.
        """
        if self._strategy.recompute:
            set_checkpoints(loss, configs_of(self._strategy, "recompute")["checkpoints"])
        pairs = self._optimizer.backward(loss, startup_program, parameters, no_grad_set, callbacks)
        if not self.merges_gradients:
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
        if self.merges_gradients and pairs:
            with builder.building(role="optimize"):
                return self._apply_merged(pairs)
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
        replication.compare_optimizer(block.program.global_block(), *self._state_read_by(block.ops[first:]))
        return updates

    def _state_read_by(
        self, ops: list[Operator]
    ) -> tuple[list[Variable], replication.Devices, Variable | None]:
        """The optimizer's state that the ranks share, the devices of that, and the stored learning rate."""
        # State is compared where the updates read it, so that it is not copied.
        devices = {name: op.device for op in ops for name in op.input_arg_names}
        states = dict(self._optimizer._states)
        rate = states.pop("learning_rate", None)
        used = [each for stem, each in states.items() if each.name in devices and MERGED not in stem]
        return used, devices, rate

    def _apply_merged(self, pairs: list[tuple[Variable, Variable]]) -> list[Operator]:
        """With several ranks, all the collectives are in a branch that only the steps that update take."""
        block, steps = builder.current_block(), self._merging["k_steps"]
        if block.parent is not None:
            raise NotImplementedError("a branch or a loop cannot merge gradients; apply them outside it")
        if get_world_size() == 1:
            merge = Merge(innermost(self._optimizer), pairs, steps)
            return merge.update(self._optimizer.apply_gradients, steps if self._merging["avg"] else 1)
        devices, weights = update_devices(), replication.weights_read(block)
        replication.broadcast_first_values(builder.default_startup_program(), block, devices)
        with builder.building(nesting=replication.NESTING):
            replication.separate_draws(block, communicates=False)
        merge = Merge(innermost(self._optimizer), pairs, steps)
        entries = [
            Entry(total.name, total, tuple(total.shape), devices[name], self._divisor(), total)
            for name, total in (*merge.totals.items(), *merge.listings.items())
        ]
        entries += _statistics_entries(block, devices)
        last_addition = block.ops[-1]
        updates = merge.update(self._optimizer.apply_gradients, steps if self._merging["avg"] else 1)
        cut = last_addition.idx + 1
        before, after = block.ops[:cut], block.ops[cut:]
        state, state_devices, rate = self._state_read_by(after)
        if isinstance(self._optimizer._learning_rate, Variable):
            rate = self._optimizer._learning_rate

        def before_waiting() -> None:
            replication.share_random_state(block)
            replication.compare_weights([*weights, *state], {**state_devices, **devices}, rate)

        # The branch runs before the updates, but is built after them, since it compares their state.
        with builder.building(nesting=replication.NESTING), only_if(merge.is_due):
            append_averages(entries, self._limits(), before_waiting)
        block.set_ops([*before, block.ops[-1], *after])
        return updates

    def _divisor(self) -> int:
        return get_world_size() if scaling_of(self._strategy.gradient_scale_configs) == "avg" else 1

    def _limits(self) -> Limits:
        strategy = self._strategy
        usual = strategy.fuse_grad_size_in_MB if strategy.fuse_all_reduce_ops else 0
        return Limits(usual * _MEBIBYTE, strategy.last_comm_group_size_MB * _MEBIBYTE)

    def _averaged(self, pairs: Pairs, in_place: bool) -> dict[str, Variable]:
        """By the parameters' names."""
        block = builder.current_block()
        if get_world_size() == 1 or not pairs:
            return {}
        if block.parent is not None:
            raise NotImplementedError(
                "a branch or a loop cannot average gradients; call this optimizer's backward before it"
            )
        devices = update_devices()

        def entry(owner: Variable, gradient: Variable) -> Entry:
            value, target = builder.resolve(gradient, block), gradient if in_place else None
            return Entry(owner.name, value, tuple(owner.shape), devices[owner.name], self._divisor(), target)

        entries = [*(entry(*pair) for pair in pairs), *_statistics_entries(block, devices)]
        replication.broadcast_first_values(builder.default_startup_program(), block, devices)

        def before_waiting() -> None:
            replication.separate_draws(block)
            replication.compare_weights(replication.weights_read(block), devices)

        with builder.building(role="optimize", nesting=replication.NESTING):
            return append_averages(entries, self._limits(), before_waiting)


def _statistics_entries(block: Block, devices: replication.Devices) -> list[Entry]:
    return [
        Entry(each.name, each, tuple(each.shape), devices[each.name], get_world_size(), each)
        for each in replication.running_statistics(block)
    ]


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
    """With one rank it appends no collective. `strategy` replaces that of `init`."""
    if not isinstance(optimizer, Optimizer | OptimizerWithMixedPrecision):
        raise TypeError(f"optimizer must be one from oarlock.optimizer, not {type(optimizer).__name__}")
    require_strategy(strategy)
    default = default_strategy()
    strategy = default if strategy is None else strategy
    # The check for overflow then reads the averaged gradients, so all ranks skip the same steps.
    return DistributedOptimizer(
        in_mixed_precision(optimizer, strategy) if strategy.amp else optimizer, strategy
    )
