"""The loaders' `cache`: a start from an entry is the start without one, and a fault costs only the entry."""

import errno
import json
import os
import shutil
import signal
import threading
from pathlib import Path

import comfy.model_management
import comfy.utils
import psutil
import pytest
import torch

from comfyui_w8a8.nodes.calibrate import W8A8Calibrate
from comfyui_w8a8.ops.checkpoint import cache, cache_folder
from comfyui_w8a8.ops.checkpoint.container import CheckpointError
from comfyui_w8a8.ops.convert import pipeline
from support import bootstrap, files, layouts, models, processes
from support.patching import flux, layers, replaced, sample, with_lora
from support.sampler_nodes import sampler_settings

folder = pytest.fixture(files.folder)


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("W8A8_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("W8A8_CACHE_GB", raising=False)
    monkeypatch.setattr(cache_folder, "_LEFT_FREE", 0)
    return tmp_path / "cache" / "converted"


@pytest.fixture(scope="module")
def state():
    return models.state_dict("flux")


@pytest.fixture
def source(folder, state):
    return folder.write(state)


def kept(root):
    return sorted(root.glob("*/*"))


def bits(model):
    weights = {name: layer.quant for name, layer in layers(model).items()}
    return {
        name: (w.format, {key: (t.dtype, t.shape, t.flatten().view(torch.uint8).numpy().tobytes()) for key, t in parts})
        for name, w in weights.items()
        if (parts := w.tensors().items())
    }


def start(folder, path, **options):
    """The weights, the report without the cache's line, that line, and how many layers were quantized."""
    calls = []
    with replaced(pipeline, "quantize_layer", lambda real: lambda *args: calls.append(1) or real(*args)):
        model, report = folder.load(path, cache=True, fuse_blocks=False, **options)
    report, _, line = report.rpartition("\n")
    return bits(model), report, line, len(calls)


def uncached(folder, path, **options):
    model, report = folder.load(path, fuse_blocks=False, **options)
    return bits(model), report


def test_it_is_off_unless_asked_for(folder, source, root):
    assert "Cache" not in folder.load(source)[1] and not root.exists()


@pytest.mark.parametrize(
    "options",
    [
        {"exclude": "single_blocks.1, no_such_layer"},
        {"backend": "sparse", "sparse_min_k": 0},
        {"overrides": "*qkv=int4_weight, *proj=fp8_dynamic, *mlp.0=int8_block128, *mlp.2=int8_tensor, *1=fp6_weight"},
    ],
    ids=["dense", "pruned", "mixed"],
)
def test_a_cached_start_has_the_same_bits_and_warnings(options, folder, state, root):
    path = folder.write(state | {"stray.weight": torch.ones(4)})
    before = path.read_bytes(), path.stat().st_mtime_ns
    expected = uncached(folder, path, **options)
    first, second = start(folder, path, **options), start(folder, path, **options)
    assert first[:2] == second[:2] == expected and "stray.weight" in expected[1]
    assert (first[3], second[3]) == (len(expected[0]), 0)
    (entry,) = kept(root)
    size = f"{entry.stat().st_size / 1e6:.2f} MB"
    assert second[2] == f"Cache: read {entry} ({size}). All cached models take {size} of at most 50.00 GB."
    assert first[2] == second[2].replace("read", "wrote", 1)
    assert (path.read_bytes(), path.stat().st_mtime_ns) == before and list(folder.models.iterdir()) == [path]


def test_codes_are_those_of_comfyuis_own_mapping_and_outlive_the_entry(folder, source, root):
    opened = {}
    with replaced(comfy.utils, "load_torch_file", lambda real: lambda path: opened.update(real(path)) or opened):
        model = folder.load(source, cache=True)[0]
    assert all(x.quant.codes.data_ptr() == opened[f"{name}.codes"].data_ptr() for name, x in layers(model).items())
    shutil.rmtree(root, ignore_errors=True)
    plain, lora = folder.load(source)[0], models.lora(model)
    assert torch.equal(sample(with_lora(model, lora)), sample(with_lora(plain, lora)))
    assert folder.save(model).read_bytes() == folder.save(plain).read_bytes()


def test_a_quantized_file_is_cached_only_if_it_is_quantized_again(folder, state, root):
    path = folder.write(*layouts.encode(state, lambda key: "fp8 static")[:1])
    assert "not needed" in start(folder, path)[2] and not root.exists()
    start(folder, path, requantize=True)
    again = start(folder, path, requantize=True)
    assert again[:2] == uncached(folder, path, requantize=True) and again[3] == 0


def test_any_shard_finds_the_entry_and_any_can_outdate_it(folder, state, root):
    shards = layouts.save_shards(folder.models, state, 2)
    assert [start(folder, shard)[3] for shard in shards] == [16, 0]
    os.utime(shards[1], (0, 0))
    assert start(folder, shards[0])[3] == 16 and len(kept(root)) == 1


def test_only_options_that_change_the_codes_get_an_entry_of_their_own(folder, source, root):
    start(folder, source)
    assert start(folder, source, backend="dequant", situ="off", sparse_rank=64, exclude="nothing")[3] == 0
    for options in ({"scheme": "int8_row"}, {"exclude": "single_blocks.0"}):
        assert start(folder, source, **options)[0] == uncached(folder, source, **options)[0]
    assert len(kept(root)) == 3


def test_an_entry_is_tied_to_its_calibration(folder, source, root):
    one, same, other = (
        W8A8Calibrate.execute(flux(), probes=0, **sampler_settings(seed=seed)).result[0] for seed in (1, 1, 2)
    )
    options = {"backend": "sparse", "sparse_min_k": 0, "exclude": "double_blocks, *linear2, *lin"}
    start(folder, source, calibration=one, **options)
    again = start(folder, source, calibration=same, **options)
    assert again[:2] == uncached(folder, source, calibration=one, **options) and again[3] == 0
    assert "output error a layer" in again[1]
    for change in ({"calibration": other}, {"calibration": one, "sparse_rank": 16}):
        assert start(folder, source, **change, **options)[0] != again[0]


@pytest.mark.parametrize("where", ["cut", "longer", "header", "codes", "last byte"])
def test_a_damaged_entry_is_rebuilt(where, folder, source, root, monkeypatch):
    monkeypatch.setattr(cache_folder, "_CHECKED_BYTES", 1 << 20)
    first = start(folder, source)
    (entry,) = kept(root)
    data, status = bytearray(entry.read_bytes()), entry.stat()
    flipped = {"header": data.index(b"img_mlp"), "codes": len(data) // 2, "last byte": -1}
    if where in flipped:
        data[flipped[where]] ^= 1
    entry.unlink()  # it is still mapped
    entry.write_bytes({"cut": data[:-4096], "longer": data + b"\0"}.get(where, data))
    os.utime(entry, ns=(status.st_atime_ns, status.st_mtime_ns))
    second = start(folder, source)
    assert second[:2] == first[:2] and "replaced a damaged entry" in second[2]
    assert len(kept(root)) == 1 and not entry.exists()


def test_the_checksum_is_taken_again_after_a_write_or_a_restart_of_the_computer(folder, source, root, monkeypatch):
    first, checks = start(folder, source), []
    monkeypatch.setattr(cache, "is_whole", lambda *args: checks.append(1) or cache_folder.is_whole(*args))
    assert start(folder, source)[3] == 0 and not checks
    monkeypatch.setattr(psutil, "boot_time", lambda: 0.0)
    assert start(folder, source)[3] == start(folder, source)[3] == 0 and len(checks) == 1
    (entry,) = kept(root)
    status = entry.stat()
    with entry.open("r+b") as stream:  # in place, between two of the sampled stretches, and with its time put back
        stream.seek(-1, os.SEEK_END)
        last = stream.read(1)[0]
        stream.seek(-1, os.SEEK_END)
        stream.write(bytes([last ^ 1]))
    os.utime(entry, ns=(status.st_atime_ns, status.st_mtime_ns))
    second = start(folder, source)
    assert second[:2] == first[:2] and "replaced a damaged entry" in second[2]


def test_a_damaged_entry_that_windows_will_not_delete_is_passed_over(folder, source, root, monkeypatch):
    first = start(folder, source)
    (entry,) = kept(root)
    entry.unlink()
    entry.write_bytes(b"damaged")

    def unlink(real):
        def refusing(path, *args):
            if path == entry:
                raise PermissionError(errno.EACCES, "The file is in use")
            real(path, *args)

        return refusing

    with replaced(Path, "unlink", unlink):
        assert start(folder, source)[:2] == first[:2]
        assert start(folder, source)[3] == 0 and len(kept(root)) == 2


@pytest.mark.parametrize("change", ["finetune", "one weight", "VERSION", "_CODE"])
def test_an_outdated_entry_is_replaced(change, folder, source, state, root, monkeypatch):
    first, status = start(folder, source), source.stat()
    if change == "finetune":
        layouts.save(source, models.state_dict("flux", seed=1))
        monkeypatch.setattr(os.stat_result, "st_ctime_ns", status.st_ctime_ns)  # on Windows, when it was created
    elif change == "one weight":
        if os.name == "nt":
            pytest.skip("Windows does not say when a file's time was set back")
        edited = state["single_blocks.0.linear1.weight"].clone()
        edited[5, 5] = 1
        layouts.save(source, state | {"single_blocks.0.linear1.weight": edited})
    else:
        monkeypatch.setattr(cache, change, "another")
    os.utime(source, ns=(status.st_atime_ns, status.st_mtime_ns))
    second = start(folder, source)
    assert source.stat().st_size == status.st_size and "replaced an outdated entry" in second[2]
    assert second[:2] == uncached(folder, source) and len(kept(root)) == 1
    assert (second[0] != first[0]) == (change in ("finetune", "one weight"))


def test_an_update_to_any_code_that_decides_the_codes_is_noticed(tmp_path, monkeypatch):
    bootstrap.copy_pack(pack := tmp_path / "pack")
    monkeypatch.setattr(cache, "_ROOT", pack)
    digests = [cache._code_digest()]
    assert digests == [cache._CODE]
    for name in (
        *("ops/schemes/int8.py", "ops/weights.py", "kernels/quantize/quantize_cuda.cu", "kernels/include/ptx.cuh"),
        *("kernels/weight_only/packing.py", "kernels/blockscale/ref.py", "kernels/sparse/compressed.py"),
        "nodes/host/files/renaming.py",
    ):
        (pack / name).write_bytes((pack / name).read_bytes() + b"\n")
        digests.append(cache._code_digest())
        assert digests[-1] != digests[-2], name


def test_the_least_recently_used_entry_makes_way_and_other_files_stay(folder, state, root, monkeypatch):
    a, b, c = (folder.write(state) for _ in range(3))
    start(folder, a)
    (first,) = kept(root)
    monkeypatch.setenv("W8A8_CACHE_GB", f" {2.5 * first.stat().st_size / 1e9:f} GB")
    start(folder, b)
    foreign = [entry.with_name("mine.safetensors") for entry in kept(root)]
    for path in foreign:
        path.write_bytes(b"mine")
    assert start(folder, a)[3] == 0 and start(folder, c)[3] == 16
    assert [path.parent.name[0] for path in kept(root) if path not in foreign] == [a.stem, c.stem]
    assert all(path.exists() for path in foreign)


def assert_costs_only_the_cache(result, expected, cause):
    warning, _, rest = result[1].partition("\n")
    assert (result[0], rest) == expected
    assert warning.startswith("Warning: The model was not cached in") and cause in warning


@pytest.mark.parametrize(
    ("limit", "cause"), [("0.001", "allows 1.00 MB"), ("lots", "not 'lots'"), ("nan", "not 'nan'")]
)
def test_a_limit_that_does_not_do(limit, cause, folder, source, state, root, monkeypatch):
    start(folder, folder.write(state))
    before = kept(root)
    monkeypatch.setenv("W8A8_CACHE_GB", limit)
    assert_costs_only_the_cache(start(folder, source), uncached(folder, source), cause)
    assert kept(root) == before


def test_a_folder_that_cannot_be_made(folder, source, root):
    root.parent.mkdir()
    root.write_text("a file")
    assert_costs_only_the_cache(start(folder, source), uncached(folder, source), str(root))


def test_a_disk_with_too_little_room_is_not_filled(folder, source, root, monkeypatch):
    usage = shutil.disk_usage(source.parent)._replace(free=1_000_000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    result = start(folder, source)
    assert_costs_only_the_cache(result, uncached(folder, source), "which has 1.00 MB")
    assert result[3] == 16 and not kept(root)


def test_a_write_that_the_system_stops_halfway(folder, source, root):
    resource = pytest.importorskip("resource", reason="limits the size of files")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2_000_000, limits[1]))
    try:
        result = start(folder, source)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert_costs_only_the_cache(result, uncached(folder, source), os.strerror(errno.EFBIG))
    assert not kept(root)


@pytest.mark.parametrize("fault", ["cancelled", "replaced", "NaN"])
def test_a_load_that_fails_leaves_no_entry(fault, folder, source, state, root, monkeypatch):
    key, error = "single_blocks.1.linear2.weight", CheckpointError
    other = folder.write(state | {key: state[key] * torch.nan})
    if fault == "cancelled":
        error = comfy.model_management.InterruptProcessingException
        act = comfy.model_management.interrupt_current_processing
    else:
        act = (lambda: other.replace(source)) if fault == "replaced" else lambda: None
    monkeypatch.setattr(comfy.utils, "PROGRESS_BAR_HOOK", lambda done, *_, **__: done == 1 and act())
    threads = threading.active_count()
    with pytest.raises(error, match=None if fault == "cancelled" else fault):
        folder.load(other if fault == "NaN" else source, cache=True)
    assert not kept(root) and threading.active_count() == threads


def test_a_stalled_server_is_not_waited_for_and_its_files_stay(folder, source, state, root, monkeypatch):
    start(folder, source)
    (entry,) = kept(root)
    unfinished = entry.rename(entry.with_name(f"w8a8-{'0' * 12}.partial"))
    with cache_folder.Slot(entry.parent).held(lambda: None):
        comfy.model_management.interrupt_current_processing()
        with pytest.raises(comfy.model_management.InterruptProcessingException):
            start(folder, source)
        monkeypatch.setattr(cache_folder, "_PATIENCE", 0)
        assert_costs_only_the_cache(start(folder, source), uncached(folder, source), "stalled")
        start(folder, other := folder.write(state))
        assert unfinished.exists()
    start(folder, other)
    assert not unfinished.exists()


SERVERS = """
import hashlib, json, multiprocessing, os, signal, time
bootstrap.load_pack()
bootstrap.use_comfyui(cpu=True)
import comfy.utils, torch
from comfyui_w8a8.nodes.host.files.loading import Options, load_model
from comfyui_w8a8.nodes.host.layer import quantized_layers
from comfyui_w8a8.ops.checkpoint import cache_folder

torch.set_num_threads(1)
cache_folder._LEFT_FREE = 0
forks = multiprocessing.get_context("fork")
together, results = forks.Barrier(4), forks.SimpleQueue()

def load(path, cache):
    model, report = load_model(path, Options(fuse_blocks=False), cache=cache)
    codes = b"".join(x.quant.codes.numpy().tobytes() for x in quantized_layers(model.model).values())
    return hashlib.sha256(codes).hexdigest(), report.warnings, report.notes

def serve(path):
    comfy.utils.PROGRESS_BAR_HOOK = lambda *_, **__: time.sleep(0.1)
    together.wait()
    results.put([path, *load(path, True)])

def die(path):
    comfy.utils.PROGRESS_BAR_HOOK = lambda *_, **__: os.kill(os.getpid(), signal.SIGKILL)
    load(path, True)

def run(job, paths):
    servers = [forks.Process(target=job, args=(path,)) for path in paths]
    [server.start() for server in servers]
    return [server.join() or server.exitcode for server in servers]

a, b = sys.argv[1:]
expected = {path: load(path, False)[:2] for path in (a, b)}
codes = run(die, [a])
left = [path.suffix for path in cache_folder.cache_directory().glob("converted/*/*")]
codes += run(serve, [a, a, a, b])
print(json.dumps([expected, codes, left, [results.get() for code in codes if not code]]))
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="forks, so that ComfyUI is imported once")
def test_servers_that_start_together_after_one_was_killed(folder, source, root):
    other = folder.write(models.state_dict("flux", seed=1))
    output = processes.script(SERVERS, source, other, env={"CUDA_VISIBLE_DEVICES": ""})
    expected, codes, left, results = json.loads(output.splitlines()[-1])
    assert codes == [-signal.SIGKILL, 0, 0, 0, 0] and left == [".partial"]
    assert all(same == expected[path] for path, *same, _ in results)
    assert sorted(notes[-1].split()[1] for *_, notes in results) == ["read", "read", "wrote", "wrote"]
    assert [path.suffix for path in kept(root)] == [".safetensors"] * 2
