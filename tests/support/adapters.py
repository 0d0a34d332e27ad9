"""LoRA files of every kind for one layer of the tiny Flux, and what that layer then does."""

import comfy.model_management
import torch

QKV = "diffusion_model.double_blocks.0.img_attn.qkv"  # [768, 256]


def noise(*shape, seed, size=1.0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)) * size


def adapter(kind, size=0.3):
    """A LoRA file of this kind for QKV, which moves the weight by roughly `size` of its norm."""
    down, up = noise(4, 256, seed=1, size=1 / 16), noise(768, 4, seed=2, size=size / 2)
    tensors = {
        "lora": {"lora_down.weight": down, "lora_up.weight": up},
        "dora": {"lora_down.weight": down, "lora_up.weight": up, "dora_scale": 1 + noise(768, 1, seed=3, size=size)},
        "loha": {"hada_w1_a": up, "hada_w1_b": down, "hada_w2_a": noise(768, 4, seed=3, size=8), "hada_w2_b": down},
        "lokr": {"lokr_w1": noise(24, 16, seed=1, size=size), "lokr_w2": noise(32, 16, seed=2, size=1 / 16)},
        "oft": {"oft_blocks": noise(48, 16, 16, seed=1, size=size / 10)},
        "diff": {"diff": noise(768, 256, seed=1, size=size / 16), "diff_b": noise(768, seed=2, size=size)},
    }[kind]
    return {f"{QKV}.{name}": tensor for name, tensor in tensors.items()}


def response(model, name=QKV):
    """What one layer of the loaded model does to fixed tokens."""
    comfy.model_management.load_models_gpu([model])
    layer = model.get_model_object(name)
    return layer(noise(256, layer.in_features, seed=9).to(model.load_device, model.model_dtype())).float().cpu()
