"""Putting a loaded model's weights into a scope, where they belong to that model alone."""

import functools
import gc
import weakref
from collections.abc import Mapping
from typing import Any, NamedTuple

from oarlock.arguments import Array
from oarlock.executor.runtime.scope import Scope
from oarlock.graph.loaded import LoadedModel, WeightName, first_free
from oarlock.graph.places import HOST
from oarlock.graph.program import Program, Variable

# A program is a cycle of objects, so only the garbage collector frees a dropped one. That counts objects and
# not bytes, and could leave gigabytes of weights for long. It is run once earlier loads hold this much.
_MOST_UNCHECKED_BYTES = 32 * 2**20
# The size of each model that is alive, and was loaded since the collector was last run here.
_unchecked: "weakref.WeakKeyDictionary[LoadedModel, int]" = weakref.WeakKeyDictionary()


class ReadModel(NamedTuple):
    """A model that is in no scope yet. `weights` are by the names of their variables."""

    program: Program
    feed_names: list[str]
    fetches: list[Variable]
    weights: Mapping[str, Array]

    def into(self, scope: Scope) -> list[Any]:
        """Hands the weights to the scope, and returns what `load_inference_model` does."""
        _free_dropped_models()
        model, root = LoadedModel(), scope.root
        _unchecked[model] = sum(array.nbytes for array in self.weights.values())
        block, taken = self.program.global_block(), self.program.file_names

        def is_taken(own: str, name: str) -> bool:
            return scope.find_var(name) is not None or (name != own and (name in block.vars or name in taken))

        names: dict[str, str] = {}

        def write() -> None:
            for own, array in self.weights.items():
                # A suffix lets a plain string tell this weight from other state in the scope.
                free = first_free(own, functools.partial(is_taken, own), start=root.load_counts[own])
                root.load_counts[own] += 1
                names[own] = WeightName(free, weakref.ref(model), free)
                root.tensor_for(names[own]).give(array, HOST)

        scope.write_whole((), write)
        self.rename_weights(names)
        return [self.program, self.feed_names, self.fetches]

    def rename_weights(self, names: Mapping[str, str]) -> None:
        program, block = self.program, self.program.global_block()
        variables = list(block.vars.values())
        for old, new in names.items():
            block.vars[old]._set_name(new)
        block.vars = {each.name: each for each in variables}
        program.file_names = {name: str(names.get(own, own)) for name, own in program.file_names.items()}
        program.changed()


def _free_dropped_models() -> None:
    models = (reference() for reference in _unchecked.keyrefs())
    if sum(_unchecked.get(each, 0) for each in models if each is not None) >= _MOST_UNCHECKED_BYTES:
        _unchecked.clear()
        gc.collect()
