"""Quantizes a diffusers UNet, such as the one in Hunyuan3D's texture pipeline, and checks one denoising step.

In a pipeline of your own it takes one line, once the weights are loaded. LoRAs go before or after it:

    quantize_model(pipeline.unet)
"""

import argparse

import torch
from diffusers import UNet2DConditionModel

from comfyui_w8a8 import quantize_model


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description="Quantize a Stable Diffusion 1 or 2 UNet, and compare one step.")
    parser.add_argument("pipeline", help="a diffusers pipeline's folder or hub name; its unet/ is loaded")
    args = parser.parse_args()

    device, dtype = ("cuda", torch.float16) if torch.cuda.is_available() else ("cpu", torch.float32)
    unet = UNet2DConditionModel.from_pretrained(args.pipeline, subfolder="unet", torch_dtype=dtype).to(device)
    config = unet.config
    latent = torch.randn(2, config.in_channels, config.sample_size, config.sample_size, device=device, dtype=dtype)
    text = torch.randn(2, 77, config.cross_attention_dim, device=device, dtype=dtype)
    expected = unet(latent, 500, text).sample.float()

    # In place. Linear layers become INT8; convolutions stay as they are.
    print(quantize_model(unet))

    result = unet(latent, 500, text).sample.float()
    print(f"Relative error of one step: {(result - expected).norm() / expected.norm():.5f}")


if __name__ == "__main__":
    main()
