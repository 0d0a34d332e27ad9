"""How weight-only formats lie in memory. The same bytes go to disk and to every kernel.

INT8 codes are stored as they are. Narrower codes are padded with zeros to a multiple of 128 columns, and a row is

    nibbles   4 bytes to 8 columns   bits 0-3 of each code: columns 0, 2, 4, 6, then 1, 3, 5, 7, low nibble first
    signs     1 byte to 8 columns    the highest bit of FP5 and FP6 codes, the first column lowest
    tops      1 byte to 8 columns    bit 4 of FP6 codes, likewise

With the even columns in one half of a 32-bit word and the odd ones in the other, one shift and one mask put two
neighbouring columns into the halves of a register, which is how tensor cores take them. A 2:4 weight stores the half
that it keeps in the same way.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

BLOCK = 128  # makes every section of a row a whole number of 16-byte loads
_PLANES = {4: (), 5: (4,), 6: (5, 4)}  # the bit of the code that each plane after the nibbles holds


class Layout(NamedTuple):
    """What a kernel needs to know of a weight, besides its tensors `codes`, `scale`, `zero` and `meta`.

    With a group, `scale` is bfloat16 [N, ceil(K / group)]; without, float32 with N elements or one. Dense INT4 has a
    uint8 `zero` of that shape, and 2:4 INT4 has its zero at 8. `meta` is the uint8 [N, K / 8] of a 2:4 weight.
    """

    n: int
    k: int
    bits: int  # 4 and 8 are integers, 5 is E2M2 and 6 is E3M2
    group: int = 0
    sparse: bool = False
    fp8: bool = False  # the 8 bits are E4M3 or E5M2, as the dtype of `codes` says

    @property
    def stored(self) -> int:
        """The codes in a row."""
        return self.k // 2 if self.sparse else self.k

    @property
    def row_bytes(self) -> int:
        return self.stored if self.bits == 8 else packed_width(self.stored, self.bits)

    @property
    def groups(self) -> int:
        """The scales in a row."""
        return -(-self.k // self.group) if self.group else 1


def packed_width(width: int, bits: int) -> int:
    """The bytes that `width` codes of 4, 5 or 6 bits take."""
    if bits not in _PLANES:
        raise ValueError(f"Codes are packed at 4, 5 or 6 bits, not {bits}.")
    return -(-width // BLOCK) * BLOCK * bits // 8


def pack(codes: Tensor, bits: int) -> Tensor:
    """Uint8 [N, K], of which only the low `bits` bits count -> uint8 [N, packed_width(K, bits)]."""
    if codes.dtype != torch.uint8 or codes.dim() != 2:
        raise ValueError(f"Packing takes a uint8 matrix, not {codes.dtype} {tuple(codes.shape)}.")
    width = packed_width(codes.shape[1], bits) * 8 // bits
    octets = torch.nn.functional.pad(codes, (0, width - codes.shape[1])).unflatten(1, (width // 8, 8))
    c = (octets & 15).unbind(-1)
    sections = [torch.stack([c[low] | c[low + 2] << 4 for low in (0, 4, 1, 5)], -1).flatten(1)]
    places = torch.arange(8, dtype=torch.uint8, device=codes.device)
    sections += [((octets >> bit & 1) << places).sum(-1, dtype=torch.uint8) for bit in _PLANES[bits]]
    return torch.cat(sections, 1)


def unpack(packed: Tensor, bits: int, width: int) -> Tensor:
    """The uint8 [N, width] codes that `pack` was given."""
    if packed.dtype != torch.uint8 or packed.dim() != 2 or packed.shape[1] != packed_width(width, bits):
        raise ValueError(
            f"{width} codes of {bits} bits are packed in uint8 rows of {packed_width(width, bits)}, "
            f"not in {packed.dtype} {tuple(packed.shape)}."
        )
    octets = packed.shape[1] // bits
    nibbles, *planes = packed.split([4 * octets, *[octets] * (bits - 4)], 1)
    b = nibbles.unflatten(1, (octets, 4)).unbind(-1)
    codes = torch.stack([b[at + odd] >> shift for at in (0, 1) for shift in (0, 4) for odd in (0, 2)], -1) & 15
    places = torch.arange(8, dtype=torch.uint8, device=packed.device)
    for plane, bit in zip(planes, _PLANES[bits], strict=True):
        codes |= (plane[..., None] >> places & 1) << bit
    return codes.flatten(1)[:, :width].contiguous()
