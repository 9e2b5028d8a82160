PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: architectures demo test test-engines test-gpu lint

demo: $(VENV)/has-train
	$(BIN)/python examples/demo.py

test: $(VENV)/has-test
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2 --ignore tests/engines

test-engines: $(VENV)/has-test $(VENV)/has-engines
	$(BIN)/pytest -q tests/engines --junitxml build/engines.xml

# The patch's tests on another transformers, such as `make test-transformers-4.57`. It is installed beside the main
# one, whose pytest plugin has to stay out. The newest datasets and PEFT do not run on transformers 4.
BESIDE ?= $(abspath $(VENV))
INSTALL_BESIDE = $(BIN)/python -m pip install --quiet --upgrade --target $(BESIDE)/transformers-$*
test-transformers-%: $(VENV)/has-test $(VENV)/has-engines
	$(INSTALL_BESIDE) 'transformers==$*.*' $(if $(filter 4.%,$*),'datasets==4.*')
	$(if $(filter 4.%,$*),$(INSTALL_BESIDE) --no-deps 'peft==0.18.*')
	PYTHONPATH=$(BESIDE)/transformers-$* $(BIN)/pytest -q -p no:huggingface_hub tests/hf tests/engines \
		--junitxml build/engines-$*.xml

architectures: $(VENV)/has-test
	$(BIN)/python scripts/sweep_architectures.py --write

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
