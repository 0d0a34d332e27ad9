"""CUDA graphs for the CPU: a capture keeps torch's operations, and a launch repeats them on the same memory.

So it freezes whatever Python decided, as a real graph does.
"""

import contextlib
import functools

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from comfyui_w8a8.kernels.runtime import graphs
from comfyui_w8a8.nodes.host import replay
from comfyui_w8a8.nodes.host.replay import unit

_READS = {"aten::_local_scalar_dense", "aten::item", "aten::is_nonzero", "aten::equal", "aten::nonzero"}


def _tensors(values):
    return [value for value in tree_leaves(values) if isinstance(value, torch.Tensor)]


class _Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.parts = [[]]

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if operation._schema.name in _READS:
            raise RuntimeError("called a synchronizing CUDA operation")
        result = operation(*args, **kwargs or {})
        given = {x.untyped_storage().data_ptr() for x in _tensors((args, kwargs)) if type(x) is torch.Tensor}
        made = [x if x.untyped_storage().data_ptr() not in given else None for x in _tensors(result)]
        changes_values = operation._schema.is_mutable and torch.Tag.inplace_view not in operation.tags
        if changes_values or (any(x is not None for x in made) and "empty" not in operation._schema.name):
            self.parts[-1].append((operation, args, kwargs or {}, made))
        return result


def _launch(part):
    for operation, args, kwargs, made in part:
        for target, value in zip(made, _tensors(operation(*args, **kwargs)), strict=True):
            if target is not None:
                target.copy_(value)


class SimulatedGraphs(graphs.Graphs):
    def capture(self, work):
        recorder = _Recorder()
        with recorder:
            error = graphs.attempt(lambda: work(lambda: recorder.parts.append([])))
        if error is not None:
            raise error
        return [functools.partial(_launch, part) for part in recorder.parts]

    def free_bytes(self):
        return 1 << 40

    def random_state(self):
        return hash(torch.get_rng_state().numpy().tobytes())

    def wait(self):
        pass

    paced = staticmethod(contextlib.nullcontext)


def always_replay(monkeypatch, pays=True):
    """Real graphs on a GPU and simulated ones elsewhere, whatever the clock says of their worth."""
    if not torch.cuda.is_available():
        monkeypatch.setattr(replay, "graphs_for", SimulatedGraphs)
    monkeypatch.setattr(graphs.Graphs, "catches_up", lambda *_: True)
    if pays:
        monkeypatch.setattr(unit.Unit, "_pays", lambda *_: True)
    monkeypatch.setattr(unit, "_LEAST_GAIN", -float("inf"))
