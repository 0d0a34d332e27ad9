"""Writes layers as other tools do, from the published formulas and with none of the pack's code.

Each writer takes a float [N, K] weight and gives the layer's tensors and the float weight that they stand for.
"""

import json
import math
from functools import partial

import torch
from safetensors.torch import save_file

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
NATIVE = {"format": "int8_tensorwise"}


def config(values):
    return {} if values is None else {"comfy_quant": torch.tensor(list(json.dumps(values).encode()), dtype=torch.uint8)}


def regular(size):
    differ = torch.arange(size)[:, None] ^ torch.arange(size)
    threes = sum((differ >> shift & 3) == 3 for shift in range(0, size.bit_length(), 2))
    return (-1.0) ** threes / math.sqrt(size)


def sylvester(size):
    both = torch.arange(size)[:, None] & torch.arange(size)
    return (-1.0) ** sum(both >> shift & 1 for shift in range(size.bit_length())) / math.sqrt(size)


def _turn(w, matrix):
    return w if matrix is None else (w.reshape(-1, len(matrix)) @ matrix.float()).reshape(w.shape)


def _round(values, dtype):
    return values.round().clamp(-128, 127).to(dtype) if dtype == torch.int8 else values.to(dtype)


def _top(dtype):
    return 127 if dtype == torch.int8 else torch.finfo(dtype).max


def scaled(w, values=None, matrix=None, shape=(-1, 1), key="weight_scale", dtype=torch.int8, kind=torch.float32):
    """A scale for each row, or for the tensor where `shape` has no -1."""
    v = _turn(w, matrix)
    peak = v.abs().amax(1, keepdim=True) if -1 in shape else v.abs().amax()
    scale = (peak / _top(dtype)).to(kind)
    codes = _round(v / scale.float(), dtype)
    parts = {"weight": codes, key: scale.reshape(shape), **config(values)}
    return parts, _turn(codes.float() * scale.float(), matrix)


def blocks(w, values, size, dtype=torch.int8, height=None, top=None):
    (n, k), height = w.shape, height or size
    scale = torch.nn.functional.max_pool2d(w.abs()[None], (height, size), ceil_mode=True)[0] / (top or _top(dtype))
    spread = scale[torch.arange(n) // height][:, torch.arange(k) // size]
    codes = _round(w / spread, dtype)
    return {"weight": codes, "weight_scale": scale, **config(values)}, codes.float() * spread


def turbodiffusion(w):
    parts, decoded = blocks(w, None, 128, top=128)
    return {"int8_weight": parts["weight"], "scale": parts["weight_scale"]}, decoded


def bitsandbytes(w):
    parts, decoded = scaled(w)
    return {
        "weight": parts["weight"],
        "SCB": w.abs().amax(1),
        "weight_format": torch.zeros((), dtype=torch.uint8),
    }, decoded


def quanto(w, dtype=torch.int8):
    parts, decoded = scaled(w, dtype=dtype, kind=torch.bfloat16)
    ranges = {word: torch.tensor(0.5, dtype=torch.bfloat16) for word in ("input_scale", "output_scale")}
    return {"weight._data": parts["weight"], "weight._scale": parts["weight_scale"], **ranges}, decoded


def torchao(w, dtype=torch.int8):
    parts, decoded = scaled(w, dtype=dtype)
    zeros = {"_weight_zero_point": torch.zeros(len(w), 1, dtype=dtype)} if dtype == torch.int8 else {}
    return {"_weight_qdata": parts["weight"], "_weight_scale": parts["weight_scale"], **zeros}, decoded


def _fp8_with_scale_inv(w):
    parts, decoded = blocks(w, None, 128, E4M3)
    return {"weight": parts["weight"], "weight_scale_inv": parts["weight_scale"]}, decoded


def toolkit(w, hadanorm=False):
    sigma = w.abs().amax(0).clamp_min(1e-6) ** -0.5 if hadanorm else 1
    parts, decoded = scaled(w * sigma, None, sylvester(128))
    return parts | {"quarot_hadamard": sylvester(128)} | (
        {"hadanorm_sigma": sigma} if hadanorm else {}
    ), decoded / sigma


def _with(write, **extra):
    def extended(w):
        parts, decoded = write(w)
        return parts | {key: torch.tensor(value) for key, value in extra.items()}, decoded

    return extended


def _fp8_in_row_blocks(w):
    parts, decoded = blocks(w, {"format": "float8_e4m3fn"}, 64, E4M3, height=1)
    return parts | {"weight_scale": parts["weight_scale"][..., None]}, decoded


def _rotated(values, size=256, matrix=regular, **settings):
    return partial(scaled, values=values, matrix=matrix(size), **settings)


_CONVROT = NATIVE | {"convrot": True}
_fp8 = partial(scaled, values={"format": "float8_e4m3fn"}, shape=(), dtype=E4M3)

# name: (writer, the scheme that it must be read as). K must be a multiple of 256.
LAYOUTS = {
    "native scalar": (partial(scaled, values=NATIVE, shape=()), "int8_tensor"),
    "native scalar in a vector": (partial(scaled, values=NATIVE, shape=(1,)), "int8_tensor"),
    "native row": (partial(scaled, values=NATIVE), "int8_row"),
    "native flat bf16 row": (partial(scaled, values=NATIVE, shape=(-1,), kind=torch.bfloat16), "int8_row"),
    "native convrot": (_rotated(_CONVROT), "int8_convrot"),
    "native convrot 16": (_rotated(_CONVROT | {"convrot_groupsize": 16}, 16), "int8_convrot"),
    "native nested": (_rotated(NATIVE | {"params": {"convrot": True, "convrot_groupsize": 64}}, 64), "int8_convrot"),
    "native float input": (_rotated(_CONVROT | {"full_precision_matrix_mult": True}), "int8_weight"),
    "sylvester convrot": (_rotated(_CONVROT | {"convrot_groupsize": 128}, 128, sylvester), "int8_row"),
    "fast quarot": (_rotated({"quarot": True}), "int8_convrot"),
    "fast quarot upgraded": (_rotated(NATIVE | {"quarot": True, "quarot_groupsize": 64}, 64), "int8_convrot"),
    "fast convrot": (_rotated({"convrot": True}), "int8_convrot"),
    "fast per row": (partial(scaled, values={"convrot": False, "per_row": True}), "int8_row"),
    "bare": (scaled, "int8_row"),
    "bare old key": (partial(scaled, key="scale_weight", shape=(), kind=torch.float16), "int8_tensor"),
    "toolkit quarot": (toolkit, "int8_row"),
    "toolkit hadanorm": (partial(toolkit, hadanorm=True), "int8_row"),
    "blockwise": (
        _with(partial(blocks, values={"format": "int8_blockwise"}, size=128), input_scale=1.0),
        "int8_block128",
    ),
    "blockwise 64 nested": (
        partial(blocks, values={"format": "int8_blockwise", "params": {"group_size": 64}}, size=64),
        "int8_block128",
    ),
    "blockwise 32 bare": (partial(blocks, values=None, size=32), "int8_block128"),
    "blockwise label on rows": (partial(scaled, values={"format": "int8_blockwise", "group_size": 128}), "int8_row"),
    "turbodiffusion": (turbodiffusion, "int8_block128"),
    "bitsandbytes": (bitsandbytes, "int8_row"),
    "fp8": (_fp8, "fp8_dynamic"),
    "fp8 static": (_with(_fp8, input_scale=0.05), "fp8_static"),
    "fp8 float input": (
        partial(_fp8, values={"format": "float8_e4m3fn", "full_precision_matrix_mult": True}),
        "fp8_dynamic",
    ),
    "fp8 e5m2": (partial(_fp8, values={"format": "float8_e5m2"}, dtype=E5M2), "fp8_dynamic"),
    "fp8 legacy": (_with(partial(_fp8, values=None, key="scale_weight"), scale_input=1.0), "fp8_dynamic"),
    "fp8 rowwise": (partial(_fp8, values={"format": "float8_e4m3fn_rowwise"}, shape=(-1,)), "fp8_dynamic"),
    "fp8 blockwise": (
        partial(blocks, values={"format": "float8_e4m3fn_blockwise", "group_size": 64}, size=64, dtype=E4M3),
        "fp8_dynamic",
    ),
    "fp8 row blocks": (_fp8_in_row_blocks, "fp8_dynamic"),
    "fp8 scale_inv": (_fp8_with_scale_inv, "fp8_dynamic"),
    "quanto": (quanto, "int8_row"),
    "quanto fp8": (partial(quanto, dtype=E4M3), "fp8_dynamic"),
    "torchao": (torchao, "int8_row"),
    "torchao fp8": (partial(torchao, dtype=E4M3), "fp8_dynamic"),
}


def encode(state, choose):
    """Stores each weight in a block as `choose(key)` names. Gives the file's tensors, and the float ones they mean."""
    tensors, decoded = {}, dict(state)
    for key, value in state.items():
        fits = "blocks." in key and key.endswith(".weight") and value.ndim == 2 and value.shape[1] % 256 == 0
        if not fits or (layout := choose(key)) is None:
            tensors[key] = value
            continue
        parts, decoded[key] = LAYOUTS[layout][0](value.float())
        tensors |= {key.removesuffix("weight") + word: part for word, part in parts.items()}
        if layout == "fp8 legacy":
            tensors["scaled_fp8"] = torch.empty(0, dtype=E4M3)
    return tensors, decoded


def save(path, tensors, metadata=None, prefix=""):
    save_file({prefix + key: value.contiguous().clone() for key, value in tensors.items()}, path, metadata)
    return path


def save_shards(folder, tensors, count):
    """Deals the tensors out in turn, so that a layer's parts lie in different shards, and writes the index."""
    paths = [folder / f"model-{at + 1:05}-of-{count:05}.safetensors" for at in range(count)]
    homes = {key: paths[at % count].name for at, key in enumerate(tensors)}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    return [save(path, {key: tensors[key] for key in tensors if homes[key] == path.name}) for path in paths]


def matrix(n=192, k=256, seed=0):
    """Rows and columns of unequal size, so that a scale on the wrong axis shows."""
    generator = torch.Generator().manual_seed(seed)
    gains = (0.5 + torch.rand(n, 1, generator=generator)) * (0.5 + torch.rand(k, generator=generator))
    return torch.randn(n, k, generator=generator) * gains / math.sqrt(k)


def network(blocks=3, width=256, dtype=torch.bfloat16):
    """The state dict of no particular architecture: an embedder, numbered blocks and a head."""
    state = {"img_in.weight": matrix(width, 256), "head.weight": matrix(128, width)}
    for index in range(blocks):
        state[f"blocks.{index}.attn.q.weight"] = matrix(width, width, 2 * index + 1)
        state[f"blocks.{index}.attn.q.bias"] = matrix(1, width)[0]
        state[f"blocks.{index}.mlp.up.weight"] = matrix(2 * width, width, 2 * index + 2)
        state[f"blocks.{index}.norm.weight"] = torch.ones(width)
    return {key: value.to(dtype) for key, value in state.items()}
