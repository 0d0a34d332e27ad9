"""Compiles Triton kernels for cards that are not here.

A test module offers a function that calls launchers on CPU tensors. It runs in a process without the interpreter,
once for each target, and every launch compiles instead.
"""

import importlib.util
import json
import os
import re
import subprocess
import sys
from pathlib import Path

KIB = 1024
# The shared memory that one block may ask for.
TARGETS = {
    "sm_80": 163 * KIB,
    "sm_86": 99 * KIB,
    "sm_89": 99 * KIB,
    "sm_90": 227 * KIB,
    "sm_120": 99 * KIB,
    "gfx1100": 64 * KIB,
    "gfx1201": 64 * KIB,
}
INTEGER_MMA = re.compile(r"mma\S*\.s32\.s8\.s8|v_wmma_i32\w*_iu8")
FLOAT_MMA = re.compile(r"mma\S*\.f32\.(b?f16|tf32|e4m3)|v_wmma_f32")


def compile_all(function, arch):
    """One record for each launch of `function(card)`: name, constants, shared, integer_mma and float_mma.

    Fails if a kernel does not compile or needs more shared memory than the target has.
    """
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, __file__, function.__code__.co_filename, function.__name__, arch]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr[-4000:]
    records = json.loads(done.stdout.splitlines()[-1])
    assert records, "nothing was launched"
    assert [record for record in records if record["shared"] > TARGETS[arch]] == []
    return records


def _compile(launcher, args, arch):
    import torch
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.runtime.jit import mangle_type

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
    return {
        "name": compiled.name,
        "constants": repr(launcher.constants),
        "shared": compiled.metadata.shared,
        "integer_mma": bool(INTEGER_MMA.search(assembly)),
        "float_mma": bool(FLOAT_MMA.search(assembly)),
    }


def _main(path, name, arch):
    sys.path.append(str(Path(__file__).parents[1]))
    from support import bootstrap

    bootstrap.load_pack()
    from comfyui_w8a8.kernels.runtime import device, triton_launch

    facts, records = device.Card(arch, arch, 64, TARGETS[arch]), []
    device.card = lambda _: facts  # before any kernel module imports it by name
    triton_launch.Launcher.__call__ = lambda self, _, grid, *args: records.append(_compile(self, args, arch))
    spec = importlib.util.spec_from_file_location("launches", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    getattr(module, name)(facts)
    print(json.dumps(records))


if __name__ == "__main__":
    _main(*sys.argv[1:])
