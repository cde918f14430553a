"""Sequences and optionals, against Python's lists."""

import numpy as np
import pytest

import oarlock
from oarlock import static
from oarlock.importing.problems import UnsupportedModelError
from support.onnx_models import model_of

ZERO, ONE, LAST = np.int64(0), np.int64([1]), np.int64(-1)
CONSTANTS = {
    "zero": np.array(ZERO),
    "front": ONE - 1,
    "one": ONE,
    "last": np.array(LAST),
    "yes": np.array(True),
}
# Iteration i makes `piece`, the first i + 1 rows of x, and `update` makes the list `more` from `held`.
LOOP = """g (float[N, M] x, int64 n, bool[K] keep) => (s) {{
    empty = SequenceEmpty ()
    s = Loop (n, yes, empty) <body = b (int64 i, bool go, held) => (bool on, more) {{
        on = Identity (go)
        end = Add (i, one)
        piece = Slice (x, front, end)
        {update}
    }}>
}}"""
APPEND = "more = SequenceInsert (held, piece)"
APPEND_IF = """is_kept = Gather (keep, i)
    more = If (is_kept) <then_branch = t () => (a) { a = SequenceInsert (held, piece) },
        else_branch = e () => (b) { b = Identity (held) }>"""
APPEND_TWICE = """two = Add (one, one)
    more = Loop (two, yes, held) <body = c (int64 j, bool go2, inner) => (bool on2, longer) {
        on2 = Identity (go2) longer = SequenceInsert (inner, piece) }>"""
READ_LAST = """count = SequenceLength (held)
    has_one = Greater (count, zero)
    next = If (has_one) <else_branch = e () => (b) { b = Identity (piece) },
        then_branch = t () => (a) { before = SequenceAt (held, last) a = Concat <axis = 0> (before, piece) }>
    more = SequenceInsert (held, next)"""


def ramp(*shape):
    return np.arange(np.prod(shape), dtype="float32").reshape(shape)


@pytest.fixture
def load(place):
    def load(text):
        program, names, fetches = oarlock.onnx.load(model_of(text, 18, **CONSTANTS))
        executor = static.Executor(place)

        def run(*values):
            return executor.run(program, dict(zip(names, values, strict=True)), fetches)

        run.program, run.fetches = program, fetches
        return run

    return load


def same(result, expected):
    if isinstance(expected, list):
        assert isinstance(result, list)
        for pair in zip(result, expected, strict=True):
            same(*pair)
    else:
        np.testing.assert_array_equal(result, expected, strict=True)


@pytest.mark.parametrize(
    ("update", "expected"),
    [
        (APPEND, lambda pieces: pieces),
        (APPEND_IF, lambda pieces: pieces[::2]),
        (APPEND_TWICE, lambda pieces: [each for each in pieces for _ in range(2)]),
        ("more = SequenceInsert (held, piece, zero)", lambda pieces: pieces[::-1]),
        (READ_LAST, lambda pieces: [np.concatenate(pieces[: i + 1]) for i in range(len(pieces))]),
    ],
    ids=["append", "append if", "nested", "prepend", "read the last"],
)
def test_a_loop_builds_a_list(load, update, expected):
    run, x = load(LOOP.format(update=update)), ramp(4, 2)
    for count in (3, 0):
        same(run(x, count, [True, False, True])[0], expected([x[: i + 1] for i in range(count)]))


@pytest.mark.parametrize("update", [APPEND, APPEND_IF, APPEND_TWICE], ids=["append", "append if", "nested"])
def test_a_loop_that_appends_carries_only_scalars(update):
    program = oarlock.onnx.load(model_of(LOOP.format(update=update), 18, **CONSTANTS))[0]
    (loop,) = (op for op in program.global_block().ops if op.type == "while")
    assert [each.shape for each in loop.inputs["Carried"]] == [[], [], []]


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_split_and_concatenate_by_fed_lengths(load, axis):
    run = load(f"""g (float[A, B, C] x, int64[K] lengths) => (s, y) {{
        s = SplitToSequence <axis = {axis}> (x, lengths) y = ConcatFromSequence <axis = {axis}> (s) }}""")
    x = ramp(5, 5, 5)
    same(run(x, [2, 0, 3]), [np.split(x, [2, 2], axis), x])
    with pytest.raises(IndexError, match="must add up"):
        run(x, [2, 2])


def test_positions_that_only_a_run_knows(load):
    run = load("""g (seq(float[N]) s, float[M] x, int64 i) => (at, erased, inserted, again) {
        at = SequenceAt (s, i) erased = SequenceErase (s, i) inserted = SequenceInsert (s, x, i)
        again = SequenceAt (inserted, i) }""")
    given, x = [ramp(2), ramp(0), ramp(3) + 5], -ramp(4)
    for i in (0, 1, -1):
        erased, inserted = given.copy(), given.copy()
        del erased[i]
        inserted.insert(i, x)
        same(run(given, x, i), [given[i], erased, inserted, inserted[i]])
    for i in (3, -4):
        with pytest.raises(IndexError, match="inside its list"):
            run(given, x, i)


def test_stacking_checks_the_list(load):
    run = load("g (seq(float[N, M]) s) => (y) { y = ConcatFromSequence <axis = 1, new_axis = 1> (s) }")
    same(run([ramp(2, 3), -ramp(2, 3)])[0], np.stack([ramp(2, 3), -ramp(2, 3)], 1))
    for given, kind, message in [
        ([ramp(2, 3), ramp(3, 2)], IndexError, "must fit together"),
        ([], ValueError, "empty list"),
        ([ramp(2)], ValueError, "must have shape"),
        ([np.zeros((2, 3))], ValueError, "has dtype float64"),
        (ramp(1, 2, 3), TypeError, "must be a list"),
    ]:
        with pytest.raises(kind, match=message):
            run(given)


def test_optionals(load):
    run = load("""g (optional(float[N]) x) => (has, y) { has = OptionalHasElement (x)
        y = If (has) <then_branch = t () => (a) { e = OptionalGetElement (x) n = Neg (e) a = Optional (n) },
            else_branch = f () => (b) { b = Optional () }> }""")
    same(run(ramp(2)), [np.array(True), -ramp(2)])
    assert run(None) == [False, None]
    with pytest.raises(IndexError, match="must have an element"):
        load("g (optional(float[N]) x) => (y) { y = OptionalGetElement (x) }")(None)


def test_gradients_flow_through_a_list(load):
    text = LOOP.format(update=APPEND).replace("=> (s)", "=> (y)")
    run = load(text[:-1] + "y = ConcatFromSequence <axis = 0> (s) }")
    x = run.program.global_block().var("x")
    for variable in run.program.list_vars():
        variable.stop_gradient = variable.dtype.kind != "f"
    with static.program_guard(run.program):
        run.fetches[:] = static.gradients(run.fetches[0].sum(), x)
    same(run(ramp(4, 1), 3, [True])[0], np.float32([[3], [2], [1], [0]]))


def test_an_output_of_mixed_ranks_is_refused(load):
    with pytest.raises(UnsupportedModelError, match="elements differ in rank"):
        load("g (float[2] x, float[2, 2] y) => (s) { s = SequenceConstruct (x, y) }")
