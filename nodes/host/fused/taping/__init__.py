"""Fusion taken from a block's own forward, whatever model it is from. See docs/fusion.md.

One call is recorded while its work is fused. Later calls of such blocks run that tape, for as long as all that the
forward's Python could have seen is the same.
"""

from __future__ import annotations

from typing import Any

import comfy.model_management
import torch
from torch import Tensor, nn
from torch.nn.modules import module as registry

from .....kernels.runtime.device import is_capturing
from .....kernels.runtime.memory import unrecorded
from .. import journal
from .record import Recording, record
from .signature import Reads, describe_arguments, describe_options
from .tape import Diverged, Log

_MOST_TAPES = 512  # for one kind of block. A U-Net with patches needs one for each block and size.
_SPARE_RECORDINGS = 24  # in a run, beyond two for each block. One takes as long as some dozens of calls.
_UNSETTLED = "their arguments or their patches' answers keep changing"
_FEW_TOKENS = 4  # as when text is generated, where each call would need a tape of its own


def _obstacle(args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
    x = args[0] if args else next(iter(kwargs.values()), None)
    if isinstance(x, Tensor) and x.shape[:-1].numel() <= _FEW_TOKENS:
        return "they get only a few tokens"
    if torch.is_grad_enabled() or comfy.model_management.in_training:
        return "the model is being trained"
    if registry._global_forward_hooks or registry._global_forward_pre_hooks:
        return "every module has a hook"
    return "autocast is on" if torch._C._is_any_autocast_enabled() else None


def _is_captured(objects: list[Any]) -> bool:
    return any(isinstance(x, Tensor) and is_capturing(x.device) for x in objects)


class TapedForward:
    """Runs blocks of one kind. Returns NotImplemented where their own forward has to."""

    def __init__(self) -> None:
        # By the arguments, by which options were read, and by what those held. The newest comes first.
        self._recordings: dict[Any, dict[Reads, dict[Any, list[Recording]]]] = {}
        self._count = 0
        self._verified: set[Any] = set()
        self._distrusted: dict[Any, str] = {}  # operations whose rule has failed, and how
        self._fault: str | None = None
        self._run, self._spare, self._unsettled = journal.runs.count, _SPARE_RECORDINGS, False

    def run(self, block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        entry = journal.entry(block)
        if self._run != journal.runs.count:
            if self._unsettled:  # or the last run would decide what this one fuses
                self._forget()
            self._run, self._spare, self._unsettled = journal.runs.count, _SPARE_RECORDINGS, False
        if reason := _obstacle(args, kwargs) or self._fault or (entry.gave_up and _UNSETTLED):
            entry.outcomes.add(journal.Outcome(unfused=reason))
            return NotImplemented
        facts, objects, options = describe_arguments(args, kwargs)
        log: Log = []
        if found := self._find(block, entry.recording, facts, objects, options):
            recording, modules, objects = found
            entry.recording = recording
            entry.outcomes.add(recording.outcome)
            if recording.tape is None:
                return NotImplemented
            try:
                return recording.tape(objects, modules, log)
            except Diverged as diverged:
                if not diverged.restartable or (log and _is_captured(objects)):
                    self._fault = "a module or an attention function returns values of changing form"
                    raise RuntimeError(
                        f"W8A8: in {type(block).__name__}, {self._fault}, which a fused block cannot follow. "
                        "Run the workflow again, and such blocks will run unfused. Or turn fuse_blocks off."
                    ) from None
            self._unsettled = True
            if self._spare <= 0:
                entry.gave_up = True
        if _is_captured(objects):  # recording reads values
            return NotImplemented
        if not found and self._spare <= 0:
            entry.gave_up = self._unsettled = True
            return self.run(block, args, kwargs)
        with unrecorded():  # its allocations differ from the tape's
            return self._record(block, args, kwargs, log, entry)

    def _forget(self) -> None:
        self._recordings, self._count = {}, 0

    def _find(self, block: nn.Module, preferred: Any, facts: Any, arguments: list[Any], options: list[Any]) -> Any:
        for reads, by_options in [*self._recordings.get(facts, {}).items()]:  # each GPU's thread may add to it
            objects = arguments.copy()
            recordings = by_options.get(describe_options(options, reads, objects), ())
            for recording in (preferred, *recordings) if preferred in recordings else recordings:
                usable = recording.run in (None, self._run)
                if usable and (modules := recording.match(block, objects)) is not None:
                    return recording, modules, objects
        return None

    def _record(
        self, block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], answers: Log, entry: journal.BlockHistory
    ) -> Any:
        facts, objects, _ = describe_arguments(args, kwargs)
        case = tuple((x.dtype, x.device, x.dim()) if isinstance(x, Tensor) else type(x) for x in objects)
        verifying = case not in self._verified
        result, recording, reads, read = record(block, args, kwargs, answers, self._distrusted, verifying)
        self._verified.add(case)
        entry.outcomes.add(recording.outcome)
        if verifying and recording.tape is not None:  # the comparisons are on this tape, so the next call makes another
            return result
        if self._count >= _MOST_TAPES:
            self._forget()
        others = self._recordings.setdefault(facts, {}).setdefault(reads, {}).setdefault(read, [])
        others[:] = recording, *(other for other in others if other.run in (None, self._run))
        self._count += 1
        entry.recording, entry.recordings = recording, entry.recordings + 1
        self._spare -= entry.recordings > 2
        return result
