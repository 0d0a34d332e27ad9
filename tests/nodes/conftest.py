import pytest
import torch


@pytest.fixture
def inference_mode():
    """ComfyUI runs every node this way, and its quantized tensors cannot cross in or out of it."""
    with torch.inference_mode():
        yield
