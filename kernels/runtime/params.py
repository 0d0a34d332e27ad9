"""A CUDA kernel's parameter struct: its C text and its packer, from one list of fields."""

from __future__ import annotations

import struct
from typing import Any

Fields = tuple[str, str]  # a C type, and the names that have it
_LAYOUTS = {"int": ("i", 4), "float": ("f", 4), "i64": ("q", 8), "*": ("Q", 8), "TensorMap": ("128s", 64)}


class Params:
    def __init__(self, *groups: Fields) -> None:
        fields = [(kind, name) for kind, names in groups for name in names.split()]
        self.names = [name for _, name in fields]
        layout, widest = "<", 1
        for kind, _ in fields:
            code, alignment = _LAYOUTS["*" if kind.endswith("*") else kind]
            layout += f"{-struct.calcsize(layout) % alignment}x{code}"
            widest = max(widest, alignment)
        self._struct = struct.Struct(f"{layout}{-struct.calcsize(layout) % widest}x")
        self.pack = self._struct.pack
        members = " ".join(f"{kind} {name};" for kind, name in fields)
        self.text = f'struct Params {{ {members} }};\nstatic_assert(sizeof(Params) == {self._struct.size}, "packing");'

    def unpack(self, packed: bytes) -> dict[str, Any]:
        return dict(zip(self.names, self._struct.unpack(packed), strict=True))
