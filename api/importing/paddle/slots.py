"""How each op of a .pdmodel, with its named slots, becomes a call of an importer.

Inputs and outputs are listed in the importer's order. "Slot*" is a list, ".name" is an attribute, and of
"A|B|.c" the first that is given counts.
"""

from typing import NamedTuple


class Form(NamedTuple):
    op: str
    inputs: list[str]
    outputs: list[str]
    renamed: dict[str, str]


FORMS: dict[str, Form] = {}


def _form(ops: str, inputs: str = "X", outputs: str = "Out", **renamed: str) -> None:
    """Each of `ops` is "name:importer", or one name for both. `renamed` gives attributes their new names."""
    for entry in ops.split():
        name, _, importer = entry.partition(":")
        FORMS[name] = Form(importer or name, inputs.split(), outputs.split(), renamed)


def forms_for(version: int) -> dict[str, Form]:
    """For a file that this version of Paddle wrote. Version 2.4.1 is the number 2,004,001."""
    if version >= 3_000_000:
        return FORMS
    return FORMS | {"strided_slice": FORMS["strided_slice"]._replace(op="strided_slice_v1")}


def _sizes(name: str) -> str:
    return f"{name.title()}Tensor|{name.title()}TensorList*|.{name}"


_VALUES = ".values|.fp32_values|.fp64_values|.int32_values|.int64_values|.bool_values|.fp16_values"

# Arithmetic.
_form("abs acos acosh asin asinh atan atanh ceil cos cosh erf exp expm1 floor log log10 log1p log2")
_form("reciprocal round rsqrt sign sin sinh sqrt square tan tanh logical_not bitwise_not")
_form("isfinite_v2:isfinite isinf_v2:isinf isnan_v2:isnan")
_form("elementwise_add:add elementwise_sub:subtract elementwise_mul:multiply elementwise_div:divide", "X Y")
_form("elementwise_max:maximum elementwise_min:minimum elementwise_mod:remainder", "X Y")
_form("elementwise_pow elementwise_floordiv:floor_divide", "X Y")
_form("equal not_equal less_than less_equal greater_than greater_equal", "X Y")
_form("logical_and logical_or logical_xor bitwise_and bitwise_or bitwise_xor", "X Y")
_form("cast", out_dtype="dtype")
_form("scale", "X ScaleTensor|.scale")
_form("pow", "X FactorTensor|.factor")
_form("increment", step="value")
_form("clip", "X Min|.min Max|.max")
_form("where", "Condition X Y")
_form("sum:add_n", "X*")
_form("matmul_v2:matmul", "X Y", trans_x="transpose_x", trans_y="transpose_y")
_form("matmul", "X Y", transpose_X="transpose_x", transpose_Y="transpose_y")
_form("mul bmm dot", "X Y")
_form("einsum", "Operands*")
_form("trunc lgamma digamma is_empty stanh logit conj matrix_power")
_form("gammaln", "x", "out")
_form("elementwise_fmax:fmax elementwise_fmin:fmin elementwise_heaviside:heaviside", "X Y")
_form("kron equal_all dist", "X Y")
_form("copysign bitwise_left_shift bitwise_right_shift", "x y", "out")
_form("atan2", "X1 X2")
_form("isclose allclose", "Input Other Rtol|.rtol Atol|.atol")
_form("lerp", "X Y Weight")
_form("masked_fill", "x mask value", "out")
_form("addmm baddbmm", "Input X Y", Alpha="alpha", Beta="beta")
_form("mv", "X Vec")
_form("cross", "X Y", dim="axis")
_form("multi_dot", "X*")

# Reductions and searches.
_form(
    "reduce_sum:sum reduce_mean:mean reduce_max:max reduce_min:min reduce_prod:prod reduce_all:all "
    "reduce_any:any reduce_amax:amax reduce_amin:amin",
    "X .dim",
    keep_dim="keepdim",
    out_dtype="dtype",
)
_form("mean logsumexp p_norm norm")
_form("arg_max:argmax arg_min:argmin cumsum", "X .axis")
_form("argsort", "X", "Out Indices")
_form("top_k:topk top_k_v2:topk", "X K|.k", "Out Indices")
_form("where_index:nonzero", "Condition")
_form("masked_select", "X Mask", "Y")
_form("frobenius_norm", "X .dim")
_form("cumprod logcumsumexp")
_form("cummax cummin", "x", "out indices")
_form("kthvalue mode", "X", "Out Indices")
_form("searchsorted", "SortedSequence Values")
_form("bincount", "X Weights .minlength")
_form("histogram", "X Weight")
_form("unique", "X", "Out Indices Index Counts")
_form("unique_consecutive", "X", "Out Index Counts")

# Constants and sizes.
_form("fill_constant:full_with_tensor", f"ValueTensor|.str_value|.value {_sizes('shape')}")
_form("fill_any_like:full_like", "X .value")
_form("fill_constant_batch_size_like:full_batch_size_like", "Input .str_value|.value")
_form("assign_value:listed_values", _VALUES)
_form("range:arange", "Start End Step")
_form("shape size:numel", "Input")
_form("eye", ".num_rows .num_columns")
_form("linspace", "Start Stop Num")
_form("logspace", "Start Stop Num Base")

# Random draws.
_form("empty gaussian_random:gaussian randint", _sizes("shape"))
_form("uniform_random:uniform", f"{_sizes('shape')} .min .max")
_form("randperm", "")
_form("bernoulli gumbel_softmax")
_form("multinomial", "X .num_samples")

# Movement.
_form("assign share_data tril triu tril_triu flip flatten2 flatten_contiguous_range:flatten")
_form("reshape reshape2:reshape", "X ShapeTensor*|Shape|.shape")
_form("transpose transpose2:transpose", axis="perm")
_form("squeeze squeeze2:squeeze", "X .axes")
_form("unsqueeze unsqueeze2:unsqueeze", f"X {_sizes('axes')}")
_form("concat", "X* AxisTensor|.axis")
_form("stack", "X*", "Y")
_form("split", "X SectionsTensorList*|.sections AxisTensor|.axis", "Out*")
_form("unstack", "X", "Y*")
_form("unbind", "X", "Out*")
_form("meshgrid", "X*", "Out*")
_form("slice", f"Input {_sizes('starts')} {_sizes('ends')}")
_form("strided_slice", f"Input {_sizes('starts')} {_sizes('ends')} {_sizes('strides')}")
_form(
    "set_value:set_value_with_tensor",
    f"Input ValueTensor|{_VALUES} {_sizes('starts')} {_sizes('ends')} {_sizes('steps')}",
)
_form("expand_v2:expand", "X Shape|expand_shapes_tensor*|.shape")
_form("expand_as_v2:expand_as", "X Y")
_form("tile", "X RepeatTimes|repeat_times_tensor*|.repeat_times")
_form("roll", "X ShiftsTensor|.shifts")
_form("gather", "X Index Axis|.axis")
_form("gather_nd index_sample", "X Index")
_form("index_select", "X Index", dim="axis")
_form("take_along_axis", "Input Index", "Result", Axis="axis")
_form("pad", "X .pad_value")
_form("pad3d", "X Paddings|.paddings", value="pad_value")
_form("diag_v2:diag shard_index")
_form("diag_embed trace diagonal", "Input")
_form("broadcast_tensors", "X*", "Out*")
_form("crop_tensor:crop", "X Shape|ShapeTensor*|.shape Offsets|OffsetsTensor*|.offsets")
_form("multiplex", "X* Ids")
_form("repeat_interleave", "X RepeatsTensor", Repeats="repeats", dim="axis")
_form(
    "put_along_axis", "Input Index Value", "Result", Axis="axis", Reduce="reduce", Include_self="include_self"
)
_form("scatter", "X Ids Updates")
_form("scatter_nd_add", "X Index Updates")
_form("index_add", "X Index AddValue")
_form("index_put", "x indices* value", "out")

# Layers.
_form("relu relu6 sigmoid silu swish gelu elu celu selu mish softplus softsign softshrink logsigmoid")
_form("hard_swish:hardswish hard_sigmoid:hardsigmoid hard_shrink:hardshrink brelu:hardtanh tanh_shrink")
_form("thresholded_relu softmax log_softmax")
_form("leaky_relu", alpha="negative_slope")
_form("prelu", "X Alpha")
_form("dropout", "X Seed", dropout_prob="p", dropout_implementation="mode")
_form("lookup_table_v2:embedding lookup_table", "Ids W", is_sparse="sparse")
_form("one_hot_v2:one_hot", "X depth_tensor|.depth")
_form("batch_norm sync_batch_norm:batch_norm", "X Mean Variance Scale Bias", "Y", data_layout="data_format")
_form("layer_norm group_norm instance_norm", "X Scale Bias", "Y", data_layout="data_format")
_form("rnn", "Input PreState* WeightList* SequenceLength", "Out DropoutState State*")
_form("maxout")
_form("gather_tree", "Ids Parents")
_form("bilinear_tensor_product:bilinear", "X Y Weight Bias")
_form("sequence_mask", "X MaxLenTensor|.maxlen", "Y")

# Losses.
_form("warpctc", "Logits Label LogitsLength LabelLength", "Loss")
_form("accuracy", "Out Indices Label", "Accuracy")
_form("label_smooth", "X PriorDist")
_form("log_loss", "Predicted Labels", "Loss")
_form("huber_loss", "X Y", "Out Residual")
_form("bce_loss", "X Label")
_form("kldiv_loss", "X Target", "Loss")
_form("nll_loss", "X Label Weight")
_form("sigmoid_cross_entropy_with_logits", "X Label pos_weight")
_form("softmax_with_cross_entropy:cross_entropy_with_softmax", "Logits Label", "Softmax Loss")

# Images.
_form("conv2d depthwise_conv2d conv3d", "Input Filter", "Output")
_form("conv2d_transpose depthwise_conv2d_transpose", "Input Filter .output_size", "Output")
_form("conv3d_transpose", "Input Filter", "Output")
_form("pool2d", "X .ksize")
_form("pool3d", ksize="kernel_size")
_form("max_pool2d_with_index max_pool3d_with_index", "X", "Out Mask", ksize="kernel_size")
for _mode in ("nearest", "linear", "bilinear", "bicubic", "trilinear"):
    _form(
        f"{_mode}_interp_v2:{_mode}_interp {_mode}_interp:{_mode}_interp_v1",
        "X OutSize SizeTensor* Scale",
        data_layout="data_format",
    )
_form("pixel_shuffle pixel_unshuffle channel_shuffle")
_form("shuffle_channel:channel_shuffle", group="groups")
_form("unfold fold", "X", "Y")
_form("affine_grid", "Theta OutputShape|.output_shape", "Output")
_form("grid_sampler:grid_sample", "X Grid", "Output")

# Detection.
_form("roi_align", "X ROIs RoisNum")
_form("yolo_box", "X ImgSize", "Boxes Scores")
_form("prior_box", "Input Image", "Boxes Variances")
_form("box_coder", "PriorBox PriorBoxVar TargetBox", "OutputBox")
_form("nms", "Boxes", "KeepBoxesIdxs", iou_threshold="threshold")
_form("multiclass_nms3", "BBoxes Scores RoisNum", "Out Index NmsRoisNum")
_form("matrix_nms", "BBoxes Scores", "Out Index RoisNum")
