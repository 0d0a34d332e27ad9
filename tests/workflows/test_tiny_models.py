"""The test models are what they claim to be: the stock loader detects each, and every weight matters."""

import pytest
import torch

from support import models

DETECTED_AS = {
    "flux": "FluxSchnell",
    "flux2": "Flux2",
    "wan": "WAN21_T2V",
    "hunyuan3d": "Hunyuan3Dv2",
    "minimax": "MiniMaxH3",
    "ltx": "LTXV",
    "sdxl": "Segmind_Vega",
}


@pytest.mark.parametrize("family", models.FAMILIES)
def test_stock_loader_takes_every_weight_and_samples(family, caplog):
    patcher = models.load(family)

    assert type(patcher.model.model_config).__name__ == DETECTED_AS[family]
    assert "unet missing" not in caplog.text and "unet unexpected" not in caplog.text
    result = models.sample(patcher, family)
    assert torch.isfinite(result).all() and result.std() > 0.1
