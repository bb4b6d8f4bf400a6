import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

# The most that one thread block may use, from the CUDA programming guide's table of compute capabilities.
SHARED_MEMORY = {80: 163 << 10, 89: 99 << 10, 90: 227 << 10}


@pytest.fixture(scope="module")
def compilations():
    pytest.importorskip("triton")

    def compile_for(capability):
        command = [sys.executable, Path(__file__).with_name("compile_for_gpu.py"), str(capability)]
        return subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "0"}, capture_output=True, text=True)

    with ThreadPoolExecutor() as pool:
        return dict(zip(SHARED_MEMORY, pool.map(compile_for, SHARED_MEMORY), strict=True))


@pytest.mark.parametrize("capability", SHARED_MEMORY)
def test_kernels_compile_within_shared_memory(compilations, capability):
    done = compilations[capability]
    assert done.returncode == 0, done.stderr
    records = [json.loads(line) for line in done.stdout.splitlines()]
    kernels = {"_attend", "_merge_splits", "_rotate_and_store", "_add_norm", "_gated", "_draw"}
    assert {record["kernel"] for record in records} == kernels
    for record in records:
        assert record["machine_code"] > 0
        assert record["shared"] <= SHARED_MEMORY[capability], record
        if record["kernel"] == "_attend":
            assert record["tensor_cores"] == (record["type"] == "torch.bfloat16"), record
