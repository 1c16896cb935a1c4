PYTHON ?= python3
BIN := .venv/bin

# Numba does not recompile a function when one that it calls changes in another file, so each
# version of the compiled code gets a cache of its own.
KERNELS := $(shell grep -rl --include='*.py' 'waylore.compiled' src | sort | xargs cat | cksum | cut -d' ' -f1)
test: export NUMBA_CACHE_DIR := $(CURDIR)/.venv/numba/$(KERNELS)

.PHONY: demo test

demo: .venv/installed
	$(BIN)/waylore demo

test: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/pytest

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --constraint constraints.txt --editable '.[all,dev]'
	touch $@
