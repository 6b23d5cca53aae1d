"""What only the machine code says. ptxas merges and splits PTX instructions, so issue slots are counted here."""

import re
import subprocess
import tempfile
from collections import Counter
from statistics import median_high

import triton

_ENTRY = re.compile(
    r'ptx_txt", line (?P<line>\d+)|^(?P<label>\S+):$|/\*[0-9a-f]{4,}\*/\s+(?:@!?U?P\w+\s+)?(?P<name>[A-Z]\w*)', re.M
)
_JUMPS = ("BRA", "BRX", "EXIT", "RET")


def basic_blocks(cubin):
    """Lists of instructions that always run together. Each is a name, and the line of PTX that it came from."""
    blocks, line = [[]], 0
    for entry in _ENTRY.finditer(_output(triton.knobs.nvidia.nvdisasm, cubin, "-c", "--print-line-info-ptx")):
        line = int(entry["line"] or line)
        if entry["name"] not in (None, "NOP"):
            blocks[-1].append((entry["name"], line))
        if entry["label"] or entry["name"] in _JUMPS:
            blocks.append([])
    return [block for block in blocks if block]


def issued(cubin, kernel, warps):
    """How many times a warp issues each kind of machine instruction, given how many times one ran each of the PTX's.

    ptxas moves a few instructions between blocks, so a block runs as often as the middle one of its sources.
    """
    by_line, counts = {instruction.line: warps[instruction] for instruction in kernel.instructions}, Counter()
    for block in basic_blocks(cubin):
        # What comes from no instruction sets up the kernel, and runs as often as its first one.
        times = median_high([by_line[line] for _, line in block if line in by_line] or [warps[kernel.instructions[0]]])
        for name, _ in block:
            counts[name] += times
    return counts


def resources(cubin):
    """Such as "REG", a thread's registers, and "STACK", the bytes that it spills to."""
    usage = _output(triton.knobs.nvidia.cuobjdump, cubin, "-res-usage")
    return {name: int(count) for name, count in re.findall(r"\b([A-Z]+):(\d+)", usage)}


def _output(tool, cubin, *options):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        return subprocess.run([tool.path, *options, file.name], capture_output=True, text=True, check=True).stdout
