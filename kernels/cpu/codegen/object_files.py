"""Reading which functions an object file calls but does not define, which llvmlite cannot tell.

LLVM's JIT writes Mach-O on macOS, and ELF everywhere else, Windows too. Both are 64-bit here.
"""

import struct
from collections.abc import Iterator

_ELF_MAGIC, _MACH_O_MAGIC = b"\x7fELF", b"\xcf\xfa\xed\xfe"
_ELF_SYMBOL_TABLE = _MACH_O_SYMBOL_TABLE = 2
_MACH_O_HEADER_BYTES = 32
_MACH_O_UNDEFINED_EXTERNAL = 0x01
# The JIT's linker supplies this one itself.
_OFFSET_TABLE = "_GLOBAL_OFFSET_TABLE_"


def undefined_symbols(code: bytes) -> set[str]:
    """The C names of the undefined symbols, including those that LLVM added, such as `memset` or `floorf`."""
    if code.startswith(_ELF_MAGIC):
        return set(_undefined_in_elf(code)) - {"", _OFFSET_TABLE}
    if code.startswith(_MACH_O_MAGIC):
        return {name.removeprefix("_") for name in _undefined_in_mach_o(code)}
    raise RuntimeError("compiled mode needs 64-bit ELF or Mach-O code; use Executor(place, mode='reference')")


def _name_at(code: bytes, start: int) -> str:
    return code[start : code.index(0, start)].decode()


def _undefined_in_elf(code: bytes) -> Iterator[str]:
    first, header_bytes, count = struct.unpack_from("=40xQ10xHH", code)
    # Each section's type, offset, size, and the number of the section that holds its names.
    sections = [struct.unpack_from("=4xI16xQQI", code, first + each * header_bytes) for each in range(count)]
    for kind, offset, size, names in sections:
        if kind == _ELF_SYMBOL_TABLE:
            for name, section in struct.iter_unpack("=I2xH16x", code[offset : offset + size]):
                if not section:
                    yield _name_at(code, sections[names][1] + name)


def _undefined_in_mach_o(code: bytes) -> Iterator[str]:
    (commands,), position = struct.unpack_from("=16xI", code), _MACH_O_HEADER_BYTES
    for _ in range(commands):
        kind, size = struct.unpack_from("=II", code, position)
        if kind == _MACH_O_SYMBOL_TABLE:
            offset, count, names = struct.unpack_from("=8xIII", code, position)
            for name, flags in struct.iter_unpack("=IB11x", code[offset : offset + 16 * count]):
                if flags == _MACH_O_UNDEFINED_EXTERNAL:
                    yield _name_at(code, names + name)
        position += size
