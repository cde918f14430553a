"""The launches of `Attention` and `AttentionGrad`. The kernels themselves are in `attention.cuh`."""

import math
from collections.abc import Sequence

import numpy as np

from oarlock.graph.dtypes import BFLOAT16, FLOAT16, FLOAT32, HALVES, INT64, DType
from oarlock.graph.ir.calls import Attention, AttentionGrad
from oarlock.graph.ir.formula import Expression
from oarlock.graph.ir.views import Strided
from oarlock.graph.ops.attention import weight_divisor
from oarlock.graph.ops.norms import is_kept
from oarlock.graph.sizes import Size, SizeValues
from oarlock.kernels.arena import aligned
from oarlock.kernels.gpu.arithmetic import statements
from oarlock.kernels.gpu.context import GPUContext
from oarlock.kernels.gpu.generated_call import Stage, Stages, header, kernel_source
from oarlock.kernels.gpu.loop_nest import power_of_two

_HEADERS = header("tiles.cuh") + header("attention.cuh")
# These three are as in `attention.cuh`.
_OWN_ROWS, _THREADS, _SUMMARY_BYTES = 64, 128, 16
# With rows of at most this many bytes, the tiles fit the 64 KiB of shared memory that every GPU has.
_WIDEST_TILE = 256
# With fewer blocks than this, as in a decoding step, the forward pass also shares the keys out among blocks.
_ENOUGH_BLOCKS, _MOST_PARTS = 256, 64


def _count(length: int, step: int) -> int:
    """How many steps cover the length."""
    return -(-length // step)


def _count_at_least_one(length: int, step: int) -> int:
    return max(_count(length, step), 1)


class _Kernels:
    """What the kernels of one call share. All sizes and strides are parameters, so their code serves many."""

    def __init__(self, context: GPUContext, call: Attention, size: SizeValues) -> None:
        self._call, self._size, self._numbers = call, size, dict[str, int]()
        *self._batch, self.queries, self.head_size = size.of(call.query.shape)
        self.keys, self.width = size.of(call.value.shape[-2:])
        self.members, is_gradient = math.prod(self._batch), isinstance(call, AttentionGrad)
        self._uses_tensor_cores = call.query.dtype in HALVES and int(context.device.compute_capability) >= 80

        itemsize, widest = 2 if self._uses_tensor_cores else 4, max(self.head_size, self.width)
        self.chunk = max(power_of_two(widest, _WIDEST_TILE // itemsize), 16)
        self.other_rows = 32 if is_gradient and self.chunk * itemsize == _WIDEST_TILE else 64
        rows = 2 * self.other_rows + (1 + is_gradient) * _OWN_ROWS
        self._shared_bytes = rows * (self.chunk * itemsize + 16) + self.other_rows * _SUMMARY_BYTES
        # Scratch memory begins with the flags of the survey.
        longest = max(self.queries, self.keys)
        self._flags = min(_count_at_least_one(longest, _OWN_ROWS), _THREADS) if call.is_causal else 0
        self.scratch_bytes = aligned(self.members * self._flags)

        # A division is slow. Folding it into the scale errs by far less than 16-bit operands already do.
        folds = call.query.dtype in HALVES and call.divisor != 0
        self._scale, self._divisor = (call.scale / call.divisor, 1.0) if folds else (call.scale, call.divisor)
        self._choices = {
            "CHUNK": self.chunk,
            "OTHER_ROWS": self.other_rows,
            "HAS_CHUNKS": widest > self.chunk,
            "IS_GRADIENT": is_gradient,
            "IS_CAUSAL": call.is_causal,
            "HAS_MASK": call.mask is not None,
            "HAS_VISIBLE": call.visible is not None,
            "DIVIDES": self._divisor != 1,
            "DROPS": call.dropout is not None,
            "ZEROES_NAN": call.zeroes_nan,
        }

    def number(self, name: str, value: Size) -> str:
        """Makes it a parameter of the stages that follow."""
        self._numbers[name] = self._size(value)
        return name

    def real(self, name: str, value: float) -> str:
        with np.errstate(over="ignore"):
            return f"__uint_as_float({self.number(name, int(np.float32(value).view(np.uint32)))})"

    def scratch(self, name: str, size: int) -> str:
        """Sets aside that many bytes of scratch memory, and makes their offset a parameter."""
        self.scratch_bytes += aligned(size)
        return self.number(name, self.scratch_bytes - aligned(size))

    def type(self, dtype: DType) -> str:
        shared = "bits16" if self._uses_tensor_cores else "float"
        return "Float32" if dtype == FLOAT32 else f"Half<{int(dtype == BFLOAT16)}, {shared}>"

    def _member_offset(self, name: str, strides: Sequence[Size]) -> str:
        terms = (
            f"i{axis} * {self.number(f'{name}_stride{axis}', strides[axis])}"
            for axis in range(len(self._batch))
        )
        return " + ".join(terms) or "0"

    def matrix(self, name: str, view: Strided | None, first: str = "") -> str:
        """The member's `Matrix`. `first` points to the view's first element, if `name` does not."""
        if view is None:
            return "{}"
        parts = zip(
            ("rows", "columns", "down", "across"), (*view.shape[-2:], *view.strides[-2:]), strict=True
        )
        numbers = ", ".join(self.number(f"{name}_{part}", each) for part, each in parts)
        return f"{{{first or name} + {self._member_offset(name, view.strides)}, {numbers}}}"

    def _form(self) -> list[str]:
        seed, number = Expression("seed", INT64), Expression("number", INT64)
        dropout = self._call.dropout
        return [
            "struct Form {",
            f"    typedef {self.type(self._call.query.dtype)} Type;",
            f"    enum {{ {', '.join(f'{name} = {int(value)}' for name, value in self._choices.items())} }};",
            "    static __device__ bool is_kept(i64 seed, i64 number) {",
            *(statements(is_kept(seed, number, dropout.p)) if dropout else ["return true;"]),
            "    }",
            "};",
        ]

    def _attention(self) -> list[str]:
        """Defines the `attention` of the block's `member`."""
        call, lines = self._call, ["i64 rest = member;"]
        for axis in reversed(range(len(self._batch))):
            count = self.number(f"batch{axis}", self._batch[axis])
            lines.append(
                f"const i64 i{axis} = rest % {count}; rest /= {count};" if axis else "const i64 i0 = rest;"
            )
        matrices = ("query", "key", "value", "grad", "mask", "visible")
        fields = [self.matrix(name, getattr(call, name, None)) for name in matrices]
        fields += [self.real("scale", self._scale), self.real("divisor", self._divisor)]
        fields.append(self.real("fill", call.fill))
        if dropout := call.dropout:
            fields += [self.real("dropout_scale", dropout.scale), "*seed"]
            fields.append(self._member_offset("number", dropout.strides))
            fields.append(self.number("number_stride", dropout.strides[-1]))
        else:
            fields += ["1", "0", "0", "0"]
        flags = self.number("flags", self._flags)
        fields += [f"(bool*)scratch + member * {flags}", flags]
        return [*lines, "const Attention<Form> attention = {", *(f"    {each}," for each in fields), "};"]

    def stage(self, blocks: int, body: Sequence[str], has_tiles: bool = True) -> Stage:
        """Each member gets that many blocks, and `body` has the number of its own among them in `block`."""
        self.number("blocks", blocks)
        start = ["const i64 member = blockIdx.x / (unsigned)blocks, block = blockIdx.x % (unsigned)blocks;"]
        lines = [*self._form(), *start, *self._attention(), *body]
        source = _HEADERS + kernel_source(self._call, _THREADS, list(self._numbers), lines)
        grid, numbers = (self.members * blocks,), list(self._numbers.values())
        return Stage(source, grid, (_THREADS,), numbers, self._shared_bytes * has_tiles)

    def survey(self) -> list[Stage]:
        """For causal attention, the launch that finds operands too large to leave hidden tiles out."""
        return [self.stage(self._flags, ["attention.survey(block);"], has_tiles=False)] if self._flags else []


def attention_stages(context: GPUContext, call: Attention, size: SizeValues) -> Stages:
    kernels = _Kernels(context, call, size)
    stages, queries, width = kernels.survey(), kernels.queries, kernels.width
    row_blocks, chunks = _count(queries, _OWN_ROWS), _count(width, kernels.chunk)
    tiles = _count_at_least_one(kernels.keys, kernels.other_rows)
    wanted = min(_count_at_least_one(_ENOUGH_BLOCKS, kernels.members * row_blocks * chunks), _MOST_PARTS)
    parts = _count(tiles, part_tiles := _count(tiles, wanted))
    # Sums of float16 cannot overflow float32, and its small weights must not be made smaller still.
    unit = kernels.real("unit", 1 if call.query.dtype == FLOAT16 else 1 / weight_divisor(kernels.keys))
    for name, value in (("parts", parts), ("chunks", chunks), ("part_keys", part_tiles * kernels.other_rows)):
        kernels.number(name, value)
    # Under a causal mask the last queries take longest, so they start first.
    position = [
        "const i64 part = block % parts, chunk = block / parts % chunks;",
        "const i64 top = (blocks - 1 - block) / (parts * chunks) * OWN_ROWS, start = part * part_keys;",
    ]
    walk, result_type = f"top, chunk, start, start + part_keys, {unit}", kernels.type(call.result.dtype)
    blocks = row_blocks * chunks * parts
    if parts == 1:
        result = kernels.matrix("result", call.result.whole())
        stages.append(
            kernels.stage(blocks, [*position, f"attention.attend<{result_type}>({result}, {walk}, 0);"])
        )
        return Stages(stages, kernels.scratch_bytes)

    rows = kernels.members * parts * queries
    summaries = f"(RowSummary*)(scratch + {kernels.scratch('summaries', rows * _SUMMARY_BYTES)})"
    sums = f"(float*)(scratch + {kernels.scratch('sums', rows * width * FLOAT32.itemsize)})"
    partial = [
        "const i64 row = (member * parts + part) * query_rows;",
        f"float* first = {sums} + row * value_columns;",
        "const Matrix<float> partial = {first, query_rows, value_columns, value_columns, 1};",
        f"attention.attend<Float32>(partial, {walk}, {summaries} + row);",
    ]
    merge = [
        "const i64 at = block * ATTENTION_THREADS + threadIdx.x, row = member * parts * query_rows;",
        "if (at >= query_rows * value_columns) return;",
        f"const RowSummary* rows = {summaries} + row + at / value_columns;",
        f"const float merged = attention.merge(rows, {sums} + row * value_columns + at, parts, {unit});",
        f"result[member * query_rows * value_columns + at] = {result_type}::narrow(merged);",
    ]
    stages.append(kernels.stage(blocks, [*position, *partial]))
    stages.append(kernels.stage(_count(queries * width, _THREADS), merge, has_tiles=False))
    return Stages(stages, kernels.scratch_bytes)


def attention_grad_stages(context: GPUContext, call: AttentionGrad, size: SizeValues) -> Stages:
    kernels = _Kernels(context, call, size)
    stages, result_type = kernels.survey(), kernels.type(call.result.dtype)
    offset = kernels.scratch("summaries", kernels.members * kernels.queries * _SUMMARY_BYTES)
    summaries = f"(RowSummary*)(scratch + {offset}) + member * query_rows"
    of_query, of_key, of_value = (
        kernels.matrix(name, target, f"result + {kernels.number(f'{name}_offset', target.offset)}")
        for name, target in zip(("of_query", "of_key", "of_value"), call.targets, strict=True)
    )
    # Under a causal mask the last queries and the first keys take longest, so they start first.
    last_first = "(blocks - 1 - block) / chunks * OWN_ROWS"
    for rows, columns, method, arguments in (
        (kernels.queries, kernels.head_size, "query_gradient", f"{of_query}, {last_first}"),
        (
            kernels.keys,
            max(kernels.head_size, kernels.width),
            "key_and_value_gradients",
            f"{of_key}, {of_value}, block / chunks * OWN_ROWS",
        ),
    ):
        if rows:
            kernels.number("chunks", chunks := _count_at_least_one(columns, kernels.chunk))
            body = f"attention.{method}<{result_type}>({arguments}, block % chunks, {summaries});"
            stages.append(kernels.stage(_count(rows, _OWN_ROWS) * chunks, [body]))
    return Stages(stages, kernels.scratch_bytes)
