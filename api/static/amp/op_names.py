"""The names by which Paddle's lists for mixed precision know ops, and the ops of ours that they stand for."""

from oarlock.graph.definition import DEFINITIONS


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Paddle's default lists. An op on neither is left alone at level O1, and is 16-bit at O2.
WHITE = _names(
    "conv2d einsum flash_attn fused_gemm_epilogue fused_rotary_position_embedding linear_v2 matmul "
    "matmul_v2 max_pool2d_with_index mul"
)
WHITE_FOR_FLOAT16 = WHITE | _names(
    "fake_quantize_dequantize_abs_max fake_quantize_dequantize_moving_average_abs_max fused_attention "
    "fused_feedforward"
)
BLACK_AT_O2 = _names(
    "bicubic_interp_v2 bilinear_interp_v2 linear_interp_v2 lookup_table lookup_table_v2 nearest_interp_v2 "
    "scatter trilinear_interp_v2"
)
BLACK = BLACK_AT_O2 | _names(
    "acos asin atanh c_softmax_with_cross_entropy c_softmax_with_multi_label_cross_entropy cosh "
    "cross_entropy cross_entropy2 cumprod cumsum dist erfinv exp expm1 frobenius_norm group_norm "
    "hsigmoid_loss huber_loss layer_norm log log10 log2 log_loss log_softmax margin_cross_entropy mean "
    "nll_loss pnorm pow reciprocal reduce_mean reduce_prod reduce_sum renorm rsqrt "
    "sigmoid_cross_entropy_with_logits sinh softmax softmax_with_cross_entropy softmin softplus square tan "
    "tanh_shrink triplet_margin_loss"
)

# By our op: Paddle's other names for it, and for the ops of Paddle that are built around it here.
_PADDLE_NAMES = {
    "matmul": "matmul_v2 mul linear_v2 fc bmm mv addmm einsum fused_gemm_epilogue",
    "attention": "flash_attn fused_attention",
    "conv2d": "depthwise_conv2d",
    "conv2d_input_grad": "conv2d conv2d_transpose depthwise_conv2d_transpose",
    "conv2d_filter_grad": "conv2d",
    "max_pool2d": "pool2d max_pool2d_with_index",
    "avg_pool2d": "pool2d",
    "add": "elementwise_add",
    "subtract": "elementwise_sub",
    "multiply": "elementwise_mul",
    "divide": "elementwise_div",
    "maximum": "elementwise_max",
    "minimum": "elementwise_min",
    "remainder": "elementwise_mod",
    "floor_divide": "elementwise_floordiv",
    "pow": "elementwise_pow",
    "power": "pow",
    "hard_swish": "hardswish",
    "sum": "reduce_sum",
    "mean": "reduce_mean",
    "prod": "reduce_prod",
    "max": "reduce_max",
    "min": "reduce_min",
    "batch_norm": "sync_batch_norm",
    "log_softmax": "softmax_with_cross_entropy cross_entropy_with_softmax cross_entropy cross_entropy2",
    "cross_entropy": "softmax_with_cross_entropy cross_entropy_with_softmax cross_entropy2",
    "binary_cross_entropy": "bce_loss sigmoid_cross_entropy_with_logits",
    "embedding": "lookup_table lookup_table_v2",
    "resample": "linear_interp_v2 bilinear_interp_v2 bicubic_interp_v2 trilinear_interp_v2",
    "repeat_pixels": "nearest_interp_v2",
    "reshape": "reshape2",
    "transpose": "transpose2",
    "flatten": "flatten2 flatten_contiguous_range",
    "squeeze": "squeeze2",
    "unsqueeze": "unsqueeze2",
    "expand": "expand_v2",
}


def names_of(op_type: str) -> set[str]:
    """Each name that stands for this op in a list."""
    return {op_type, *_PADDLE_NAMES.get(op_type, "").split()}


def known_names() -> set[str]:
    return {*WHITE_FOR_FLOAT16, *BLACK}.union(*map(names_of, DEFINITIONS))
