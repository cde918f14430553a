"""The table of importers for Paddle's ops, and the attributes that need none.

An importer has the name and the operands that its op has in Paddle 3. Besides attributes it may take `types`,
what the file declares of its first output, `blocks`, each a function that appends that block's ops, and
`writes_arrays`, whether any of those writes a tensor array.
"""

from collections.abc import Mapping
from typing import Any, Literal, TypeAlias

from oarlock.importing.table import Importer, Table

imports = Table("types", "blocks", "writes_arrays")

Ints: TypeAlias = tuple[int, ...]
DTypeName: TypeAlias = Literal[
    "bool", "uint8", "int8", "int16", "int32", "int64", "float16", "bfloat16", "float32", "float64"
]

# These change no result, whatever their values.
_ALWAYS_HARMLESS = {
    # Where an op came from, and what it is for.
    *("op_role", "op_role_var", "op_namescope", "op_callstack", "struct_name", "origin_id", "name"),
    *("stop_gradient", "persistable", "trainable", "infer_flags", "in_dtype"),
    # An importer whose result depends on this attribute takes it as a parameter.
    "is_test",
    # Which device, library or algorithm runs it.
    *("op_device", "place", "place_type", "force_cpu", "use_cudnn", "use_gpudnn", "use_mkldnn", "use_onednn"),
    *("exhaustive_search", "workspace_size_MB", "use_addto", "inplace", "grad_inplace", "use_stride"),
    # Ranges that were measured for quantising later.
    *("with_quant_attr", "out_threshold"),
    # The settings of fusions that the list below keeps switched off.
    *("fuse_alpha", "fuse_beta", "fuse_brelu_threshold"),
    # The settings of a parameter server, which `is_distributed` switches on.
    *("remote_prefetch", "trainer_id", "slot", "entry", "entry_config", "table_class"),
}
# These change no result while they have one of the listed values.
_HARMLESS_VALUES: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("use_quantizer", "force_fp32_output", "is_distributed"), (False,)),
    **dict.fromkeys(("fuse_relu", "fuse_brelu", "fuse_with_relu", "fuse_residual_connection"), (False,)),
    "fuse_relu_before_depthwise_conv": (False,),
    **dict.fromkeys(("fuse_activation", "act", "x_data_format", "y_data_format"), ("",)),
    **dict.fromkeys(("Scale_in", "Scale_in_eltwise", "Scale_out", "Scale_x", "Scale_y"), (1.0,)),
    **dict.fromkeys(("scale_x", "scale_out"), (1.0,)),
    **dict.fromkeys(("Scale_weights", "scale_y"), ((1.0,),)),
    **dict.fromkeys(("mkldnn_data_type", "onednn_data_type"), ("float32", "")),
    **{f"fused_{change}_{slot}": ((),) for change in ("reshape", "transpose") for slot in ("X", "Y", "Out")},
    **dict.fromkeys(("epmap", "table_names", "height_sections"), ((),)),
    "data_format": ("AnyLayout",),
    "head_number": (1,),
}


def significant(importer: Importer, attributes: Mapping[str, Any]) -> dict[str, Any]:
    """The attributes that the importer takes, or that it would be wrong to ignore."""
    return {
        # No parameter can have the name of a keyword of Python's.
        "threshold" if name == "lambda" else name: value
        for name, value in attributes.items()
        if name in importer.attributes
        or not (name in _ALWAYS_HARMLESS or value in _HARMLESS_VALUES.get(name, ()))
    }
