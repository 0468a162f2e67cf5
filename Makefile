PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := $(BIN)/python -m pytest -n auto --maxprocesses 12 --dist worksteal
READY := $(VENV)/.installed
VLLM_VENV ?= .venv-vllm
VLLM_PIP := $(VLLM_VENV)/bin/python -m pip install --quiet --constraint constraints.txt

.PHONY: demo test test-slow test-vllm cross-compile lint docs

demo: $(READY)
	$(BIN)/infernel generate "What is a GPU kernel? Answer in two sentences."

test: $(READY)
	$(PYTEST) -m "not cross_compile and not slow and not vllm"

test-slow: $(READY)
	$(BIN)/python -m pytest -m slow

test-vllm: $(VLLM_VENV)/.installed
	$(VLLM_VENV)/bin/python -m pytest -n 2 --dist worksteal -m vllm tests/integrations/test_vllm_*.py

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

# vLLM pins many packages, so it has an environment of its own.
$(VLLM_VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VLLM_VENV)
	$(VLLM_PIP) --no-deps vllm==0.35.0
	$(VLLM_VENV)/bin/python tests/integrations/vllm_requirements.py > $(VLLM_VENV)/requirements.txt
	$(VLLM_PIP) --no-warn-conflicts --requirement $(VLLM_VENV)/requirements.txt --editable . hypothesis pytest-xdist triton
	touch $@
