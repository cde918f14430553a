"""Which buffers share memory, and when each of the rest is live."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence

from oarlock.graph.ir.views import Buffer, row_major_strides
from oarlock.graph.sizes import product
from oarlock.kernels.arena import Lifetimes, bytes_of
from oarlock.kernels.compiler import Access, FusedKernel, LoopNest
from oarlock.kernels.control import bodies_of


def update_in_place(
    kernels: Sequence[FusedKernel],
    updates: Mapping[Buffer, Buffer],
    deferred: Collection[FusedKernel],
    owners: Mapping[Buffer, Buffer],
) -> dict[Buffer, str | None]:
    """For each of `updates`, from new state to old: why its kernels cannot write over the old state, or None.

    `owners` has the buffers that live in the memory of a new state.
    """
    last_read = {buffer: index for index, kernel in enumerate(kernels) for buffer in kernel.reads}
    first_write: dict[Buffer, tuple[int, Buffer]] = {}
    for index, kernel in enumerate(kernels):
        for buffer in kernel.writes:
            first_write.setdefault(owners.get(buffer, buffer), (index, buffer))

    def obstacle(new: Buffer, old: Buffer) -> str | None:
        index, written = first_write[new]
        if kernels[index] not in deferred:
            return "it is computed before the step is known to succeed"
        if last_read.get(old, -1) > index:
            return "the old value is read afterwards"
        if not _reads_only_where_it_writes(kernels[index], old, written):
            return "it is computed from other elements of the old value"
        return None

    return {new: obstacle(new, old) for new, old in updates.items()}


def _reads_only_where_it_writes(kernel: FusedKernel, old: Buffer, new: Buffer) -> bool:
    assert kernel.nest is not None
    accesses = kernel.nest.accesses
    (written,) = (access._replace(buffer=old) for access in accesses if access.buffer is new)
    reads = (each for each in kernel.nest.instructions if each.kind in ("load", "gather"))
    return all(
        each.kind == "load" and accesses[each.detail] == written
        for each in reads
        if accesses[each.detail].buffer is old
    )


def copies_onto_itself(kernel: FusedKernel, aliases: Mapping[Buffer, Buffer]) -> bool:
    nest = kernel.nest
    is_copy = (
        nest is not None and [each.kind for each in nest.instructions] == ["load"] and len(nest.stores) == 1
    )
    return is_copy and aliases.get(kernel.writes[0]) is kernel.reads[0]


def reuse_for_epilogues(kernels: Sequence[FusedKernel], results: Collection[Buffer]) -> dict[Buffer, Buffer]:
    """Aliases a call's result to its epilogue's output, if nothing but the epilogue reads it."""
    last_reader = {buffer: kernel for kernel in kernels for buffer in kernel.reads}
    aliases = {}
    for kernel in kernels:
        if (
            kernel.call
            and kernel.nest
            and last_reader[kernel.call.result] is kernel
            and kernel.call.result not in results
        ):
            made = kernel.call.result
            written = (kernel.nest.accesses[store.access] for store in kernel.nest.stores)
            same = (
                each.buffer
                for each in written
                if each.buffer
                and each.buffer.dtype.itemsize == made.dtype.itemsize
                and _is_in_order(each, kernel.nest)
            )
            if output := next(same, None):
                aliases[made] = output
    return aliases


def reuse_dead_operands(
    kernels: Sequence[FusedKernel], aliases: dict[Buffer, Buffer], external: Collection[Buffer]
) -> None:
    """Adds aliases that let kernels of one pass write over operands which nothing needs afterwards.

    A store then finds its line in cache. Otherwise the processor reads the line just to overwrite it.
    """
    last_use: dict[Buffer, FusedKernel] = {}
    writers: Counter[Buffer] = Counter()
    for kernel in kernels:
        writers.update(kernel.writes)
        last_use.update((aliases.get(each, each), kernel) for each in (*kernel.reads, *kernel.writes))
    taken = {*external, *aliases, *aliases.values()}
    for kernel in filter(_is_one_pass, kernels):
        nest = kernel.nest
        assert nest is not None
        gathers = {each.detail for each in nest.instructions if each.kind == "gather"}
        # For each memory that the nest touches: whether it walks all of it, and only in order.
        is_walked: dict[Buffer, bool] = {}
        for number, access in enumerate(nest.accesses):
            if (buffer := access.buffer) is not None:
                owner = aliases.get(buffer, buffer)
                is_alike = number not in gathers and bytes_of(buffer) == bytes_of(owner)
                is_walked[owner] = is_walked.get(owner, True) and is_alike and _is_in_order(access, nest)
        read = dict.fromkeys(aliases.get(each, each) for each in kernel.reads)
        dead = [
            x for x in read if is_walked[x] and last_use[x] is kernel and writers[x] and x not in external
        ]
        for result in kernel.writes:
            spare = next((each for each in dead if bytes_of(each) == bytes_of(result)), None)
            if spare and result not in taken and writers[result] == 1 and is_walked[result]:
                dead.remove(spare)
                aliases[result], last_use[spare] = spare, last_use[result]


def is_elementwise(kernel: FusedKernel) -> bool:
    nest = None if kernel.call else kernel.nest
    return nest is not None and not any(nest.reduced) and all(store.offset is None for store in nest.stores)


def _is_one_pass(kernel: FusedKernel) -> bool:
    """Whether it is a loop nest that visits each point once, and does not scatter."""
    nest = None if kernel.call else kernel.nest
    return nest is not None and len(nest.passes()) == 1 and all(store.offset is None for store in nest.stores)


def _is_in_order(access: Access, nest: LoopNest) -> bool:
    """Whether it walks its whole buffer in row-major order."""
    return (
        access.buffer is not None
        and access[1:] == (row_major_strides(nest.shape), 0)
        and product(access.buffer.shape) == product(nest.shape)
    )


def lifetimes(
    kernels: Sequence[FusedKernel], aliases: Mapping[Buffer, Buffer], external: Collection[Buffer]
) -> Lifetimes:
    """For each kernel, the arena's buffers that begin with it and those that end with it."""
    first: dict[Buffer, int] = {}
    last: dict[Buffer, int] = {}
    for index, kernel in enumerate(kernels):
        for buffer in (*kernel.writes, *kernel.reads):
            if (owner := aliases.get(buffer, buffer)) not in external:
                first.setdefault(owner, index)
                last[owner] = index
    events: Lifetimes = [([], []) for _ in kernels]
    for buffer in first:
        events[first[buffer]][0].append(buffer)
        events[last[buffer]][1].append(buffer)
    return [each for kernel, event in zip(kernels, events, strict=True) for each in _around(kernel, *event)]


def _around(kernel: FusedKernel, born: list[Buffer], dead: list[Buffer]) -> Lifetimes:
    """What a branch or a loop uses is live throughout its bodies, whose own buffers end with each run."""
    inner = [event for body in bodies_of(kernel) for event in body.lifetimes]
    return [(born, []), *inner, ([], dead)] if inner else [(born, dead)]


def with_bodies(kernels: Sequence[FusedKernel], aliases: Mapping[Buffer, Buffer]) -> dict[Buffer, Buffer]:
    """`aliases`, and those inside the branches and loops."""
    inner = (pair for kernel in kernels for body in bodies_of(kernel) for pair in body.owners.items())
    return {**aliases, **{buffer: aliases.get(owner, owner) for buffer, owner in inner}}
