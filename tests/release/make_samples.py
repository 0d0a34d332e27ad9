"""Writes samples/ with the release whose checkout is the argument. See README.md."""

import json
import lzma
import sys
import tempfile
from dataclasses import replace
from importlib import import_module
from pathlib import Path

import torch
from safetensors.torch import save_file

sys.path.insert(0, str(Path(sys.argv[1], "tests").resolve()))
bootstrap = import_module("support.bootstrap")
pack = bootstrap.load_pack()
bootstrap.use_comfyui(cpu=True)
names = import_module("public_names")
SAMPLES, KEY = names.SAMPLES, "blocks.0.0.weight"

SPARSE = {"backend": "sparse", "sparse_min_k": 0}
OPTIONS = {
    **{name: {"scheme": name} for name in import_module("comfyui_w8a8.ops.schemes").SCHEMES},
    "fp8_static": {"scheme": "fp8_static", "calibration": True},
    "int8_weight_grouped": {"scheme": "int8_weight", "group_size": "64"},
    "int4_weight_channel": {"scheme": "int4_weight", "group_size": "channel"},
    "sparse": SPARSE,
    "sparse_corrected": SPARSE | {"calibration": True},
    **{f"sparse_{name}": SPARSE | {"scheme": name} for name in ("int8_tensor", "int8_weight", "int4_weight")},
}
STATES = ("int8_convrot", "int8_block128", "fp8_static", "int4_weight", "sparse_corrected")


def inside(name):
    return import_module(f"comfyui_w8a8.{name}")


def rewritten(weights):
    """What the release writes only when another tool's file brings it."""
    row, fp8, static = weights["int8_row"], weights["fp8_dynamic"], weights["fp8_static"]
    w, quantize = inside("ops.schemes").dequantize(row), inside("ops.schemes").quantize
    e5m2 = static.codes.float().to(torch.float8_e5m2)
    return {
        "input_gain": replace(row, input_gain=torch.rand(256) + 0.5),
        "basis": replace(row, basis=torch.linalg.qr(torch.randn(16, 16))[0].contiguous()),
        "fp8_tiles": quantize(w, replace(fp8.format, group=128)),
        "fp8_e5m2": replace(static, codes=e5m2, format=replace(static.format, variant="e5m2")),
        "fp8_float_input": replace(
            static, input_scale=None, format=replace(fp8.format, variant=inside("ops.schemes.fp8").FLOAT_INPUT)
        ),
    }


def layers(outputs):
    x, model = outputs["x"], names.network()
    state = {key: value.bfloat16() for key, value in model.state_dict().items()}
    save_file(state, SAMPLES / "float.safetensors")
    model.load_state_dict(state)
    calibration = pack.calibrate(model, lambda: model["blocks"][0](torch.randn(96, 256) * torch.rand(256) * 2))
    pack.save_calibration(calibration, SAMPLES / "calibration.safetensors", overwrite=True)

    models = {}
    for name, options in OPTIONS.items():
        models[name] = names.network()
        models[name].load_state_dict(state)
        calibrated = {"calibration": calibration} if "calibration" in options else {}
        assert pack.quantize_model(models[name], min_features=0, **options | calibrated).quantized
    weights = {name: model["blocks"][0][0].quant_weight for name, model in models.items()}
    assert weights["sparse_corrected"].down is not None
    weights |= rewritten(weights) | {"prefixed": weights["int8_convrot"], "guarded": weights["int8_convrot"]}
    for name, weight in weights.items():
        prefix = {"prefixed": "model.diffusion_model.", "guarded": "w8a8."}.get(name, "")
        path = SAMPLES / "files" / f"{name}.safetensors"
        tensors = {f"{prefix}blocks.0.0.bias": state["blocks.0.0.bias"].clone}
        save = inside("ops.checkpoint.saving").save_model
        save(path, tensors, {prefix + KEY: lambda w=weight: w}, {}, overwrite=True)
        runner = inside("ops.runner").Runner("", weight.format)
        outputs["files"][name] = runner(x, weight, state["blocks.0.0.bias"].float())

    torch.save({name: (OPTIONS[name], models[name].state_dict()) for name in STATES}, SAMPLES / "states.pt")
    modules = {name: models[name]["blocks"][0] for name in (*STATES[::2], "int8_row")}
    modules["lora"] = modules.pop("int8_row")
    side = modules["lora"][0].side = inside("ops.weights").LowRank(torch.randn(4, 256) / 16, torch.randn(32, 4))
    side.aligned(x.half())  # the copy that a run on a GPU leaves in it
    outputs["modules"] = {name: module(x) for name, module in modules.items()}
    torch.save(modules, SAMPLES / "modules.pt")


@torch.inference_mode()
def flux(outputs, folder):
    models, paths = import_module("support.models"), import_module("folder_paths")
    state = models.state_dict("flux", hidden_size=128, num_heads=1, depth_single_blocks=1)
    state = {key: value[torch.arange(len(value)) % 3] for key, value in state.items()}
    overrides = "*.img_attn = int4_weight, *.txt_attn = fp8_dynamic, *.txt_mlp = int8_block128"
    options = SPARSE | {"sparse_min_k": 640, "overrides": overrides}
    model = inside("nodes.patch").W8A8Patch.execute(import_module("support.files").stock(state), **options).result[0]
    paths.output_directory = str(folder)
    inside("nodes.save").W8A8Save.execute(model, "flux")
    (path,) = folder.glob("flux*.safetensors")
    (SAMPLES / "flux.safetensors.xz").write_bytes(lzma.compress(path.read_bytes()))
    paths.add_model_folder_path("diffusion_models", str(folder))
    model = inside("nodes.loader").W8A8Loader.execute(path.name).result[0]
    outputs["flux"] = {
        name: layer(outputs["x"].repeat(1, 4)[:, : layer.in_features])[:, -6:].clone()
        for name, layer in import_module("support.patching").layers(model).items()
    }


def workflow(definitions):
    texts = {"unet_name": "flux.safetensors", "sampler_name": "heun", "scheduler": "karras", "backend": "dequant"}
    texts |= {"exclude": "blocks.0", "overrides": "*.mlp = int8_weight", "filename_prefix": "mine/flux"}

    def unusual(position, spec):
        name, default = spec["name"], spec.get("default")
        if name in texts:
            return texts[name]
        if spec["type"] in ("INT", "FLOAT"):
            return default + position if default + position <= spec["max"] else default / 2
        return not default if spec["type"] == "BOOLEAN" else [value for value in spec["values"] if value != default][-1]

    nodes, named = [], {}
    for kind, definition in definitions.items():
        inputs, values, named[kind] = [], [], {}
        for position, spec in enumerate(definition["inputs"], 1):
            inputs.append({"name": spec["name"], "type": spec["type"], "link": None})
            if spec["type"] in names.WIDGETS:
                inputs[-1]["widget"] = {"name": spec["name"]}
                named[kind][spec["name"]] = value = unusual(position, spec)
                values += [value, "fixed"] if spec.get("control_after_generate") else [value]
        outputs = [{"name": name, "type": socket, "links": None} for socket, name in definition["outputs"]]
        place = {"id": len(nodes) + 1, "type": kind, "pos": [450 * len(nodes), 0], "size": [400, 650], "mode": 0}
        nodes.append(place | {"inputs": inputs, "outputs": outputs, "widgets_values": values})
    graph = {"last_node_id": len(nodes), "last_link_id": 0, "nodes": nodes, "links": [], "version": 0.4}
    return graph | {"extra": {"values_by_name": named}}


def write_json(name, tables):
    """One entry of each table a line."""
    lines = (f" {json.dumps(key)}: {json.dumps(value)}" for key, value in tables.items())
    text = ",\n".join(lines).replace('{"name"', '\n  {"name"').replace(" \n", "\n")
    (SAMPLES / name).write_text(f"{{\n{text}\n}}\n", encoding="utf-8")


def main(folder):
    torch.manual_seed(0)
    (SAMPLES / "files").mkdir(parents=True, exist_ok=True)
    outputs = {"x": torch.randn(4, 256), "files": {}}
    layers(outputs)
    flux(outputs, folder)
    torch.save(outputs, SAMPLES / "outputs.pt")
    record = {part: getattr(names, part)() for part in ("nodes", "python", "operators", "variables")}
    write_json("names.json", record | {"command": names.command(folder)})
    write_json("workflow.json", workflow(record["nodes"]))


with tempfile.TemporaryDirectory() as scratch:
    main(Path(scratch))
