PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint constraints.txt
# Threads wait for each other, so processes that share the cores take one each.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -q -n logical --maxprocesses 4 --dist loadfile --no-loadscope-reorder
GPU_PYTHON ?= $(BIN)/python
# Questions and answers for the benchmarks. The published figures use SVAMP (docs/performance.md).
DATA ?= builtin:arithmetic

.PHONY: install install-peers demo test test-slow test-gpu test-install test-oldest lint record bench bench-gpu study

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt $(shell find native -type f)
	@command -v $(firstword $(CXX)) >/dev/null || command -v c++ >/dev/null || { \
		echo "posttrain builds its kernels from C++, and found no compiler. Install GCC 11 or later, or Clang 14"; \
		echo "or later (Debian and Ubuntu: apt install g++; macOS: xcode-select --install), then try again."; \
		exit 1; } >&2
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || { \
		echo "posttrain needs Python 3.11 or later. Name one: make PYTHON=python3.12" >&2; exit 1; }
	@echo "Installing into .venv and building the kernels. This takes a few minutes, once."
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(PIP) --editable '.[dev]'
	touch $@

.venv/peers: .venv/installed
	CMAKE_BUILD_PARALLEL_LEVEL=2 \
	CMAKE_ARGS="-DGGML_NATIVE=ON -DLLAVA_BUILD=OFF -DCMAKE_PROJECT_INCLUDE=$(CURDIR)/benchmarks/llama_cpp.cmake" \
	$(PIP) --no-binary llama-cpp-python --editable '.[peers]'
	touch $@

demo: install
	$(BIN)/posttrain rl --config examples/demo.toml
	$(BIN)/posttrain report runs/demo --out runs/demo/report.html

test: install
	$(PYTEST) -m 'not slow'

test-slow: install
	$(PYTEST) -m slow

# These two use whichever torch has CUDA. GPU_PYTHON=python3 takes the machine's own, and installs nothing.
test-gpu: $(if $(filter $(BIN)/%,$(GPU_PYTHON)),install)
	POSTTRAIN_TEST_GPU=1 PYTHONPATH=src:$$PYTHONPATH $(GPU_PYTHON) -m pytest -q -n auto --maxprocesses 16 tests/gpu $(ARGS)

bench-gpu: $(if $(filter $(BIN)/%,$(GPU_PYTHON)),install)
	PYTHONPATH=src:$$PYTHONPATH $(GPU_PYTHON) -m benchmarks.gpu $(ARGS)

test-install: install
	.ci/installs

test-oldest:
	PYTHON=$(PYTHON) .ci/oldest

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/clang-format --dry-run --Werror --style=file:native/.clang-format \
		$(shell find native tests -name '*.h' -o -name '*.cpp')

record: install
	$(BIN)/python -m tests.compatibility.interface
	$(BIN)/python -m tests.docs.settings_page

install-peers: .venv/peers

bench: install
	$(BIN)/python -m benchmarks.kernels
	$(BIN)/python -m benchmarks.speed --data $(DATA) $(ARGS)

study: install
	$(BIN)/python -m benchmarks.alignment $(ARGS)
