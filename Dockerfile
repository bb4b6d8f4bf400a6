FROM python:3.12-slim

# numba's fastest thread pool needs OpenMP.
RUN apt-get update && apt-get install -y --no-install-recommends libgomp1 && rm -rf /var/lib/apt/lists/*

COPY constraints.txt /src/
RUN pip install --no-cache-dir --constraint /src/constraints.txt --index-url https://download.pytorch.org/whl/cpu torch
COPY pyproject.toml README.md /src/
COPY kernels /src/kernels
COPY engine /src/engine
COPY server /src/server
RUN pip install --no-cache-dir /src

RUN useradd --create-home transom
USER transom
ENV TRANSOM_HOST=0.0.0.0
EXPOSE 8000
ENTRYPOINT ["transom", "serve"]
CMD ["HuggingFaceTB/SmolLM2-135M-Instruct"]
