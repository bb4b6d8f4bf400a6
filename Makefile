MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PYTHON ?= python3
BIN := .venv/bin
# A folder that holds llama-server, bf16.gguf and q8_0.gguf.
LLAMA_CPP ?= $(shell test -x ../shared/tools/build-llama-cpp && ../shared/tools/build-llama-cpp)

PYTEST := OMP_NUM_THREADS=1 OMP_WAIT_POLICY=PASSIVE $(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

.PHONY: serve test test-slow lint bench gpu-check demo

serve: .venv/installed
	$(BIN)/transom serve $(MODEL) $(FLAGS)

test: .venv/installed-dev
	$(PYTEST) -m "not slow" $(FLAGS)

test-slow: .venv/installed-dev
	$(PYTEST) -m slow $(FLAGS)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

demo: .venv/installed
	$(BIN)/python benchmarks/demo.py

bench: .venv/installed-dev
	@peer="$(LLAMA_CPP)"; test -n "$$peer" || { echo "Set LLAMA_CPP: see docs/benchmarks.md."; exit 1; }; \
	$(BIN)/python benchmarks/compare.py "$$peer" $(FLAGS)

# With the machine's own torch, Triton and transformers: it installs nothing.
gpu-check:
	$(PYTHON) benchmarks/gpu_check $(FLAGS)

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable .
	touch $@

# The tests read real chat templates out of trl's wheel, and need none of its dependencies.
.venv/installed-dev: .venv/installed
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	$(BIN)/pip install --quiet --no-deps trl
	touch $@
