"""`./dev demo`, from its command line to its picture."""

import json
import re
import subprocess
import sys

import pytest
import torch
from PIL import Image

from support import bootstrap, processes

DEMO = bootstrap.ROOT / "demo"
ENV = {"W8A8_PYTHON": sys.executable}


def psnr(printed):
    return float(re.search(r"PSNR (\S+) dB", printed)[1])


def test_default_demo_draws_the_same_pictures_from_a_smaller_model(tmp_path):
    printed = processes.python(bootstrap.ROOT / "dev", "demo", "--output", "sheet.png", cwd=tmp_path, env=ENV)

    assert 30 < psnr(printed) < 100
    original, quantized = map(float, re.findall(r"([\d.]+) MB of weights", printed))
    assert quantized < 0.6 * original
    panel = Image.open(tmp_path / "sheet.png").convert("L").crop((20, 50, 532, 562)).resize((128, 128))
    pixels = torch.frombuffer(bytearray(panel.tobytes()), dtype=torch.uint8).view(128, 128).float()
    assert pixels.diff().abs().mean() < pixels.std() / 4, "neighbouring pixels of a trained model's pictures are alike"
    assert (DEMO / "tiny_flux.safetensors").stat().st_size <= 5e6


def test_own_workflow_and_scheme(tmp_path):
    workflow = json.loads((DEMO / "workflow.json").read_text())
    workflow["3"]["inputs"]["subject"] = "tree"
    workflow["4"]["inputs"]["batch_size"] = 1
    workflow["8"] = {
        "class_type": "SaveAnimatedWEBP",
        "inputs": dict(images=["7", 0], filename_prefix="tree", fps=1, lossless=True, quality=80, method="default"),
    }
    (tmp_path / "mine.json").write_text(json.dumps(workflow))

    arguments = ["demo", "mine.json", "--scheme", "int8_weight", "--output", "sheet.png"]
    printed = processes.python(bootstrap.ROOT / "dev", *arguments, cwd=tmp_path, env=ENV)

    assert "int8_weight" in printed and 30 < psnr(printed) < 100


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{", "cannot read"),
        ('{"nodes": [], "links": []}', "not in API format"),
        ('{"1": {"class_type": 5, "inputs": []}}', "not in API format"),
        ('{"1": {"class_type": "W8A8Loader", "inputs": {}}}', "already has a W8A8 node"),
    ],
)
def test_a_wrong_workflow_file_is_explained(text, message, tmp_path):
    (tmp_path / "mine.json").write_text(text)

    done = subprocess.run([sys.executable, DEMO / "run.py", tmp_path / "mine.json"], capture_output=True, text=True)

    assert done.returncode == 1 and message in done.stderr and "mine.json" in done.stderr
    assert "Traceback" not in done.stderr
