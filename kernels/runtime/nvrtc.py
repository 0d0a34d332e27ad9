"""Compiling our CUDA sources with the NVRTC library that torch ships: no toolkit, headers or host compiler."""

from __future__ import annotations

import ctypes
import hashlib
import sys
from functools import cache
from pathlib import Path

import torch

from .disk_cache import read_entry, write_entry
from .params import Params
from .reasons import Kind, Reason

SOURCES = Path(__file__).parents[1]
# As PTX and ptx.cuh spell them.
HALF_NAMES = {torch.bfloat16: "bf16", torch.float16: "f16"}
FLOAT_NAMES = HALF_NAMES | {torch.float32: "f32"}


class CompileError(RuntimeError):
    pass


@cache
def _library() -> ctypes.CDLL:
    major = (torch.version.cuda or "").partition(".")[0]
    if not major:
        raise CompileError("this torch was built without CUDA, so it brings no NVRTC")
    home, old = Path(torch.__file__).parent, major == "11"  # every CUDA 11 has the library of 11.2
    if sys.platform == "win32":
        name, builtins, folders = f"nvrtc64_{major}{2 * old}_0.dll", "nvrtc-builtins64_*.dll", [home / "lib"]
    else:
        name, builtins = f"libnvrtc.so.{major}" + ".2" * old, "libnvrtc-builtins.so.*"
        folders = [home / "lib", *sorted((home.parent / "nvidia").glob("*/lib"))]
    try:
        for folder in folders:
            if (folder / name).is_file():
                for companion in folder.glob(builtins):  # NVRTC opens it by bare name
                    ctypes.CDLL(str(companion))
                return ctypes.CDLL(str(folder / name))
        return ctypes.CDLL(name)
    except OSError as error:
        raise CompileError(f"{name}, which comes with torch, cannot be loaded: {error}") from None


def obstacle() -> Reason | None:
    """Why NVRTC cannot be used, or None."""
    try:
        _library()
    except CompileError as error:
        return Reason(Kind.MISSING, str(error), "install torch's CUDA build again")
    return None


@cache
def target(sm: int) -> str:
    """What to compile for. A card that is newer than NVRTC runs the code of an earlier one of its generation."""
    count = ctypes.c_int()
    _library().nvrtcGetNumSupportedArchs(ctypes.byref(count))
    known = (ctypes.c_int * count.value)()
    _library().nvrtcGetSupportedArchs(known)
    sm = max((other for other in known if sm // 10 * 10 <= other <= sm), default=sm)
    return "sm_90a" if sm == 90 else f"sm_{sm}"


@cache
def _text(name: str) -> str:
    return f'#line 1 "{name}"\n' + (SOURCES / name).read_text("utf-8")


def source(params: Params, *files: str, prelude: str = "", **macros: object) -> str:
    """One translation unit: the macros, the common headers, `Params`, generated text, then files under `kernels/`."""
    defines = (f"#define {name} {int(value) if isinstance(value, bool) else value}" for name, value in macros.items())
    headers = _text("include/ptx.cuh"), _text("include/mma.cuh")
    return "\n".join([*defines, *headers, params.text, prelude, *map(_text, files)])


def compile_with_log(text: str, arch: str) -> tuple[bytes, str]:
    """The cubin for `arch` ("sm_89", "sm_90a"), and the compiler's report of registers and spills."""
    nvrtc = _library()
    program, size = ctypes.c_void_p(), ctypes.c_size_t()
    if nvrtc.nvrtcCreateProgram(ctypes.byref(program), text.encode(), b"w8a8.cu", 0, None, None):
        raise CompileError("NVRTC could not start")
    try:
        options = [f"--gpu-architecture={arch}".encode(), b"--std=c++17", b"--ptxas-options=-v"]
        failed = nvrtc.nvrtcCompileProgram(program, len(options), (ctypes.c_char_p * len(options))(*options))
        nvrtc.nvrtcGetProgramLogSize(program, ctypes.byref(size))
        log = ctypes.create_string_buffer(size.value + 1)
        nvrtc.nvrtcGetProgramLog(program, log)
        report = log.value.decode(errors="replace")
        if failed or nvrtc.nvrtcGetCUBINSize(program, ctypes.byref(size)):
            raise CompileError(f"NVRTC could not compile for {arch}:\n{report}")
        cubin = ctypes.create_string_buffer(size.value)
        nvrtc.nvrtcGetCUBIN(program, cubin)
        return cubin.raw, report
    finally:
        nvrtc.nvrtcDestroyProgram(ctypes.byref(program))


def compile_cubin(text: str, arch: str) -> bytes:
    """The cubin for `arch`, from the disk cache if it is there."""
    name = hashlib.sha256(f"{torch.version.cuda}\n{arch}\n{text}".encode()).hexdigest()[:32] + ".cubin"
    cubin = read_entry(name)
    if cubin is None:
        cubin, _ = compile_with_log(text, arch)
        write_entry(name, cubin)
    return cubin
