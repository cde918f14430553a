"""The fused ops that ONNX Runtime's optimizer and model builder write, decomposed into ours.

The planner fuses them again. An input that an importer names only to refuse it goes to `refuse_inputs`.
"""

from oarlock.onnx.ops.microsoft import attention, grouped_attention, layers, norms, rotary  # noqa: F401
