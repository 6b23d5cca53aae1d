"""Counts taken from a kernel's NVIDIA machine code. They need no GPU, and they are not timings."""

import re
from dataclasses import dataclass
from typing import Any

from tritensor._triton.internals import cuobjdump

_INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(?:@!?U?P\w+\s+)?([A-Z][\w.]*)([^;]*);")
_ACCESS_BYTES = {"U8": 1, "S8": 1, "U16": 2, "S16": 2, "64": 8, "128": 16, "256": 32}


@dataclass(frozen=True)
class MachineCode:
    instructions: int
    per_block: int  # instructions in the loop over blocks, or all of them where there is no loop
    registers: int
    spilled: bool
    load_bytes: tuple[int, ...]  # the widths of global loads, less polls of the flag
    store_bytes: tuple[int, ...]


def inspect(compiled: Any) -> MachineCode:
    listing = cuobjdump(compiled, "-sass", "-res-usage")
    code = [(int(at, 16), name, rest) for at, name, rest in _INSTRUCTION.findall(listing) if name != "NOP"]
    names = [name for _, name, _ in code]
    jumps = [(int(rest.split()[-1], 16), at) for at, name, rest in code if name.startswith("BRA")]
    loops = [sum(start <= at <= end for at, _, _ in code) for start, end in jumps if start < end]
    return MachineCode(
        instructions=len(code),
        per_block=max(loops, default=len(code)),
        registers=int(re.findall(r"REG:(\d+)", listing)[0]),
        spilled=any(name.startswith(("LDL", "STL")) for name in names),
        load_bytes=_widths([name for name in names if name.startswith("LDG") and "STRONG" not in name]),
        store_bytes=_widths([name for name in names if name.startswith("STG")]),
    )


def _widths(names: list[str]) -> tuple[int, ...]:
    widths = {next((_ACCESS_BYTES[part] for part in name.split(".") if part in _ACCESS_BYTES), 4) for name in names}
    return tuple(sorted(widths, reverse=True))
