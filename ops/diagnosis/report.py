"""Running every check, and saying what was found as plain text and as a record."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any

import torch

from ...kernels.runtime.device import is_out_of_memory
from ...kernels.runtime.log import log, warn_once
from .. import select
from ..versions import require_torch
from .backends import CASES, FAILED, OK, Finding, Layer, OtherKernel, other_kernels
from .block import Timing, TrialBlock
from .environment import environment

JSON_VERSION = 1
GPU_SHAPE, CPU_SHAPE = (4096, 3072, 3072), (256, 1024, 1024)
WORKSPACE_BYTES = 3 << 30  # a generous bound on what the block and the default layer take on a GPU
_ERROR_LINES = 12
_HEADINGS = f"{'state':<12}{'error':>6}{'time':>12}{'speed':>9}  kernels"

Say = Callable[[str], object]


@contextmanager
def _quiet() -> Iterator[None]:
    """Trying every backend makes many fall back, which the table says better than the log would."""
    was_disabled, log.disabled = log.disabled, True
    try:
        yield
    finally:
        log.disabled = was_disabled
        warn_once.cache_clear()  # nobody saw those warnings, so a model that earns one must still get it


def _row(title: str, found: Finding | Timing, float_microseconds: float | None) -> str:
    row = f"{title:<30}{found.state:<12}"
    if found.error is not None and found.microseconds and float_microseconds:
        row += f"{found.error:>6.2%}{found.microseconds:>9.0f} us{float_microseconds / found.microseconds:>8.2f}x"
    return f"{row}  {', '.join(found.kernels)}".rstrip()


def _check_layer(device: torch.device, shape: Sequence[int], say: Say) -> tuple[dict[str, Any], list[Finding]]:
    layer = Layer(device, *shape)
    dtype, taken = str(layer.dtype).removeprefix("torch."), layer.float_microseconds
    say("One layer of {} tokens, {} outputs and {} inputs".format(*shape) + f" takes {taken:.0f} us in {dtype}.")
    say(f"{'backend':<9}{'scheme':<21}{_HEADINGS}")
    findings = []
    for backend, scheme in CASES:
        findings.append(layer.examine(backend, scheme))
        say(_row(f"{backend:<9}{scheme}", findings[-1], taken))
    return {"shape": list(shape), "dtype": dtype, "microseconds": taken}, findings


def _check_others(device: torch.device, say: Say) -> list[OtherKernel]:
    say(f"{'other kernels':<30}{'state':<12}kernels")
    others = []
    for other in other_kernels(device):
        others.append(other)
        say(f"{other.name:<30}{other.state:<12}{', '.join(other.kernels)}".rstrip())
    return others


def _time_block(device: torch.device, in_comfyui: bool, say: Say) -> tuple[dict[str, int], list[Timing]]:
    """Nothing, if the card has no room."""
    try:
        block = TrialBlock(device)
        say(f"One transformer block of {block.tokens} tokens and width {block.width}, with attention, in int8_convrot.")
        timings = block.timings(in_comfyui)
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        say("The transformer block was not timed: the GPU has too little free memory.")
        return {}, []
    say(f"{'block':<30}{_HEADINGS}")
    for timing in timings:
        say(_row(timing.name, timing, timings[0].microseconds))
    return {"tokens": block.tokens, "width": block.width}, timings


def _slower(timings: list[Timing]) -> Iterator[str]:
    plain, ours = (timing.microseconds for timing in timings[:2]) if timings else (None, None)
    if plain and ours and ours > plain:
        ratio = ours / plain
        yield f"INT8 is slower than float here: a block takes {ratio:.2f} times as long. It saves memory, not time."


def _reasons(findings: list[Finding], others: list[OtherKernel], timings: list[Timing]) -> Iterator[str]:
    """Each reason once, with all that it holds for."""
    causes: dict[tuple[str, str], dict[str, None]] = {}
    for name, state, reason, remedy in (
        *((found.backend, found.state, found.reason, found.remedy) for found in findings),
        *((found.name.partition(",")[0], found.state, found.reason, found.remedy) for found in others),
        *((found.name, found.state, found.reason, "") for found in timings),
    ):
        if state != OK:
            causes.setdefault((reason, remedy), {})[name] = None
    for (reason, remedy), names in causes.items():
        yield f"{', '.join(names)}: {reason}."
        if remedy:
            yield f"  Remedy: {remedy}"


def diagnose(
    device: torch.device,
    say: Say,
    shape: Sequence[int] | None = None,
    required: Sequence[str] = (),
    comfyui: str | None = None,
) -> dict[str, Any]:
    """What `w8a8 doctor --json` prints. `comfyui` is the version of the ComfyUI that this runs in.

    `say` gets each line of the text as soon as it is known: if a driver crashes, the last one says where.
    """
    require_torch()
    facts = environment(device, comfyui)
    for name, value in facts.items():
        say(f"{name:<15} {value}")
    with _quiet(), torch.no_grad():
        say("")
        layer, findings = _check_layer(device, shape or (GPU_SHAPE if device.type == "cuda" else CPU_SHAPE), say)
        say("")
        others = _check_others(device, say)
        say("")
        block, timings = _time_block(device, comfyui is not None, say)
        say("")

    # A layer may pass on one kernel because another has failed.
    warnings = list(dict.fromkeys(f"not using {failure.kernel}: {failure.reason}" for failure in select.failures))
    warnings += _slower(timings)
    first_error = next((failure.error for failure in select.failures if failure.error), "").splitlines()[-_ERROR_LINES:]
    working = {finding.backend for finding in findings if finding.state == OK}
    problems = [f"{backend} is required and does not run." for backend in required if backend not in working]
    if select.failures or FAILED in (*(row.state for row in findings), *(row.state for row in timings)):
        problems.append("A kernel that should run here failed.")
    for line in (
        *_reasons(findings, others, timings),
        *(f"Warning: {warning}" for warning in warnings),
        *(["First error:"] if first_error else []),
        *(f"  {line}" for line in first_error),
        " ".join(problems) or "Everything that can run here passed its check.",
    ):
        say(line)
    return {
        "version": JSON_VERSION,
        "environment": facts,
        "layer": layer,
        "backends": [asdict(finding) for finding in findings],
        "other_kernels": [asdict(other) for other in others],
        "block": {**block, "timings": [asdict(timing) for timing in timings]},
        "warnings": warnings,
        "first_error": "\n".join(first_error),
        "problems": problems,
    }
