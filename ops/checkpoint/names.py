"""What a file's key names say: where the network is, and whether it is one."""

from __future__ import annotations

import re
from collections.abc import Collection

# Where ComfyUI looks for the network in an all-in-one file, and how many keys it takes to believe it.
_STOCK_PREFIXES = ("model.diffusion_model.", "model.model.", "net.")
_ENOUGH_KEYS = 6
# Put before every key of a file that stock ComfyUI would otherwise load into noise: it then detects no model.
GUARD_PREFIX = "w8a8."
_WRAPPER = re.compile(r"((model|diffusion_model|transformer|unet|module|_orig_mod|w8a8)\.)*")

_ADAPTER = re.compile(r"[._](lora[._](down|up|A|B|linear_layer)|lokr_w1|hada_w1|oft_blocks)")
# Keys that only the diffusers names of a model have, where ComfyUI's own differ and it has to rename them.
_RENAMED = (
    "single_transformer_blocks.0.attn.to_q.weight",
    "single_transformer_blocks.0.attn.to_qkv_mlp_proj.weight",
    "pos_embed.proj.weight",
    "noise_refiner.0.attention.to_k.weight",
    "down_blocks.0.resnets.0.time_emb_proj.weight",
)
_TOKEN_TABLE = re.compile(r"(^|\.)(shared|embed_tokens|token_embedding|lm_head)\.weight$")
_TURBO_BRANCH = ".attn_op.local_attn.proj_l."


def network_prefix(names: Collection[str]) -> str:
    """The prefix of the network's keys: one that ComfyUI knows, or the wrappers that all keys share."""
    counts = {prefix: sum(name.startswith(prefix) for name in names) for prefix in _STOCK_PREFIXES}
    best = max(counts, key=counts.__getitem__)
    if counts[best] >= _ENOUGH_KEYS:
        return best
    wrappers = _WRAPPER.match(shared_prefixes(names)[-1])
    if wrappers and wrappers.group():
        return wrappers.group()
    # ComfyUI's last resort, which Hunyuan3D's all-in-one files need. Some writers put it before scales alone.
    weights = sum(name.startswith("model.") and name.endswith(".weight") for name in names)
    return "model." if weights >= _ENOUGH_KEYS else ""


def without_wrappers(name: str) -> str:
    return _WRAPPER.sub("", name.removeprefix("net."), count=1)


def stock_finds(prefix: str) -> bool:
    return prefix in ("", "model.", *_STOCK_PREFIXES)


def shared_prefixes(names: Collection[str]) -> list[str]:
    """Each dotted prefix of all of `names`, from the empty one to the longest."""
    prefixes = [""]
    for word in next(iter(names), "").split(".")[:-1]:
        longer = f"{prefixes[-1]}{word}."
        if not all(name.startswith(longer) for name in names):
            break
        prefixes.append(longer)
    return prefixes


def is_adapter(names: Collection[str]) -> bool:
    """Whether the keys are a LoRA's or a relative's. A few models have some low-rank layers of their own."""
    return 4 * sum(bool(_ADAPTER.search(name)) for name in names) > len(names)


def stock_renames(names: Collection[str]) -> bool:
    """Whether ComfyUI maps these unprefixed names to its own. It then keeps weights and biases, and drops scales."""
    return any(key in names for key in _RENAMED)


def is_token_table(name: str) -> bool:
    """Whether it has a row for each token. Such a table may hold values in the hundreds, and end in rows of zeros."""
    return bool(_TOKEN_TABLE.search(name))


def is_turbo_branch(name: str) -> bool:
    return _TURBO_BRANCH in name
