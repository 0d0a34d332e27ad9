"""Why something was passed over. Code decides by a reason's kind; its text is only for people."""

from __future__ import annotations

from enum import Enum, auto
from typing import NamedTuple


class Kind(Enum):
    """For a kernel or a backend. Of several, the later kind is the one to tell a user of."""

    UNSUPPORTED = auto()  # the device lacks the hardware
    UNFIT = auto()  # it does not take this shape or type
    DISABLED = auto()  # W8A8_DISABLE names it
    MISSING = auto()  # software is absent or too old
    BROKEN = auto()  # it could not be built or run
    WRONG = auto()  # its result failed the self-check


class Reason(NamedTuple):
    kind: Kind
    text: str
    remedy: str = ""

    def __str__(self) -> str:
        return f"{self.text}; {self.remedy}" if self.remedy else self.text
