"""A cache of compiled kernels that is damaged, full or cannot be written costs only a compile."""

import os
import subprocess
import sys

import pytest

# Each prints its result, and whether it came from the cache.
NUMBA = """
from transom_kernels.cpu.compiling import serial

@serial
def double(x):
    return 2 * x

print((double(21), double(0.25)), bool(double.stats.cache_hits))
"""
TRITON = """
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from transom_kernels.cuda.kernel_cache import use_kernel_cache

@triton.jit
def double(x):
    tl.store(x, 2 * tl.load(x))

use_kernel_cache()
hits = []
triton.knobs.compilation.listener = lambda cache_hit, **_: hits.append(cache_hit)
kernel = triton.compile(triton.compiler.ASTSource(double, {"x": "*fp32"}), target=GPUTarget("cuda", 80, 32))
print(kernel.asm["cubin"][1:4], *hits)
"""
FULL_DISK = """
import builtins, errno, io, os

def open_on_a_full_disk(file, mode="r", *args, usual=io.open, **kwargs):
    if "w" in mode and str(file).startswith(os.environ["NUMBA_CACHE_DIR"]):
        raise OSError(errno.ENOSPC, "No space left on device")
    return usual(file, mode, *args, **kwargs)

builtins.open = io.open = open_on_a_full_disk
"""
pytestmark = pytest.mark.parametrize(
    ("program", "result"), [(NUMBA, "(42, 0.5)"), (TRITON, "b'ELF'")], ids=["numba", "triton"]
)


def run(program, tmp_path, cache):
    script = tmp_path / "program.py"
    script.write_text(program)
    env = os.environ | {"NUMBA_CACHE_DIR": str(cache), "TRITON_CACHE_DIR": str(cache), "TRITON_INTERPRET": "0"}
    done = subprocess.run([sys.executable, script], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done


def test_a_damaged_cache_is_mended(tmp_path, program, result):
    cache = tmp_path / "cache"
    assert run(program, tmp_path, cache).stdout == f"{result} False\n"
    for path in cache.rglob("double*"):
        if path.suffix != ".sha256":
            contents = bytearray(path.read_bytes())
            contents[len(contents) // 2] ^= 1
            path.write_bytes(contents)
    assert run(program, tmp_path, cache).stdout == f"{result} False\n"
    assert run(program, tmp_path, cache).stdout == f"{result} True\n"


@pytest.mark.parametrize("fault", ["No space left", "Not a directory"])
def test_a_cache_that_cannot_be_written(tmp_path, program, result, fault):
    if fault == "No space left":
        program = FULL_DISK + program
    else:
        (tmp_path / "volume").touch()  # permissions would not stop root
    done = run(program, tmp_path, tmp_path / "volume" / "cache")
    assert done.stdout == f"{result} False\n"
    assert done.stderr.count(fault) == 1
