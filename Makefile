PYTHON ?= python3
export PATH := $(CURDIR)/.venv/bin:$(PATH)
BIN := .venv/bin

# pip compiles llama.cpp. Leave out the parts that are never loaded, and keep the caller's own flags.
export CMAKE_ARGS := -DLLAVA_BUILD=OFF -DCMAKE_PROJECT_llama.cpp_INCLUDE=$(CURDIR)/scripts/trim-llama.cmake $(CMAKE_ARGS)

COMPILED := $(shell find apollia_core -name '*.pyx' -o -name '*.pxd')
BUILD_INPUTS := pyproject.toml setup.py $(COMPILED) $(shell find csrc -type f)

.PHONY: demo test lint gates fuzz real-servers

demo: .venv/base
	$(BIN)/python examples/delivery.py $(ORDER)

test: .venv/dev
	$(BIN)/pytest

lint: .venv/dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/cython-lint $(COMPILED)
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

gates: .venv/dev
	$(BIN)/pytest benchmarks

fuzz: .venv/dev
	$(BIN)/python scripts/fuzz_parser.py

# Needs ollama and llama-server on the PATH.
real-servers: .venv/dev
	$(BIN)/pytest tests/backends/real_servers.py

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/base: $(BUILD_INPUTS) | $(BIN)/python
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/dev: $(BUILD_INPUTS) | $(BIN)/python
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch .venv/base $@
