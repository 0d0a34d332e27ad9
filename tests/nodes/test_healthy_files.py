"""Files that look odd and are whole open without a refusal, and what is said of a file is true."""

import pytest
import torch
from torch import nn

from comfyui_w8a8 import load_quantized, quantize_model
from comfyui_w8a8.cli.main import main
from comfyui_w8a8.ops.checkpoint.container import CheckpointError
from comfyui_w8a8.ops.checkpoint.summary import summarize
from support import files, layouts, models
from support.patching import sample

folder = pytest.fixture(files.folder)

PREFIX = "model.diffusion_model."


@pytest.mark.parametrize(
    ("key", "tensor"),
    [
        (f"{PREFIX}logvar", torch.full((4,), torch.nan)),
        (f"{PREFIX}extra.W_q", torch.ones(4, 4)),
        ("thumbnail", torch.ones(8, 8, dtype=torch.uint8)),
        ("preview.image", torch.ones(8, 8, 3, dtype=torch.uint8)),
    ],
)
def test_a_tensor_that_the_model_does_not_use_is_named_and_changes_nothing(key, tensor, folder):
    state = {PREFIX + name: value for name, value in models.state_dict("flux").items()}
    model, report = folder.load(folder.write(state | {key: tensor}))
    assert key.removeprefix(PREFIX).partition(".")[0] in report
    assert torch.equal(sample(model), sample(folder.load(folder.write(state))[0]))


def test_a_layer_of_zeros_opens(folder):
    state = models.state_dict("flux")
    state["double_blocks.0.img_attn.proj.weight"].zero_()
    model, report = folder.load(folder.write(state))
    assert "Pruned and untrained layers" in report
    assert models.relative_error(sample(model), sample(files.stock(state))) < 0.03


def test_a_token_table_may_have_large_values_and_rows_of_padding(folder):
    table = torch.cat([torch.full((256, 256), 400.0), torch.zeros(256, 256)]).to(torch.float8_e4m3fn)
    parts, _ = layouts.scaled(layouts.matrix(), {"format": "float8_e4m3fn"}, shape=(), dtype=torch.float8_e4m3fn)
    layer = {f"encoder.block.23.layer.1.DenseReluDense.wi.{word}": part for word, part in parts.items()}
    summary = summarize(folder.write(layer | {"shared.weight": table}))
    assert summary.warnings == [] and summary.stock_comfyui == "opens"


def test_no_promise_is_made_for_names_that_comfyui_does_not_detect(folder, capsys):
    names = {
        "self_attn": "attn1",
        "time_embedding": "condition_embedder.time_embedder",
        "modulation": "scale_shift_table",
    }
    state = models.state_dict("wan")
    for theirs, diffusers in names.items():
        state = {key.replace(theirs, diffusers): value for key, value in state.items()}
    assert files.stock(state) is None
    source, target = folder.write(state), folder.models / "int8.safetensors"
    assert main(["convert", str(source), str(target)]) == 0 and "ComfyUI opens it" not in capsys.readouterr().out
    assert summarize(source).stock_comfyui == summarize(target).stock_comfyui == "unknown"
    assert summarize(folder.write(files.flux_in_diffusers_names(models.state_dict("flux")))).stock_comfyui == "opens"


@pytest.mark.parametrize("scheme", ["int8_convrot", "int4_weight", "fp8_dynamic"])
def test_a_state_dict_of_quantized_layers_is_called_that(scheme, folder):
    module = nn.Sequential(nn.Linear(256, 256))
    quantize_model(module, scheme=scheme)
    path = folder.write(module.state_dict())
    for read in (summarize, lambda path: load_quantized(nn.Sequential(nn.Linear(256, 256)), path)):
        with pytest.raises(CheckpointError, match="state dict of a module with QuantLinear layers"):
            read(path)
