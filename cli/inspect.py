"""Say what layout a model file holds, and whether stock ComfyUI opens it.

Reads the header and the small tensors, or with --verify all of the weights. The exit status is 0
if this pack can decode the file, whatever stock ComfyUI does with it, and 1 if it is damaged or
in an unknown format.
"""

from __future__ import annotations

import argparse
import json
from dataclasses import asdict
from pathlib import Path

from ..ops.checkpoint.summary import summarize


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", type=Path, help="a model's file, folder, index or any shard")
    parser.add_argument("--verify", action="store_true", help="also look for NaN in the large weights")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(args: argparse.Namespace) -> int:
    summary = summarize(args.file, args.verify)
    print(json.dumps(asdict(summary), indent=2) if args.json else summary)
    return 0
