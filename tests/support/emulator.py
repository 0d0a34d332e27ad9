"""Runs a CUDA kernel's own source on the CPU, from the bytes that its launcher packs. `emulator.h` is the machine.

g++ compiles the source, with each inline PTX instruction rewritten as C++. That shows wrong indices, missing waits and
deadlocks. It does not show speed, missing fences, or anything that only the real compiler and card do.
"""

import ctypes
import os
import re
import shutil
import struct
import subprocess
import tempfile
from dataclasses import replace
from functools import cache
from pathlib import Path

import pytest

from comfyui_w8a8.kernels.runtime import driver
from support.kernels import CARDS, pretend

_KEYWORDS = ["__device__=", "__global__=", "__grid_constant__=", "__forceinline__=inline", "__launch_bounds__(...)="]
_KEYWORDS += ["__cluster_dims__(...)=", "__align__(n)=alignas(n)", "_Pragma(x)="]
_STRING = r'"(?:[^"\\]|\\.)*"'
_TYPES = {"s8": "s8", "u8": "u8_", "u8.u8": "u8_u8", "f16": "f16_", "bf16": "bf16_"}
# A pattern for the opcode, and C++ in which $n is the nth operand, $* all of them, and @ the pattern's group.
_INSTRUCTIONS = {
    r"setp\.ne": "$0 = $1 != $2",
    r"selp": "$0 = $3 ? $1 : $2",
    r"mov\.u32": "$0 = $1",
    r"mov\.b32": "halves($*)",
    r"cvt\.f32\.f16": "$0 = from_f16($1)",
    r"cvt\.rn\.f16\.f32": "$0 = to_f16($1)",
    r"cvt\.rn\.(b?f16)x2": "$0 = to_@($1) << 16 | to_@($2)",
    r"fma\.rn\.(b?f16)x2": "auto half = [&](int n) { return to_@(fmaf(from_@($1 >> n), from_@($2 >> n), "
    "from_@($3 >> n))) << n; }; $0 = half(0) | half(16)",
    r"cvt\.pack\.sat\.u8": "$0 = $3 << 16 | saturated($1) << 8 | saturated($2)",
    r"dp4a\.s32\.s32": "u32 sum = $3, a = $1, b = $2; add_products(sum, &a, &b, 4, s8); $0 = sum",
    r"dp4a\.u32\.u32": "u32 sum = $3, a = $1, b = $2; add_products(sum, &a, &b, 4, u8_u8); $0 = sum",
    r"ex2\.approx\.ftz": "$0 = $1 < -126 ? 0 : __builtin_exp2f($1)",
    r"ld\.shared\.v4": "move_words($0, $1, true)",
    r"st\.shared\.v4": "move_words($1, $0, false)",
    r"ldmatrix\.sync\.aligned\.m8n8\.x4\.shared": "move_matrices($0, $1, true)",
    r"stmatrix\.sync\.aligned\.m8n8\.x4\.shared": "move_matrices($1, $0, false)",
    r"mma\.sync\S*col\.[sf]32\.([su]8|b?f16)": "mma(TYPE, $0, $1, $2)",
    r"wgmma\.mma_async\.sync\S*32\.(u8\.u8|[su]8|b?f16)": "wgmma(TYPE, $0, $1, $2, $3)",
    r"wgmma\.commit_group": "++self->groups[1]",
    r"wgmma\.wait_group": "ptx::wgmma_wait($0)",
    r"cp\.async\.cg": "ptx::copy_async($0, $1, $3)",
    r"cp\.async\.commit_group": "++self->groups[0]",
    r"cp\.async\.wait_group": "ptx::await_copies($0)",
    r"cp\.async\.bulk\.tensor\.2d\.shared": "tma($*)",
    r"cp\.async\.bulk\.shared": "bulk_copy($*)",
    r"bar\.arrive": "arrive(block().named[$0], $1)",
    r"ld\.acquire\.gpu": 'require($0 = *$1, "a block waits for a later one")',
    r"st\.release\.gpu": "*$0 = $1",
    r"bar\.sync": "meet(block().named[$0], $1)",
    r"barrier\.cluster\.wait": "meet(cluster_barrier, threads * cluster)",
    r"elect\.sync": "exchange(), $0 = !lane()",
    r"mapa": "$0 = $1 | ($2 + 1) << 24",
    r"mbarrier\.init": "mbarrier($0) = {0, (u16)$1, (u16)$1, 0}",
    r"mbarrier\.arrive\.expect_tx": "update(mbarrier($1), 1, $2)",
    r"mbarrier\.arrive\.shared": "update(mbarrier($1), 1, 0)",
    r"mbarrier\.try_wait\.parity": "$0 = try_wait($1, $2)",
    r"prefetch|griddepcontrol|fence|setmaxnreg|wgmma\.fence|barrier\.cluster\.arrive": "",
}


def _split(text, separator):
    """At separators outside brackets and strings, up to a bracket that closes the text. Also returns what follows."""
    parts, depth, start = [], 0, 0
    for token in re.finditer(_STRING + r"|[][(){}:,]", text):
        depth += (token[0] in "([{") - (token[0] in ")]}")
        if depth < 0:
            return [*parts, text[start : token.start()]], text[token.end() :]
        if depth == 0 and token[0] == separator:
            parts.append(text[start : token.start()])
            start = token.end()
    return [*parts, text[start:]], ""


def _instruction(text):
    guard, opcode, rest = re.fullmatch(r"(?:@(\w+) )?(\S+) ?(.*)", text).groups()
    if opcode == ".reg":
        return f"u32 {rest.partition(' ')[2]};"
    rest = rest.replace("%%cluster_ctarank", "self->rank").replace("%%tid.x", "self->index")
    rest = re.sub(r"\[(%\d+), \{(.*?)\}\]", r"\1, \2", rest)
    rest = re.sub(r"[][]|_\|", "", rest).replace("%", "o")
    operands = [re.sub(r"(\w+)", r"&\1", part) if "{" in part else part for part in _split(rest, ",")[0]]
    for pattern, code in _INSTRUCTIONS.items():
        if match := re.match(pattern, opcode):
            kind = match[1] if match.groups() else ""
            code = code.replace("@", kind).replace("TYPE", _TYPES.get(kind, "")).replace("$*", ",".join(operands))
            code = re.sub(r"\$(\d)", lambda number: operands[int(number[1])], code)
            return f"if ({guard or 'true'}) {{ {code}; }}"
    return f'require(false, "{opcode} is not emulated");'


def _translated(source):
    done, *statements = re.split(r"\basm(?: volatile)?\(", source)
    for statement in statements:
        (template, *lists), after = _split(statement, ":")
        operands = [match for text in lists[:2] for part in _split(text, ",")[0] if (match := part.strip())]
        names = "".join(
            f"auto{'&' * (operand[1] in '+=')} o{index} = {operand[operand.index('(') :]};"
            for index, operand in enumerate(operands)
        )
        text = "".join(string[1:-1] for string in re.findall(_STRING, template)).strip()
        lines = filter(None, map(str.strip, (text[1:-1] if text.startswith("{") else text).split(";")))
        done += f"do {{ using namespace ptx; {names} {' '.join(map(_instruction, lines))} }} while (0){after}"
    done = re.sub(r"extern __shared__ .*? shared\[\];", "u8* const shared = ptx::block().shared;", done)
    return done.replace("__shared__", "static")  # right for a kernel without clusters


@cache
def _library(text, sm):
    macros = [f"-D{macro}" for macro in (*_KEYWORDS, f"__CUDA_ARCH__={10 * sm}")]
    source = subprocess.check_output(["g++", "-E", "-P", "-w", "-xc++", *macros, "-"], input=text, text=True)
    entries = "".join(
        f'extern "C" const char* run_{name}(const char* fields, u32 grid, u32 threads, u32 shared, u32 cluster) {{'
        f"static Params p; memcpy(&p, fields, sizeof p);"
        f"return ptx::launch([] {{ {name}(p); }}, grid, threads, shared, cluster); }}"
        for name in re.findall(r"(w8a8_\w+)\(", source)
    )
    flags = [
        "-std=c++20",
        "-O1",
        "-w",
        "-Wno-psabi",
        "-fno-strict-aliasing",
        "-fcf-protection=none",
        "-shared",
        "-fPIC",
    ]
    flags += os.environ.get("CXXFLAGS", "").split()  # for the sanitizers
    with tempfile.TemporaryDirectory() as folder:
        command = ["g++", *flags, "-include", Path(__file__).with_suffix(".h"), "-xc++", "-", "-o", f"{folder}/k.so"]
        subprocess.run(command, input=_translated(source) + entries, text=True, check=True)
        return ctypes.CDLL(f"{folder}/k.so")


def tensor_map(index, address, size, sizes, strides, box, swizzle=128):
    assert not (address | strides[0]) & 15 and max(box) <= 256 and box[0] * size == swizzle  # the driver's rules
    return struct.pack("<8q", address, size, *sizes, *strides, *box, swizzle)


def emulate(monkeypatch, arch):
    """CUDA kernels now run on CPU tensors, compiled as for this card. It has two multiprocessors, so that they loop."""
    if not shutil.which("g++") or int(subprocess.check_output(["g++", "-dumpversion"]).split(b".")[0]) < 12:
        pytest.skip("the emulator needs g++ 12 or later")
    card = replace(CARDS[arch], processors=2)

    class Function:
        def __init__(self, text, name, device, threads, shared=0, overlap=False):
            assert shared <= card.shared_memory
            self.run = getattr(_library(text, card.sm), f"run_{name}")
            self.run.restype = ctypes.c_char_p
            self.shape = threads, shared, 2 if "__cluster_dims__(2" in text else 1

        def resident_clusters(self, cluster):
            return card.processors // cluster

        def bind(self, blocks, params):
            def start(*fields):
                if error := self.run(params.pack(*fields), blocks, *self.shape):
                    raise RuntimeError(error.decode())

            return start

    pretend(monkeypatch, card)
    for name, value in {"Function": Function, "tensor_map": tensor_map, "precompile": lambda *_: None}.items():
        monkeypatch.setattr(driver, name, value)
