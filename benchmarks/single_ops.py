"""Everyday ops, one at a time, beside PyTorch. Each engine has one thread.

    python benchmarks/single_ops.py                 all rows
    python benchmarks/single_ops.py sort 'f64$'     the rows whose names match one of these patterns

A row is an expression for each engine, on the tensors of `make_inputs`. In it `T` is `oarlock` or `torch`,
and `F` is that engine's `nn.functional`. Results are compared before anything is timed.
"""

import re
import statistics
import sys
import time
from typing import NamedTuple

import numpy as np
import torch

import oarlock
from oarlock import static
from timing import format_seconds

SLOW_RATIO = 3
TOLERANCES = {"float16": 1e-2, "float32": 1e-4, "float64": 1e-11}
ROUNDS, SECONDS_FOR_A_ROUND = 3, 0.015


class Row(NamedTuple):
    name: str
    ours: str
    # Empty if it is the same as ours.
    theirs: str = ""
    dtype: str = "float32"
    # Whether the row is the gradient of the sum of the expression's cubes, for all of its float inputs.
    is_gradient: bool = False
    # Random results are compared by their means and deviations.
    is_random: bool = False


def make_inputs():
    random = np.random.default_rng(0)
    square = (1000, 1000)
    normal = {
        **{"x": square, "y": square, "row": 1000, "v": 10**6, "w": 10**6, "long": 4 * 10**6},
        **{"tall": (125_000, 8), "logits": (8, 50_257), "table": (30_000, 128), "points": (500, 64)},
        **{"image": (8, 32, 64, 64), "channel": 32, "maps": (1, 21, 256, 256), "tokens": (8, 12, 128, 64)},
        **{"m": (256, 256), "small": (4096, 4, 4), "filters": (32, 32, 3, 3), "depthwise": (32, 1, 4, 4)},
    }
    return {name: random.normal(size=shape) for name, shape in normal.items()} | {
        "unit": random.uniform(0.01, 0.99, square),
        "weights": random.uniform(0, 1, 50_257),
        "edges": np.sort(random.normal(size=1000)),
        "mask": random.random(square) < 0.5,
        "i": random.integers(-(10**6), 10**6, square),
        "j": random.integers(1, 1000, square),
        "labels": random.integers(0, 1000, 1000),
        "order": random.permutation(1000),
        "ids": random.integers(0, 30_000, 8192),
    }


def same(names, template, **settings):
    """A row for each of the names, which is put into a template that serves both engines."""
    return [Row(name, template.format(name), **settings) for name in names.split()]


def suffixed(rows, suffix, **settings):
    return [row._replace(name=f"{row.name} {suffix}", **settings) for row in rows]


def on_axes(name, ours, theirs="", axes=(0, 1)):
    return [Row(f"{name} axis {axis}", ours.format(axis), theirs.format(axis)) for axis in axes]


FUNCTIONS = [
    *same(
        "exp expm1 sin cos tan atan sinh cosh tanh asinh erf sigmoid floor round trunc abs sign", "T.{}(x)"
    ),
    *same("log log2 log10 log1p sqrt rsqrt reciprocal asin acos atanh logit lgamma digamma", "T.{}(unit)"),
    *same("add multiply divide maximum atan2 hypot copysign remainder floor_divide logaddexp", "T.{}(x, y)"),
    *same("relu gelu silu softplus elu mish hardswish leaky_relu", "F.{}(x)"),
    Row("acosh", "T.acosh(unit + 1)"),
    Row("pow", "unit ** y"),
    *(Row(f"pow {exponent}", f"unit ** {exponent}") for exponent in (2.5, 3, 0.5, -0.5, -1, -2)),
    *same("frac sinc nan_to_num isfinite", "T.{}(x)"),
    Row("lerp", "T.lerp(x, y, 0.3)"),
    Row("softmax", "F.softmax(x, -1)"),
    Row("log_softmax", "F.log_softmax(x, -1)"),
    Row("sum", "T.sum(x)"),
    Row("cumsum", "T.cumsum(v, 0)"),
    Row("dot", "T.dot(long, long)"),
    Row("norm", "T.linalg.vector_norm(x)"),
    Row("matmul", "m @ m"),
    Row("matrix by vector", "T.mv(x, row)"),
]
HALVES = [row for row in FUNCTIONS if row.name in ("add", "relu", "exp", "gelu", "softmax", "sum")]
INTEGERS = [
    *same("add multiply floor_divide remainder maximum bitwise_xor", "T.{}(i, j)"),
    Row("divide by 7", "i // 7"),
    Row("remainder by 7", "i % 7"),
    Row("shift", "T.bitwise_left_shift(i, j & 7)"),
    Row("square", "j ** 2"),
    Row("sum", "T.sum(i, 1)"),
    Row("cumsum", "T.cumsum(i, 1)"),
    Row("sort", "T.sort(i)", "T.sort(i)[0]"),
]
REDUCTIONS = [
    *(
        row
        for name in ("sum", "mean", "amax", "argmax", "argmin", "var", "logsumexp")
        for row in on_axes(name, f"T.{name}(x, {{}})")
    ),
    *(row for name in ("sum", "amax", "argmax") for row in on_axes(f"tall {name}", f"T.{name}(tall, {{}})")),
    *on_axes("prod", "T.prod(x * 0.01 + 1, {})"),
    *on_axes("any", "T.any(mask, {})"),
    *on_axes("norm", "T.linalg.vector_norm(x, 2, {})"),
    *suffixed(same("max argmax std count_nonzero", "T.{}(v)"), "of all"),
    Row("3-norm", "T.linalg.vector_norm(x, 3, 1)"),
    Row("nansum", "T.nansum(x, 1)"),
    Row("all of all", "T.all(mask)"),
    Row("mean of channels", "T.mean(image, (0, 2, 3))"),
    Row("softmax axis 0", "F.softmax(x, 0)"),
    Row("softmax of channels", "F.softmax(image, 1)"),
    Row("tall softmax", "F.softmax(tall, 1)"),
]
SCANS_AND_SORTS = [
    *on_axes("cumsum", "T.cumsum(x, {})"),
    *on_axes("cumprod", "T.cumprod(x * 0.01 + 1, {})"),
    *on_axes("cummax", "T.cummax(x, {})"),
    *on_axes("logcumsumexp", "T.logcumsumexp(x, {})"),
    *on_axes("sort", "T.sort(x, {})", "T.sort(x, {})[0]"),
    *on_axes("tall cumsum", "T.cumsum(tall, {})"),
    Row("diff", "T.diff(x)"),
    Row("mode", "T.mode(j)[0]"),
    Row("tall sort", "T.sort(tall)", "T.sort(tall)[0]"),
    Row("argsort", "T.argsort(v)", "T.argsort(v, stable=True)"),
    Row("topk 5 of 50,257", "T.topk(logits, 5)"),
    Row("topk 10 of a million", "T.topk(v, 10)"),
    Row("topk 100 of 1,000", "T.topk(x, 100)[0]"),
    Row("kthvalue", "T.kthvalue(x, 300)[0]"),
    Row("median", "T.median(v, mode='min')", "T.median(v)"),
    Row("searchsorted", "T.searchsorted(edges, v)"),
    Row("unique", "T.unique(j)"),
    Row("bincount", "T.bincount(j.flatten())"),
    Row("histogram", "T.histogram(v, 64, -8, 8)", "T.histc(v, 64, -8, 8)"),
    Row("nonzero", "T.nonzero(mask)"),
]
MOVES = [
    *on_axes("index_select", "T.index_select(x, order, {})", "T.index_select(x, {}, order)"),
    *on_axes("take_along_axis", "T.take_along_axis(x, j, {})", "T.gather(x, {}, j)"),
    *on_axes("scatter add", "T.put_along_axis(x, j, y, {}, 'add')", "T.scatter_add(x, {}, j, y)"),
    *on_axes("index_add", "T.index_add(x, labels, {}, y)", "T.index_add(x, {}, labels, y)"),
    *on_axes("concat", "T.concat([x, y], {})"),
    *on_axes("stack", "T.stack([x, y], {})", axes=(0, 2)),
    *on_axes("flip", "T.flip(x, [{}])"),
    *on_axes("roll", "T.roll(x, 3, {})"),
    *on_axes("repeat_interleave", "T.repeat_interleave(x, 2, {})"),
    *(
        Row(f"pad {mode}", f"F.pad(image, [2, 2, 2, 2], '{mode}')")
        for mode in ("constant", "reflect", "replicate", "circular")
    ),
    Row("embedding", "F.embedding(ids, table)"),
    Row("take", "T.take(v, j)"),
    Row("index by two", "x[order, labels]"),
    Row("masked_scatter", "T.masked_scatter(x, mask, y)"),
    Row("arange", "T.arange(10**6)"),
    Row("linspace", "T.linspace(0, 1, 10**6)"),
    Row("eye", "T.eye(1000)"),
    Row("tall concat", "T.concat([tall, tall[:, :3]], 1)"),
    Row("masked_select", "T.masked_select(x, mask)"),
    Row("masked_fill", "T.masked_fill(x, mask, 0.0)"),
    Row("where", "T.where(mask, x, y)"),
    Row("compare", "x < y"),
    Row("clip", "T.clip(x, -1, 1)"),
    Row("add a row", "x + row"),
    Row("one_hot", "F.one_hot(labels, 1000)"),
    Row("tril", "T.tril(x)"),
    Row("tile", "T.tile(m, [4, 4])"),
    Row("every other column", "x[:, ::2]", "x[:, ::2].contiguous()"),
    Row("transpose", "x.T", "x.T.contiguous()"),
    Row("swap heads", "T.swapaxes(tokens, 1, 2)", "T.swapaxes(tokens, 1, 2).contiguous()"),
    Row("pixel_shuffle", "F.pixel_shuffle(image, 2)"),
    Row("unfold", "F.unfold(image, 3)"),
    *(Row(f"cast to {to}", f"x.astype('{to}')", f"x.to(T.{to})") for to in ("float16", "int32", "int64")),
]
LAYERS = [
    Row("max_pool 2", "F.max_pool2d(image, 2)"),
    Row("max_pool 3", "F.max_pool2d(image, 3, 2, 1)"),
    Row("max_pool1d", "F.max_pool1d(image[0], 2)"),
    Row("avg_pool", "F.avg_pool2d(image, 2)"),
    Row("global pool", "F.adaptive_avg_pool2d(image, 1)"),
    Row("adaptive pool", "F.adaptive_avg_pool2d(image, 7)"),
    *(
        Row(f"resize {mode}", f"F.interpolate(image, scale_factor=2, mode='{mode}')")
        for mode in ("nearest", "bilinear", "bicubic")
    ),
    Row("resize down", "F.interpolate(maps, size=[100, 100], mode='bilinear')"),
    Row("pool and resize", "F.interpolate(F.max_pool2d(maps, 3, 1, 1), scale_factor=2, mode='bilinear')"),
    Row("layer_norm", "F.layer_norm(x, [1000], row, row)"),
    Row("group_norm", "F.group_norm(image, 8)"),
    Row("instance_norm", "F.instance_norm(image)"),
    Row("rms_norm", "F.rms_norm(x, [1000], row, 1e-5)[0]", "F.rms_norm(x, [1000], row, 1e-5)"),
    Row("prelu", "F.prelu(image, channel)"),
    Row("glu", "F.glu(x)"),
    Row("nll_loss", "F.nll_loss(x, labels)"),
    Row("normalize", "F.normalize(x)"),
    Row("cosine_similarity", "F.cosine_similarity(x, y)"),
    Row("cross_entropy", "F.cross_entropy(x, labels)"),
    *same("mse_loss l1_loss smooth_l1_loss", "F.{}(x, y)"),
    Row("binary_cross_entropy", "F.binary_cross_entropy_with_logits(x, unit)"),
    Row("kl_div", "F.kl_div(x, unit, 'sum')", "F.kl_div(x, unit, reduction='sum')"),
    Row("conv2d", "F.conv2d(image, filters, padding=1)"),
    Row(
        "depthwise transposed",
        "F.conv2d_transpose(image, depthwise, stride=2, padding=1, groups=32)",
        "F.conv_transpose2d(image, depthwise, stride=2, padding=1, groups=32)",
    ),
]
RANDOM = [
    *same("rand randn", "T.{}([1000, 1000])"),
    Row("randint", "T.randint(0, 1000, [1000, 1000])"),
    Row("randperm", "T.randperm(10**6)"),
    Row("bernoulli", "T.bernoulli(unit)"),
    Row("dropout", "F.dropout(unit, 0.1)"),
    Row("multinomial 1 of each row", "T.multinomial(unit, 1)"),
    Row("multinomial 1,000", "T.multinomial(weights, 1000)"),
    Row("multinomial with replacement", "T.multinomial(weights, 1000, True)"),
]
LINEAR_ALGEBRA = [
    Row("tall by narrow", "tall @ m[:8, :3]"),
    Row("gram matrix", "tall.T @ tall"),
    Row("vector by matrix", "row @ x"),
    Row("outer", "T.outer(row, row)"),
    Row("bmm of 4 x 4", "T.bmm(small, small)"),
    Row("einsum", "T.einsum('bhqd,bhkd->bhqk', tokens, tokens)"),
    Row("cdist", "T.cdist(points, points + 1)"),
    Row("cdist p=1", "T.cdist(points, points + 1, 1)"),
    Row("kron", "T.kron(m, small[0])"),
    Row("cross", "T.cross(tall[:, :3], tall[:, 3:6], 1)"),
    Row("matrix_power", "T.linalg.matrix_power(m, 4)"),
]
ROWS = [
    *FUNCTIONS,
    *suffixed(FUNCTIONS, "f64", dtype="float64"),
    *suffixed(HALVES, "f16", dtype="float16"),
    *suffixed(INTEGERS, "i64", dtype="int64"),
    *suffixed(INTEGERS, "i32", dtype="int32"),
    *REDUCTIONS,
    *SCANS_AND_SORTS,
    *MOVES,
    *LAYERS,
    *(row._replace(is_random=True) for row in RANDOM),
    *LINEAR_ALGEBRA,
]
DIFFERENTIATED = (
    "tanh|sin|pow|gelu|silu|softmax|log_softmax|matmul|add a row|(amax|var|cumsum|cumprod|sort) axis 1|"
    "topk 5.*|(index_select|take_along_axis|concat) axis .|embedding|pad (constant|reflect)|.*_pool.*|"
    "resize (nearest|bilinear)|.*_norm|cross_entropy|binary_cross_entropy|conv2d|cdist"
)
ROWS += suffixed([row for row in ROWS if re.fullmatch(DIFFERENTIATED, row.name)], "grad", is_gradient=True)


def as_list(results):
    return list(results) if isinstance(results, tuple | list) else [results]


def oarlock_step(row, arrays):
    with static.program_guard(program := static.Program()):
        tensors = {name: static.data(name, array.shape, array.dtype) for name, array in arrays.items()}
        floats = [tensors[name] for name, array in arrays.items() if array.dtype.kind == "f"]
        for tensor in floats:
            tensor.stop_gradient = not row.is_gradient
        results = as_list(eval(row.ours, {"T": oarlock, "F": oarlock.nn.functional, **tensors}))
        if row.is_gradient:
            results = static.gradients((results[0] ** 3).sum(), floats)
    executor = static.Executor("cpu")
    return lambda: executor.run(program, arrays, results)


def torch_step(row, arrays):
    tensors = {name: torch.from_numpy(array) for name, array in arrays.items()}
    floats = [each.requires_grad_(row.is_gradient) for each in tensors.values() if each.is_floating_point()]
    forward = eval(f"lambda: {row.theirs or row.ours}", {"T": torch, "F": torch.nn.functional, **tensors})
    if row.is_gradient:
        return lambda: torch.autograd.grad((as_list(forward())[0] ** 3).sum(), floats)
    return forward


def compare(row, ours, theirs):
    for mine, other in zip(ours, as_list(theirs), strict=True):
        mine, other = np.asarray(mine, "float64"), other.numpy().astype("float64")
        assert mine.shape == other.shape, f"{row.name}: the shapes are {mine.shape} and {other.shape}"
        if row.is_random:
            mine, other = (np.array([each.mean(), each.std()]) for each in (mine, other))
        tolerance = 0.1 if row.is_random else TOLERANCES.get(row.dtype, 0)
        error = np.abs(mine - other) / (np.abs(other) + np.abs(other).mean() + 1e-30)
        assert error.max() <= tolerance, f"{row.name}: the results differ by {error.max():.2g}"


def processor_times(step):
    """Of each call in one round. Unlike the wall clock, these leave out what other processes take."""
    times = []
    while sum(times) < SECONDS_FOR_A_ROUND:
        start = time.thread_time()
        step()
        times.append(time.thread_time() - start)
    return times


def measure(row, inputs):
    """Our median time and PyTorch's, from rounds that alternate."""
    kind, names = np.dtype(row.dtype).kind, compile(row.ours, row.name, "eval").co_names
    arrays = {
        name: array.astype(row.dtype) if array.dtype.kind == kind else array
        for name, array in inputs.items()
        if name in names
    }
    steps = oarlock_step(row, arrays), torch_step(row, arrays)
    compare(row, *(step() for step in steps))
    rounds = [[processor_times(step) for step in steps] for _ in range(ROUNDS)]
    return [statistics.median(np.concatenate(times)) for times in zip(*rounds, strict=True)]


def main(patterns):
    oarlock.set_num_threads(1)
    torch.set_num_threads(1)
    inputs, ratios = make_inputs(), {}
    print(f"{'':32}{'Oarlock':>10}{'PyTorch':>10}{'ratio':>8}")
    for row in ROWS:
        if not patterns or any(re.search(pattern, row.name) for pattern in patterns):
            ours, theirs = measure(row, inputs)
            ratios[row.name] = ratio = ours / theirs
            print(
                f"{row.name:32}{format_seconds(ours):>10}{format_seconds(theirs):>10}{ratio:8.2f}", flush=True
            )
    if not ratios:
        sys.exit("No row has such a name.")
    slow = [f"{name} ({ratio:.1f})" for name, ratio in ratios.items() if ratio > SLOW_RATIO]
    print(f"\nOver {SLOW_RATIO} times PyTorch's time: {', '.join(slow) or 'none'}")
    print(
        f"Faster in {sum(ratio < 1 for ratio in ratios.values())} of {len(ratios)} rows, with "
        f"{statistics.geometric_mean(ratios.values()):.2f} of PyTorch's time in the geometric mean."
    )


if __name__ == "__main__":
    main(sys.argv[1:])
