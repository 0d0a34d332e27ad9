"""Quantize, rewrite and examine model files, and check this machine.

Exit status: 0 on success, 1 if the job failed, 2 for a wrong command line, 130 if interrupted.
"""

from __future__ import annotations

import argparse
import io
import sys
from collections.abc import Sequence
from typing import NoReturn

import torch

from ..kernels.runtime.device import disabled
from ..ops.checkpoint.container import CheckpointError
from ..ops.text import printable
from ..ops.versions import OldTorchError, pack_version, require_torch
from . import convert, doctor, inspect

# Each has `add_arguments(parser)` and `run(args) -> exit status`. Its docstring is its help.
COMMANDS = {"convert": convert, "inspect": inspect, "doctor": doctor}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(printable(message))


def main(argv: Sequence[str] | None = None) -> int:
    layout = argparse.RawDescriptionHelpFormatter
    parser = _Parser(prog="w8a8", description=__doc__, formatter_class=layout)
    parser.add_argument("--version", action="version", version=f"w8a8 {pack_version()}")
    commands = parser.add_subparsers(dest="command", required=True, title="commands")
    for name, module in COMMANDS.items():
        text = module.__doc__ or ""
        summary = text.partition("\n")[0]
        module.add_arguments(commands.add_parser(name, help=summary, description=text, formatter_class=layout))
    args = parser.parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):  # a Windows pipe cannot encode every file name
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        disabled()
    except ValueError as error:
        parser.error(str(error))
    try:
        require_torch()
        return int(COMMANDS[args.command].run(args))
    except argparse.ArgumentError as error:
        commands.choices[args.command].error(str(error))
    except (CheckpointError, OldTorchError) as error:
        print(f"w8a8 {args.command}: {error}", file=sys.stderr)
        return 1
    except torch.OutOfMemoryError:
        print(f"w8a8 {args.command}: the GPU is out of memory; free some, or add --device cpu", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print(f"\nw8a8 {args.command}: interrupted", file=sys.stderr)
        return 130
