"""Tokens split between processes with torch.distributed."""

import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from support import processes

WORKER = """
from datetime import timedelta
import torch, torch.distributed as dist
pack, rank = bootstrap.load_pack(), int(sys.argv[2])
dist.init_process_group("gloo", init_method=sys.argv[1], rank=rank, world_size=2, timeout=timedelta(seconds=120))
for scheme in ("int8_convrot", "int8_block128", "int4_weight"):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(256, 512), torch.nn.ReLU(), torch.nn.Linear(512, 256))
    x = torch.randn(74, 256) * torch.logspace(-1, 2, 74)[:, None]
    assert len(pack.quantize_model(model, scheme=scheme).quantized) == 2
    parts = [torch.empty(37, 256) for _ in range(2)]
    dist.all_gather(parts, model(x.chunk(2)[rank]))
    whole = model(x)
    print(float(((torch.cat(parts) - whole).norm(dim=1) / whole.norm(dim=1)).max()))
dist.destroy_process_group()
"""


@pytest.mark.skipif(not torch.distributed.is_available(), reason="this torch has no torch.distributed")
def test_two_processes_give_the_result_of_one(tmp_path):
    loopback = {"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {}
    store = (tmp_path / "store").as_uri()
    with ThreadPoolExecutor(2) as pool:
        printed = list(pool.map(lambda rank: processes.script(WORKER, store, rank, env=loopback), (0, 1)))
    errors = [float(word) for text in printed for word in text.split()]
    assert len(errors) == 6 and max(errors) < 1e-5
