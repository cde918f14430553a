"""Small ONNX models for tests, written in the standard's text syntax."""

import onnx


def model_of(text, opset=17, **weights):
    """`text` is a graph, and then any functions of the domain "local". `weights` become initializers."""
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}, "local": 1]> {text}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(each, name) for name, each in weights.items())
    return model


def function_of(text, opset=17):
    return f'<domain: "local", opset_import: ["": {opset}, "local": 1]> {text}'


NESTED = """
nested (float[N, 3] x, int64 turns) => (float[M, 3] grown, float[T, N, 3] sums, float[3] total) {
    zero = Constant <value = float {0}> ()
    yes = Constant <value = bool {1}> ()
    start = Constant <value = float[3] {1, 2, 3}> ()
    grown, total, sums = Loop (turns, yes, x, start) <
        body = turn (int64 i, bool go, float[M, 3] rows, float[3] state)
            => (bool go_on, float[K, 3] more, float[3] last, float[N, 3] partial) {
            go_on = Identity (go)
            last, partial = Scan (state, x) <
                num_scan_inputs = 1, scan_input_directions = [1],
                body = step (float[3] held, float[3] row) => (float[3] next, float[3] out) {
                    level = ReduceSum <keepdims = 0> (row)
                    is_positive = Greater (level, zero)
                    next = If (is_positive) <
                        then_branch = up () => (float[3] raised) { raised = Add (held, row) },
                        else_branch = down () => (float[3] squashed) { squashed = Tanh (held) }>
                    out = Mul (next, row)
                }>
            more = Concat <axis = 0> (rows, partial)
        }>
}"""

FUNCTIONS = "\n".join(
    [
        """functions (float[N, 3] x) => (float[N, 3] y) {
            low = Constant <value = float {-0.25}> ()
            a = local.Twice <slope = 0.5> (x, low)
            y = local.Twice (a)
        }""",
        function_of("""Twice <slope: float = 0.25> (x, low) => (y) {
            a = local.Leaky <slope: float = @slope> (x, low)
            y = local.Leaky (a)
        }"""),
        function_of("""Leaky <slope> (x, low) => (y) {
            a = LeakyRelu <alpha: float = @slope> (x)
            y = Clip (a, low)
        }"""),
    ]
)

# As PyTorch exports `x.view(n, t, 2, -1)`, `mask.expand(n, -1, t, t)` and the like.
SIZES = """
sizes (float[N, T, 8] x)
    => (float[N, T, 2, 4] heads, float[N, 1, T, 8] wide, float[K] flat, int64[4] others) {
    at = Constant <value = int64[1] {0}> ()
    one = Constant <value = int64[1] {1}> ()
    two = Constant <value = int64[1] {2}> ()
    five = Constant <value = int64[1] {5}> ()
    minus = Constant <value = int64[1] {-1}> ()
    shape = Shape (x)
    n = Gather (shape, at)
    t = Gather (shape, one)
    width = Gather (shape, two)
    half = Div (width, two)
    split = Concat <axis = 0> (n, t, two, half)
    heads = Reshape (x, split)
    wanted = Concat <axis = 0> (n, minus, t, minus)
    count = Shape (wanted)
    ones = ConstantOfShape <value = int64[1] {1}> (count)
    minuses = Mul (ones, minus)
    is_kept = Equal (wanted, minuses)
    target = Where (is_kept, ones, wanted)
    row = ReduceMean <axes = [0, 1]> (x)
    wide = Expand (row, target)
    size = ReduceProd (shape)
    flat = Reshape (x, size)
    short = Sub (t, five)
    quotient = Div (short, two)
    floored = Mod (short, two)
    truncated = Mod <fmod = 1> (short, two)
    is_five = Equal (t, five)
    least = Min (n, t)
    chosen = Where (is_five, n, least)
    others = Concat <axis = 0> (quotient, floored, truncated, chosen)
}"""
