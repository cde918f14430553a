"""Attention and its gradient in each dtype, across the edges of a GPU's tiles, against NumPy in float64.

The CPU's own tests have many more scenarios, and a real GPU runs those too.
"""

import numpy as np
import pytest

import oarlock
from oarlock import static
from oarlock.graph.builder import append_op, apply
from oarlock.graph.dtypes import as_dtype
from oarlock.nn import functional
from support.attention_checks import normal
from support.op_table.attention import attention, attention_grad

pytestmark = pytest.mark.cuda_offline
TOLERANCES = {"float32": 2e-5, "float16": 3e-3, "bfloat16": 2e-2}


def check_both(place, dtype, cases, **options):
    """Each case is a gradient, a query, a key, a value and any masks. One program serves them all."""
    cases = [[*(each.astype(as_dtype(dtype)) for each in case[:4]), *case[4:]] for case in cases]
    inputs = [
        static.data(f"x{n}", [*[None] * (each.ndim - 1), each.shape[-1] if n < 4 else None], each.dtype)
        for n, each in enumerate(cases[0])
    ]
    results = [
        apply("attention", *inputs[1:], **options),
        *append_op("attention_grad", inputs, options).outputs,
    ]
    executor = static.Executor(place)
    for case in cases:
        values = executor.run(feed={f"x{n}": each for n, each in enumerate(case)}, fetch_list=results)
        wide = [each if each.dtype == bool else each.astype("float64") for each in case]
        with np.errstate(invalid="ignore"):
            expected = [attention(*wide[1:], **options), *attention_grad(*wide, **options)]
        for value, wanted in zip(values, expected, strict=True):
            assert value.dtype == as_dtype(dtype)
            largest = np.abs(wanted[np.isfinite(wanted)]).max(initial=1)
            np.testing.assert_allclose(value.astype("float64"), wanted, 0, TOLERANCES[dtype] * largest)


def operands(queries, keys, size, width, members=2):
    shapes = (queries, width), (queries, size), (keys, size), (keys, width)
    return normal(*((members, *each) for each in shapes))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_causal_attention_with_hidden_keys_that_are_not_finite(place, dtype):
    """Only the first member has them, so the second leaves out its hidden tiles."""
    cases = [operands(*lengths, 24, 19) for lengths in ((130, 130), (1, 200), (70, 3), (3, 0))]
    for operand, row in ((0, 5), (1, 5), (2, 70), (3, 70)):
        cases.append(operands(66, 72, 24, 19))
        cases[-1][operand][0, row, 2] = np.nan
    check_both(place, dtype, cases, scale=0.25, is_causal=True)


def test_float16_with_both_masks_and_heads_wider_than_a_tile(place):
    (mask, seen), case = normal((1, 20, 70), (2, 1, 70)), operands(20, 70, 136, 40)
    mask[0, 3] = -np.inf
    check_both(place, "float16", [[*case, mask, seen > -1]], scale=0.1, zeroes_nan=True)


def test_mixed_precision_draws_the_dropout_of_the_small_ops(place):
    x = static.data("x", [2, 70, 2, 16])
    x.stop_gradient = False
    with oarlock.amp.auto_cast(dtype="bfloat16"):
        result = functional.scaled_dot_product_attention(x, x * 0.5, x + 1, dropout_p=0.3)
    fetches, found = [result, *static.gradients([oarlock.sin(result).sum()], [x])], []
    for executor in (static.Executor(place), static.Executor("cpu", mode="reference")):
        with static.scope_guard(static.Scope()):
            oarlock.seed(3)
            found.append(executor.run(feed={"x": normal(x.shape)[0]}, fetch_list=fetches))
    for value, wanted in zip(*found, strict=True):
        assert np.linalg.norm(value - wanted) < 0.02 * np.linalg.norm(wanted)
    nodes = static.plan(static.default_main_program(), "gpu", fetches).flow.nodes
    assert [node.key.dtype.name for node in nodes if "attention" in node.type] == ["bfloat16"] * 2
