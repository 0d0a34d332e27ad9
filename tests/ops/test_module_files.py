"""save_quantized and load_quantized."""

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

from comfyui_w8a8 import QuantLinear, load_quantized, quantize_model, save_quantized
from comfyui_w8a8.cli.main import main
from comfyui_w8a8.ops.weights import LowRank

TOKENS = torch.arange(40)


class Net(nn.Module):
    """With a table tied to the head, a layer that is used twice, and a buffer."""

    def __init__(self, hidden=512):
        super().__init__()
        self.table, self.head = nn.Embedding(128, 256), nn.Linear(256, 128, bias=False)
        self.head.weight = self.table.weight
        twice = nn.Linear(256, 256)
        block = nn.Sequential(nn.LayerNorm(256), nn.Linear(256, hidden), nn.Linear(hidden, 256, bias=False))
        self.blocks = nn.Sequential(block, nn.Sequential(twice, nn.ReLU(), twice))
        self.register_buffer("shift", torch.rand(256))

    def forward(self, tokens):
        return self.head(self.blocks(self.table(tokens) + self.shift))


def empty(**config):
    with torch.device("meta"):
        return Net(**config)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def saved(path, **options):
    model = Net()
    quantize_model(model, **options)
    save_quantized(model, str(path))
    return model


def float_file(path):
    model = Net()
    save_file({key: value.clone() for key, value in model.state_dict().items() if key != "head.weight"}, path)
    return model


@pytest.mark.parametrize("build", [Net, empty])
@pytest.mark.parametrize(
    "options",
    [
        {"exclude": "blocks.0.2"},
        {"backend": "sparse", "sparse_min_k": 0},
        *({"scheme": name} for name in ("int8_block128_tiles", "fp8_dynamic", "int8_weight", "int4_weight")),
    ],
)
def test_a_saved_module_comes_back_bit_for_bit(build, options, path):
    model, loaded = saved(path, **options), build()
    report = load_quantized(loaded, path)
    assert torch.equal(loaded(TOKENS), model(TOKENS))
    assert loaded.head.weight is loaded.table.weight and loaded.blocks[1][0] is loaded.blocks[1][2]
    assert report.bytes_after == sum(tensor.nbytes for tensor in (*loaded.parameters(), *loaded.buffers()))


def test_the_command_and_the_api_read_each_others_files(path, tmp_path, capsys):
    model, converted = float_file(path), tmp_path / "converted.safetensors"
    quantize_model(model)
    assert main(["convert", str(path), str(converted), "--device", "cpu"]) == 0
    for file in (path, converted):
        load_quantized(loaded := empty(), file)
        assert torch.equal(loaded(TOKENS), model(TOKENS))
    save_quantized(model, path, overwrite=True)
    ours = load_file(path)
    assert all(torch.equal(ours[key], tensor) for key, tensor in load_file(converted).items())
    assert main(["inspect", str(path)]) == 0 and "ComfyUI INT8" in capsys.readouterr().out


def test_options_change_a_quantized_file_only_when_asked(path):
    saved(path)
    kept, again = (load_quantized(empty(), path, scheme="int4_weight", requantize=on) for on in (False, True))
    assert kept.quantized[0].scheme == "int8_convrot" and "requantize=True" in str(kept)
    assert again.quantized[0].scheme == "int4_weight"


def test_the_module_sets_the_dtype_and_keeps_a_layer_with_its_own_forward(path):
    class Halved(nn.Linear):
        def forward(self, x):
            return super().forward(x) / 2

    model, loaded = saved(path), empty()
    loaded.blocks[0][1].__class__ = Halved
    load_quantized(loaded.bfloat16(), path)
    assert torch.equal(loaded.blocks[0][1].weight, model.blocks[0][1].weight.bfloat16())
    assert type(loaded.blocks[0][1]) is Halved and loaded(TOKENS).dtype == torch.bfloat16


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda state: state.pop("shift"), "lacks 1 .*shift"),
        (lambda state: state.update(shift=torch.zeros(3)), r"shift.*\[3\] in the file and \[256\]"),
        (lambda state: state["blocks.0.1.bias"].fill_(torch.nan), r"blocks\.0\.1\.bias.*NaN"),
        (lambda state: state["blocks.0.2.weight"].fill_(torch.nan), r"blocks\.0\.2.*NaN"),
    ],
)
def test_a_file_that_does_not_fit_is_named_and_changes_nothing(spoil, message, path):
    float_file(path)
    state, model = {key: tensor.clone() for key, tensor in load_file(path).items()}, Net()
    spoil(state)
    save_file(state, path)
    before = model(TOKENS)
    with pytest.raises(ValueError, match=rf"model\.safetensors.*{message}"):
        load_quantized(model, path)
    assert torch.equal(model(TOKENS), before) and not any(isinstance(m, QuantLinear) for m in model.modules())


def test_tensors_without_a_place_are_named(path):
    saved(path)
    model = empty()
    del model.shift
    assert "no place for 1 of the file's tensors: shift" in str(load_quantized(model, path))


def test_a_buffer_that_no_file_holds_is_not_left_on_the_meta_device(path):
    saved(path)
    model = empty()
    model.blocks.register_buffer("frequencies", torch.ones(4, device="meta"), persistent=False)
    with pytest.raises(ValueError, match=r"blocks\.frequencies.*init_empty_weights"):
        load_quantized(model, path)


def test_what_would_be_lost_is_refused(path, tmp_path):
    model, other = saved(path), tmp_path / "other.safetensors"
    with pytest.raises(ValueError, match="already exists"):
        save_quantized(model, path)
    with pytest.raises(ValueError, match="This one is quantized"):
        load_quantized(model, path)
    with pytest.raises(ValueError, match="quantize_model first"):
        save_quantized(Net(), other)
    model.blocks[0][1].side = LowRank(torch.ones(4, 256), torch.ones(512, 4))
    with pytest.raises(ValueError, match=r"'blocks\.0\.1' has a LoRA"):
        save_quantized(model, other)
    assert list(tmp_path.iterdir()) == [path]
