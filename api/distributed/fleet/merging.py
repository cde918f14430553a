"""Gradient merge: each step adds its gradients to totals, and every k-th step updates with those.

The updates are computed in every step and chosen by a flag, as under loss scaling. They then stay in place,
where a branch would copy every parameter and moment in the steps that it passes over.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager

from oarlock import tensor
from oarlock.graph import builder
from oarlock.graph.builder import apply
from oarlock.graph.dtypes import FLOAT32, INT32, DType, promote
from oarlock.graph.ops.elementwise import choose
from oarlock.graph.program import Operator, Variable
from oarlock.nn.clip import Pairs
from oarlock.nn.parameters import update_devices, update_nestings
from oarlock.optimizer.base import Optimizer
from oarlock.static.amp.skipping import skip_if
from oarlock.tensor.creation import assign

# It is in the name of all the state of a merge, which the ranks do not share between updates.
MERGED = "gradient_merge"


class Merge:
    """Appends the count and the additions. The state is `optimizer`'s, so its `state_dict` has it."""

    def __init__(self, optimizer: Optimizer, pairs: Sequence[tuple[Variable, Variable]], steps: int) -> None:
        self._optimizer, self._pairs = optimizer, pairs
        self._devices, self._nestings = update_devices(), update_nestings()
        # By the parameter's name: its gradients' sum, and for a lazy update how often each row was listed.
        self.totals: dict[str, Variable] = {}
        self.listings: dict[str, Variable] = {}
        with builder.building(device="cpu"):
            count = optimizer._state(f"{MERGED}_step", [], 0, INT32, on_host=True)
            self.is_due = count >= steps - 1
            assign(choose(self.is_due, 0, count + 1), count)
        for parameter, gradient in pairs:
            with self._beside(parameter):
                self._add(parameter, gradient)

    def _beside(self, parameter: Variable) -> AbstractContextManager[None]:
        return builder.building(device=self._devices[parameter.name], nesting=self._nestings[parameter.name])

    def _add(self, parameter: Variable, gradient: Variable) -> None:
        def added(stem: str, term: Variable, dtype: DType) -> Variable:
            shape = parameter.shape if stem == MERGED else parameter.shape[:1]
            total = self._optimizer._state(f"{parameter.name}_{stem}", shape, 0, dtype, of=parameter.name)
            return assign(total + builder.cast_to(term, dtype), total)

        self.totals[parameter.name] = added(MERGED, gradient, promote(gradient.dtype, FLOAT32))
        if gradient.is_selected_rows() and self._optimizer._settings(parameter).get("lazy_mode"):
            ones = tensor.ones_like(apply("get_tensor_from_selected_rows", gradient))
            listed = apply("to_dense", apply("with_values", gradient, ones))[:, 0]
            self.listings[parameter.name] = added(f"{MERGED}_rows", listed, FLOAT32)

    def update(self, apply_gradients: Callable[[Pairs], list[Operator]], divisor: int) -> list[Operator]:
        """Appends the updates, which change nothing unless they are due, and then starts the totals again."""
        merged = []
        for parameter, gradient in self._pairs:
            with self._beside(parameter):
                merged.append((parameter, self._gradient(parameter, gradient.dtype, divisor)))
        is_early, first = ~self.is_due, len(builder.current_block().ops)
        updates = apply_gradients(merged)
        skip_if(is_early, first, holds_statistics=False)
        for parameter, _ in self._pairs:
            with self._beside(parameter):
                for state in (self.totals, self.listings):
                    if (total := state.get(parameter.name)) is not None:
                        assign(choose(self.is_due, 0, total), total)
        return updates

    def _gradient(self, parameter: Variable, dtype: DType, divisor: int) -> Variable:
        total = self.totals[parameter.name]
        if parameter.name in self.listings:
            (rows,) = tensor.nonzero(self.listings[parameter.name] > 0, as_tuple=True)
            height, width = parameter.shape
            total = apply(
                "selected_rows", apply("gather", total, rows, axis=0), rows, height=height, width=width
            )
        return builder.cast_to(total / divisor, dtype)
