"""More blocks and kinds of call than `blocks` has, and ways to watch what a fused one does."""

import contextlib
import copy
import inspect
from collections import Counter
from typing import NamedTuple

import comfy.ops
import torch
from comfy.ldm.cosmos import predict2
from comfy.ldm.lightricks import model as ltx
from comfy.text_encoders import llama, t5
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

from comfyui_w8a8.kernels.qk_rope import table as qk_rope
from comfyui_w8a8.nodes.host import fused
from comfyui_w8a8.nodes.host.fused import taping
from comfyui_w8a8.nodes.host.input_act import route_input_act
from comfyui_w8a8.ops.eager import EagerRunner
from support import blocks, later_blocks, models, patching

OPS, WIDTH = blocks.OPS, 256


def _later(cls, *ranges):
    def arguments(s, _):
        modulated = [(start, stop, s.normal(2, 1, 6 * WIDTH).chunk(6, -1)) for start, stop in ranges]
        return (s.tokens(40, WIDTH), modulated, s.rotations(40, 128).movedim(1, 2).contiguous()), {}

    return lambda: cls(WIDTH, 2, 512, **OPS), arguments


def _changed(name, change):
    def arguments(s, block):
        return change(s, *blocks.examples(block, s.dtype)[0])

    return blocks.BUILDERS[name], arguments


def _llama(s, _):
    table = llama.precompute_freqs_cis(128, torch.arange(20, device=s.device)[None], 10000.0, device=s.device)
    attend = llama.optimized_attention_for_device(s.device, small_input=True)
    return (s.tokens(20, WIDTH),), dict(freqs_cis=table, optimized_attention=attend)


def _t5(s, _):
    return (s.tokens(20, WIDTH),), dict(
        optimized_attention=t5.optimized_attention_for_device(s.device, small_input=True)
    )


def _anima(s, _):
    x, table = s.tokens(24, WIDTH).view(2, 2, 3, 4, WIDTH), s.rotations(24, 128, batch=1).movedim(1, 2).contiguous()
    return (x, s.normal(2, 2, WIDTH), s.tokens(20, 512), table, s.normal(2, 2, 3 * WIDTH)), {}


def _ltx(s, _, halves=False):
    table = s.rotations(48).view(2, 24, 2, 64, 2, 2).to(s.dtype)  # each head has its own
    return (s.tokens(24, WIDTH), s.tokens(20, WIDTH)), dict(timestep=s.normal(2, 24, 6 * WIDTH), pe=(table, halves))


def _twice(vector):
    return torch.cat([vector, -vector])


_LLAMA = dict(hidden_size=WIDTH, intermediate_size=512, num_attention_heads=2, num_key_value_heads=1)
# fmt: off
CASES = {
    "ltx": (lambda: ltx.BasicTransformerBlock(WIDTH, 2, 128, context_dim=WIDTH, **OPS), _ltx),
    "ltx2": (lambda: CASES["ltx"][0](), lambda s, block: _ltx(s, block, halves=True)),
    "anima": (lambda: predict2.Block(WIDTH, 512, 2, use_adaln_lora=True, adaln_lora_dim=64, **OPS), _anima),
    "llama": (lambda: llama.TransformerBlock(llama.Llama2Config(**_LLAMA), 0, ops=comfy.ops.manual_cast), _llama),
    "t5": (lambda: t5.T5Block(WIDTH, WIDTH, 512, "gelu_pytorch_tanh", True, 2, False, None, None, **OPS), _t5),
    "moss": _later(later_blocks.MossBlock, (0, 40)),
    "moss_reference": _later(later_blocks.MossBlock, (0, 22), (22, 40)),
    "qwen21": _later(later_blocks.QwenImage21Block, (18, 40), (0, 18)),
    "flux3": _later(later_blocks.Flux3Block, (0, 40)),
    "flux3_ranges": _later(later_blocks.Flux3Block, (0, 22), (22, 40)),
    "qwen_reference": _changed("qwen", lambda s, img, txt, mask, temb, table: (
        (img, txt, mask, _twice(temb), table), dict(timestep_zero_index=10))),
    "krea_reference": _changed("krea", lambda s, x, vec, *rest: (
        (x, _twice(vec), *rest), dict(timestep_zero_index=10))),
    "hunyuan_i2v": _changed("flux_single", lambda s, x, vec, *rest: (
        (x, s.normal(2, 2, WIDTH), *rest), dict(modulation_dims=[(0, 4, 0), (4, None, 1)]))),
}
# fmt: on


def build(name, dtype=torch.float32, **settings):
    """A block with quantized layers, not yet fused, and its arguments."""
    route_input_act()
    make, arguments = CASES.get(name) or _changed(name, lambda s, *given: (given, {}))
    block = blocks.quantized(make(), dtype, **settings)
    return block, *arguments(blocks.Samples(blocks.DEVICE, dtype), block)


class Call(NamedTuple):
    result: torch.Tensor  # with the arguments as they were left, flattened
    work: Counter  # how many layers were handed a norm, an activation and so on, and how many inputs there were


def flat(value):
    if isinstance(value, torch.Tensor):
        assert type(value) is torch.Tensor
        return [value.flatten().float()]
    return [x for item in value for x in flat(item)] if isinstance(value, tuple | list) else []


@torch.inference_mode()
def call(block, arguments, keywords):
    seen = {}  # by layer and by how often it has run: ranges of tokens count once
    feeds = []

    def counting(run):
        def counted(runner, feed, weight, bias, side=None, sink=None):
            prologue = feed.prologue
            facts = dict(norms=prologue.norm, activations=prologue.act, heads=prologue.head is not None)
            facts |= dict(gates=sink and sink.gate is not None, residuals=sink and sink.residual is not None)
            seen[runner] = facts | dict(shared=any(feed is earlier for earlier in feeds))
            feeds.append(feed)
            return run(runner, feed, weight, bias, side, sink)

        return counted

    arguments = copy.deepcopy(arguments)
    with patching.replaced(EagerRunner, "run", counting):
        result = block(*arguments, **keywords)
    work = Counter(name for facts in seen.values() for name, present in facts.items() if present)
    return Call(torch.cat(flat((result, arguments))), work)


def assert_same(block, arguments, keywords, calls=3):
    """Three calls are one that tests itself, one that records, and one of the tape. Returns the last one's work."""
    with blocks.unfused(block):
        expected = call(block, arguments, keywords).result
    for _ in range(calls):
        result, work = call(block, arguments, keywords)
        assert models.relative_error(result, expected) < (2e-3 if result.is_cuda else 1e-5)
    return work


def outcomes(block):
    entries = (fused.journal.entries.get(module) for module in block.modules())
    return {outcome for entry in entries if entry for outcome in entry.outcomes}


@contextlib.contextmanager
def recordings():
    """A list that gets an item whenever a block is recorded."""
    made = []
    with patching.replaced(taping, "record", lambda real: lambda *args: made.append(None) or real(*args)):
        yield made


class _Operations(TorchDispatchMode):
    """Lists torch's operations and follows their memory. A layer counts as its result alone, as on a GPU."""

    def __init__(self):
        super().__init__()
        self.names, self.sizes, self.peak, self.in_layer = [], {}, 0, False

    def note(self, result):
        for x in result if isinstance(result, tuple | list) else [result]:
            if type(x) is torch.Tensor:
                storage = x.untyped_storage()
                self.sizes.setdefault(StorageWeakRef(storage), storage.nbytes())
        self.peak = max(self.peak, sum(size for storage, size in self.sizes.items() if not storage.expired()))
        return result

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if not self.in_layer:
            self.names.append(str(function))
            self.note(result)
        return result


@torch.inference_mode()
def _watched(block, arguments, keywords):
    def as_one_kernel(run):
        def whole(*args, **kwargs):
            mode.in_layer = True
            result = run(*args, **kwargs)
            mode.in_layer = False
            return mode.note(result)

        return whole

    arguments = copy.deepcopy(arguments)
    layer, rope = (
        patching.replaced(*place, as_one_kernel) for place in ((EagerRunner, "run"), (qk_rope, "qk_rope_ref"))
    )
    with _Operations() as mode, layer, rope:
        block(*arguments, **keywords)
    return mode


def operations(block, arguments, keywords):
    return _watched(block, arguments, keywords).names


def peak_bytes(block, arguments, keywords):
    return _watched(block, arguments, keywords).peak


def edited_source(module, marker, *edits):
    """The names of one of ComfyUI's modules, run again with edits after `marker`, as a later release might make."""
    head, marker, rest = inspect.getsource(module).partition(marker)
    for old, new in edits:
        assert old in rest
        rest = rest.replace(old, new, 1)
    names = {"__name__": module.__name__, "__package__": module.__package__}
    exec(compile(head + marker + rest, "<edited>", "exec"), names)  # noqa: S102
    return names
