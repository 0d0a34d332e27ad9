"""Trains the demo model, a 1.7M-parameter Flux, by flow matching on drawn pictures. Needs a GPU and ComfyUI.

The shipped weights come from the default arguments.
"""

import argparse
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import save_file

sys.path[:0] = [str(Path(__file__).parent), str(Path(__file__).parents[1] / "tests")]
import codec
import pictures

from support import bootstrap

# fmt: off
# Width, depth and the two input widths are free; ComfyUI's loader assumes the rest.
CONFIG = dict(
    hidden_size=128, depth=1, depth_single_blocks=4, context_in_dim=codec.PROMPT_WIDTH, vec_in_dim=codec.PROMPT_WIDTH,
    num_heads=1, in_channels=16, out_channels=16, patch_size=2, mlp_ratio=4.0, axes_dim=[16, 56, 56], theta=10000,
    qkv_bias=True, guidance_embed=False, txt_ids_dims=[],
)
# fmt: on
LEARNING_RATE = 4e-3
WARM_UP_STEPS = 40
LONGEST_STEP_S = 0.5  # a suspended process must not skip the end of the schedule


def build_network(device: torch.device) -> torch.nn.Module:
    """ComfyUI's own Flux, on torch's trainable layers."""
    import comfy.model_management
    from comfy.ldm.flux.model import Flux

    comfy.model_management.in_training = True
    network = Flux(**CONFIG, device=device, operations=torch.nn)
    for name, module in network.named_modules():
        if name.endswith((".lin", "adaLN_modulation.1", "final_layer.linear")):  # every block starts as the identity
            torch.nn.init.zeros_(module.weight)
            torch.nn.init.zeros_(module.bias)
        if isinstance(module, torch.nn.LayerNorm):  # the blocks update its input in place, which backward needs
            module.register_forward_pre_hook(lambda _, inputs: inputs[0].clone())
    return network


def build_optimizers(network: torch.nn.Module) -> list[torch.optim.Optimizer]:
    """Muon for the blocks' matrices, which converges in far fewer steps; AdamW for the rest."""
    matrices: list[torch.Tensor] = []
    others: list[torch.Tensor] = []
    for name, parameter in network.named_parameters():
        in_block = "blocks." in name and ".lin." not in name and parameter.ndim == 2
        (matrices if in_block else others).append(parameter)
    return [
        torch.optim.Muon(matrices, weight_decay=0.02, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(others, betas=(0.9, 0.95), weight_decay=0.0),
    ]


def flow_loss(network: torch.nn.Module, clean: torch.Tensor, prompt: torch.Tensor) -> torch.Tensor:
    """The network sees (1 - t) clean + t noise and predicts noise - clean."""
    # The layout of such plain pictures is settled at high noise, so most of the training goes there.
    t = torch.sigmoid(torch.randn(len(clean), device=clean.device) * 1.5 + 1.0)
    noise = torch.randn_like(clean)
    with torch.autocast(clean.device.type, torch.bfloat16, enabled=clean.is_cuda, cache_enabled=False):
        velocity = network(torch.lerp(clean, noise, t.view(-1, 1, 1, 1)), t, prompt[:, None], y=prompt)
    return F.mse_loss(velocity.float(), noise - clean)


def graphed(function: Callable[[], torch.Tensor]) -> Callable[[], torch.Tensor]:
    """`function` as one CUDA graph. A network this small would otherwise spend its time launching kernels."""
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            function()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        result = function()

    def replay() -> torch.Tensor:
        graph.replay()
        return result

    return replay


def train(seconds: float, batch: int, per_subject: int, device: torch.device) -> torch.nn.Module:
    torch.manual_seed(0)
    latents = torch.cat([codec.to_latent(pictures.draw(name, per_subject, device)) for name in codec.SUBJECTS])
    prompts = codec.embed(torch.arange(len(latents), device=device) // per_subject)
    network = build_network(device)
    optimizers = build_optimizers(network)

    def backward() -> torch.Tensor:
        chosen = torch.randint(len(latents), (batch,), device=device)
        loss = flow_loss(network, latents[chosen], prompts[chosen])
        network.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0)
        return loss.detach()

    gradients = graphed(backward) if device.type == "cuda" else backward
    step, spent = 0, 0.0
    while spent < seconds:
        step, start = step + 1, time.monotonic()
        loss = gradients()
        for optimizer in optimizers:
            optimizer.param_groups[0]["lr"] = LEARNING_RATE * min(step / WARM_UP_STEPS, 1, 1.5 * (1 - spent / seconds))
            optimizer.step()
        if step % 200 == 0:
            print(f"step {step}: loss {loss.item():.4f}", flush=True)
        spent += min(time.monotonic() - start, LONGEST_STEP_S)
    return network


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=45)
    parser.add_argument("--batch", type=int, default=48)
    parser.add_argument("--pictures", type=int, default=4096, help="of each subject")
    parser.add_argument("--output", type=Path, default=Path(__file__).with_name("tiny_flux.safetensors"))
    args = parser.parse_args()

    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    bootstrap.load_pack()
    bootstrap.use_comfyui(cpu=device.type == "cpu")
    network = train(args.seconds, args.batch, args.pictures, device)
    weights = {key: value.to("cpu", torch.bfloat16) for key, value in network.state_dict().items()}
    save_file(weights, args.output, metadata={"w8a8_demo_version": "1"})


if __name__ == "__main__":
    main()
