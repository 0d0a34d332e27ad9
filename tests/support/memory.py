"""The peak memory of one call, as the kernel counts it: mapped file pages included."""

import ctypes
from pathlib import Path

import pytest

_RESET = Path("/proc/self/clear_refs")
needs_linux = pytest.mark.skipif(not _RESET.exists(), reason="reads the peak resident size from Linux's /proc")


def _status(field):
    lines = Path("/proc/self/status").read_text().splitlines()
    return 1024 * next(int(line.split()[1]) for line in lines if line.startswith(field))


def peak_growth(call):
    """The call's result, and by how many bytes the process grew at its worst."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)  # or the call could grow unseen into what earlier work has freed
    _RESET.write_text("5")
    before = _status("VmRSS")
    result = call()
    return result, _status("VmHWM") - before
