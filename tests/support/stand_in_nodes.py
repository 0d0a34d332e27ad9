"""A custom node file for the test server: small stand-ins for text encoders and VAEs, which are gigabytes."""

import zlib

import comfy.clip_model
import comfy.sd
import comfy.sd1_clip
import comfy.supported_models_base
import torch


class StandInText:
    """Random conditioning that depends on the text alone."""

    RETURN_TYPES, FUNCTION = ("CONDITIONING",), "run"

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"text": ("STRING", {"default": ""}), "width": ("INT", {"default": 1024, "max": 8192})}}

    def run(self, text, width):
        generator = torch.Generator().manual_seed(zlib.crc32(text.encode()))
        return ([[torch.randn(1, 8, width, generator=generator), {}]],)


class StandInVAE:
    """Shows a latent's first three channels as colours, and a video's frames as a batch."""

    RETURN_TYPES, FUNCTION = ("VAE",), "run"

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {}}

    def run(self):
        vae = comfy.sd.VAE(sd={"pixel_space_vae": torch.tensor(1.0)}, dtype=torch.float32)
        vae.latent_dim = 3  # so that a video keeps its frames
        vae.first_stage_model.decode = lambda latent: torch.tanh(latent[:, :3] / 4)
        return (vae,)


class StandInCLIP:
    """ComfyUI's CLIP-L with its real tokenizer, at width 256, with two layers of random weights."""

    RETURN_TYPES, FUNCTION = ("CLIP",), "run"

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {}}

    def run(self):
        config = dict(hidden_size=256, intermediate_size=512, num_hidden_layers=2, num_attention_heads=4)
        config |= dict(hidden_act="quick_gelu", max_position_embeddings=77, eos_token_id=49407)
        target = comfy.supported_models_base.ClipTarget(comfy.sd1_clip.SD1Tokenizer, comfy.sd1_clip.SD1ClipModel)
        target.params = {"clip_model": comfy.sd1_clip.SDClipModel, "textmodel_json_config": config}
        clip = comfy.sd.CLIP(target)
        generator = torch.Generator().manual_seed(0)
        # Under dynamic VRAM a layer has no tensors until it is loaded, so the shapes come from plain torch layers.
        network = comfy.clip_model.CLIPTextModel(config, torch.float32, "meta", torch.nn)
        weights = {}
        for key, tensor in network.state_dict().items():
            noise = torch.randn(tensor.shape, generator=generator) / 16
            weights[key] = noise + 1 if "norm" in key and key.endswith("weight") else noise
        clip.cond_stage_model.clip_l.transformer.load_state_dict(weights, assign=clip.patcher.is_dynamic())
        return (clip,)


class Uncached:
    """Passes a latent on. A new serial number makes every node after it run again."""

    RETURN_TYPES, FUNCTION = ("LATENT",), "run"

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"latent": ("LATENT",), "serial": ("INT", {"max": 1 << 30})}}

    def run(self, latent, serial):
        return (latent,)


NODE_CLASS_MAPPINGS = {node.__name__: node for node in (StandInText, StandInVAE, StandInCLIP, Uncached)}
