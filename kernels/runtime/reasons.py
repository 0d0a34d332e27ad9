"""Why something was passed over. Code decides by a reason's kind; its text is only for people."""

from __future__ import annotations

from enum import Enum, auto
from typing import NamedTuple


class Kind(Enum):
    # A kernel or a backend:
    UNSUPPORTED = auto()  # the device lacks the hardware
    MISSING = auto()  # software is absent or too old
    DISABLED = auto()  # W8A8_DISABLE names it
    UNFIT = auto()  # it does not take this shape or type
    BROKEN = auto()  # it could not be built or run
    WRONG = auto()  # its result failed the self-check


class Reason(NamedTuple):
    kind: Kind
    text: str
    remedy: str = ""

    def __str__(self) -> str:
        return f"{self.text}; {self.remedy}" if self.remedy else self.text
