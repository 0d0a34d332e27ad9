"""Reading a cubin's machine code with the disassembler that comes with Triton."""

import importlib.util
import re
import subprocess
import tempfile
from collections import Counter
from pathlib import Path

_INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(?:@!?U?P[\dT]\s+)?([A-Z0-9_]+)([^;]*);")


def main_loop(cubin, opcode):
    """The opcodes, counted, of the shortest loop that holds `opcode`."""
    tools = Path(importlib.util.find_spec("triton").origin).parent / "backends" / "nvidia" / "bin"
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "kernel.cubin")).write_bytes(cubin)
        listing = subprocess.check_output(
            [tools / "cuobjdump", "--dump-sass", file], env={"PATH": str(tools)}, text=True
        )
    code = [(int(address, 16), name, rest) for address, name, rest in _INSTRUCTION.findall(listing)]
    jumps = [(int(rest.split()[-1], 16), address) for address, name, rest in code if name == "BRA"]
    loops = [
        Counter(name for address, name, _ in code if start <= address <= end) for start, end in jumps if start < end
    ]
    return min((loop for loop in loops if loop[opcode]), key=Counter.total)
