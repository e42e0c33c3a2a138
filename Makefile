PYTHON ?= python3
export PATH := $(CURDIR)/.venv/bin:$(PATH)
BIN := .venv/bin

# pip compiles llama.cpp. Leave out the parts that are never loaded, and keep the caller's own flags.
export CMAKE_ARGS := -DCMAKE_PROJECT_llama.cpp_INCLUDE=$(CURDIR)/scripts/trim-llama.cmake $(CMAKE_ARGS)

COMPILED := $(shell find apollia_core -name '*.pyx' -o -name '*.pxd')
BUILD_INPUTS := pyproject.toml setup.py $(COMPILED) $(shell find csrc -type f)

# `make demo` leaves out libmtmd, which reads images. pip would keep that build, or take it from its cache.
WITH_LIBMTMD = $(BIN)/python -c 'import llama_cpp.mtmd_cpp' 2>/dev/null || $(BIN)/pip install --quiet \
	--force-reinstall --no-deps --no-cache-dir $$($(BIN)/pip freeze | grep -i '^llama.cpp.python')

.PHONY: demo images test lint gates fuzz soak asan tsan check-install crowd ray programs real-servers

demo: .venv/base
	$(BIN)/python examples/delivery.py $(ORDER)

images: | $(BIN)/python
	$(BIN)/pip install --quiet --editable '.[images]'
	$(WITH_LIBMTMD)

test: .venv/dev
	$(BIN)/pytest

lint: .venv/dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/cython-lint $(COMPILED) $(wildcard examples/native/*.pyx tests/native/*.pyx)
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(BIN)/python scripts/check_cycles.py

gates: .venv/dev
	$(BIN)/pytest benchmarks

fuzz: .venv/dev
	$(BIN)/python scripts/sanitize.py address scripts/fuzz_parser.py

MINUTES ?= 30
soak: .venv/dev
	$(BIN)/python -m tests.soak $(MINUTES)

# The tests of all compiled code, under AddressSanitizer and UBSan.
asan: .venv/dev
	$(BIN)/python scripts/sanitize.py address -m pytest tests/streaming tests/toolcalls tests/memory/index \
		tests/native tests/libllama tests/engine/test_sampler.py tests/engine/test_scheduler.py \
		tests/engine/test_architectures.py

# The index's AVX2 kernel loads eight links at once, on purpose; the portable one loads each atomically.
tsan: export APOLLIA_VECTOR_KERNELS = portable
tsan: .venv/dev
	$(BIN)/python scripts/sanitize.py thread -m pytest tests/streaming tests/native/test_cimport.py \
		tests/memory/index/test_changes.py::test_searches_beside_writes_see_every_key_once -k "not events_of_feed"

# Installs the last commit by each route, with pip and uv, on each Python that we support.
PYTHONS ?= python3.11 python3.12 python3.13 python3.14 python3.15
check-install:
	$(PYTHON) scripts/check_install.py $(PYTHONS)

crowd: .venv/dev
	$(BIN)/pytest -s tests/serve/crowd.py

ray: .venv/dev
	$(BIN)/pytest -s tests/serve/on_ray.py

# LiteLLM, Codex CLI and opencode against `serve`, in a network namespace that has only loopback.
PROGRAMS := $(CURDIR)/build/programs
programs: .venv/dev
	$(PYTHON) -m venv $(PROGRAMS) && $(PROGRAMS)/bin/pip install --quiet litellm
	npm install --prefix $(PROGRAMS) --no-audit --no-fund --ignore-scripts @openai/codex opencode-ai
	$(BIN)/python -m apollia_core pull ibm-granite/granite-4.0-350m:Q8_0
	PROGRAMS=$(PROGRAMS) unshare --map-root-user --net sh -c 'ip link set lo up && pytest tests/serve/programs.py'

# Needs ollama and llama-server on the PATH.
real-servers: .venv/dev
	$(BIN)/pytest tests/backends/real_servers.py

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/base: $(BUILD_INPUTS) | $(BIN)/python
	CMAKE_ARGS="-DLLAVA_BUILD=OFF $$CMAKE_ARGS" $(BIN)/pip install --quiet --editable .
	touch $@

.venv/dev: $(BUILD_INPUTS) | $(BIN)/python
	$(BIN)/pip install --quiet --editable '.[dev]'
	$(WITH_LIBMTMD)
	touch .venv/base $@
