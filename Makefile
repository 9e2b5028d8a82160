PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: architectures demo test test-engines test-gpu test-trainers lint

demo: $(VENV)/has-train
	$(BIN)/python examples/demo.py

test: $(VENV)/has-test
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2 --ignore tests/engines --ignore tests/trainers

test-engines: $(VENV)/has-test $(VENV)/has-engines
	$(BIN)/pytest -q tests/engines --junitxml build/engines.xml

# The patch's tests on another transformers, such as `make test-transformers-4.57`. It is installed beside the main
# one, whose pytest plugin has to stay out. The newest datasets and PEFT do not run on transformers 4.
BESIDE ?= $(abspath $(VENV))
INSTALL_BESIDE = $(BIN)/python -m pip install --quiet --upgrade --target $(BESIDE)/transformers-$*
test-transformers-%: $(VENV)/has-test $(VENV)/has-engines
	$(INSTALL_BESIDE) 'transformers==$*.*' $(if $(filter 4.%,$*),'datasets==4.*')
	$(if $(filter 4.%,$*),$(INSTALL_BESIDE) --no-deps 'peft==0.18.*')
	PYTHONPATH=$(BESIDE)/transformers-$* $(BIN)/pytest -q -p no:huggingface_hub tests/hf tests/liger tests/engines \
		--junitxml build/engines-$*.xml

# The trainers pin different releases of transformers, so each gets an environment of its own.
TRAINERS ?= accelerate arctic axolotl llama_factory ms_swift openrlhf verl
TRAINER_VENVS ?= .venv-trainers
test-trainers: $(TRAINERS:%=test-trainer-%)

test-trainer-%: $(TRAINER_VENVS)/%/ready
	$(TRAINER_VENVS)/$*/bin/python -m pytest -q -rP tests/trainers/test_$*.py

# uv can leave a dependency out, which pip cannot. torchaudio is imported, but its CUDA library must not load.
.PRECIOUS: $(TRAINER_VENVS)/%/ready
$(TRAINER_VENVS)/%/ready: tests/trainers/requirements/%.txt tests/trainers/requirements/excluded.txt constraints.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --no-compile --requirement constraints.txt uv
	$(@D)/bin/uv pip install --quiet --python $(@D)/bin/python --constraints constraints.txt \
		--excludes tests/trainers/requirements/excluded.txt --requirements $< --editable . pytest
	find $(@D) -path '*/torchaudio/*' -name '*.so' -delete
	touch $@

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
