"""Runs ComfyUI's real offloading and dynamic VRAM on a CPU. Only the streams and the page table are simulated.

The card is `cpu:0`, which no tensor is ever on, so ComfyUI copies to it as it would to a GPU.
"""

import ctypes
from types import SimpleNamespace

import comfy.model_management
import comfy.model_patcher
import comfy.pinned_memory
import comfy_aimdo.host_buffer
import comfy_aimdo.model_vbar
import comfy_aimdo.torch
import torch

from comfyui_w8a8.nodes.host import layer, residency

CARD = torch.device("cpu", 0)


class Stream:
    """Writes what it is told to do into a log that all streams share."""

    def __init__(self, name, log):
        self.name, self.log = name, log

    def __enter__(self):
        self.log.append((self.name, "copies"))

    def __exit__(self, *_):
        pass

    def record_event(self):
        return self.name, len(self.log)

    def wait_event(self, event):
        self.log.append((self.name, "waits for", *event))

    def wait_stream(self, other):
        self.wait_event(other.record_event())


class PageTable:
    """comfy-aimdo's `ModelVBAR`, with room for the first `room` bytes."""

    room = 1 << 40
    base_addr, page = 0, 512

    def __init__(self, *_):
        self.end, self.generation, self.pins, self.memory = 0, 1, 0, {}
        self.present = set()

    def alloc(self, size):
        start = -(-self.end // self.page) * self.page
        self.end = start + size
        return self, start, size

    def fault(self, start, size):
        if start + size > self.room:
            return None
        self.pins += 1
        self.present.update(range(start // self.page, -(-(start + size) // self.page)))
        self.memory.setdefault(start, torch.zeros(size, dtype=torch.uint8))
        return (ctypes.c_uint32 * 1)(self.generation)

    def unpin(self, *_):
        self.pins -= 1

    def free_memory(self, _):
        freed, self.memory, self.present = self.loaded_size(), {}, set()
        self.generation += 1
        return freed

    def get_residency(self):
        return [int(page in self.present) for page in range(self.end // self.page + 1)]

    def loaded_size(self):
        return len(self.present) * self.page

    def prioritize(self):
        pass


def offload_to_card(monkeypatch):
    """Every quantized layer now finds its input on the card. Returns the log of the streams."""
    log = []
    kernels, offload = Stream("kernels", log), Stream("offload", log)
    monkeypatch.setattr(comfy.model_management, "get_offload_stream", lambda _: offload)
    monkeypatch.setattr(comfy.model_management, "current_stream", lambda _: kernels)
    monkeypatch.setattr(layer, "is_resident", lambda module, x: residency.is_resident(module, x) and False)
    monkeypatch.setattr(layer, "acquire", lambda module, _, dtype: residency.acquire(module, CARD, dtype))
    return log


def pinning(monkeypatch, cap=1 << 40):
    """Lets ComfyUI pin up to `cap` bytes. Returns the driver's record of them: sizes by address."""
    ranges = {}

    def register(address, size, _):
        ranges[address] = size
        return 0

    def unregister(address):
        del ranges[address]
        return 0

    def is_pinned(tensor):
        return any(0 <= tensor.untyped_storage().data_ptr() - start < size for start, size in ranges.items())

    driver = SimpleNamespace(cudaHostRegister=register, cudaHostUnregister=unregister)
    monkeypatch.setattr(torch.cuda, "cudart", lambda: driver)
    monkeypatch.setattr(torch.Tensor, "is_pinned", is_pinned)
    limits = {"MAX_PINNED_MEMORY": cap, "TOTAL_PINNED_MEMORY": 0, "REGISTERABLE_PIN_HYSTERESIS": 0, "PINNED_MEMORY": {}}
    for name, value in limits.items():
        monkeypatch.setattr(comfy.model_management, name, value)
    return ranges


def paged(model, monkeypatch):
    """A clone of the patcher under dynamic VRAM. Call `offload_to_card` as well."""

    def pin_memory(module, subset="weights", size=None):
        pin = {"pin": torch.zeros(size, dtype=torch.uint8), "registered": True, "balancer_entry": [module]}
        vars(module).setdefault("_pins", {})[subset] = pin
        state = next(iter(model.model.dynamic_pins.values()))
        state[subset][1].append((module, 0))

    class HostBuffer:
        size = 0

        def __init__(self, *_):
            pass

        def truncate(self, *_, **__):
            pass

    monkeypatch.setattr(comfy.model_management, "is_device_cpu", lambda device: device == torch.device("cpu"))
    monkeypatch.setattr(comfy.model_management, "get_aimdo_cast_buffer", lambda *_: CastBuffer)
    monkeypatch.setattr(comfy.pinned_memory, "pin_memory", pin_memory)
    monkeypatch.setattr(comfy_aimdo.model_vbar, "ModelVBAR", PageTable)
    monkeypatch.setattr(comfy_aimdo.host_buffer, "HostBuffer", HostBuffer)
    monkeypatch.setattr(comfy_aimdo.torch, "aimdo_to_tensor", lambda pages, _: pages[0].memory[pages[1]])
    dynamic = comfy.model_patcher.ModelPatcherDynamic(model.model, CARD, model.offload_device)
    dynamic.callbacks = model.callbacks
    return dynamic.clone()  # the pack's callback makes a clone its own


class CastBuffer:
    @staticmethod
    def get(size, _):
        table = PageTable()
        table.memory[0] = torch.zeros(size, dtype=torch.uint8)
        return table, 0, size
