PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
export PIP_DISABLE_PIP_VERSION_CHECK := 1
# Installs skip the bytecode, since few of torch's files are imported. The first import must then keep it.
unexport PYTHONDONTWRITEBYTECODE

# Three of the models in perf/cases, which together take under 16 GB.
STEPS ?= gat|vae_decode|sampling

.PHONY: run steps test generate perf

run: $(VENV)/.installed
	$(BIN)/python -m triton_ops check
	@if $(BIN)/python -c "import sys, torch; sys.exit(not torch.cuda.is_available())"; then $(MAKE) -s steps; fi

steps: $(VENV)/.installed-perf
	$(BIN)/python -m perf.steps --only '$(STEPS)'

test: $(VENV)/.installed-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/python -m pytest -n auto --maxprocesses 12 --dist loadgroup --durations=25

# Every generated file: the stub for editors, the list of schemas, and the op table in the manual.
generate: $(VENV)/.installed-test
	$(BIN)/python signatures.py
	$(BIN)/python tests/support/scripts/schema_list.py
	$(BIN)/python registry.py --write

perf: $(VENV)/.installed-perf
	$(BIN)/python -m perf
	$(BIN)/python -m perf.family
	$(BIN)/python -m perf.normalise
	$(BIN)/python -m perf.layers
	$(BIN)/python -m perf.language
	$(BIN)/python -m perf.fused
	$(BIN)/python -m perf.steps
	$(BIN)/python -m perf.compiled
	$(BIN)/python -m perf.sweep

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile --editable .
	touch $@

$(VENV)/.installed-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile --editable '.[$*]'
	touch $@
