"""Lines that a node shows above its report after each sampling run of the model that it made.

The node has long finished by then, and ComfyUI's cache may have handed its result to a node with another id. So the
node's report carries a token, and `web/report.js` puts the lines on whichever node holds that token.
"""

from __future__ import annotations

import sys
import time
import uuid
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from comfy.patcher_extension import WrappersMP
from comfy_api.latest import ui
from comfy_execution.utils import get_executing_context

from ...kernels.runtime.log import log

EVENT = "w8a8.after_run"


class SamplerRun(NamedTuple):
    """One pass of a sampler."""

    step_seconds: list[float]  # the first includes whatever is done only once


Watch = Callable[[Any], Callable[[SamplerRun], Sequence[str]]]
"""Is given the sampler's patcher before the first step. What it returns gives the lines after the last one."""


class _Follower:
    def __init__(self, watch: Watch) -> None:
        self.watch, self.token = watch, uuid.uuid4().hex

    def __call__(
        self, executor: Any, guider: Any, sigmas: Any, extra: Any, callback: Any, *args: Any, **kwargs: Any
    ) -> Any:
        finish, times = self.watch(guider.model_patcher), [time.perf_counter()]

        def timed(*progress: Any, **named: Any) -> Any:
            times.append(time.perf_counter())
            return None if callback is None else callback(*progress, **named)

        samples = executor(guider, sigmas, extra, timed, *args, **kwargs)
        self._publish(finish(SamplerRun([end - start for start, end in pairwise(times)])))
        return samples

    def _publish(self, lines: Sequence[str]) -> None:
        for line in lines:
            log.info("W8A8: %s", line)
        # Scripts sample without a server, and importing one would be slow.
        server = getattr(getattr(sys.modules.get("server"), "PromptServer", None), "instance", None)
        if server is not None and (context := get_executing_context()) is not None:
            message = {"token": self.token, "lines": lines, "node": context.node_id, "prompt_id": context.prompt_id}
            server.send_sync(EVENT, message, server.client_id)


def follow(patcher: Any, key: str, watch: Watch) -> None:
    """Have `watch` see every run of this patcher and of its later clones. A cancelled or failed run gives no lines."""
    patcher.add_wrapper_with_key(WrappersMP.SAMPLER_SAMPLE, key, _Follower(watch))


class Shown(ui.PreviewText):  # type: ignore[misc]
    """A node's `ui`: its report, and room for the lines of the last `follow(patcher, key, ...)`, if there was one."""

    def __init__(self, text: str, patcher: Any, key: str) -> None:
        super().__init__(text)
        self._tokens = [follower.token for follower in patcher.get_wrappers(WrappersMP.SAMPLER_SAMPLE, key)[-1:]]

    def as_dict(self) -> dict[str, Any]:
        return {**super().as_dict(), **({"w8a8_token": self._tokens} if self._tokens else {})}
