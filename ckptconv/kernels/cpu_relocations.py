"""Whether an aarch64 object file runs wherever the linker puts its sections.

LLVM ends the process, or links a wrong address, when a reference cannot reach its target.
"""

from __future__ import annotations

import struct

_ELF_HEADER = struct.Struct("<40xQ12xH")  # where the sections are listed, and how many there are
_SECTION = struct.Struct("<4xI16xQQ24x")  # type, offset, size
_RELOCATION = struct.Struct("<8xI12x")  # type
_SHT_RELA = 4
_ABS64, _PREL64, _MOVW_UABS, _JUMP26, _CALL26 = 257, 260, range(263, 270), 282, 283
_UNLIMITED = {_ABS64, _PREL64, *_MOVW_UABS, _JUMP26, _CALL26}  # the linker sends a far branch through a stub


def reaches_everywhere(code: bytes) -> bool:
    start, count = _ELF_HEADER.unpack_from(code)
    sections = _SECTION.iter_unpack(code[start : start + count * _SECTION.size])
    tables = (code[offset : offset + size] for kind, offset, size in sections if kind == _SHT_RELA)
    return all(kind in _UNLIMITED for table in tables for (kind,) in _RELOCATION.iter_unpack(table))
