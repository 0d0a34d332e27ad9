"""From a full-size Flux.1 on disk to the end of the first step, under ComfyUI with no flags, beside the stock loader.

Also the RAM after sampling, a step with 8 GB of VRAM free, and `w8a8 convert` beside a plain copy. Each route has a
fresh process. They all start at the outset and wait for their turn, so no time includes an import. Files are in the
system's file cache, and kernels in theirs. It needs Linux, 50 GB in TMPDIR and 100 GB of RAM.

python benchmarks/first_step.py --tiny ["route" ...]     a small model, on any device; or some routes alone
"""

from __future__ import annotations

import argparse
import gc
import hashlib
import importlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

FREE_VRAM = 8e9
STEPS = 6
# The file, how it is loaded, and the route that its time is compared with. They run in this order.
LOADS = {
    "stock loader, bf16": ("bf16", "stock", "stock loader, bf16"),
    "stock loader, W8A8Patch": ("bf16", "patch", "stock loader, bf16"),
    "W8A8Loader, bf16": ("bf16", "ours", "stock loader, bf16"),
    "W8A8Loader, cache written": ("bf16", "cache", "stock loader, bf16"),
    "W8A8Loader, cache read": ("bf16", "cache", "stock loader, INT8"),
    "stock loader, INT8": ("int8", "stock", "stock loader, INT8"),
    "W8A8Loader, INT8": ("int8", "ours", "stock loader, INT8"),
}
ROUTES = ("plain copy", "w8a8 convert", *LOADS)
ON_A_SMALL_CARD = ("W8A8Loader, bf16", "W8A8Loader, cache read", "stock loader, INT8")
_ROW = "row: "


def _flux(tiny: bool) -> Any:
    from step_models import FLUX

    small = FLUX.config | {"hidden_size": 256, "num_heads": 2, "depth": 1, "depth_single_blocks": 1}
    return replace(FLUX, config=small, latent=(1, 16, 16, 16), context=(8, 4096)) if tiny else FLUX


def _write(flux: Any, path: Path) -> None:
    import torch
    from step_models import _state_dict

    from comfyui_w8a8.ops.checkpoint.writer import write_tensors

    state = _state_dict(flux, torch.device("cpu"))
    write_tensors(path, state.items(), state, {})


def _now() -> float:
    import torch

    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def _load(path: Path, how: str) -> tuple[Any, str]:
    """The model, and the report's last line."""
    import comfy.sd
    from step_models import patched

    from comfyui_w8a8.nodes.host.files.loading import Options, load_model

    if how in ("stock", "patch"):
        model = comfy.sd.load_diffusion_model(str(path))
        return patched(model) if how == "patch" else model, ""
    model, report = load_model(path, Options(), cache=how == "cache")
    return model, str(report).splitlines()[-1]


def _sample(model: Any, flux: Any) -> tuple[float, float, str]:
    """When the first step ended, the milliseconds of a step from the third on, and a digest of the result."""
    import comfy.sample
    import torch

    generator, ends = torch.Generator().manual_seed(0), {}
    noise, text, pooled = (
        torch.randn(shape, generator=generator) for shape in (flux.latent, (1, *flux.context), (1, flux.pooled))
    )
    prompt = [[text, {"pooled_output": pooled}]]

    def callback(step: int, *_: Any) -> None:
        if step in (0, 1, STEPS + 1):  # the stock sampler does not wait between steps
            ends[step] = _now()

    settings = (noise, STEPS + 2, 1.0, "euler", "simple", prompt, prompt, torch.zeros_like(noise))
    latent = comfy.sample.sample(model, *settings, callback=callback, disable_pbar=True).float().cpu()
    return ends[0], 1e3 * (ends[STEPS + 1] - ends[1]) / STEPS, hashlib.sha256(latent.numpy().tobytes()).hexdigest()[:8]


def _ram_gb(field: str) -> float:
    lines = Path("/proc/self/status").read_text().splitlines()
    return round(next(int(line.split()[1]) for line in lines if line.startswith(field)) * 1024 / 1e9, 2)


def _link_rate(device: Any) -> float:
    """Bytes a second from pinned memory, at best."""
    import torch

    host = torch.empty(1 << 28, dtype=torch.uint8, pin_memory=device.type == "cuda")
    card, seconds = torch.empty_like(host, device=device), []
    for _ in range(5):
        start = _now()
        card.copy_(host)
        seconds.append(_now() - start)
    return host.nbytes / min(seconds)


def _on_a_small_card(model: Any, flux: Any, resident_ms: float) -> dict[str, Any]:
    """The bound is the larger of the resident step and the time that the streamed bytes take on the link."""
    import step_timing
    import torch

    device = model.load_device
    rate, bits = _link_rate(device), _sample(model, flux)[2]  # in stock ComfyUI too, a process's first run has others
    step_timing.release()
    spare = torch.cuda.mem_get_info(device)[0] - FREE_VRAM if device.type == "cuda" else 0
    ballast = torch.empty(max(int(spare), 0), dtype=torch.uint8, device=device)
    _, step_ms, small_bits = _sample(model, flux)
    streamed = max(model.model_size() - model.loaded_size(), 0)
    del ballast
    return {
        "8 GB step_ms": round(step_ms, 1),
        "streamed_gb": round(streamed / 1e9, 2),
        "link_gb_s": round(rate / 1e9, 1),
        "8 GB / bound": round(step_ms / max(resident_ms, 1e3 * streamed / rate), 2),
        "8 GB ram_gb": _ram_gb("RssAnon"),
        "8 GB same bits": small_bits == bits,
    }


def _measure_load(route: str, folder: Path, flux: Any) -> dict[str, Any]:
    file, how, _ = LOADS[route]
    start = _now()
    model, line = _load(folder / f"{file}.safetensors", how)
    loaded = _now()
    if how == "cache" and not line.startswith("Cache: read" if route.endswith("read") else "Cache: wrote"):
        raise RuntimeError(f"{route} did not do that. {line}")
    first, step_ms, bits = _sample(model, flux)
    row = {
        "seconds": round(first - start, 2),
        "of which loading": round(loaded - start, 2),
        "ram_gb": _ram_gb("RssAnon"),
        "shared_ram_gb": _ram_gb("RssShmem"),  # where torch's pinned memory counts
        "step_ms": round(step_ms, 1),
        "bits": bits,
    }
    return row | (_on_a_small_card(model, flux, step_ms) if route in ON_A_SMALL_CARD else {})


def _measure(job: str, folder: Path, tiny: bool) -> dict[str, Any]:
    source, start = folder / "bf16.safetensors", _now()
    if job == "source":
        _write(_flux(tiny), source)
    elif job == "kernels":
        _write(flux := _flux(tiny).cut(), shallow := folder / "shallow.safetensors")
        _sample(_load(shallow, "ours")[0], flux)
        shallow.unlink()
    elif job == "plain copy":
        copy = shutil.copyfile(source, folder / "copy")
        copied = _now()
        with copy.open("rb+") as stream:
            os.fsync(stream.fileno())
        row = {"seconds": round(copied - start, 2), "with fsync": round(_now() - start, 2)}  # as `convert` has
        copy.unlink()
        return row
    elif job == "w8a8 convert":
        from comfyui_w8a8.cli.main import main

        if main(["convert", str(source), str(folder / "int8.safetensors")]):
            raise RuntimeError("w8a8 convert failed")
    else:
        return _measure_load(job, folder, _flux(tiny))
    return {"seconds": round(_now() - start, 2)}


def _work(job: str, folder: Path, tiny: bool) -> None:
    """In a process of its own. Dynamic VRAM hooks the CUDA driver, so ComfyUI starts before torch is imported."""
    here = Path(__file__).resolve().parent
    sys.path += [str(here), str(here.parent / "tests")]
    bootstrap = importlib.import_module("support.bootstrap")
    if job in ("plain copy", "w8a8 convert"):
        bootstrap.load_pack()
        importlib.import_module("comfyui_w8a8.cli.main")
    else:
        if not tiny or shutil.which("nvidia-smi"):
            importlib.import_module("step_dynamic").start_comfyui()
        else:
            bootstrap.load_pack()
            bootstrap.use_comfyui(cpu=True)
        for module in ("step_timing", "comfyui_w8a8.nodes.loader"):
            importlib.import_module(module)
    import torch

    gc.collect()  # or the imports would leave some route a collection of half a second
    print(_ROW + "{}", flush=True)
    if sys.stdin.readline():
        with torch.inference_mode():
            print(_ROW + json.dumps(_measure(job, folder, tiny)), flush=True)
    os._exit(0)  # unpinning and freeing a model one layer at a time would take seconds


def _answer(worker: subprocess.Popen[str]) -> dict[str, Any]:
    assert worker.stdout is not None
    for line in worker.stdout:
        if line.startswith(_ROW):
            return dict(json.loads(line.removeprefix(_ROW)))
    return {"failed": f"exit code {worker.wait()}"}


def run(routes: Sequence[str] = ROUTES, tiny: bool = False) -> list[dict[str, Any]]:
    rows = {}
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:

        def spawn(job: str) -> subprocess.Popen[str]:
            command = [sys.executable, __file__, "--work", folder, job, *["--tiny"] * tiny]
            env, pipe = os.environ | {"W8A8_CACHE_DIR": folder}, subprocess.PIPE
            return stack.enter_context(subprocess.Popen(command, env=env, stdin=pipe, stdout=pipe, text=True))

        def release(worker: subprocess.Popen[str]) -> None:
            assert worker.stdin is not None
            if worker.poll() is None:
                print(file=worker.stdin, flush=True)

        setup = [spawn("source"), spawn("kernels")]
        workers = {route: spawn(route) for route in ROUTES if route in routes}
        for worker in setup:
            release(worker)
        for worker in (*setup, *setup, *workers.values()):
            if "failed" in _answer(worker):
                raise RuntimeError(f"{worker.args!r} failed")
        for route, worker in workers.items():
            os.sync()  # what an earlier route wrote is not this one's to wait for
            release(worker)
            rows[route] = _answer(worker)
            worker.wait()
            print(route, rows[route], file=sys.stderr, flush=True)
        int8 = [path.stat().st_size for path in Path(folder).glob("int8.safetensors")]
    for route, row in rows.items():
        baseline = rows.get(LOADS[route][2] if route in LOADS else "plain copy", {})
        if "seconds" in row and baseline.get("seconds"):
            row["/ stock or copy"] = round(row["seconds"] / baseline["seconds"], 2)
        if "ram_gb" in row and int8:
            row["ram / INT8 size"] = round(row["ram_gb"] * 1e9 / int8[0], 2)
    return [{"route": route} | row for route, row in rows.items()]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("route", nargs="*", help=f"any of: {'; '.join(ROUTES)}. INT8 routes need w8a8 convert")
    parser.add_argument("--tiny", action="store_true")
    parser.add_argument("--work", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.work:
        _work(arguments.route[0], arguments.work, arguments.tiny)
    if unknown := set(arguments.route) - set(ROUTES):
        parser.error(f"no route {', '.join(sorted(unknown))}")
    print(importlib.import_module("run").table(run(arguments.route or ROUTES, arguments.tiny)))
