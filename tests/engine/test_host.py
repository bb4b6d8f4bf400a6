import os
import subprocess
import sys

import psutil
import pytest

from transom import LLM, SamplingParams
from transom.system.host import available_memory, usable_cores
from transom.system.units import parse_size

GIB = 2**30
CONTAINERS = {
    "v2": {
        "proc/self/cgroup": "0::/pod/box",
        "sys/fs/cgroup/pod/box/memory.max": "max",
        "sys/fs/cgroup/pod/box/memory.current": "5",
        "sys/fs/cgroup/pod/box/cpu.max": "max 100000",
        "sys/fs/cgroup/pod/memory.max": GIB,
        "sys/fs/cgroup/pod/memory.current": 700,
        "sys/fs/cgroup/pod/memory.stat": "anon 500\ninactive_file 150\nactive_file 50",
        "sys/fs/cgroup/pod/cpu.max": "150000 100000",
    },
    "v1": {
        "proc/self/cgroup": "4:memory:/docker/abc\n2:cpu,cpuacct:/docker/abc",
        "sys/fs/cgroup/memory/memory.limit_in_bytes": GIB,
        "sys/fs/cgroup/memory/memory.usage_in_bytes": 700,
        "sys/fs/cgroup/memory/memory.stat": "total_inactive_file 200",
        "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": 50000,
        "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": 100000,
    },
}


@pytest.mark.parametrize("version", CONTAINERS)
def test_container_limits(tmp_path, monkeypatch, version):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    for name, content in CONTAINERS[version].items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    assert available_memory(tmp_path) == GIB - 500
    assert usable_cores(tmp_path) == 1


def test_the_default_cache_is_a_quarter_of_free_memory_and_is_not_resident(tiny_folder, monkeypatch):
    monkeypatch.setattr("transom.system.host.available_memory", lambda: 4 * GIB)
    LLM(tiny_folder("gemma3_text"), device="cpu").engine.warm_up()
    before = psutil.Process().memory_info().rss
    llm = LLM(tiny_folder("gemma3_text"), device="cpu")
    llm.engine.warm_up()
    capacity = llm.engine.info.capacity
    assert capacity.pages == GIB // capacity.layout.page_bytes
    assert (capacity.max_sequences, capacity.max_model_len) == (256, 4096)
    assert psutil.Process().memory_info().rss - before < GIB / 10


def test_sizes():
    sizes = ["123", "4GiB", "1.5 kib", "500MB", "2G", "2g"]
    assert list(map(parse_size, sizes)) == [123, 4 * GIB, 1536, 500_000_000, 2 * GIB, 2 * 10**9]


PORTABLE_RUN = """
import sys
sys.modules.update(dict.fromkeys(["triton", "fastapi", "uvicorn", "pydantic", "gguf"]))
import torch
torch.backends.mkldnn.enabled = False
from transom import LLM, SamplingParams
params = SamplingParams(max_tokens=40, top_k=20, seed=0, ignore_eos=True)
results = LLM(sys.argv[1], device="cpu", dtype="float32").generate([list(range(60)), [5]], params)
print([result.outputs[0].token_ids for result in results])
"""


def test_without_triton_or_onednn(load, tiny_folder):
    """As on a Mac. test_cpu_tiles.py has the code for other chips."""
    env = os.environ | {"OMP_NUM_THREADS": "2"}
    done = subprocess.run(
        [sys.executable, "-c", PORTABLE_RUN, tiny_folder("gemma2")], env=env, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    params = SamplingParams(max_tokens=40, top_k=20, seed=0, ignore_eos=True)
    results = load(tiny_folder("gemma2")).generate([list(range(60)), [5]], params)
    assert done.stdout == f"{[result.outputs[0].token_ids for result in results]}\n"
