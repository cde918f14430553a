"""A call of each function that Oarlock covers, and their export by Paddle: `paddle_calls.py FOLDER`.

It writes models of many calls each, and Paddle's results. FLAGS_enable_pir_api=0 makes it write `.pdmodel`.
"""

import sys

import numpy as np

RANDOM = np.random.default_rng(0)


def floats(*shape):
    return RANDOM.uniform(-0.9, 0.9, shape).astype("float32")


FEEDS = {
    **{name: floats(3, 4) for name in "xyz"},
    "shares": RANDOM.dirichlet(np.ones(4), 3).astype("float32"),
    "ties": np.float32([[2, 1, 2, 0], [1, 1, 3, 3], [2, 1, 2, 0]]),
    "odd": np.float32([np.nan, np.inf, -np.inf, -0.0, 0, 1, -2.5]),
    "vector": floats(4),
    "cube": floats(2, 4, 4),
    "image": floats(2, 4, 6, 4),
    "volume": floats(1, 4, 4, 4, 4),
    "filters": floats(4, 4, 2, 2),
    "mask": floats(3, 4) > 0,
    "whole": np.int32([8, -8, 3, -1]),
    "ids": np.int64([2, 0, 2]),
    "columns": np.int64([[3, 0], [1, 1], [2, 3]]),
    "points": np.int64([[0, 3], [2, 1], [0, 3]]),
}

# Functions, then each list of arguments that all of them are called with. `F.` marks `nn.functional`.
TABLE = [
    ("abs acos asin asinh atan atanh ceil cos cosh erf exp expm1 floor sigmoid sign sin sinh square", "x"),
    ("tan tanh trunc frac neg negative positive sgn sinc deg2rad rad2deg clone assign reciprocal", "x * 3"),
    ("acosh log log10 log1p log2 rsqrt sqrt lgamma gammaln digamma", "x + 2"),
    ("isfinite isinf isnan isneginf isposinf signbit nan_to_num is_empty numel rank shape", "odd"),
    ("round", "x * 5", "x, 1"),
    ("stanh", "x, 2.0, 0.5"),
    ("logit", "shares", "x, 0.1"),
    ("cast", "x * 5, 'int32'"),
    ("scale", "x, 2.0, 1.0, False"),
    ("increment", "x.sum().reshape([1]), 2.0"),
    ("clip clamp", "x, -0.5, 0.25"),
    ("add subtract sub multiply mul divide div true_divide maximum minimum fmax fmin atan2", "x, y"),
    ("copysign heaviside hypot logaddexp remainder mod floor_mod floor_divide dot inner vecdot kron", "x, y"),
    ("pow", "shares, y", "x, 2"),
    ("equal eq not_equal ne less_than less lt less_equal le greater_than greater gt", "ties, ties.flip(0)"),
    ("greater_equal ge equal_all", "ties, ties.flip(0)", "x, y"),
    ("isclose allclose", "x, x * 1.01", "x, x * 1.01, 0.1, 0.0", "odd, odd, equal_nan=True"),
    ("logical_and logical_or logical_xor", "mask, x > 0"),
    ("logical_not", "mask"),
    ("bitwise_and bitwise_or bitwise_xor", "whole, whole.flip(0)"),
    ("bitwise_left_shift bitwise_right_shift", "whole, whole.flip(0)", "whole, whole * whole, False"),
    ("bitwise_not bitwise_invert", "whole"),
    ("lerp", "x, y, z", "x, y, 0.25"),
    ("where", "mask, x, y"),
    ("add_n concat stack hstack vstack dstack column_stack", "[x, y]"),
    ("multiplex", "[x, y, z], ids.reshape([3, 1]).astype('int32')"),
    # Reductions and scans.
    ("sum mean max min amax amin prod logsumexp var std nansum nanmean", "x", "x, 1, keepdim=True"),
    ("argmax argmin count_nonzero median", "x", "x, 1, keepdim=True"),
    ("median", "x, 1, mode='min'", "x, 0", "odd", "x, mode='min'", "whole", "x, -1, True, 'min'"),
    ("all any", "mask", "mask, 0"),
    ("norm linalg.vector_norm", "x", "x, 3, 1", "x, np.inf, 0, True"),
    ("linalg.norm linalg.matrix_norm", "x, 'fro', [0, 1]", "cube, 1, [1, 2]"),
    ("dist cdist", "x, y", "x, y, 1.0", "x, y, np.inf"),
    ("cumsum logcumsumexp cummax cummin", "x", "ties, 1"),
    ("cumprod", "x, 1", "whole, 0"),
    ("cummax cummin", "odd, 0, 'int32'"),
    ("diff", "x", "x, 2, 0"),
    # Sorts and searches.
    ("sort argsort", "x", "x, 0, True"),
    ("topk kthvalue", "x, 2", "x, 2, 0"),
    ("mode", "ties", "ties, 0, True"),
    ("searchsorted", "x.sort(), y", "ties.sort(), ties, True, True"),
    ("bucketize", "x, vector.sort()"),
    ("bincount", "ids", "ids, x[:, 0], 6"),
    ("histogram", "ties, 4", "ties, 3, 1, 3, ties", "ties, 3, density=True"),
    ("nonzero", "mask"),
    ("unique", "ties", "ties, True, True, True", "ties, False, False, True, 0, 'int32'"),
    ("unique_consecutive", "ties", "ties, True, True", "ties[:2].T, False, True, 0"),
    # Matmuls.
    ("matmul mm linalg.matmul", "x, y.T"),
    ("bmm", "cube, cube"),
    ("mv outer", "x, vector"),
    ("addmm", "z[:, :3], x, y.T, 0.5, 2.0"),
    ("baddbmm", "cube, cube, cube, 0.5, 2.0"),
    ("cross linalg.cross", "x, y", "x[:, :3], y[:, :3], 1"),
    ("linalg.vecdot tensordot", "x, y"),
    ("linalg.matrix_power", "cube, 3"),
    ("linalg.multi_dot", "[x, y.T, z]"),
    ("einsum", "'ij,kj->ik', x, y"),
    # Creation.
    ("zeros ones", "[2, 3]"),
    ("full", "[2], 1.5"),
    ("tensor.fill_constant", "[2], 'int32', 3"),
    ("zeros_like ones_like", "x"),
    ("full_like", "x, 2"),
    ("to_tensor", "[1.5, 2.0]"),
    ("arange", "1, 9, 2"),
    ("eye", "2", "2, 3, 'int32'", "whole[2]"),
    ("linspace", "0, 1, 7", "-5, 5, 4, 'int64'", "x.min(), x.max(), whole[2]"),
    ("logspace", "0, 2, 5", "0, 3, 4, 2, 'float64'"),
    ("meshgrid", "vector, x[:, 0]"),
    # Movement.
    ("t flatten tril triu rot90 unbind unstack atleast_1d atleast_2d atleast_3d", "x"),
    ("diag diagflat diag_embed", "vector", "x, -1"),
    ("diag", "vector, 1, 9"),
    ("diag_embed", "x, 1, 2, 0"),
    ("trace diagonal", "x", "cube, 1, 2, 1"),
    ("reshape", "x, [2, -1]"),
    ("expand broadcast_to tile", "x, [2, 3, 4]"),
    ("expand_as", "vector, x"),
    ("broadcast_tensors", "[x[:, :1], y[:1]]"),
    ("squeeze unsqueeze flip", "x[:1], 0"),
    ("unflatten", "x, 1, [2, 2]"),
    ("transpose", "x, [1, 0]"),
    ("moveaxis swapaxes", "cube, 0, 2"),
    ("split chunk tensor_split roll", "x, 2, 1"),
    ("hsplit vsplit dsplit", "cube, 2"),
    ("slice", "x, [1], [1], [3]"),
    ("strided_slice", "x, [1], [0], [4], [2]"),
    ("crop", "x, [2, -1], [1, 1]", "x, [2, 2]", "x, whole[2:3].tile([2]), whole[2:].clip(0, 0)"),
    ("repeat_interleave", "x, 2", "x, 2, 1", "x, ids, 0"),
    ("gather index_select", "x, ids, 1"),
    ("take", "x, ids", "x, ids * 9, 'wrap'"),
    ("gather_nd", "x, points"),
    ("index_sample", "x, columns"),
    ("take_along_axis", "x, columns, 1"),
    ("masked_select", "x, mask"),
    ("masked_fill", "x, mask, 2.0"),
    ("masked_scatter", "x, mask, y"),
    ("put_along_axis", *(f"x, columns, y[:, :2], 1, {each!r}" for each in ("assign", "add", "mul", "amax"))),
    ("put_along_axis", "x, columns, y[:, :2], 1, 'mean', False", "x, columns[:2], y, 1, broadcast=False"),
    ("put_along_axis", "x, columns[:1, :1] - 1, 9.0, 0", "x, columns, y[:, :2], -1, 'multiply', False"),
    ("scatter", "x, ids, y", "x, ids, y, False"),
    ("scatter_nd_add", "x, points, y[:, 0]"),
    ("scatter_nd", "points, y[:, 0], [3, 4]"),
    ("index_add", "x, ids, 0, y"),
    ("index_fill", "x, ids, 1, 0.5"),
    (
        "index_put",
        "x, (ids[:2], ids[1:]), vector[:2]",
        "x, (ids, ids), y[:, 0], True",
        "x, (mask,), y[0, :1]",
    ),
    ("slice_scatter", "x, y[:, :2], [1], [1], [4], [2]"),
    ("select_scatter", "x, vector, 0, 2"),
    ("shard_index", "ids.reshape([3, 1]), 4, 2, 1, -5"),
    # Layers.
    ("F.relu F.relu6 F.sigmoid F.silu F.swish F.mish F.tanh F.tanhshrink F.softsign F.log_sigmoid", "x * 9"),
    ("F.elu F.celu F.selu F.gelu F.softplus F.softshrink F.hardshrink F.hardtanh F.hardswish", "x * 9"),
    ("F.hardsigmoid F.leaky_relu F.thresholded_relu F.softmax F.log_softmax F.glu F.normalize", "x * 9"),
    ("F.prelu", "image, vector"),
    ("F.maxout F.pixel_shuffle F.pixel_unshuffle F.channel_shuffle F.unfold", "image, 2"),
    ("F.dropout F.dropout2d F.alpha_dropout", "image, training=False"),
    ("F.dropout3d", "volume, training=False"),
    ("F.linear", "x, cube[0], vector"),
    ("F.bilinear", "x, y, cube", "x, y, cube, z[:1, :2]"),
    ("F.embedding", "ids, x"),
    ("F.one_hot", "ids, 4"),
    ("F.sequence_mask", "ids", "ids, 3, 'float32'", "ids, whole[2]"),
    ("F.label_smooth", "shares", "shares, shares[:1], 0.3"),
    ("F.scaled_dot_product_attention", "image, image, image"),
    ("F.batch_norm", "image, vector, vector + 1, x[0], y[0]"),
    ("F.layer_norm", "x, [4], vector"),
    ("F.group_norm", "image, 2, weight=vector, bias=vector"),
    ("F.instance_norm", "image, weight=vector, bias=vector"),
    ("F.conv1d F.conv1d_transpose", "cube, filters[..., 0]"),
    ("F.conv2d F.conv2d_transpose", "image, filters, vector"),
    ("F.avg_pool1d F.max_pool1d F.adaptive_avg_pool1d F.adaptive_max_pool1d", "cube, 2"),
    ("F.avg_pool2d F.max_pool2d F.adaptive_avg_pool2d F.adaptive_max_pool2d", "image, 2"),
    ("F.avg_pool3d F.max_pool3d F.adaptive_avg_pool3d F.adaptive_max_pool3d", "volume, 2"),
    ("F.conv3d F.conv3d_transpose", "volume, filters.unsqueeze(2), vector"),
    ("F.fold", "cube, [3, 3], 2", "cube, [3, 3], 2, [2, 1], [1, 0]"),
    ("F.local_response_norm", "image, 3"),
    ("F.affine_grid", "image[:, 0, :2, :3], [2, 1, 3, 4]"),
    ("F.grid_sample", "image, image[..., :2]"),
    ("F.interpolate F.upsample", "image, [4, 7], mode='bilinear'"),
    ("F.pad F.zeropad2d", "image, [1, 0, 2, 1]"),
    # Losses and distances.
    ("F.mse_loss F.l1_loss F.square_error_cost F.cosine_similarity F.pairwise_distance", "x, y"),
    ("F.smooth_l1_loss", "x, y, 'none', 0.5"),
    ("F.binary_cross_entropy F.binary_cross_entropy_with_logits F.sigmoid_focal_loss", "shares, y * y"),
    ("F.binary_cross_entropy_with_logits", "x, shares, vector, 'none', vector + 1"),
    ("F.kl_div", "x, shares", "x, shares, 'batchmean'", "x, y, 'none', True"),
    ("F.log_loss", "shares[:, :1], shares[:, 1:2], 0.01"),
    ("F.cross_entropy F.nll_loss", "x, ids", "x, ids, vector + 1, 0", "x, ids, reduction='none'"),
    ("F.cross_entropy", "x, shares, soft_label=True", "shares, ids, use_softmax=False", "x.T, ids, axis=0"),
    ("F.softmax_with_cross_entropy", "x, ids.reshape([3, 1]), ignore_index=0, return_softmax=True"),
    ("F.cross_entropy", "x, ids, label_smoothing=0.2", "shares, shares, soft_label=True, use_softmax=False"),
    ("F.cross_entropy", "x * 200, ids, reduction='none'"),
    ("F.nll_loss", "cube, columns.T.tile([1, 2])[:, :4], reduction='none'"),
    ("F.binary_cross_entropy", "mask.astype('float32'), shares, reduction='none'"),
    ("metric.accuracy", "x, ids.reshape([3, 1]), 2"),
    ("F.ctc_loss", "image[0, :, :3], columns[:, :1].astype('int32'), ids + 2, ids * 0 + 1, 2, 'none'"),
    ("F.gather_tree", "columns.reshape([3, 1, 2]), points.reshape([3, 1, 2]) % 2"),
    ("F.dice_loss", "shares, ids.reshape([3, 1])"),
    ("F.soft_margin_loss F.hinge_embedding_loss", "x, y.sign()"),
    ("F.margin_ranking_loss", "x, y, z.sign()"),
    ("F.cosine_embedding_loss", "x, y, z[:, 0].sign()"),
    ("F.triplet_margin_loss", "x, y, z"),
]
# These are saved only in a .json, since a .pdmodel's control flow cannot be loaded.
ARRAYS = [
    ("tensor.array_length", "tensor.create_array('float32', [x, y])"),
    (
        "tensor.array_read",
        "tensor.array_write(z, ids[1:2], tensor.create_array('float32', [x, y])), ids[1:2]",
    ),
    ("doublings", "x, ids[:1]"),
]
# These have no fixed values, so only their shapes and dtypes can be compared.
DRAWS = [
    ("empty rand randn standard_normal", "[2, 3]"),
    ("empty_like rand_like randn_like bernoulli F.gumbel_softmax", "shares"),
    ("uniform", "[2, 3], 'float64', 5.0, 6.0"),
    ("normal", "5.0, 0.01, [2]", "x, 1.0"),
    ("randint", "3, 5, [2], 'int32'"),
    ("randint_like", "x, 5"),
    ("randperm", "4"),
    ("multinomial", "shares, 2", "shares, 5, True"),
]
# With PIR off, Paddle 3.3 runs these ops, which Paddle 2 wrote, but its functions cannot make them.
OLDER_OPS = [
    ("older_op", "'reduce_amax', {'X': x}, dim=[1]", "'reduce_amin', {'X': x}, dim=[0], keep_dim=True"),
    ("older_op", "'diagonal', {'Input': cube}, offset=1, axis1=2, axis2=1"),
    ("older_op", "'isclose', {'Input': x, 'Other': x * 1.01}, result='bool', rtol='0.005', atol='0.002'"),
    ("older_op", "'index_put', {'x': x, 'indices': [ids, ids], 'value': y[:, 0]}, 'out', accumulate=True"),
]


def older_op(kind, inputs, slot="Out", result="float32", **attributes):
    block = sys.modules["paddle"].static.default_main_program().global_block()
    block.append_op(
        type=kind, inputs=inputs, outputs={slot: (out := block.create_var(dtype=result))}, attrs=attributes
    )
    return out


def doublings(x, count):
    """A loop that reads and writes an array."""
    paddle = sys.modules["paddle"]
    arrays, control = paddle.tensor, paddle.static.nn
    array = arrays.array_write(x, zero := paddle.zeros([1], "int64"))

    def body(position, array):
        return position + 1, arrays.array_write(arrays.array_read(array, position) * 2, position + 1, array)

    last, array = control.while_loop(lambda position, _: position < count, body, [zero, array])
    return last, paddle.stack(array), paddle.concat(array, 1), array[0], array[-1]


def calls(table):
    return [f"{name}({each})" for names, *arguments in table for name in names.split() for each in arguments]


def export(prefix, chosen):
    """Saves the model, and each result under the name `call #position`, in the order of the outputs."""
    paddle = sys.modules["paddle"]
    static, results, is_pir = paddle.static, {}, paddle.framework.in_pir_mode()
    with static.program_guard(program := static.Program(), static.Program()):
        feeds = {name: static.data(name, each.shape, each.dtype.name) for name, each in FEEDS.items()}
        names = vars(paddle) | feeds | {"F": paddle.nn.functional, "np": np}
        names |= {"older_op": older_op, "doublings": doublings}
        # Paddle refuses to save an input that no output needs.
        for call in [*FEEDS, *chosen]:
            try:
                made = eval(call, names)
            except Exception:
                # With PIR off, about a third of Paddle's functions fail.
                if is_pir or call.startswith("older_op"):
                    raise
                continue
            for position, each in enumerate(made if isinstance(made, list | tuple) else [made]):
                results[f"{call} #{position}"] = paddle.assign(each)
    executor, outputs = static.Executor(paddle.CPUPlace()), [*results.values()]
    static.save_inference_model(prefix, [*feeds.values()], outputs, executor, program=program)
    program, fed, outputs = static.load_inference_model(prefix, executor)
    arrays = executor.run(program, {name: FEEDS[name] for name in fed}, outputs)
    np.savez(f"{prefix}.npz", **dict(zip(results, arrays, strict=True)))


if __name__ == "__main__":
    import paddle

    paddle.enable_static()
    every = calls(TABLE + DRAWS + (ARRAYS if paddle.framework.in_pir_mode() else OLDER_OPS))
    # The time that Paddle takes to save and run a program grows with the square of its size.
    for start in range(0, len(every), 60):
        export(f"{sys.argv[1]}/calls{start}", every[start : start + 60])
