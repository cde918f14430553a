"""How a loader's worker is started, and how the data set reaches one that is not forked."""

import multiprocessing
import pickle
import sys
from io import BufferedRWPair
from multiprocessing.context import BaseContext
from multiprocessing.reduction import ForkingPickler
from typing import Any, Generic, TypeVar

Contents = TypeVar("Contents")

_ADVICE = (
    "A DataLoader worker that is not forked gets a pickled copy of the data set, collate_fn and "
    "worker_init_fn. Define their classes and functions at the top level of a file, or use num_workers=0."
)


def default_start_method() -> str:
    """The method that the script has set. Otherwise it is fork on Linux, and the system's default elsewhere.

    Forking lets a script use workers with no `__main__` guard, and with a data set of any class. Any use of
    `multiprocessing` sets the method to Python's default, and a child process has the method that started it.
    So neither counts as the script's choice.
    """
    usual = multiprocessing.get_all_start_methods()[0]
    method = multiprocessing.get_start_method(allow_none=True) or usual
    is_chosen = method != usual and multiprocessing.parent_process() is None
    return "fork" if sys.platform == "linux" and not is_chosen else method


def named_start_method(context: str | BaseContext | None) -> str | None:
    method = context.get_start_method() if isinstance(context, BaseContext) else context
    if method is not None and method not in (methods := multiprocessing.get_all_start_methods()):
        raise ValueError(
            f"multiprocessing_context must be one of {sorted(methods)} on this system, or a context of "
            f"multiprocessing, but it is {context!r}"
        )
    return method


class Handover(Generic[Contents]):
    """An argument of a new process. A fork inherits the contents, and any other child gets them by its pipe.

    `Process.start` writes its arguments to a child only as the child reads them, after it has imported the
    script. With large ones, workers would start one at a time, and a child that died first would hang the
    parent. The contents are still pickled during `start`, as locks and shared arrays can be at no other time.
    """

    def __init__(self, contents: Contents | None = None) -> None:
        self._contents = contents
        self._pickled: list[pickle.PickleBuffer] = []

    def __reduce__(self) -> tuple[Any, ...]:
        try:
            self._pickled.append(pickle.PickleBuffer(ForkingPickler.dumps(self._contents, 5)))
        except Exception as error:
            error.add_note(_ADVICE)
            raise
        return Handover, ()

    def send(self, pipe: BufferedRWPair) -> None:
        if self._pickled:
            pickle.dump(self._pickled.pop(), pipe, 5)
            pipe.flush()

    def receive(self, pipe: BufferedRWPair) -> Contents:
        if self._contents is not None:
            return self._contents
        pickled = pickle.load(pipe)
        try:
            contents: Contents = pickle.loads(pickled)
        except Exception as error:
            error.add_note(_ADVICE)
            raise
        return contents
