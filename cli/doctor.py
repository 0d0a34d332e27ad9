"""Say which backends work here and why; check each against float, and time it.

The output is meant for pasting into a bug report. The exit code is 1 if a kernel that should run here fails, or if
a backend named by --require is unavailable.
"""

from __future__ import annotations

import argparse
import json
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict

import torch

from ..kernels.runtime.log import log
from ..ops import select
from .diagnosis import CASES, FAILED, OK, Bench, Finding, environment

JSON_VERSION = 1
_GPU_SHAPE, _CPU_SHAPE = (4096, 3072, 3072), (256, 1024, 1024)
_MOST_ELEMENTS = 1 << 29  # of one matrix, which is also held in float32
_ERROR_LINES = 12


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
        help="the layer to check and time (default: {} {} {} on a GPU)".format(*_GPU_SHAPE),
    )
    parser.add_argument(
        "--require",
        action="append",
        default=[],
        choices=list(dict.fromkeys(backend for backend, _ in CASES)),
        help="exit with 1 unless this backend runs; may be repeated",
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object instead of text")


@contextmanager
def _quiet() -> Iterator[None]:
    """Trying every backend makes many fall back, which the table says better than the log would."""
    log.disabled = True
    try:
        yield
    finally:
        log.disabled = False


def _row(finding: Finding, float_microseconds: float) -> str:
    start = f"{finding.backend:<9}{finding.scheme:<21}{finding.state:<12}"
    if finding.error is None or finding.microseconds is None:
        return start.rstrip()
    return (
        f"{start}{finding.error:>6.2%}{finding.microseconds:>9.0f} us{float_microseconds / finding.microseconds:>8.2f}x"
        f"  {', '.join(finding.kernels)}"
    )


def _advice(findings: list[Finding], warnings: list[str], first_error: list[str]) -> Iterator[str]:
    causes: dict[tuple[str, str], dict[str, None]] = {}
    for finding in findings:
        if finding.state != OK:
            causes.setdefault((finding.reason, finding.remedy), {})[finding.backend] = None
    for (reason, remedy), backends in causes.items():
        yield f"{', '.join(backends)}: {reason}."
        if remedy:
            yield f"  Remedy: {remedy}"
    yield from (f"Warning: {warning}" for warning in warnings)
    if first_error:
        yield from ("First error:", *(f"  {line}" for line in first_error))


def run(args: argparse.Namespace) -> int:
    def say(line: str = "") -> None:
        if not args.json:
            print(line, flush=True)

    device = args.device or (torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu"))
    shape = args.shape or (_GPU_SHAPE if device.type == "cuda" else _CPU_SHAPE)
    if math.prod(shape) // min(shape) > _MOST_ELEMENTS:
        raise argparse.ArgumentError(None, f"--shape: no two sizes may multiply to more than {_MOST_ELEMENTS}")
    facts = environment(device)
    for name, value in facts.items():
        say(f"{name:<16}{value}")

    findings = []
    with _quiet():
        bench = Bench(device, *shape)
        dtype = str(bench.dtype).removeprefix("torch.")
        say(
            "\nOne layer of {} tokens, {} outputs and {} inputs".format(*shape)
            + f" takes {bench.float_microseconds:.0f} us in {dtype}."
        )
        say(f"{'backend':<9}{'scheme':<21}{'state':<12}{'error':>6}{'time':>12}{'speed':>9}  kernels")
        for finding in bench.findings():
            findings.append(finding)
            say(_row(finding, bench.float_microseconds))
    # A layer may pass on one kernel because another has failed.
    warnings = list(dict.fromkeys(f"not using {failure.kernel}: {failure.reason}" for failure in select.failures))
    first_error = next((failure.error for failure in select.failures if failure.error), "").splitlines()[-_ERROR_LINES:]
    say()
    for line in _advice(findings, warnings, first_error):
        say(line)

    working = {finding.backend for finding in findings if finding.state == OK}
    problems = [f"{backend} is required and does not run." for backend in args.require if backend not in working]
    if select.failures or any(finding.state == FAILED for finding in findings):
        problems.append("A kernel that should run here failed.")
    say(" ".join(problems) or "Everything that can run here passed its check.")
    if args.json:
        result = {
            "version": JSON_VERSION,
            "environment": facts,
            "layer": {"shape": list(shape), "dtype": dtype, "microseconds": bench.float_microseconds},
            "backends": [asdict(finding) for finding in findings],
            "warnings": warnings,
            "first_error": "\n".join(first_error),
            "problems": problems,
        }
        print(json.dumps(result, indent=2))
    return int(bool(problems))
