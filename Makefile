PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := $(BIN)/python -m pytest -n auto --maxprocesses 12 --dist worksteal
READY := $(VENV)/.installed

.PHONY: demo test test-slow cross-compile lint docs

demo: $(READY)
	$(BIN)/infernel generate "What is a GPU kernel? Answer in two sentences."

test: $(READY)
	$(PYTEST) -m "not cross_compile and not slow"

test-slow: $(READY)
	$(BIN)/python -m pytest -m slow

cross-compile: $(READY)
	$(PYTEST) -m cross_compile

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

docs: $(READY)
	$(BIN)/python docs/build.py

$(READY): pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@
