"""Quantize a model file, or rewrite another tool's INT8 file in ComfyUI's layout.

Works a layer at a time, and DST appears only once it is whole. Stock ComfyUI opens a dense
INT8 diffusion model, T5-XXL or language model; sparse, block and low-bit files need this pack.
A SRC that is already INT8 or scaled FP8 keeps its codes and its float layers, unless
--requantize is given. A GGUF SRC is decoded and quantized, and needs the gguf package.

examples:
  w8a8 convert flux1-dev.safetensors flux1-dev-int8.safetensors
  w8a8 convert wan.safetensors wan-int8.safetensors --exclude "blocks.0, *.cross_attn.*"
  w8a8 convert wan-fp8-scaled.safetensors wan-int8.safetensors --requantize
  w8a8 convert flux1-dev-Q8_0.gguf flux1-dev-int8.safetensors
"""

from __future__ import annotations

import argparse
import json
import os
import sys
from collections.abc import Callable
from dataclasses import asdict, fields
from pathlib import Path

import torch

from ..ops.checkpoint.calibration import load_calibration
from ..ops.checkpoint.container import SAFETENSORS_SUFFIXES, CheckpointError
from ..ops.checkpoint.convert import convert_file
from ..ops.convert.options import BACKENDS, GROUP_CHOICES, Options
from ..ops.schemes import SCHEMES


def add_arguments(parser: argparse.ArgumentParser) -> None:
    default = Options()
    add = parser.add_argument
    add("source", metavar="SRC", type=Path, help="a model's file, folder, index or any shard")
    add("target", metavar="DST", type=Path, help="the .safetensors file to write")
    add("--overwrite", action="store_true", help="replace DST if it exists")
    add("--requantize", action="store_true", help="decode quantized layers and apply the options to them too")
    add("--device", choices=("auto", "cpu", "cuda"), default="auto", help="where to compute (default: a GPU if any)")
    add("--json", action="store_true", help="print one JSON object, with a record for each layer")

    def option(name: str, text: str, metavar: str) -> None:
        value = getattr(default, name.replace("-", "_"))
        add(f"--{name}", type=type(value), default=value, metavar=metavar, help=f"{text} (default: {value})")

    add = parser.add_argument_group("options shared with the nodes").add_argument
    option("scheme", f"the number format: {', '.join(SCHEMES)}", "NAME")
    option("group-size", f"weights that share a scale in int4_weight and int8_weight: {', '.join(GROUP_CHOICES)}", "N")
    option("min-features", "leave layers with a smaller input or output as they are", "N")
    add("--exclude", action="append", default=[], metavar="GLOBS", help="layers to leave alone; may be repeated")
    add(
        "--overrides",
        action="append",
        default=[],
        metavar="RULES",
        help="'glob = scheme' or 'glob = float'; may be repeated",
    )
    option("backend", f"{', '.join(BACKENDS)}. Only sparse changes the file: it prunes, which costs quality", "NAME")
    option("situ", "accepted so that options carry over; it does not change the file", "MODE")
    option("sparse-min-k", "with sparse, do not prune layers with fewer input features", "N")
    option("sparse-fraction", "with sparse, the share of the eligible work to prune", "SHARE")
    add("--calibration", type=Path, metavar="FILE", help="a file from W8A8 Save Calibration or save_calibration()")
    option("sparse-rank", "with sparse and a calibration, the rank of each pruned layer's correction", "N")
    option("quality-target", "with a calibration, keep sensitive layers safer until this SNR is reached", "DB")


def run(args: argparse.Namespace) -> int:
    options, device = _options(args), _device(args.device)
    if args.target.suffix.lower() not in SAFETENSORS_SUFFIXES:
        raise argparse.ArgumentError(None, f"DST must end in .safetensors for ComfyUI to open it, unlike {args.target}")
    if os.path.isfile(args.target) and not args.overwrite:
        raise CheckpointError(args.target, "already exists; add --overwrite to replace it")
    saved, report = convert_file(
        args.source,
        args.target,
        options,
        requantize=args.requantize,
        overwrite=args.overwrite,
        device=device,
        progress=_progress,
    )
    if not args.json:
        print(report, saved, sep="\n")
        return 0
    result = {
        "path": str(saved.path),
        "size": saved.size,
        "stock_comfyui": saved.stock.name.lower(),
        "warnings": report.warnings,
        "notes": report.notes,
        "layers": [asdict(layer) for layer in report.layers],
    }
    print(json.dumps(result, indent=2))
    return 0


def _options(args: argparse.Namespace) -> Options:
    given = {field.name: getattr(args, field.name) for field in fields(Options) if hasattr(args, field.name)}
    given["calibration"] = args.calibration and load_calibration(args.calibration)
    try:
        return Options.of(**given | {"overrides": "\n".join(args.overrides)})
    except ValueError as error:
        raise argparse.ArgumentError(None, str(error)) from error


def _device(name: str) -> torch.device:
    if name == "cuda" and not torch.cuda.is_available():
        raise argparse.ArgumentError(None, "--device cuda: torch sees no GPU here")
    return torch.device("cuda" if name != "cpu" and torch.cuda.is_available() else "cpu")


def _progress(total: int) -> Callable[[], None]:
    """A counter on standard error: one line that updates on a terminal, and a line for each tenth in a log."""
    done = 0

    def step() -> None:
        nonlocal done
        done += 1
        if sys.stderr.isatty():
            print(f"\rWriting {done} of {total}", end="\n" if done == total else "", file=sys.stderr, flush=True)
        elif 10 * done // total > 10 * (done - 1) // total:
            print(f"Writing {done} of {total}", file=sys.stderr, flush=True)

    return step
