"""Shows the hybrid cache with no download: a Gemma shape with random weights, under a few minutes of load."""

import contextlib
import subprocess

from servers import COMMAND, TRANSOM, running

_LOAD = ["--concurrency", "4", "--num-prompts", "20", "--input-len", "3000", "--output-len", "600"]


def main() -> None:
    print("Starting Gemma 3 270M's shape with random weights. The first start compiles kernels.", flush=True)
    server_command = [*TRANSOM, "gemma-3-270m", "--load-format", "dummy", "--kv-cache-memory-bytes", "512MiB"]
    with contextlib.suppress(KeyboardInterrupt), running(server_command) as server:
        print(f"Watch the cache at {server.url}/", flush=True)
        subprocess.run([*COMMAND, "bench", server.url, *_LOAD], check=True)
        print(f"The load has ended. {server.url}/ stays up until Ctrl-C.", flush=True)
        server.process.wait()


if __name__ == "__main__":
    main()
