"""Evaluating a compiled model that has W8A8Attention."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from comfy.patcher_extension import WrappersMP
from comfy_api.torch_helpers import torch_compile

from ...kernels.runtime.log import log

_harmless_graphs = 0  # those of this process that were compiled with the node, or have been dropped


def is_compiled(model: Any, options: dict[str, Any]) -> bool:
    wrappers = options.get("wrappers", {}).get(WrappersMP.APPLY_MODEL, {})
    return torch_compile.COMPILE_KEY in wrappers or hasattr(model.diffusion_model, "_orig_mod")


def _graphs() -> int:
    return int(torch._dynamo.utils.counters["stats"]["unique_graphs"])


def drop_older_graphs() -> bool:
    """ComfyUI's compile node ignores transformer_options, so it would reuse a graph that was made without the node."""
    global _harmless_graphs
    if _graphs() == _harmless_graphs:
        return False
    log.info("W8A8: compiling the model again, with W8A8 Attention in it.")
    torch.compiler.reset()
    _harmless_graphs = _graphs()
    return True


@contextmanager
def compiled_pass(eagerly: bool) -> Iterator[None]:
    global _harmless_graphs
    before, can = _graphs(), hasattr(torch.compiler, "set_stance")
    try:
        with torch.compiler.set_stance("force_eager") if eagerly and can else nullcontext():
            yield
    finally:
        _harmless_graphs += _graphs() - before
