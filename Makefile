# `make demo` and `make test` install what they need into $(VENV).
# To use an environment that is already set up: make test BIN=/its/bin
PYTHON ?= python3
VENV ?= .venv
BIN ?= $(VENV)/bin
INSTALLED := $(if $(filter $(VENV)/bin,$(BIN)),$(VENV)/.installed)
# One process for each core. Tests of one file share their fixtures.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n logical --maxprocesses 4 --dist loadfile
VERSION_CHECK := import sys; sys.exit(sys.version_info < (3, 15))

.PHONY: demo test test-slow test-install lint benchmark check-python

demo: $(INSTALLED)
	$(BIN)/mmdet-cl demo

test: lint
	$(PYTEST) -m 'not slow'

test-slow: $(INSTALLED)
	$(PYTEST) -m slow

test-install: check-python
	PYTHON=$(PYTHON) tools/check_install.sh

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

benchmark: $(INSTALLED)
	$(BIN)/python tools/benchmark.py

check-python:
	@$(PYTHON) -c '$(VERSION_CHECK)' || { echo "mmdet-cl needs Python 3.15 or later," \
		"but $(PYTHON) is $$($(PYTHON) -V 2>&1). Try: make PYTHON=python3.15" >&2; exit 1; }

$(VENV)/.installed: pyproject.toml setup.py mmdet_cl/finder.py
	@$(MAKE) --no-print-directory check-python
	@test ! -e $(BIN)/python || $(BIN)/python -c '$(VERSION_CHECK)' || \
		{ echo "$(VENV) has a Python older than 3.15. Delete it and retry." >&2; exit 1; }
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable ".[lite,dev]"
	touch $@
