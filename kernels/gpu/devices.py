"""Finding out whether there is a GPU, and if not, why."""

import os
from typing import Any, NoReturn

_INSUFFICIENT_DRIVER = 35
# The process that first called CUDA, if any has.
_owner: list[int] = []


def refuse_after_fork() -> NoReturn:
    raise RuntimeError(
        "cannot use a GPU in this process: it was forked from one that had already started CUDA, which does "
        "not survive a fork. Start it with multiprocessing's 'spawn' or 'forkserver' method, or fork before "
        "the first use of a GPU"
    )


def load_cupy(device_id: int) -> Any:
    """The CuPy module, once it is certain that the device exists."""
    if _owner and _owner[0] != os.getpid():
        refuse_after_fork()
    try:
        import cupy
    except ImportError as error:
        raise RuntimeError(
            "running on a GPU needs CuPy, which could not be imported; install Oarlock with the extra "
            f"for your CUDA version, [cuda12] or [cuda13] ({error})"
        ) from None
    try:
        count = cupy.cuda.runtime.getDeviceCount()
    except cupy.cuda.runtime.CUDARuntimeError as error:
        no_driver = error.status == _INSUFFICIENT_DRIVER
        cause = "the NVIDIA driver is missing, or too old for this CuPy" if no_driver else "CUDA found no GPU"
        raise RuntimeError(f"cannot use GPU {device_id}: {cause} ({error})") from None
    _owner[:] = [os.getpid()]
    if device_id >= count:
        raise RuntimeError(f"there is no GPU {device_id}: this machine has {count}, numbered from 0")
    return cupy


def switch_device(cuda: Any, device_id: int) -> int | None:
    """Makes that device the calling thread's. Returns the one to go back to afterwards, if any.

    A thread that has used no device reports device 0. Going back to that would open a context on it, which
    takes hundreds of MiB of a GPU that may be another rank's, so such a thread stays where it was put.
    """
    previous: int = cuda.runtime.getDevice()
    if previous == device_id:
        return None
    was_in_use = cuda.driver.ctxGetCurrent()
    cuda.runtime.setDevice(device_id)
    return previous if was_in_use else None


def device_count() -> int:
    try:
        return int(load_cupy(0).cuda.runtime.getDeviceCount())
    except RuntimeError:
        return 0
