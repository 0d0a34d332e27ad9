"""What an attention call is not told: which run, step and block it belongs to."""

from __future__ import annotations

import copy
import inspect
import threading
from collections import Counter
from collections.abc import Hashable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from comfy.patcher_extension import WrappersMP
from torch import Tensor, nn

from ...ops.attention.run import Router, Settings
from .attention_compile import compiled_pass, drop_older_graphs, is_compiled

KEY = "w8a8_attention"
SLOT = "optimized_attention_override"
UNWRITTEN = "w8a8_unwritten"  # the keyword that brings an `Unwritten` to an override whose class has `w8a8_folds`
_MODULE_CALL = nn.Module.__call__.__code__
_thread = threading.local()  # ComfyUI's multi-GPU node runs a copy of the model in each thread


def block_names(network: nn.Module) -> dict[int, str]:
    """Every numbered module that has parts, by its id. A compiled one has the name of what it wraps."""
    named = ((name.replace("_orig_mod.", "").removesuffix("._orig_mod"), m) for name, m in network.named_modules())
    return {id(m): name for name, m in named if name.rpartition(".")[2].isdigit() and m._modules}


class _Sampling:
    """What the passes of one run share."""

    def __init__(self, settings: Settings) -> None:
        self.run = Router(settings)
        self.early = settings.exact_steps > 0
        self.names: dict[int, dict[int, str]] = {}  # for each copy of the model
        self.order: list[str] | None = None  # the block of each call of a compiled model's first pass


class Pass:
    """One evaluation of the model, for one prompt or a batch of several."""

    def __init__(self, sampling: _Sampling, names: dict[int, str], prompts: Hashable = ()) -> None:
        self.run, self.names, self.order = sampling.run, names, sampling.order or []
        self.reason = "the step is one of exact_steps" if sampling.early else ""
        self.blocks: list[str] = []
        self._prompts = prompts
        self._turns: Counter[str] = Counter()

    def place(self) -> tuple[str, Hashable]:
        """The block that is calling, and its turn: the prompts, and how often it has called before in this pass."""
        index = len(self.blocks)
        block = self.calling_block() or (self.order[index] if index < len(self.order) else f"call {index + 1}")
        self.blocks.append(block)
        self._turns[block] += 1
        return block, (self._prompts, self._turns[block] - 1)

    @property
    def position(self) -> Hashable:
        """Equal where the calls that follow go the same ways."""
        return id(self.run), self.reason, self._prompts, len(self.blocks)

    def note(self, blocks: list[str]) -> None:
        self.blocks += blocks
        self._turns.update(blocks)

    def calling_block(self) -> str | None:
        # From the stack. Only some models set `block_index`, and hooks would make torch.compile start again each run.
        frame = inspect.currentframe()
        while frame is not None:
            if frame.f_code is _MODULE_CALL:
                module = frame.f_locals.get("self")
                inner = getattr(module, "_modules", {}).get("_orig_mod", module)
                if name := self.names.get(id(inner)):
                    return name
            frame = frame.f_back
        return None


class Rehearsal:
    """The attention calls of a CUDA graph, whose capture counts for nothing and whose every replay counts.

    `start` is how many calls the pass had made before the work that is captured.
    """

    def __init__(self, now: Pass, start: int) -> None:
        self._pass, self._run, self._start = copy.copy(now), now.run, start
        self._pass.run, self._pass.blocks, self._pass._turns = now.run.unguarded(), [], Counter()
        self._pass.note(now.blocks[:start])

    def __enter__(self) -> None:
        self._outer, _thread.now = _thread.now, self._pass

    def __exit__(self, *_: object) -> None:
        _thread.now = self._outer
        self._pass.run.forget_idle_sites()

    def holds(self) -> bool:
        """Whether each call would still go to the same kernel."""
        return all(self._run.sites[key].level is site.level for key, site in self._pass.run.sites.items())

    def is_due(self) -> bool:
        """Whether the guard has to see the next calls."""
        return any(self._run.sites[key].is_due for key in self._pass.run.sites)

    def count(self) -> None:
        self._run.add(self._pass.run)
        _thread.now.note(self._pass.blocks[self._start :])


class Tracker:
    """The wrapper around each evaluation of a model that has the node. It holds none of the model's modules."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.last_run: Router | None = None
        self._sampling: _Sampling | None = None
        self._recompiled = False

    def start(self) -> None:
        self._sampling = _Sampling(self.settings)

    def finish(self) -> Router:
        self.last_run, self._sampling = self.sampling().run, None
        return self.last_run

    def sampling(self) -> _Sampling:
        """Outside a sampler nothing is remembered, so the guard checks every call."""
        return self._sampling or _Sampling(self.settings)

    def __call__(self, executor: Any, x: Any, sigma: Tensor, *args: Any, **kwargs: Any) -> Any:
        sampling, model = self.sampling(), executor.class_obj
        options = args[3] if len(args) > 3 else kwargs.get("transformer_options", {})
        if sampling.early:  # it waits for the GPU, so not at later steps
            sigmas = options.get("sample_sigmas")
            step = None if sigmas is None else int((sigmas.to(sigma.device) - sigma.max()).abs().argmin())
            sampling.early = step is not None and step < self.settings.exact_steps
        if id(model) not in sampling.names:
            sampling.names[id(model)] = block_names(model.diffusion_model)
        outer = getattr(_thread, "now", None)
        now = Pass(sampling, sampling.names[id(model)], frozenset(options.get("uuids", ())))
        context: AbstractContextManager[None] = nullcontext()
        if compiled := is_compiled(model, options):
            if first := sampling.order is None:
                sampling.order = now.blocks
                # Once, or a workflow with another compiled model would compile both again at every run.
                self._recompiled = self._recompiled or drop_older_graphs()
            # A network that is compiled whole has no blocks on the stack, so an eager pass shows their order.
            context = compiled_pass(eagerly=first and bool(self.settings.exact_blocks))
        _thread.now = now
        try:
            with context:
                result = executor(x, sigma, *args, **kwargs)
        finally:
            _thread.now = outer
        if compiled and not now.blocks:  # it ran a graph that has since been made without the node
            drop_older_graphs()
        return result


def current_pass(tracker: Tracker | None) -> Pass | None:
    """A call from outside the model is a pass by itself if its `tracker` is known."""
    now: Pass | None = getattr(_thread, "now", None)
    return now if now is not None or tracker is None else Pass(tracker.sampling(), {})


def last_run(patcher: Any) -> Router | None:
    """The account of the last sampling run, if the patcher has the node."""
    return next((tracker.last_run for tracker in patcher.get_wrappers(WrappersMP.APPLY_MODEL, KEY)), None)
