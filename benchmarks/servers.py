"""Starting a server on loopback for the length of a measurement."""

import contextlib
import socket
import subprocess
import sys
import tempfile
import time
import urllib.parse
import urllib.request
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil
from prometheus_client.parser import text_string_to_metric_families

from transom.system.host import usable_cores

COMMAND = [sys.executable, "-m", "transom_server"]
TRANSOM = [*COMMAND, "serve"]
NO_DRAFTS = ("--spec-method", "none")


@dataclass(frozen=True)
class Running:
    """A server's address and its first process."""

    url: str
    process: psutil.Process

    def resident_bytes(self) -> int:
        return sum(process.memory_info().rss for process in (self.process, *self.process.children(recursive=True)))

    def peak_bytes(self) -> int:
        """Linux only. It is the sum of each process's own peak."""
        reports = (Path(f"/proc/{p.pid}/status").read_text() for p in (self.process, *self.process.children(True)))
        return sum(int(report.partition("VmHWM:")[2].split()[0]) << 10 for report in reports)

    def cache_is_full(self) -> bool:
        """A few pages are always free: those that held no whole block."""
        return self.metric("transom_kv_free_bytes") < 0.03 * self.metric("transom_kv_capacity_bytes")

    def metric(self, name: str) -> float:
        """Summed over its labels."""
        families = text_string_to_metric_families(_get(f"{self.url}/metrics") or "")
        return sum(sample.value for family in families for sample in family.samples if sample.name == name)


def llama_server(folder: Path, model: str, *, slots: int, context: int) -> list[str]:
    """Its command, with its fastest flags. The slots share `context` tokens."""
    sizes = ("-np", str(slots), "-c", str(context))
    return [str(folder / "llama-server"), "-m", model, "-t", str(usable_cores()), "-fa", "on", *sizes]


@contextlib.contextmanager
def running(command: list[str]) -> Iterator[Running]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen([*command, "--port", str(port)], stdout=log, stderr=log)
        try:
            deadline = time.monotonic() + 600
            while _get(f"{url}/health") is None:
                if process.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    sys.exit(f"{command[0]} did not start:\n{log.read()[-2000:]}")
                time.sleep(0.2)
            yield Running(url, psutil.Process(process.pid))
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):
                for child in psutil.Process(process.pid).children(recursive=True):
                    child.kill()
            process.kill()
            process.wait()


def already_running(url: str) -> Running:
    port = urllib.parse.urlsplit(url).port
    listening = (each for each in psutil.net_connections() if each.status == psutil.CONN_LISTEN and each.laddr)
    return Running(url, psutil.Process(next(each.pid for each in listening if each.laddr and each.laddr.port == port)))


def wait_for_quiet() -> None:
    """A server may spin for a while after its last request, which would slow the next one measured."""
    for _ in range(60):
        if sum(psutil.cpu_percent(0.5, percpu=True)) < 10:
            return
    sys.exit("Something else keeps this machine busy; stop it, and measure again.")


def _get(url: str) -> str | None:
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with direct.open(url, timeout=30) as response:
            return str(response.read().decode())
    except OSError:
        return None
