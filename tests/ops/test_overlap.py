"""Reading ahead and writing behind change no bit, and hide no fault."""

import errno
import io
import os
import threading
import time
from contextlib import closing

import pytest
import torch
from safetensors.torch import load_file

from comfyui_w8a8.kernels.quantize.ref import PLAIN, act_quant_ref
from comfyui_w8a8.ops.checkpoint import overlap
from comfyui_w8a8.ops.checkpoint.container import CheckpointError, Span, open_tensor_file
from comfyui_w8a8.ops.checkpoint.convert import convert_file
from comfyui_w8a8.ops.checkpoint.reader import read_checkpoint
from comfyui_w8a8.ops.checkpoint.writer import write_tensors
from comfyui_w8a8.ops.convert.options import Options
from comfyui_w8a8.ops.schemes import SCHEMES, int8, plan_format, quantize
from support import layouts

CPU = torch.device("cpu")
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.fixture(autouse=True)
def small_buffers(monkeypatch):
    """Every buffer is used many times, and ends inside a number. No thread is left behind."""
    monkeypatch.setattr(overlap, "_BUFFER_BYTES", 10_001)
    monkeypatch.setattr(overlap, "_READ_BUFFERS", 8)
    yield
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("w8a8")]


@pytest.fixture
def weights():
    generator = torch.Generator().manual_seed(0)
    kinds = [(384, torch.bfloat16), (128, torch.float32), (256, torch.float16), (128, torch.float8_e4m3fn)]
    return {
        f"blocks.{index}.fc.weight": torch.randn(rows, 256, generator=generator).to(dtype)
        for index, (rows, dtype) in enumerate(kinds)
    }


@pytest.fixture
def source(weights, tmp_path):
    return layouts.save(tmp_path / "source.safetensors", weights)


def spans(path):
    return {key: entry.read for key, entry in open_tensor_file(path).entries.items()}


@pytest.mark.parametrize("pinned", [False, True])
@pytest.mark.parametrize("device", DEVICES)
def test_tensors_arrive_whole_also_out_of_turn(device, pinned, weights, source):
    found, device = spans(source), torch.device(device)
    with closing(overlap.ReadAhead([*found.values()] * 2, device, pinned)) as ahead:
        assert ahead._pieces[0].buffer.is_pinned() == (pinned and device != CPU)
        for turn, key in enumerate([list(found)[-1], *found, *found]):
            tensor = ahead.read(found[key])
            assert tensor.device.type == (device.type if turn else "cpu") and tensor.dtype == weights[key].dtype
            assert torch.equal(tensor.cpu().float(), weights[key].float())


@pytest.mark.parametrize("pinned", [False, True])
@pytest.mark.parametrize("device", DEVICES)
def test_downloads_arrive_whole_though_the_threads_are_slow(device, pinned, weights, monkeypatch):
    copy = overlap.np.copyto
    monkeypatch.setattr(overlap.np, "copyto", lambda *arrays: (time.sleep(0.005), copy(*arrays)))
    targets = {key: torch.zeros_like(weight) for key, weight in weights.items()}
    with closing(overlap.Downloads(torch.device(device), pinned)) as downloads:
        for key, weight in weights.items():
            downloads.copy(targets[key], source := weight.to(device, copy=True))
            source.zero_()
    assert all(torch.equal(targets[key].float(), weight.float()) for key, weight in weights.items())


@pytest.mark.gpu
def test_a_busy_gpu_does_not_let_a_buffer_be_refilled_early(weights, source):
    found, copies = spans(source), {}
    with closing(overlap.ReadAhead([*found.values()], torch.device("cuda"), pinned=True)) as ahead:
        for key, span in found.items():
            tensor = ahead.read(span)
            torch.cuda._sleep(50_000_000)
            copies[key] = tensor.float().clone()
    assert all(torch.equal(copies[key].cpu(), weights[key].float()) for key in weights)


def test_a_source_that_is_replaced_inside_a_tensor(weights, source, tmp_path):
    found = [*spans(source).values()]
    with closing(overlap.ReadAhead(found, CPU, pinned=False)) as ahead:
        assert all(piece.filled.result() is None for piece in ahead._pieces) and found[0].nbytes > 8 * 10_001
        layouts.save(tmp_path / "new.safetensors", weights, {"another": "file"}).replace(source)
        with pytest.raises(CheckpointError, match="changed or replaced"):
            ahead.read(found[0])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("scheme", [scheme for scheme in SCHEMES if scheme != "fp8_static"])
def test_convert_gives_the_codes_of_each_weight_by_itself(scheme, device, weights, source, tmp_path, monkeypatch):
    readers, fill = set(), Span.fill
    monkeypatch.setattr(Span, "fill", lambda *args: readers.add(threading.current_thread().name[:9]) or fill(*args))
    target = tmp_path / "target.safetensors"
    convert_file(source, target, Options(scheme=scheme), device=torch.device(device))
    assert "w8a8-read" in readers
    written = read_checkpoint(open_tensor_file(target)).layers
    for key, w in weights.items():
        expected = quantize((w.bfloat16() if w.itemsize == 1 else w).to(device), plan_format(scheme, *w.shape))
        stored = written[key].load()
        assert torch.equal(stored.codes.view(torch.uint8), expected.codes.cpu().view(torch.uint8))
        assert (stored.scale == expected.scale.cpu()).all()


@pytest.mark.parametrize("rotation", [0, 256])
def test_rounding_a_few_rows_at_a_time_changes_no_bit(rotation):
    w = torch.randn(1501, 1280, generator=torch.Generator().manual_seed(0))
    assert w.numel() > 3 * int8._CPU_ELEMENTS
    assert all(map(torch.equal, int8._round_rows(w, rotation), act_quant_ref(w, PLAIN, rotation)))


@pytest.mark.parametrize("device", DEVICES)
def test_a_slow_disk_gets_each_tensor_as_it_was_given(device):
    class Slow(io.BytesIO):
        def write(self, data):
            time.sleep(0.002)
            return super().write(data)

    stream, tensor = Slow(), torch.empty(7_000, dtype=torch.uint8, device=device)
    with closing(overlap.WriteBehind(stream, durable=False)) as behind:
        for value in range(30):
            behind.write(tensor.fill_(value))
        assert len(behind._writes) < 4
        behind.finish()
    assert stream.getvalue() == b"".join(bytes([value]) * 7_000 for value in range(30))


@pytest.mark.parametrize("failing", [0, 5, 9])
def test_one_failed_write_is_not_lost(failing):
    class Flaky(io.BytesIO):
        calls = 0

        def write(self, data):
            self.calls += 1
            if self.calls == failing + 1:
                raise OSError(errno.ENOSPC, "No space left on device")

    with closing(overlap.WriteBehind(Flaky(), durable=False)) as behind, pytest.raises(OSError, match="No space"):
        behind.write(torch.zeros(95_000, dtype=torch.uint8))
        behind.finish()


def test_a_fault_that_only_an_early_sync_hears_of_leaves_no_file(weights, tmp_path, monkeypatch):
    target, faults = tmp_path / "a.safetensors", [OSError(errno.EIO, "Input/output error")]

    def fsync(descriptor):
        if faults and threading.current_thread() is not threading.main_thread():
            raise faults.pop()

    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(CheckpointError, match="Input/output error"):
        write_tensors(target, weights.items(), weights, {})
    assert not list(tmp_path.iterdir())
    write_tensors(target, weights.items(), weights, {})
    assert all(torch.equal(tensor.float(), weights[key].float()) for key, tensor in load_file(target).items())
