"""What to do about those of ONNX Runtime's ops that have no importer on purpose."""

_FOR_ONE_PROCESSOR = (
    "com.microsoft.nchwc.",
    "com.ms.internal.nhwc.",
    "com.microsoft.NhwcMaxPool",
    "com.microsoft.NhwcFusedConv",
    "com.microsoft.QLinearConv",
    "com.microsoft.EPContext",
)


def advice_for(op: str) -> str:
    """A clause to follow the op's name in an error, or nothing."""
    if not op.startswith(_FOR_ONE_PROCESSOR):
        return ""
    return (
        ", which ONNX Runtime wrote for one kind of processor (load the original file, or one saved with a "
        "graph_optimization_level of at most ORT_ENABLE_EXTENDED)"
    )
