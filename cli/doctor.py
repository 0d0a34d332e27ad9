"""Say which backends work here and why; check each against float, and time it.

It also times a transformer block in float, with W8A8 and with ComfyUI's own INT8.

The output is meant for pasting into a bug report. The exit code is 1 if a kernel that should run here fails, or if
a backend named by --require is unavailable.
"""

from __future__ import annotations

import argparse
import json
import math

import torch

from ..ops.diagnosis.backends import CASES
from ..ops.diagnosis.report import GPU_SHAPE, diagnose

_MOST_ELEMENTS = 1 << 29  # of one matrix, which is also held in float32


def _size(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def _device(text: str) -> torch.device:
    try:
        probe = torch.zeros(1, device=text)
        probe.cpu()
    except (RuntimeError, AssertionError, ImportError) as error:  # which one depends on the kind of device
        raise argparse.ArgumentTypeError(f"{text!r} cannot be used: {str(error).splitlines()[0]}") from None
    return probe.device


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", type=_device, help="such as cuda:1 or cpu (default: the first GPU, else the CPU)")
    parser.add_argument(
        "--shape",
        type=_size,
        nargs=3,
        metavar=("TOKENS", "OUTPUTS", "INPUTS"),
        help="the layer to check and time (default: {} {} {} on a GPU)".format(*GPU_SHAPE),
    )
    parser.add_argument(
        "--require",
        action="append",
        default=[],
        choices=list(dict.fromkeys(backend for backend, _ in CASES)),
        help="exit with 1 unless this backend runs; may be repeated",
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object instead of text")


def run(args: argparse.Namespace) -> int:
    def say(line: str) -> None:
        if not args.json:
            print(line, flush=True)

    device = args.device or (torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu"))
    if args.shape and math.prod(args.shape) // min(args.shape) > _MOST_ELEMENTS:
        raise argparse.ArgumentError(None, f"--shape: no two sizes may multiply to more than {_MOST_ELEMENTS}")
    result = diagnose(device, say, args.shape, args.require)
    if args.json:
        print(json.dumps(result, indent=2))
    return int(bool(result["problems"]))
