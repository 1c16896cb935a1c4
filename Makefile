PYTHON ?= python3
BIN := .venv/bin
# Root with apt-get can install the browser, so there its tests may not be skipped.
APT := $(if $(filter 0,$(shell id -u)),$(shell command -v apt-get))

# Or each process that a test starts would compile the whole package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint browser

demo: .venv/installed
	$(BIN)/waylore demo

# A file's tests stay in one worker, so its fixtures are made once; the quick files come last.
# Each worker has a core, and so one OpenMP thread.
test:
	$(MAKE) --no-print-directory --jobs 2 browser lint .venv/compiled
	OMP_NUM_THREADS=1 $(if $(APT),WAYLORE_REQUIRE_BROWSER=1) $(BIN)/pytest \
		--numprocesses logical --maxprocesses 4 --dist loadfile --no-loadscope-reorder

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy

browser:
ifneq ($(APT),)
	command -v chromium || command -v chromium-browser || { $(APT) update -qq && \
		DEBIAN_FRONTEND=noninteractive $(APT) install -qq --no-install-recommends chromium; }
endif

# Or every worker would compile the same kernels at the same time.
.venv/compiled: .venv/installed
	OMP_NUM_THREADS=1 WAYLORE_CACHE=build/cache $(BIN)/waylore demo --budget 0s -o build/demo
	touch $@

# mappymatch asks for pandas 2, but its OSRM client, which a test uses, runs on pandas 3.
.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --constraint constraints.txt --editable '.[all,dev]'
	$(BIN)/pip install --no-deps mappymatch==0.7.1
	touch $@
