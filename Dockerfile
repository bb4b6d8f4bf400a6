# docker build -t transom:cpu .
# docker build -t transom:cuda --build-arg DEVICE=cuda .
FROM python:3.11-slim

# Triton compiles its launcher at run time, with gcc and the Python headers of the base image. numba's fastest thread
# pool needs libgomp. Without tini the server would be process 1, which ignores SIGTERM while the model loads.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install -y --no-install-recommends gcc libc6-dev libgomp1 tini \
    && rm -rf /var/lib/apt/lists/*

# PyPI's torch brings its own CUDA libraries, so both images have the same base.
ARG DEVICE=cpu
COPY constraints.txt /src/
# hadolint ignore=DL3013
RUN case "$DEVICE" in \
        cpu) pip install --no-cache-dir -c /src/constraints.txt --index-url https://download.pytorch.org/whl/cpu torch ;; \
        cuda) pip install --no-cache-dir -c /src/constraints.txt torch ;; \
        *) echo "DEVICE must be cpu or cuda" >&2; exit 1 ;; \
    esac

COPY pyproject.toml README.md /src/
COPY kernels /src/kernels
COPY engine /src/engine
COPY server /src/server
RUN pip install --no-cache-dir -c /src/constraints.txt '/src[otel]'

# Everything that the server keeps goes under /cache. Group 0 may write there, for platforms that choose the user id.
RUN useradd --uid 10001 --user-group --home-dir /cache --no-create-home transom \
    && install -d -o 10001 -g 0 -m 775 /cache
USER 10001
# LD_LIBRARY_PATH is where GKE mounts the NVIDIA driver.
ENV HOME=/cache \
    HF_HOME=/cache/huggingface \
    NUMBA_CACHE_DIR=/cache/numba \
    TRITON_CACHE_DIR=/cache/triton \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64 \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    TRANSOM_HOST=0.0.0.0 \
    TRANSOM_PORT=8000
EXPOSE 8000

# The start period covers a download. http.client, unlike urllib, ignores proxy variables.
HEALTHCHECK --interval=10s --timeout=5s --start-period=30m CMD ["python", "-c", \
    "import http.client, os; c = http.client.HTTPConnection('127.0.0.1', int(os.environ['TRANSOM_PORT'])); c.request('GET', '/health'); raise SystemExit(c.getresponse().status != 200)"]
ENTRYPOINT ["tini", "--", "transom", "serve"]
CMD ["HuggingFaceTB/SmolLM2-135M-Instruct"]
