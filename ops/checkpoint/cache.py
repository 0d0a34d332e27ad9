"""Keeping the codes that a loader has made on disk, for the next start.

An entry holds those codes and what they lost, and nothing else. The source is opened, checked and planned at every
start, so the model and the report come out the same with an entry or without.
"""

from __future__ import annotations

import hashlib
import json
import zlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from ...kernels.runtime.device import disabled
from ...kernels.runtime.disk_cache import read_entry, write_entry
from ...kernels.runtime.log import log
from ..convert.losses import Loss
from ..convert.pipeline import Conversion
from ..convert.report import format_bytes
from ..convert.weight import recipe
from ..text import printable
from ..weights import TENSOR_FIELDS, QuantWeight
from .cache_folder import Cancel, NotCachedError, Slot, digest, is_whole, size_limit
from .config import config_tensor
from .container import CheckpointError, Span, TensorFile, raw_bytes, stamp_of
from .pack_layout import stored_bytes
from .writer import WriteError, write_tensors

VERSION = 1
_LOSSES = "losses"
_PROBES, _PROBE_BYTES = 64, 4096
_HEADER_BYTES = 4096  # for one layer, at most
_ROOT = Path(__file__).parents[2]
# The code that finds a layer's weight, rounds it and packs it.
_QUANTIZER = (
    *("ops/calibration/*", "ops/checkpoint/*", "ops/convert/*", "ops/schemes/*", "ops/sparsity.py", "ops/weights.py"),
    *("kernels/blockscale/*", "kernels/include/*", "kernels/quantize/*", "kernels/sparse/*", "kernels/weight_only/*"),
    "nodes/host/files/*",
)


def _code_digest() -> str:
    paths = (path for pattern in _QUANTIZER for path in sorted(_ROOT.glob(pattern)))
    sources = (path.read_bytes() for path in paths if path.suffix in (".py", ".cu", ".cuh"))
    return hashlib.sha256(b"".join(sources)).hexdigest()


_CODE = _code_digest()  # now: the pack may be updated on disk while this process runs


class Host(NamedTuple):
    """What the cache needs from the program that loads the model."""

    version: str  # of the code that says which of a file's weights is which layer's
    device: torch.device  # where codes are made
    pinned: bool  # weights may go there through pinned memory
    map: Callable[[Path], Mapping[str, Tensor]]  # opens a file as it opens models; raises CheckpointError
    begin: Callable[[], Callable[[], object]]  # makes room on the device, and returns what to call at each layer
    cancel: Cancel
    boot: int  # differs after the computer has been restarted


def use_cache(conversion: Conversion, source: TensorFile, host: Host) -> str:
    """Give the conversion its new codes from an entry, which is written first if need be. Returns the report's line.

    If the cache cannot be used, the report gets a warning and the conversion is left as it was.
    """
    if not conversion.pending:
        return "Cache: not needed, since no layer had to be quantized."
    device = torch.cuda.get_device_name(host.device) if host.device.type == "cuda" else host.device.type
    plans = [conversion.plans[name] for name in conversion.pending]
    files = [path.resolve() for path in source.stamps]
    slot = Slot.of(files[0], digest(files, recipe(plans, conversion.options), _calibration(conversion), device))
    software = VERSION, _CODE, str(torch.__version__), sorted(disabled()), host.version
    state = digest(*software, _fingerprint(source.stamps))
    try:
        limit = size_limit()
        entry, how = _find_or_write(conversion, slot, state, limit, host)
    except (NotCachedError, WriteError, OSError) as error:
        fault = error.__cause__ if isinstance(error, WriteError) and error.__cause__ else error
        message = (
            f"The model was not cached in {slot.folder.parent}: {getattr(fault, 'strerror', None) or fault}. "
            "It is loaded all the same. W8A8_CACHE_DIR names another folder."
        )
        log.warning("W8A8: %s", printable(message))
        conversion.report.warn(message, logged=True)
        return f"Cache: {slot.folder.parent} holds {format_bytes(slot.total_bytes())}."
    slot.touch()
    slot.trim_others(limit)
    return (
        f"Cache: {how} {entry} ({format_bytes(slot.nbytes)}). "
        f"All cached models take {format_bytes(slot.total_bytes())} of at most {format_bytes(limit)}."
    )


def _find_or_write(conversion: Conversion, slot: Slot, state: str, limit: float, host: Host) -> tuple[Path, str]:
    """The entry that the conversion now has its codes from, and the words for how it came to be."""
    tried: set[Path] = set()

    def find() -> Path | None:
        for entry in slot.entries(state):
            if entry not in tried and _is_sound(entry, host) and _take(conversion, entry, host):
                return entry
            tried.add(entry)
        return None

    if entry := find():
        return entry, "read"
    with slot.held(host.cancel):
        if entry := find():  # another server has just written it
            return entry, "read"
        stale = any(path.suffix != ".partial" for path in slot.files())
        slot.clear()
        slot.make_room(_size(conversion), limit)
        try:
            entry = slot.publish(_write(conversion, slot.draft(), host), state, host.cancel)
        finally:
            slot.clear(".partial")
        _is_sound(entry, host, checked=True)
        if not _take(conversion, entry, host):
            slot.clear()
            raise NotCachedError("the file was written, but cannot be opened")
    return entry, f"replaced {'a damaged' if tried else 'an outdated'} entry with" if stale else "wrote"


def _is_sound(entry: Path, host: Host, checked: bool = False) -> bool:
    """Its checksum is taken unless it has passed, as it is now, since the computer was started.

    A write or a new file shows in its times or its number. What a power cut has lost shows only in the checksum.
    """
    try:
        status = entry.stat()
        mark = digest(host.boot, entry.name, status.st_ino, _fingerprint({entry: stamp_of(status)})).encode()
    except (OSError, CheckpointError):
        return False
    name = f"checked-{digest(entry.parent)}"
    if read_entry(name) != mark:
        if not (checked or is_whole(entry, host.cancel)):
            return False
        write_entry(name, mark)
    return True


def _write(conversion: Conversion, path: Path, host: Host) -> Path:
    """No layer is kept, so the model is never in RAM."""
    names, step = conversion.pending, host.begin()

    def tensors() -> Iterator[tuple[str, Tensor]]:
        losses = {}
        for name in names:
            step()
            weight, losses[name] = conversion.quantize(name, host.device)
            yield from ((f"{name}.{field}", tensor) for field, tensor in weight.tensors().items())
        yield _LOSSES, config_tensor(losses)

    keys = [_LOSSES, *(f"{name}.{field}" for name in names for field in TENSOR_FIELDS)]
    with conversion.reading_ahead(host.device, host.pinned):
        write_tensors(path, tensors(), keys, {}, durable=False)  # the checksum notices a power cut
    return path


def _take(conversion: Conversion, entry: Path, host: Host) -> bool:
    try:
        tensors = host.map(entry)
    except CheckpointError:  # another server has deleted it
        return False
    for name, loss in json.loads(bytes(tensors[_LOSSES].tolist())).items():
        fields = {field: tensors[key] for field in TENSOR_FIELDS if (key := f"{name}.{field}") in tensors}
        fmt = conversion.plans[name].format
        assert fmt is not None
        conversion.ready[name] = QuantWeight(fmt, **fields), loss and Loss(*loss)
    return True


def _size(conversion: Conversion) -> int:
    """The entry will be no larger."""
    options, size = conversion.options, 0
    for name in conversion.pending:
        fmt = conversion.plans[name].format
        assert fmt is not None
        rank = options.sparse_rank if fmt.sparse and options.calibration else 0
        size += stored_bytes(fmt) + 2 * rank * (fmt.out_features + fmt.in_features) + _HEADER_BYTES
    return size


def _fingerprint(stamps: Mapping[Path, tuple[int, int]]) -> list[object]:
    """Copies and archives keep a file's time, and a model's finetunes have its size. So some content counts too."""
    facts: list[object] = []
    for path, stamp in stamps.items():
        size, crc = stamp[0], 0
        for start in range(0, size, size // _PROBES + 1):
            probe = Span(path, stamp, start, torch.uint8, (min(_PROBE_BYTES, size - start),))
            crc = zlib.crc32(raw_bytes(probe()), crc)
        facts += stamp, path.stat().st_ctime_ns, crc
    return facts


def _calibration(conversion: Conversion) -> list[object]:
    """All that quantizing reads of it. What planning reads shows in the plans."""
    calibration = conversion.options.calibration
    facts: list[object] = []
    for name, stats in sorted(calibration.layers.items()) if calibration else ():
        crc = 0
        for tensor in (*stats.samples, stats.excerpt):
            if tensor is not None and tensor.numel():
                crc = zlib.crc32(raw_bytes(tensor.cpu().contiguous()), crc)
        facts += name, stats.peak, stats.rows, crc
    return facts
