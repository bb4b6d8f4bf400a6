"""The processor that code is generated for."""

import ctypes
import platform
import sys
from dataclasses import dataclass

import llvmlite.binding as llvm
from numba import config

_AT_HWCAP = 16
_HWCAP_ASIMDDP = 1 << 20


@dataclass(frozen=True, kw_only=True)
class Chip:
    """A processor, by LLVM's names for it."""

    triple: str
    name: str
    features: str  # such as "+avx2,+fma,-sse4a"

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")

    @property
    def is_arm(self) -> bool:
        return self.triple.startswith(("aarch64", "arm64"))

    @property
    def converts_halves(self) -> bool:
        return self.has("f16c") or self.is_arm

    @property
    def pairs_bfloat16(self) -> bool:
        """Intel's chips have the instruction too, but run it slower than float32. Only AMD's have SSE4a."""
        return self.has("avx512bf16") and self.has("sse4a")

    @property
    def byte_lanes(self) -> int:
        """The 32-bit lanes of the widest register that can work on bytes."""
        if self.has("avx512bw"):
            return 16
        return 8 if self.has("avx2") else 4


def _has_sdot() -> bool:
    if platform.machine() == "arm64":  # a Mac, all of which do
        return True
    if (sys.platform, platform.machine()) != ("linux", "aarch64"):
        return False
    return bool(ctypes.CDLL(None).getauxval(ctypes.c_ulong(_AT_HWCAP)) & _HWCAP_ASIMDDP)


def _host_features() -> str:
    """LLVM's list leaves out Arm's dot product, so the system is asked about that."""
    listed = str(llvm.get_host_cpu_features().flatten())
    return f"{listed},+neon,+dotprod".lstrip(",") if _has_sdot() else listed


# numba's settings can stand an older chip in for this one.
HOST = Chip(
    triple=llvm.get_process_triple(),
    name=config.CPU_NAME or llvm.get_host_cpu_name(),
    features=_host_features() if config.CPU_FEATURES is None else config.CPU_FEATURES,
)
