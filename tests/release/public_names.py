"""Reads the public names from whichever version of the pack is loaded. Lists are ordered, and dicts are not."""

import argparse
import asyncio
import contextlib
import dataclasses
import importlib
import inspect
import io
import json
from pathlib import Path
from unittest import mock

import torch
from torch import nn

import comfyui_w8a8 as pack
from comfyui_w8a8.cli.main import main
from comfyui_w8a8.ops import sparsity

SAMPLES = Path(__file__).with_name("samples")
LIBRARY = ("block", "dense", "fp8", "linear", "operands", "sparse", "weight_only")
WIDGETS = ("COMBO", "INT", "FLOAT", "STRING", "BOOLEAN")
HOST_MENUS = ("unet_name", "sampler_name", "scheduler")  # ComfyUI fills these


def network():
    return nn.ModuleDict({"blocks": nn.ModuleList([nn.Sequential(nn.Linear(256, 32))])}).requires_grad_(False)


def nodes():
    def described(name, kind, settings, optional):
        kept = {key: settings[key] for key in ("default", "min", "max", "control_after_generate") if key in settings}
        if kind == "COMBO" and name not in HOST_MENUS:
            kept["values"] = dict.fromkeys(settings["options"])
        return {"name": name, "type": kind, "optional": optional, **kept}

    return {
        node.GET_SCHEMA().node_id: {
            "inputs": [
                described(name, *spec, group == "optional")
                for group in ("required", "optional")
                for name, spec in node.INPUT_TYPES().get(group, {}).items()
            ],
            "outputs": list(zip(node.RETURN_TYPES, node.RETURN_NAMES, strict=True)),
            "is_output": node.OUTPUT_NODE,
        }
        for node in asyncio.run(asyncio.run(pack.comfy_entrypoint()).get_node_list())
    }


def _parameters(function):
    """Those that can be given by position are a list."""
    by_position, by_keyword = [], {}
    for p in inspect.signature(function).parameters.values():
        optional = p.default is not p.empty or p.kind in (p.VAR_KEYWORD, p.VAR_POSITIONAL)
        described = {"name": p.name, "optional": optional} | ({} if p.default is p.empty else {"is": repr(p.default)})
        if p.kind in (p.KEYWORD_ONLY, p.VAR_KEYWORD):
            by_keyword[p.name] = described
        else:
            by_position.append(described)
    return {"by_position": by_position, "by_keyword": by_keyword}


def python():
    layer = pack.QuantLinear
    functions = [getattr(pack, name) for name in pack.__all__]
    functions += [layer.from_linear, layer.forward, sparsity.compress, sparsity.expand, main]
    model = network()
    report = pack.quantize_model(model, min_features=0)

    def attributes(value, without=()):
        return dict.fromkeys(name for name in dir(value) if name[0] != "_" and name not in without)

    return {
        "functions": {function.__qualname__: _parameters(function) for function in functions},
        "layer": attributes(model["blocks"][0][0], dir(nn.Module())),
        "report": attributes(report, ("add_float", "add_loss", "add_quantized")),  # those served the conversion
        "report_fields": [field.name for field in dataclasses.fields(report)],
        "record_fields": [field.name for field in dataclasses.fields(report.layers[0])],
    }


def operators():
    modules = {name: importlib.import_module(f"comfyui_w8a8.ops.library.{name}") for name in LIBRARY}
    importlib.import_module("comfyui_w8a8.ops.qk_rope")

    def described(name):
        schema = getattr(torch.ops.w8a8, name).default._schema
        arguments = [
            {"name": a.name, "type": str(a.type), "optional": a.has_default_value(), "is": repr(a.default_value)}
            | {"written": bool(a.alias_info and a.alias_info.is_write), "by_keyword": a.kwarg_only}
            for a in schema.arguments
        ]
        return {"arguments": arguments, "returns": ", ".join(str(result.type) for result in schema.returns)}

    names = [name.removeprefix("w8a8::") for name in torch._C._dispatch_get_all_op_names() if name.startswith("w8a8::")]
    return {
        "modules": {
            name: {key: op._qualname for key, op in vars(module).items() if isinstance(op, torch.library.CustomOpDef)}
            for name, module in modules.items()
        },
        "schemas": {name: described(name) for name in sorted(names)},
    }


def _run(*arguments):
    """The exit status and the output."""
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(io.StringIO()):
        try:
            return main([str(argument) for argument in arguments]), out.getvalue()
        except SystemExit as exit:
            return exit.code, ""


def _flags():
    with mock.patch.object(argparse.ArgumentParser, "parse_args", autospec=True, side_effect=SystemExit) as parse:
        _run()
    (commands,) = (action.choices for action in parse.call_args.args[0]._actions if isinstance(action.choices, dict))

    def described(action):
        kind = {"action": type(action).__name__, "count": action.nargs, "optional": not action.required}
        return kind | {"is": repr(action.default), "values": dict.fromkeys(action.choices or ())}

    return {
        name: {
            "by_position": [described(action) for action in parser._actions if not action.option_strings],
            "flags": {flag: described(action) for action in parser._actions for flag in action.option_strings},
        }
        for name, parser in commands.items()
    }


def _keys(value):
    if isinstance(value, dict):
        return {key: _keys(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_keys(item) for item in value[:1] if isinstance(item, dict)]
    return None


def command(folder):
    source, target = SAMPLES / "float.safetensors", folder / "out.safetensors"
    convert = "convert", source, target, "--device", "cpu", "--min-features", "0"
    doctor = "doctor", "--device", "cpu", "--shape", "8", "128", "256"
    runs = {"convert": _run(*convert, "--json"), "inspect": _run("inspect", target, "--json")}
    runs["doctor"] = _run(*doctor, "--json")
    keys = {name: _keys(json.loads(output)) for name, (_, output) in runs.items()}
    for package in ("triton", "bitsandbytes", "comfy-kitchen"):  # listed where they are installed
        keys["doctor"]["environment"].pop(package, None)
    runs["convert onto a file"] = _run(*convert)
    runs["convert with an unknown scheme"] = _run(*convert, "--scheme", "int3")
    runs["inspect a missing file"] = _run("inspect", folder / "missing.safetensors")
    runs["doctor without a required backend"] = _run(*doctor, "--require", "tc")
    runs["no command"] = _run()
    with mock.patch("json.dumps", side_effect=KeyboardInterrupt):
        runs["interrupted"] = _run("inspect", target, "--json")
    return {"arguments": _flags(), "json": keys, "exit_status": {name: status for name, (status, _) in runs.items()}}


def variables():
    """Those that the source names as a string."""
    root = Path(pack.__file__).parent
    parts = [
        path for part in ("kernels", "ops", "cli", "nodes", "tests/support") for path in (root / part).rglob("*.py")
    ]
    text = "".join(path.read_text(encoding="utf-8") for path in (root / "dev", *parts))
    released = "W8A8_AUTOTUNE", "W8A8_CACHE_DIR", "W8A8_PYTHON", "W8A8_CHROMIUM"
    return {name: None for name in released if f'"{name}"' in text}
