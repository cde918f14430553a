"""Reverse-mode differentiation. Gradients are ordinary ops, so they can be differentiated again."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from oarlock.graph import builder
from oarlock.graph.builder import apply, building, marked_as
from oarlock.graph.definition import as_list
from oarlock.graph.dtypes import FLOATS, WIDE_FLOATS
from oarlock.graph.errors import op_error
from oarlock.graph.meta import TensorMeta
from oarlock.graph.program import Block, Operator, Variable
from oarlock.graph.sizes import same_shape


@dataclass(eq=False)
class _Version:
    """What a variable holds between one write and the next."""

    variable: Variable
    meta: TensorMeta
    overwritten_by: Operator | None = None
    depends_on_sources: bool = False
    gradient: Variable | None = None
    snapshot: Variable | None = None


@dataclass
class _Record:
    operator: Operator
    inputs: dict[str, list[_Version]]
    outputs: list[_Version]


def differentiate(
    targets: Sequence[Variable],
    sources: Sequence[Variable],
    target_gradients: Sequence[Variable | None] | None = None,
    blocked: Collection[str] = (),
) -> list[Variable | None]:
    """Appends to the current block the gradient of the sum of `targets` with respect to each source.

    The result is None for a source that the targets do not depend on. No gradient passes through a
    variable that has `stop_gradient` set or whose name is in `blocked`. A failure appends nothing.
    """
    block = builder.current_block()
    ops, names = block.ops, set(block.vars)
    walk = _ReverseWalk(block, {source.name for source in sources}, blocked)
    results: list[Variable | None] = []
    try:
        with building(role="backward"):
            for target, seed in zip(targets, target_gradients or [None] * len(targets), strict=True):
                walk.seed(target, seed)
            walk.run()
            results = [walk.gradient_of(source) for source in sources]
    finally:
        _keep_needed(block, ops, names, walk.snapshots, results)
    return results


def differentiate_onto(
    totals: Mapping[Variable, Variable],
    targets: Sequence[Variable],
    sources: Sequence[Variable],
    target_gradients: Sequence[Variable],
) -> list[Variable | None]:
    """Like `differentiate`, but the gradient of a source that is in `totals` is added to that total.

    Each term is added on its own, so one that is a window, such as the gradient of `x[i]`, costs that window.
    """
    found = differentiate([*totals, *targets], sources, [*totals.values(), *target_gradients])
    return [totals.get(source) if each is None else each for source, each in zip(sources, found, strict=True)]


class _ReverseWalk:
    def __init__(self, block: Block, sources: set[str], blocked: Collection[str]) -> None:
        self._block = block
        self._sources = sources
        self._blocked = blocked
        self._versions: dict[str, list[_Version]] = {}
        self._records = [self._record(operator) for operator in block.ops]
        # Copies of overwritten values, each with the op that it has to run before.
        self.snapshots: dict[Operator, Operator] = {}

    def _new_version(self, variable: Variable, meta: TensorMeta, inherits: bool) -> _Version:
        flows = variable.dtype in FLOATS and not variable.stop_gradient and variable.name not in self._blocked
        version = _Version(
            variable, meta, depends_on_sources=flows and (inherits or variable.name in self._sources)
        )
        self._versions.setdefault(variable.name, []).append(version)
        return version

    def _latest(self, variable: Variable) -> _Version:
        versions = self._versions.get(variable.name)
        return versions[-1] if versions else self._new_version(variable, variable.meta, inherits=False)

    def _record(self, operator: Operator) -> _Record:
        inputs = {
            slot: [self._latest(each) for each in variables] for slot, variables in operator.inputs.items()
        }
        # No gradient flows through an optimizer's update: the new value counts as a fresh parameter.
        inherits = operator.role != "optimize" and any(
            version.depends_on_sources
            for slot, versions in inputs.items()
            if operator.definition.slot(slot).use in ("data", "scalar")
            for version in versions
        )
        for output in operator.outputs:
            if output.name in self._versions:
                self._versions[output.name][-1].overwritten_by = operator
        written = zip(operator.outputs, operator.output_metas, strict=True)
        outputs = [self._new_version(output, meta, inherits) for output, meta in written]
        return _Record(operator, inputs if inherits else {}, outputs)

    def _read(self, version: _Version) -> Variable:
        if version.overwritten_by is None:
            return version.variable
        if version.snapshot is None:
            copy = builder.append_op("assign", [version.variable], {})
            self.snapshots[copy] = version.overwritten_by
            (version.snapshot,) = copy.outputs
            version.snapshot.meta, copy.output_metas = version.meta, [version.meta]
        return version.snapshot

    def _accumulate(self, version: _Version, gradient: Variable) -> None:
        gradient = builder.cast_to(gradient, version.variable.dtype)
        if gradient.lod_level and not version.variable.lod_level:
            gradient = apply("to_dense", gradient)
        version.gradient = gradient if version.gradient is None else version.gradient + gradient

    def seed(self, target: Variable, gradient: Variable | None) -> None:
        if gradient is None:
            gradient = builder.full(builder.shape_of(target), 1, target.dtype)
        elif not same_shape(gradient.meta.shape, target.meta.shape):
            raise ValueError(f"the gradient given for {target!r} must have its shape, but is {gradient!r}")
        if (version := self._latest(target)).depends_on_sources:
            self._accumulate(version, gradient)

    def run(self) -> None:
        for record in reversed(self._records):
            if record.inputs and any(output.gradient is not None for output in record.outputs):
                with marked_as(record.operator):
                    self._propagate(record)

    def _propagate(self, record: _Record) -> None:
        operator, definition = record.operator, record.operator.definition
        inputs = {slot: [self._read(each) for each in versions] for slot, versions in record.inputs.items()}
        outputs = definition.as_argument([self._read(output) for output in record.outputs])
        # Rules are written for dense gradients, so SelectedRows survives only at a leaf such as a parameter.
        gradients = definition.as_argument([_without_sparsity(output.gradient) for output in record.outputs])
        attributes = builder.given_attributes(definition, inputs, operator.attributes)
        totals: dict[Variable, Variable] = {}
        offered: dict[Variable, _Version] = {}
        if operator.blocks:
            read = (each for versions in record.inputs.values() for each in versions)
            wanted = {self._read(each): each for each in read if each.depends_on_sources}
            for variable, version in wanted.items():
                if version.gradient is not None and can_continue(version.gradient, variable):
                    totals[variable], offered[variable] = version.gradient, version
            attributes |= {"wanted": {variable.name for variable in wanted}, "totals": totals}
        try:
            results = definition.gradient(gradients, outputs, *definition.arguments(inputs), **attributes)
        except NotImplementedError as error:
            raise op_error(
                error, operator.type, map(repr, operator.input_variables), operator.source, operator.nesting
            ) from None
        for variable in offered.keys() - totals.keys():  # The rule's result includes these totals.
            offered[variable].gradient = None
        slots = definition.arguments(record.inputs)
        for versions, results_of_slot in zip(slots, [results] if len(slots) == 1 else results, strict=True):
            for version, result in zip(as_list(versions), as_list(results_of_slot), strict=True):
                if version is None or result is None or not version.depends_on_sources:
                    continue
                self._accumulate(
                    version, sum_like(result, self._read(version)) if definition.broadcasts else result
                )

    def gradient_of(self, source: Variable) -> Variable | None:
        """The gradient of the source's earliest version that has one, with the source's LoD if it has any."""
        for version in self._versions.get(source.name, ()):
            if (gradient := version.gradient) is not None:
                return apply("lod_like", gradient, self._read(version)) if source.lod_level else gradient
        return None


def can_continue(total: Variable, source: Variable) -> bool:
    """Whether a block may add the gradient of `source` to `total`. One of 16 bits would lose precision."""
    return total.meta.is_dense and source.meta.is_dense and source.dtype in WIDE_FLOATS


def _without_sparsity(gradient: Variable | None) -> Variable | None:
    return apply("to_dense", gradient) if gradient is not None and gradient.meta.is_sparse else gradient


def sum_like(gradient: Variable, like: Variable) -> Variable:
    """Undoes a broadcast: sums `gradient` down to the shape of `like`."""
    return gradient if gradient.meta.shape == like.meta.shape else apply("sum_like", gradient, like)


def _keep_needed(
    block: Block,
    old_ops: list[Operator],
    old_names: set[str],
    snapshots: dict[Operator, Operator],
    results: Sequence[Variable | None],
) -> None:
    """Drops the new ops that no result needs, since a rule makes the gradients of all its inputs."""
    needed = {result.name for result in results if result is not None}
    appended: list[Operator] = []
    before: dict[Operator, list[Operator]] = {}
    for operator in reversed(block.ops[len(old_ops) :]):
        if needed.intersection(operator.output_arg_names):
            needed.update(operator.input_arg_names, operator.output_arg_names)
            (before.setdefault(snapshots[operator], []) if operator in snapshots else appended).append(
                operator
            )
    block.set_ops(
        [each for operator in old_ops for each in (*before.get(operator, ()), operator)] + appended[::-1]
    )
    for name in block.vars.keys() - old_names - needed:
        del block.vars[name]
