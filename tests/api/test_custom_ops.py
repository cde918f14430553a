"""Defining ops through `oarlock.ops`, as its guide does and with a newcomer's mistakes."""

import itertools
import re

import numpy as np
import pytest

import oarlock
from oarlock import ops, static
from support import ROOT

X = np.array([[1, -2, 3], [-4, 5, 6]], "float32")
_numbers = itertools.count()


def define(kernel=None, backends=("cpu", "gpu", "simulated"), base=ops.OpDefinition, **members):
    """Defines an op whose result is like its input unless `members` say otherwise, and returns its name."""
    name = f"custom_{next(_numbers)}"
    if base is ops.OpDefinition:
        members.setdefault("infer_meta", lambda self, x, **_: x)
    ops.define_op(type("Custom", (base,), {"name": name, **members}))
    if kernel is not None:
        ops.register_kernel(name, backends)(kernel)
    return name


def run(executor, name, dtype="float32"):
    y = ops.apply(name, static.data("x", [None, 3], dtype))
    return executor.run(feed={"x": X.astype(dtype)}, fetch_list=[y])[0]


def test_the_guide_prints_what_it_says(capsys):
    guide = (ROOT / "docs" / "custom-ops.md").read_text()
    script = "".join(re.findall(r"```python\n(.*?)```", guide, re.DOTALL))
    exec(compile(script, "custom-ops.md", "exec"), {"__name__": "guide"})
    assert capsys.readouterr().out.splitlines() == re.findall(r"^# (.*)", script, re.MULTILINE)


def test_a_kernel_gets_its_places_context_from_the_pool(executor):
    contexts = []
    run(executor, define(lambda context, out, x: contexts.append(context) or x))
    assert contexts == [oarlock.DeviceContextPool.instance().get(executor.place)]


def test_an_elementwise_op_broadcasts_promotes_and_is_fused(executor):
    name = define(
        lambda context, out, x, y: x * x + y,
        base=ops.ElementwiseOp,
        inputs=(ops.Slot("X"), ops.Slot("Y")),
        formula=lambda self, x, y: x * x + y,
        gradient=lambda self, grad, out, x, y: (grad * 2 * x, grad),
    )
    x, y = static.data("x", [None, 3]), static.data("y", [3], "float64")
    x.stop_gradient = y.stop_gradient = False
    z = -ops.apply(name, x, y)
    results = executor.run(feed={"x": X, "y": np.ones(3)}, fetch_list=[z, *static.gradients([z], [x, y])])
    for result, expected in zip(results, [-(X * X + np.ones(3)), -2 * X, np.full(3, -2.0)], strict=True):
        np.testing.assert_array_equal(result, expected, strict=True)
    segment = static.plan(static.default_main_program(), executor.place, [z]).segments[-1]
    assert [kernel.ops[-2:] for kernel in segment.general().main.kernels] == [[name, "neg"]]


def test_a_transform_rule_has_an_input_cast(executor):
    name = define(
        lambda context, out, x: x / 2,
        infer_meta=lambda self, x: ops.TensorMeta(x.shape, oarlock.float64),
        get_expected_kernel_type=lambda self, backend, *_: ops.KernelKey(backend, "any", oarlock.float64),
        get_kernel_type_for_var=lambda self, _, meta, key: ops.KernelKey(
            meta.place.backend, "any", meta.dtype
        ),
    )
    np.testing.assert_array_equal(run(executor, name, "int32"), X.astype("float64") / 2, strict=True)


def test_halves_use_the_float32_kernel(executor):
    result = run(executor, define(lambda context, out, x: x * 3), "float16")
    np.testing.assert_array_equal(result, (X * 3).astype("float16"), strict=True)


def test_several_outputs_whose_sizes_depend_on_the_data(executor):
    name = define(
        lambda context, out, x: (x[x > 0], x[x < 0]),
        outputs=(ops.Slot("Above"), ops.Slot("Below")),
        infer_meta=lambda self, x: [ops.TensorMeta((ops.unknown_size(),), x.dtype) for _ in range(2)],
    )
    above, below = ops.append_op(name, [static.data("x", [None, 3])], {}).outputs
    fetches = [oarlock.concat([above, below]) * 2, oarlock.shape(below)]
    for x in (X, -X, abs(X)):
        joined, count = executor.run(feed={"x": x}, fetch_list=fetches)
        np.testing.assert_array_equal(joined, np.concatenate([x[x > 0], x[x < 0]]) * 2)
        assert count == (x < 0).sum()


def test_a_saved_gradient_repeats_no_side_effect(executor, tmp_path):
    factors = iter(range(2, 99))
    name = define(lambda context, out, x: context.xp.full((), next(factors), x.dtype), has_side_effects=True)
    x = static.data("x", [])
    x.stop_gradient = False
    _, y = static.nn.while_loop(
        lambda i, _: i < 2, lambda i, y: (i + 1, y * ops.apply(name, y.detach())), [0, x]
    )
    static.save_inference_model(tmp_path / "model", [x], [y, *static.gradients(y, x)], None)
    program, _, fetches = static.load_inference_model(tmp_path / "model")
    assert executor.run(program, {"x": 1.0}, fetches) == [6, 6]
    assert next(factors) == 4


def test_side_effects_run_unfetched_unmerged_and_in_order(executor):
    seen = []
    name = define(
        lambda context, out, x: seen.append(x.sum()),
        inputs=(ops.Slot("X", "host"),),
        outputs=(),
        has_side_effects=True,
        infer_meta=lambda self, x: [],
        get_expected_kernel_type=lambda self, backend, inputs, _: ops.KernelKey(
            "cpu", "any", inputs["X"][0].dtype
        ),
    )
    x = static.data("x", [None, 3])
    for each in (x * 2 + 1, x, x):
        ops.append_op(name, [each], {})

    def branch():
        ops.append_op(name, [-x], {})

    static.nn.cond(x.sum() > 0, branch)
    executor.run(feed={"x": X})
    assert seen == [24, 9, 9, -9]


def test_a_result_that_is_the_input_does_not_alias_the_feed(mode):
    y = ops.apply(define(lambda context, out, x: x), static.data("x", [None, 3]))
    (result,) = static.Executor("cpu", mode).run(feed={"x": X}, fetch_list=[y])
    assert result.flags.writeable and not np.shares_memory(result, X)


def in_place(context, out, x):
    x *= 2
    return x


@pytest.mark.parametrize(
    ("place", "kernel", "error", "message"),
    [
        (
            "cpu",
            None,
            NotImplementedError,
            r"no kernel for cpu float32; add one with register_kernel\('custom",
        ),
        ("cpu", lambda context, out, x: x[0], ValueError, r"returned float32\[3\], but infer_meta gave"),
        ("cpu", lambda context, out, x: x > 0, ValueError, r"returned bool\[2, 3\], but infer_meta gave"),
        ("cpu", lambda context, out, x: (x, x), ValueError, "returned 2 arrays for 1 outputs"),
        ("cpu", lambda context, out, x: None, TypeError, "must return arrays on cpu, not NoneType"),
        ("cpu", lambda x: x, TypeError, r"is called as kernel\(context, out, X\)"),
        ("cpu", in_place, ValueError, "read-only"),
        ("cpu", lambda context, out, x: {}["key"], KeyError, "in the kernel of op custom"),
        ("simulated", lambda context, out, x: X, TypeError, "must return arrays on simulated:0, not ndarray"),
        ("simulated", lambda context, out, x: np.sort(x), TypeError, "cannot be read on the host"),
        ("simulated", lambda context, out, x: x + X, TypeError, "copy it with context.to_device"),
    ],
)
def test_a_faulty_kernel_is_named_with_the_line_of_its_op(place, mode, kernel, error, message):
    with pytest.raises(error, match=rf"(?s)(?=.*{message})(?=.*custom_\d+)(?=.*test_custom_ops.py:\d+)"):
        run(static.Executor(place, mode), define(kernel))


def test_a_missing_gradient_is_an_error_only_if_it_is_needed():
    x = static.data("x", [None, 3])
    x.stop_gradient = False
    y = ops.apply(define(), x)
    with pytest.raises(NotImplementedError, match="has no gradient; set stop_gradient"):
        static.gradients([y * x], [x])
    y.stop_gradient = True
    assert static.gradients([y * x], [x])[0].shape == [-1, 3]


def test_names_are_checked():
    name = define(lambda context, out, x: x)
    with pytest.raises(ValueError, match="'relu' is already defined"):
        define(name="relu")
    with pytest.raises(ValueError, match="already has a kernel"):
        ops.register_kernel(name, "cpu")(lambda context, out, x: x)
    with pytest.raises(ValueError, match="no backend 'cuda'"):
        ops.register_kernel(name, "cuda")
    with pytest.raises(ValueError, match=r"no op named 'relux' \(did you mean 'relu'"):
        ops.apply("relux")


def test_an_op_can_take_the_executors_precision(mode):
    @ops.define_op
    class Dot(ops.OpDefinition):
        name, takes_reduced_precision = f"dot_in_{mode}", True
        inputs = (ops.Slot("X"), ops.Slot("Y"))

        def infer_meta(self, x, y):
            return ops.TensorMeta((), x.dtype)

        def get_kernel_type_for_var(self, slot, meta, expected):
            return super().get_kernel_type_for_var(slot, meta, expected)._replace(dtype=meta.dtype)

    @ops.register_kernel(Dot.name, "cpu", ["float32", "bfloat16"])
    def dot(context, out, x, y):
        return np.asarray(x.astype("float32") @ y.astype("float32"), out.dtype)

    x, feed = static.data("x", [257]), {"x": np.full(257, 1 + 2**-9, "float32")}
    y = ops.apply(Dot.name, x, x)
    for precision, expected in (("bfloat16", 257), ("float16", 257 * (1 + 2**-9) ** 2)):
        (value,) = static.Executor("cpu", mode, precision=precision).run(feed=feed, fetch_list=[y])
        np.testing.assert_allclose(value, np.float32(expected), rtol=1e-6, strict=True)
