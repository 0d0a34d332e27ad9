"""Compiling our CUDA sources with the NVRTC library that torch ships: no toolkit, headers or host compiler."""

from __future__ import annotations

import ctypes
import hashlib
import sys
from collections.abc import Mapping
from functools import cache
from pathlib import Path

import torch

from .disk_cache import read_entry, write_entry

SOURCES = Path(__file__).parents[1]


class CompileError(RuntimeError):
    pass


@cache
def _library() -> ctypes.CDLL:
    major = (torch.version.cuda or "").partition(".")[0]
    if not major:
        raise CompileError("this torch was built without CUDA, so it brings no NVRTC")
    home = Path(torch.__file__).parent
    if sys.platform == "win32":
        name, builtins, folders = f"nvrtc64_{major}0_0.dll", "nvrtc-builtins64_*.dll", [home / "lib"]
    else:
        name, builtins = f"libnvrtc.so.{major}", "libnvrtc-builtins.so.*"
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


def obstacle() -> str | None:
    """Why NVRTC cannot be used, or None."""
    try:
        _library()
    except CompileError as error:
        return str(error)
    return None


def source(*files: str, defines: Mapping[str, object] | None = None, prelude: str = "") -> str:
    """One translation unit: the macros, `ptx.cuh`, generated text, then the named files of `kernels/cuda`."""
    macros = (f"#define {name} {int(v) if isinstance(v, bool) else v}" for name, v in (defines or {}).items())
    shared, *texts = (
        f'#line 1 "{name}"\n' + (SOURCES / name).read_text("utf-8") for name in ("include/ptx.cuh", *files)
    )
    return "\n".join([*macros, shared, prelude, *texts])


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
