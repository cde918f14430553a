"""An op with only a reference kernel, for tests that need a step which cuts a segment in two."""

from oarlock import ops


@ops.define_op
class _UncompiledCopy(ops.OpDefinition):
    name = "uncompiled_copy"

    def infer_meta(self, x):
        return ops.TensorMeta(x.shape, x.dtype)


@ops.register_kernel("uncompiled_copy", dtypes=["float32", "float64"])
def _kernel(context, out, x):
    return x.copy()


def uncompiled_copy(x):
    return ops.apply("uncompiled_copy", x)
