"""The baseline for GPU workloads that are bound by memory bandwidth."""

import statistics

from timing import time_steps

COPIED_BYTES = 8192 * 8192 * 4


def copy_bandwidth() -> float:
    """Bytes read and written per second by a device-to-device copy, timed to completion as a step is."""
    import cupy

    source, target = cupy.cuda.alloc(COPIED_BYTES), cupy.cuda.alloc(COPIED_BYTES)
    stream = cupy.cuda.Stream(non_blocking=True)
    source.memset_async(1, COPIED_BYTES, stream)

    def copy():
        target.copy_from_device_async(source, COPIED_BYTES, stream)
        stream.synchronize()

    return 2 * COPIED_BYTES / statistics.median(time_steps(copy, [], 0.3))
