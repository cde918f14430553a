"""The limits of the built-in kernels that planning needs. Importing this module does not load LLVM."""

from oarlock.graph.ir.calls import ScanKind
from oarlock.graph.ir.views import Strided
from oarlock.graph.sizes import is_multiple

# No target's matmul packs its right operand into wider panels.
MOST_PANEL_BYTES = 256
# Each task of a call whose epilogue sums columns keeps partial sums for all of them.
MOST_SUMMED_COLUMNS = 4096
# Attention must fit a panel of keys, and a panel of values, into a block of its scratch memory.
MOST_HEAD_SIZE = 512
# Depthwise convolution sums up to this many neighbouring pixels in registers, and its code is written out for
# up to this many weights of a row.
MOST_DEPTHWISE_PIXELS, MOST_DEPTHWISE_SEGMENT = 8, 32
# Its scratch memory holds two pixels, and some addresses for each weight of a channel.
MOST_DEPTHWISE_CHANNELS, MOST_DEPTHWISE_AREA = 65536, 4096
# With longer strides or dilations, the distances in its tables could overflow.
MOST_DEPTHWISE_STEP = 65536
# The narrow matmul sums a block of a row of 8-bit integers in 16 bits, which a longer one could overflow.
MOST_QUANTIZED_BLOCK = 32
# With fewer columns, most of its panel would be padding.
FEWEST_WIDENED_COLUMNS = 8
# Estimated cycles to sort one element, and to search for one value.
SORT_CYCLES = 60
SEARCH_CYCLES = 100


def has_whole_steps(left: Strided, step_depth: int) -> bool:
    """Whether the elements of each step of a matmul's depth are adjacent in its left operand."""
    return left.strides[-1] == 1 and is_multiple(left.shape[-1], step_depth)


def scan_cycles(kind: ScanKind) -> int:
    """For one element. Each waits for the one before, and some call the C library twice."""
    return 100 if kind is ScanKind.LOG_SUM_EXP else 5
