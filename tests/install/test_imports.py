"""Which way imports run, and what importing the pack may touch."""

import ast
import importlib.util
import json

import pytest

from support import bootstrap, processes

# The parts of the pack that each part may import.
ALLOWED = {"kernels": {"kernels"}, "ops": {"ops", "kernels"}, "cli": {"cli", "ops", "kernels"}}
ALLOWED["nodes"] = {"nodes", "ops", "kernels"}
HOST = ("comfy", "folder_paths", "latent_preview", "node_helpers", "nodes", "server", "execution")
NEVER = {bootstrap.PACKAGE, "ops", "kernels", "cli", "support", "tests", "benchmarks"}


def imports(path):
    """The absolute name of everything that a source file imports, at any depth."""
    package = ".".join(("pack", *path.relative_to(bootstrap.ROOT).parts[:-1]))
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


def is_allowed(part, name):
    top, second, *_ = [*name.split("."), ""]
    if top == "pack":
        return second in ALLOWED[part]
    if top in HOST or top.startswith("comfy_"):
        return part == "nodes"
    return top not in NEVER


@pytest.mark.parametrize("part", ALLOWED)
def test_imports_are_relative_and_run_one_way(part):
    found = [(path, name) for path in (bootstrap.ROOT / part).rglob("*.py") for name in imports(path)]

    assert found
    assert [f"{path.name}: {name}" for path, name in found if not is_allowed(part, name)] == []


def test_the_package_alone_imports_nothing_heavy():
    modules = processes.script("bootstrap.load_pack(); print(*sys.modules)").split()

    assert not {"torch", "triton", "comfy", "numpy"} & set(modules)


LOAD_AS_COMFYUI_DOES = """
import asyncio, json, os, torch
bootstrap.use_comfyui(cpu=True)
pack = bootstrap.load_pack()
import comfy.sd, comfy.samplers, comfy_api.latest, latent_preview, nodes

def snapshot():
    '''Every function and class of ComfyUI and torch.nn, and every method of those classes.'''
    found = {}
    for name, module in list(sys.modules.items()):
        if name.startswith(("comfy.", "comfy_kitchen", "torch.nn")) or name == "nodes":
            for key, value in list(vars(module).items()):
                if callable(value):
                    found[f"{name}.{key}"] = value
                if isinstance(value, type):
                    found.update({f"{name}.{key}.{k}": v for k, v in vars(value).items() if callable(v)})
    return found

sys.modules.update({name: None for name in sys.modules if name.partition(".")[0] == "triton"}, triton=None)
before, modules, environment = snapshot(), set(sys.modules), dict(os.environ)
gpu_calls = []
torch.cuda._lazy_init = lambda: gpu_calls.append("init")
opens = ("ctypes.dlopen", "subprocess.Popen")
sys.addaudithook(lambda event, args: event in opens and args[0] and gpu_calls.append(event))
listed = asyncio.run(asyncio.run(pack.comfy_entrypoint()).get_node_list())
[node.GET_SCHEMA() for node in listed]
after = snapshot()
print(json.dumps({
    "nodes": len(listed),
    "gpu": gpu_calls,
    "operators": [name for name in torch._C._dispatch_get_all_op_names() if name.startswith("w8a8::")],
    "replaced": [name for name, value in before.items() if after.get(name) is not value],
    "environment": sorted(set(os.environ.items()) ^ set(environment.items())),
    "modules": sorted(set(sys.modules) - modules),
}))
"""


def test_loading_the_nodes_needs_no_triton_and_changes_nothing():
    seen = json.loads(processes.script(LOAD_AS_COMFYUI_DOES).splitlines()[-1])

    assert seen["nodes"] >= 7
    assert seen["gpu"] == seen["replaced"] == seen["environment"] == []
    assert seen["operators"] == [], "registering the first operator takes longer than the rest of the import"
    heavy = ("bitsandbytes", "torch._inductor", "torch._dynamo", "cuda.")
    assert [name for name in seen["modules"] if name.startswith(heavy)] == []
