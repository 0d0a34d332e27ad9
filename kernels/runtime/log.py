"""The pack's logger."""

import logging
from functools import cache

log = logging.getLogger("comfyui_w8a8")


@cache
def warn_once(message: str) -> None:
    log.warning("W8A8: %s", message)
