"""Compiles Triton kernels for cards that are not here, all in one process, which must not have the interpreter on.

A test module offers a function that launches kernels on CPU tensors. It is called for each card, and every launch
compiles instead.
"""

import importlib.util
import json
import re
import sys
from pathlib import Path

INTEGER_MMA = re.compile(r"mma\S*\.s32\.s8\.s8|v_wmma_i32\w*_iu8")
FLOAT_MMA = re.compile(r"mma\S*\.f32\.(b?f16|tf32|e4m3)|v_wmma_f32")


def compile_all(function, archs):
    """For each of `archs`, a record of each launch of `function(card)`."""
    from support import processes

    return json.loads(
        processes.python(__file__, function.__code__.co_filename, function.__name__, *archs).splitlines()[-1]
    )


def _compile(launcher, args, arch):
    import torch
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.runtime.jit import mangle_type

    from support import machine_code

    kernel = launcher.kernel
    constants = {name: value for name, value in launcher.constants.items() if name in kernel.arg_names}
    options = {name: value for name, value in launcher.constants.items() if name not in constants}
    signature, attributes = {}, {}
    for index, (parameter, arg) in enumerate(zip(kernel.params, args, strict=False)):
        number = arg.data_ptr() if isinstance(arg, torch.Tensor) else arg
        specialized = type(number) is int and not parameter.do_not_specialize
        if arg is None or (specialized and number == 1):
            constants[parameter.name] = arg
        else:
            signature[parameter.name] = mangle_type(arg)
            if specialized and number % 16 == 0:
                attributes[(index,)] = [["tt.divisibility", 16]]
            if arch.startswith("gfx") and isinstance(arg, torch.Tensor):  # as for any storage of under 2 GiB
                attributes.setdefault((index,), []).append(["tt.pointer_range", 32])
    signature = {name: signature.get(name, "constexpr") for name in kernel.arg_names}
    target = GPUTarget("cuda", int(arch[3:]), 32) if arch.startswith("sm_") else GPUTarget("hip", arch, 32)
    compiled = triton.compile(triton.compiler.ASTSource(kernel, signature, constants, attributes), target, options)
    assembly = compiled.asm["ptx" if target.backend == "cuda" else "amdgcn"]
    loop = {}
    if compiled.name == "_gemm_kernel" and target.backend == "cuda" and target.arch != 90:
        loop = machine_code.main_loop(compiled.asm["cubin"], "IMMA" if args[0].dtype == torch.int8 else "QMMA")
    spills = re.search(r"\.vgpr_spill_count:\s+(\d+)", assembly)
    if compiled.name == "_attention_kernel" and target.backend == "cuda":
        loop = machine_code.main_loop(compiled.asm["cubin"], "MUFU")
    return {
        "spilled_registers": int(spills[1]) if spills else 0,  # on a Radeon
        "fp8": args[0].dtype == torch.float8_e4m3fn,
        "spills_in_loop": loop.get("LDL", 0) + loop.get("STL", 0),
        "name": compiled.name,
        "constants": repr(launcher.constants),
        "shared": compiled.metadata.shared,
        "integer_mma": bool(INTEGER_MMA.search(assembly)),
        "float_mma": bool(FLOAT_MMA.search(assembly)),
    }


def _leave_amd_code_unlinked():
    """Older Tritons link it with ROCm's own linker, which is not here. Only the assembly is read."""
    from triton.backends import backends

    amd = backends["amd"].compiler
    if hasattr(amd, "path_to_rocm_lld"):
        amd.hash, amd.make_hsaco = lambda _: "unlinked", staticmethod(lambda *_: b"")


def _main(path, name, *archs):
    sys.path.append(str(Path(__file__).parents[1]))
    from support import bootstrap

    bootstrap.load_pack()
    from comfyui_w8a8.kernels.runtime import device, triton_launch
    from support.kernels import CARDS

    _leave_amd_code_unlinked()
    records = {}
    device._read_card = lambda _: CARDS[arch]
    triton_launch.Launcher.__call__ = lambda self, _, grid, *args: records[arch].append(_compile(self, args, arch))
    spec = importlib.util.spec_from_file_location("launches", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    for arch in archs:
        records[arch] = []
        getattr(module, name)(CARDS[arch])
    print(json.dumps(records))


if __name__ == "__main__":
    _main(*sys.argv[1:])
