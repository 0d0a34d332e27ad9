import re
import runpy

import pytest
import torch

from support import bootstrap

diffusers = pytest.importorskip("diffusers")


def test_diffusers_example_quantizes_a_small_unet(tmp_path, monkeypatch, capsys):
    torch.manual_seed(0)
    diffusers.UNet2DConditionModel(
        sample_size=8,
        block_out_channels=(128, 256),
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        layers_per_block=1,
        cross_attention_dim=256,
        use_linear_projection=True,
    ).save_pretrained(tmp_path / "unet")
    monkeypatch.setattr("sys.argv", ["diffusers_unet.py", str(tmp_path)])

    runpy.run_path(str(bootstrap.ROOT / "examples" / "diffusers_unet.py"), run_name="__main__")

    printed = capsys.readouterr().out
    attention_and_mlp_layers = 4 * 10
    assert int(re.search(r"Quantized (\d+) of", printed)[1]) >= attention_and_mlp_layers
    assert 0 < float(re.search(r"one step: (.*)", printed)[1]) < 0.03
