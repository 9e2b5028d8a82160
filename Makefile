PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test test-engines test-gpu lint

demo: $(VENV)/has-train
	$(BIN)/python examples/demo.py

test: $(VENV)/has-test
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2 --ignore tests/engines

test-engines: $(VENV)/has-test $(VENV)/has-engines
	$(BIN)/pytest -q tests/engines

test-gpu: $(VENV)/has-test
	$(BIN)/pytest -q tests/gpu

lint: $(VENV)/has-lint $(VENV)/has-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy src

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# One stamp for each extra in pyproject.toml, so that a target installs only what it needs, and only once.
$(VENV)/has-%: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet --requirement constraints.txt --editable '.[$*]'
	touch $@
