PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test test-gpu lint bench soak

demo: $(VENV)/.has-examples
	$(BIN)/pipectl run examples/digits/pipeline.yaml

test: $(VENV)/.has-test
	$(BIN)/pytest $(ARGS)

test-gpu: $(VENV)/.has-test $(VENV)/.has-cuda
	$(BIN)/python -c "import jax; print(jax.devices('cuda'))"
	$(BIN)/pytest -m gpu
	$(BIN)/python -m benchmarks train

lint: $(VENV)/.has-test $(VENV)/.has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.has-test
	$(BIN)/python -m benchmarks $(ARGS)

soak: $(VENV)/.has-test
	PIPECTL_KILLS=200 $(BIN)/pytest -s tests/resume/test_kills.py

$(BIN)/python:
	@$(PYTHON) -c "import sys; sys.exit(sys.version_info < (3, 11) and 'pipectl needs Python 3.11 or later: set PYTHON')"
	$(PYTHON) -m venv $(VENV)

.PRECIOUS: $(VENV)/.has-%
$(VENV)/.has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	@touch $@
