# Later Python versions work too, but tfds has no build for them, and the tests need it.
PYTHON ?= $(or $(shell command -v python$$(cat .python-version)),python3)
VENV ?= .venv
BIN := $(VENV)/bin

# The development install compiles no bytecode, so each of the tests' many processes would have to.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint install benchmark reference

demo: $(VENV)/.installed
	$(BIN)/python -m experiments.voc07 demo

test: lint
	$(BIN)/python -m pytest -q -n 2 --dist loadfile --no-loadscope-reorder

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install: $(VENV)/.installed

# Regenerates docs/reference from the docstrings.
reference: $(VENV)/.installed-dev
	$(BIN)/python -m tools.generate_reference

# make benchmark DATA=VOCdevkit/VOC2007
benchmark: $(VENV)/.installed
	$(BIN)/python -m pip install -q -c constraints.txt -e '.[benchmark]'
	$(BIN)/python -m benchmarks --data "$(DATA)"

$(BIN)/python:
	@command -v $(PYTHON) >/dev/null || { echo '$(PYTHON) is needed: install it, or pass an interpreter with make PYTHON=PATH' >&2; exit 1; }
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install -q -c constraints.txt -e .
	@touch $@

$(VENV)/.installed-dev: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install -q --no-compile -c constraints.txt -e '.[dev]'
	@touch $@ $(VENV)/.installed
