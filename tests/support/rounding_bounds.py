"""How far rounding alone can take two correct executors apart on a program."""

from collections.abc import Sequence

import numpy as np


def temporaries(program):
    """Every variable that `difference_bounds` needs fetched."""
    return [output for op in program.global_block().ops for output in op.outputs if not output.persistable]


def difference_bounds(program, values, bounds):
    """For each variable, how far apart two executors that round differently may be after one run.

    `values` holds the feeds, the state before the run and the `temporaries`; `bounds` holds the bounds
    of that state. A bound is 0 for a value that involves no rounding, and infinite for one that hangs on
    a comparison which rounding could turn. So no tolerance is guessed, and no graph is too ill-conditioned.
    """
    analysis = _RoundingAnalysis(values, bounds)
    with np.errstate(all="ignore"):
        for op in program.global_block().ops:
            analysis.visit(op)
    return analysis.bounds


# Ops whose result is an element of an input, or its negative, or follows from shapes.
_EXACT = {
    *("assign", "reshape", "reshape_like", "flatten", "squeeze", "unsqueeze", "transpose", "expand"),
    *("slice", "unslice", "select", "unselect", "concat", "split_like", "gather", "where", "neg", "abs"),
    *("relu", "maximum", "minimum", "max", "min", "fill_constant", "assign_value", "shape", "count"),
    *("require_shape", "narrow", "put_slice", "put_select", "put_along_axis", "take_along_axis"),
}
_COMPARISONS = {"greater_than", "greater_equal", "less_than", "less_equal", "equal", "not_equal"}
# Each executor's functions are within 4 ULP, and the two may err in opposite directions.
_ULPS = 8


def _largest(array):
    return np.float64(np.abs(array[np.isfinite(array)].astype(np.float64)).max(initial=0))


def _smallest(array):
    return np.float64(np.abs(array[np.isfinite(array)].astype(np.float64)).min(initial=np.inf))


def _has_close_rival(x, axes: Sequence[int], largest, bound):
    signed = x if largest else -x
    close = signed >= signed.max(axis=tuple(axes), keepdims=True) - 2 * bound
    return bool((close.sum(axis=tuple(axes)) > 1).any())


class _RoundingAnalysis:
    def __init__(self, values, bounds):
        self.values, self.bounds = dict(values), dict(bounds)
        # The gradients of relu, max and min compare the result, which ties by design. These are the results
        # for which rounding cannot turn that comparison, each with the name of its input.
        self.clear_relus, self.clear_extremes = {}, {}

    def visit(self, op):
        slots = [slot for slot in op.definition.inputs if slot.use in ("data", "scalar")]
        names = [name for slot in slots for name in op.input(slot.name)]
        inputs, bounds = [self.values[name] for name in names], [self.bounds.get(name, 0) for name in names]
        for output in op.outputs:
            if output.persistable:
                self.values[output.name] = inputs[0]
            result = self.values[output.name]
            if not result.size or (op.type in _EXACT and not any(bounds)):
                bound = 0
            elif op.type in _EXACT:
                bound = max(bounds)
                self.note_clear_results(op, output.name, names[0], bound)
            elif result.dtype.kind != "f" or op.type == "sign":
                bound = np.inf if any(bounds) and self.may_turn(op, names, inputs, sum(bounds)) else 0
            else:
                bound = _arithmetic_bound(op, result, inputs, bounds)
            self.bounds[output.name] = np.inf if np.isnan(bound) else bound

    def note_clear_results(self, op, result, source, bound):
        x = self.values[source]
        if op.type == "relu" and _smallest(x) > bound:
            self.clear_relus[result] = source
        if op.type in ("max", "min") and not _has_close_rival(x, op.attr("axes"), op.type == "max", bound):
            self.clear_extremes[result] = source
        if op.type == "unsqueeze" and op.role == "backward" and source in self.clear_extremes:
            self.clear_extremes[result] = self.clear_extremes[source]

    def may_turn(self, op, names, inputs, bound):
        """Whether a discontinuous op could come out differently for inputs that are `bound` away."""
        if not np.isfinite(bound):
            return True
        if op.type == "argmax":
            return _has_close_rival(inputs[0], op.attr("axes"), True, bound)
        if op.type == "sign":
            return _smallest(inputs[0]) <= bound
        if op.type == "cast":
            return _smallest(inputs[0] - np.rint(inputs[0])) <= bound
        assert op.type in _COMPARISONS, f"no rounding rule for {op.type}"
        if op.type == "equal" and self.clear_extremes.get(names[1]) == names[0]:
            return False
        is_sign_test = op.type == "greater_than" and not inputs[1].any() and not self.bounds.get(names[1])
        if is_sign_test and names[0] in self.clear_relus:
            return False
        return _smallest(np.subtract(*inputs, dtype=np.float64)) <= bound


def _arithmetic_bound(op, result, inputs, bounds):
    """The inputs' bounds times the op's steepest slope, plus its own rounding."""
    limits = np.finfo(result.dtype)
    rounding, size = _ULPS * float(limits.eps), _largest(result)
    sizes = [_largest(each) for each in inputs]
    match op.type:
        case "cast" if not bounds[0]:
            return 0
        case "cast" | "add" | "subtract" | "tanh" | "sigmoid" | "sin" | "cos":
            carried = sum(bounds)
        case "erf":
            carried = 1.2 * bounds[0]
        case "scale":
            carried = abs(op.attr("scale")) * (bounds[0] + rounding * sizes[0])
        case "square":
            carried = (2 * sizes[0] + bounds[0]) * bounds[0]
        case "multiply" | "matmul":
            carried = bounds[0] * sizes[1] + bounds[1] * sizes[0] + bounds[0] * bounds[1]
            if op.type == "matmul":
                depth = inputs[0].shape[-2 if op.attr("transpose_x") else -1]
                carried = depth * (carried + rounding * sizes[0] * sizes[1])
        case "divide":
            carried = (bounds[0] + size * bounds[1]) / max(_smallest(inputs[1]) - bounds[1], np.float64(0))
        case "exp":
            carried = size * np.expm1(bounds[0])
        case "log" | "sqrt":  # The generator gives these nothing below 1.
            carried = bounds[0]
        case "sum" | "sum_like":
            carried = inputs[0].size / result.size * (bounds[0] + rounding * sizes[0])
        case "mean":
            carried = bounds[0] + rounding * sizes[0]
        case "index_add" | "combine_along_axis":
            carried = bounds[0] + inputs[1].size * (bounds[2] + rounding * sizes[2])
        case "softmax":
            carried = size * np.expm1(2 * (bounds[0] + rounding * (1 + sizes[0])))
        case "log_softmax":
            carried = 2 * (bounds[0] + rounding * (1 + sizes[0]))
        case _:
            raise AssertionError(f"no rounding rule for {op.type}")
    # A device may flush what is below the smallest normal number.
    return carried + rounding * size + float(limits.tiny)
