"""Whether this thread is recording a block for its fusion. It is here so that asking imports none of that."""

from __future__ import annotations

import threading
from typing import Any


class _Recording(threading.local):
    recorder: Any = None
    session: Any = None


recording = _Recording()
